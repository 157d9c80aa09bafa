// Quantising a weight into panels. `quantize` in rounding.py is the reference.
#pragma once

#include "linear.h"
#include "quantized_format.h"

namespace regraft {

// See `Feedback` in rounding.py. Without one, `order` is null and `block` is the group's size.
struct Feedback {
  i64 block, groups;  // which are 1, or the weight's
  const i32* order;
  const float *shares, *importance;
};

// To one of `ROUNDED` in format.py.
struct Quantize {
  Format format;
  Feedback feedback;
  Pack pack;
};

constexpr float STRETCHES[] = {1, 0.88f, 0.92f, 0.96f, 1.04f, 1.08f, 1.13f, 1.2f};  // as in rounding.py

INLINE vec reciprocal_or_zero(vec x) { return select(abs(x) > 0x1p-100f, 1.0f / x, vec{}); }

INLINE vec as_bf16(vec x) { return first_of_pair(zero_extend(narrow<Dtype::bf16>(x))); }

// Rounds one block of inputs of one vector of columns at a time. Each lane is a column.
class BlockRounder {
 public:
  BlockRounder(const Format& format, i64 block) : format_(format), block_(block), half_(1 << (format.bits - 1)) {
    static thread_local Scratch scratch;
    scales_ = scratch.get<vec>(3 * block), inverses_ = scales_ + block, errors_ = inverses_ + block;
  }

  // Turns the values into codes. The other arguments are this block's part of the feedback, or null.
  void round(vec* values, const i32* order, const float* shares, const float* importance) const {
    for (i64 first = 0, size = format_.group_size; first < block_; first += size) {
      vec scale = fit(values + first, importance ? importance + first : nullptr);
      std::fill_n(scales_ + first, size, scale), std::fill_n(inverses_ + first, size, reciprocal_or_zero(scale));
    }
    if (order) return round_in_order(values, order, shares);
    for (i64 k = 0; k < block_; k++) values[k] = nearest_code(values[k] * inverses_[k]);
  }

  // Writes the block that starts at input `start`, which may reach past the weight's last group.
  void write(char* panel, int vector, i64 start, const vec* codes) const {
    const i64 size = format_.group_size;
    for (i64 k = 0; k < block_ && start + k < format_.groups * size; k += CODE_BLOCK) {
      store(panel + format_.scales + 2 * ((start + k) / size * PANEL + vector * LANES),
            narrow<Dtype::bf16>(scales_[k]));
      char* words = panel + format_.codes + (start + k) / CODE_BLOCK * format_.bits * WORD_LINE + 4 * LANES * vector;
      write_plane<8>(words, codes + k), write_plane<4>(words, codes + k);
      write_plane<2>(words, codes + k), write_plane<1>(words, codes + k);
    }
  }

 private:
  INLINE vec nearest_code(vec steps) const {
    constexpr float ROUNDER = 0x1.8p23f;
    return min(max(steps, splat(-half_)), splat(half_ - 1)) + ROUNDER - ROUNDER;
  }

  // The scale's sign puts the extreme value among the negative codes, of which there is one more. Each stretch gives a
  // set of codes, and least squares its best scale. The set that explains most wins.
  NOINLINE vec fit(const vec* values, const float* importance) const {
    const i64 count = format_.group_size;
    vec extreme = {};
    for (i64 k = 0; k < count; k++) {
      extreme = select(((ivec)values[k] & 0x7fffffff) > ((ivec)extreme & 0x7fffffff), values[k], extreme);
    }
    vec plain = extreme / -half_, inverse = reciprocal_or_zero(plain), best = splat(1), best_gain = {};
    constexpr int TOGETHER = 4;
    for (size_t first = 0; format_.bits < 8 && first < std::size(STRETCHES); first += TOGETHER) {
      vec along[TOGETHER] = {}, squares[TOGETHER] = {};
      for (i64 k = 0; k < count; k++) {
        vec steps = values[k] * inverse, weight = splat(importance ? importance[k] : 1);
        UNROLL for (int i = 0; i < TOGETHER; i++) {
          vec code = nearest_code(steps * STRETCHES[first + i]), weighted = code * weight;
          along[i] = fma(weighted, steps, along[i]), squares[i] = fma(weighted, code, squares[i]);
        }
      }
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        vec slope = along[i] / squares[i];
        ivec better = slope * along[i] > best_gain;
        best = select(better, slope, best), best_gain = select(better, slope * along[i], best_gain);
      }
    }
    return as_bf16(best * plain);
  }

