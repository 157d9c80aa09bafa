// Quantising a weight into panels. `quantise` in quantised.py is the reference.
#pragma once

#include "linear.h"
#include "quantised_tile.h"

namespace regraft {

// To bfloat16 scales and no zeros.
struct Quantise {
  Format format;
  Pack pack;
};

// The steps that a group's extreme value may be given. They are `_EXTREME_STEPS` in quantised.py.
constexpr float EXTREME_STEPS[] = {8.0f, 7.0f, 7.33f, 7.67f, 8.33f, 8.67f, 9.0f};

template <int BITS>
INLINE vec nearest_code(vec steps) {
  constexpr float ROUNDER = 0x1.8p23f, HALF_RANGE = 1 << (BITS - 1);
  return min(max(steps, splat(-HALF_RANGE)), splat(HALF_RANGE - 1)) + ROUNDER - ROUNDER;
}

INLINE vec reciprocal_or_zero(vec x) { return select(abs(x) > 0x1p-100f, 1.0f / x, vec{}); }

// Each lane is a column. The scale's sign puts the extreme value among the negative codes, of which there is one more.
template <int BITS>
INLINE vec choose_scales(const vec* values, i64 count) {
  vec extreme = {};
  for (i64 k = 0; k < count; k++) {
    extreme = select(((ivec)values[k] & 0x7fffffff) > ((ivec)extreme & 0x7fffffff), values[k], extreme);
  }
  if constexpr (BITS == 8) return extreme / -128.0f;
  // Least squares gives each set of codes its best scale, and the set that explains most of the values wins.
  vec inverse = -reciprocal_or_zero(extreme), best = {}, best_gain = {};
  for (float steps : EXTREME_STEPS) {
    vec along[2] = {}, length[2] = {};
    for (i64 k = 0; k < count; k += 2) {
      UNROLL for (int i = 0; i < 2; i++) {
        vec unit = values[k + i] * inverse, code = nearest_code<BITS>(unit * steps);
        along[i] = fma(code, unit, along[i]), length[i] = fma(code, code, length[i]);
      }
    }
    vec scale = (along[0] + along[1]) / (length[0] + length[1]), gain = scale * (along[0] + along[1]);
    best = select(gain > best_gain, scale, best), best_gain = select(gain > best_gain, gain, best_gain);
  }
  return -extreme * best;
}

template <int BITS>
void quantise_group(char* group, int vector, const vec* values, const Format& format) {
  constexpr int PER_WORD = 32 / BITS;
  hvec scales = narrow<Dtype::bf16>(choose_scales<BITS>(values, format.group_size));
  store(group + 2 * LANES * vector, scales);
  vec inverse = reciprocal_or_zero(first_of_pair(zero_extend(scales)));
  for (i64 word = 0; word < format.group_size / PER_WORD; word++) {
    uvec packed = {};
    UNROLL for (int i = 0; i < PER_WORD; i++) {
      uvec code = (uvec) __builtin_convertvector(nearest_code<BITS>(values[word * PER_WORD + i] * inverse), ivec);
      packed |= (BITS == 4 ? code + 8 : code & 255) << (BITS * i);
    }
    store(group + format.header_bytes() + word * WORD_LINE + 4 * LANES * vector, packed);
  }
}

// values[vector][k], with zeros past `depth`.
template <Dtype D>
NOINLINE void read_group(vec* values, i64 size, const Pack& op, i64 offset, i64 columns, i64 depth) {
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

inline void run(const Quantise& quantise, const Worker& worker) {
  const Format& format = quantise.format;
  const Pack& op = quantise.pack;
  static thread_local Scratch scratch;
  i64 size = format.group_size, panels = ceil_div(op.columns, PANEL), tasks = op.groups * panels;
  vec* values = scratch.get<vec>(size * PANEL_VECTORS);
  for (i64 i = tasks * worker.index / worker.threads; i < tasks * (worker.index + 1) / worker.threads; i++) {
    i64 column = i % panels * PANEL, columns = std::min(PANEL, op.columns - column);
    char* group = op.target + i * format.panel_bytes(op.depth);
    for (i64 k = 0; k < op.depth; k += size, group += format.group_bytes()) {
      i64 offset = i / panels * op.group_stride + column * op.column_stride + k * op.depth_stride;
      with_dtype(op.dtype, [&](auto dtype) {
        read_group<dtype()>(values, size, op, offset, columns, std::min(size, op.depth - k));
      });
      for (int v = 0; v < PANEL_VECTORS; v++) {
        (format.bits == 4 ? quantise_group<4> : quantise_group<8>)(group, v, values + v * size, format);
      }
    }
  }
}

}  // namespace regraft