  // Several inputs take their shares of the earlier errors together, which loads each error once.
  NOINLINE void round_in_order(vec* values, const i32* order, const float* shares) const {
    constexpr int TOGETHER = 8;
    for (i64 first = 0; first < block_; first += TOGETHER, shares += TOGETHER * block_) {
      vec wanted[TOGETHER];
      UNROLL for (int j = 0; j < TOGETHER; j++) wanted[j] = values[order[first + j]];
      for (i64 i = 0; i < first; i++) {
        UNROLL for (int j = 0; j < TOGETHER; j++) wanted[j] = fma(errors_[i], splat(shares[j * block_ + i]), wanted[j]);
      }
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        i64 k = order[first + i];
        vec code = nearest_code(wanted[i] * inverses_[k]), error = values[k] - code * scales_[k];
        values[k] = code, errors_[first + i] = error;
        UNROLL for (int j = i + 1; j < TOGETHER; j++) {
          wanted[j] = fma(error, splat(shares[j * block_ + first + i]), wanted[j]);
        }
      }
    }
  }

  // See bits.py.
  template <int WIDTH>
  INLINE void write_plane(char* words, const vec* codes) const {
    if (!(format_.bits & WIDTH)) return;
    const int first = format_.bits & -2 * WIDTH;
    for (int word = 0; word < WIDTH; word++) {
      uvec packed = {};
      UNROLL for (int i = 0; i < CODE_BLOCK / WIDTH; i++) {
        uvec code = (uvec) __builtin_convertvector(*codes++ + half_, ivec);
        packed |= (code >> first & ((1 << WIDTH) - 1)) << (i % 4 * 8 + i / 4 * WIDTH);
      }
      store(words + (first + word) * WORD_LINE, packed);
    }
  }

  const Format& format_;
  const i64 block_;
  const float half_;
  vec *scales_, *inverses_, *errors_;  // the first two for each input, and the last in the order of rounding
};

// values[vector][k], with zeros past `depth`.
template <Dtype D>
NOINLINE void read_block(vec* values, i64 size, const Pack& op, i64 offset, i64 columns, i64 depth) {
  static thread_local Scratch scratch;
  Stored<D>* panel = scratch.get<Stored<D>>(size * PANEL);
  const auto* source = reinterpret_cast<const Stored<D>*>(op.source) + offset;
  pack_panel<D>(panel, source, columns, depth, op.column_stride, op.depth_stride);
  for (int v = 0; v < PANEL_VECTORS; v++) {
    for (i64 k = 0; k < size; k += 2) {
      UNROLL for (int i = 0; i < 2; i++) values[v * size + k + i] =
          k < depth ? load_columns<D>(panel + k * PANEL, i, v) : vec{};
    }
  }
}

inline void run(const Quantize& quantize, const Worker& worker) {
  const Pack& op = quantize.pack;
  const Feedback& feedback = quantize.feedback;
  static thread_local Scratch scratch;
  const i64 size = feedback.block, panels = ceil_div(op.columns, PANEL), tasks = op.groups * panels;
  vec* values = scratch.get<vec>(size * PANEL_VECTORS);
  BlockRounder rounder(quantize.format, size);
  for (i64 i = tasks * worker.index / worker.threads; i < tasks * (worker.index + 1) / worker.threads; i++) {
    i64 column = i % panels * PANEL, columns = std::min(PANEL, op.columns - column);
    for (i64 k = 0; k < op.depth; k += size) {
      i64 offset = i / panels * op.group_stride + column * op.column_stride + k * op.depth_stride;
      with_dtype(op.dtype, [&](auto dtype) {
        read_block<dtype()>(values, size, op, offset, columns, std::min(size, op.depth - k));
      });
      i64 at = feedback.order ? i / panels % feedback.groups * round_up(op.depth, size) + k : 0;
      for (int v = 0; v < PANEL_VECTORS; v++) {
        rounder.round(values + v * size, feedback.order + at, feedback.shares + at * size, feedback.importance + at);
        rounder.write(op.target + i * quantize.format.panel_bytes, v, k, values + v * size);
      }
    }
  }
}

}  // namespace regraft
