// Runs a chain of small operations on one token at a time, so that their intermediate values stay in the cache.
// Norms, rotary embeddings, activations, residual sums and routers are all such chains.
//
// Loads and stores may run up to 15 floats past the end of a value: every buffer is padded for that.
#pragma once

#include "functions.h"
#include "team.h"

namespace regraft {

// The names and their order are those of `RowCode` in row_program.py.
enum class RowCode : i64 {
  copy,
  neg,
  abs,
  exp,
  log,
  log1p,
  sqrt,
  rsqrt,
  sin,
  cos,
  floor,
  trunc,
  tanh,
  erf,
  sigmoid,
  silu,
  gelu,
  gelu_tanh,
  softplus,
  round,
  round_f16,
  round_e4m3,
  add,
  sub,
  mul,
  div,
  pow,
  maximum,
  minimum,
  eq,
  lt,
  le,
  where,
  add_product,
  sum,
  dot,
  max,
  top,
  take,
  put
};

// A value of the current token: at address + token * stride bytes, or for a negative stride in the thread's scratch.
// 1 is added to the stride of what a row program has written.
struct Place {
  i64 address, stride;
};

// An operation works on `blocks` runs of `length` floats. Each run of an operand has its own place, which expresses
// any slicing, concatenation or broadcast.
struct Operand {
  const Place* places;
  i64 step;  // 1, or 0 if one float stands for the whole run
};

struct RowStep {
  RowCode code;
  i64 blocks, length;
  i64 extra;  // for top, take and put: the number of indices in a block
  Place out;
  Operand operands[3];
};

// `step_count` steps follow in the program.
struct RowProgram {
  i64 is_copied;  // each thread computes the only token, and has what it writes in the row of its own index
  i64 rows, scratch_floats, step_count;
  const RowStep* steps() const { return reinterpret_cast<const RowStep*>(this + 1); }
};

class RowRunner {
 public:
  RowRunner(float* scratch, i64 token, i64 own_row, bool has_next)
      : scratch_(reinterpret_cast<i64>(scratch)), rows_{token, own_row}, has_next_(has_next) {}

  // Weights have pushed a program's tables and constants out of the cache since it last ran. Asking for the start of
  // each at once spares waiting for them one after another.
  void fetch(const RowProgram& op) const {
    constexpr i64 START = 64;
    auto each_operand = [&](auto visit) {
      for (const RowStep* s = op.steps(); s < op.steps() + op.step_count; s++) {
        for (const Operand& operand : s->operands) {
          if (operand.places) visit(*s, operand);
        }
      }
    };
    each_operand([](const RowStep& s, const Operand& operand) { fetch_ahead(operand.places, s.blocks); });
    each_operand([&](const RowStep& s, const Operand& operand) {
      for (const Place* place = operand.places; place < operand.places + s.blocks; place++) {
        if (place->stride >= 0) fetch_ahead(at(*place), std::min(s.length, START));
      }
      if (s.out.stride >= 0) fetch_ahead(at(s.out), std::min(s.blocks * s.length, START));
    });
  }

  void run(const RowStep& s) const {
    using C = RowCode;
    constexpr auto truth = [](ivec mask) { return select(mask, splat(1), vec{}); };
    switch (s.code) {
      case C::copy:
        return s.length == 1 ? gather(s) : map1(s, [](vec x) { return x; });
      case C::neg:
        return map1(s, [](vec x) { return -x; });
      case C::abs:
        return map1(s, [](vec x) { return abs(x); });
      case C::exp:
        return map1(s, [](vec x) { return exp(x); });
      case C::log:
        return map_scalars(s, [](float x) { return std::log(x); });
      case C::log1p:
        return map_scalars(s, [](float x) { return std::log1p(x); });
      case C::sqrt:
        return map_scalars(s, [](float x) { return std::sqrt(x); });
      case C::rsqrt:
        return map_scalars(s, [](float x) { return 1 / std::sqrt(x); });
      case C::sin:
        return map_scalars(s, [](float x) { return std::sin(x); });
      case C::cos:
        return map_scalars(s, [](float x) { return std::cos(x); });
      case C::floor:
        return map_scalars(s, [](float x) { return std::floor(x); });
      case C::trunc:
        return map_scalars(s, [](float x) { return std::trunc(x); });
      case C::tanh:
        return map1(s, [](vec x) { return tanh(x); });
      case C::erf:
        return map1(s, [](vec x) { return erf(x); });
      case C::sigmoid:
        return map1(s, [](vec x) { return sigmoid(x); });
      case C::silu:
        return map1(s, [](vec x) { return silu(x); });
      case C::gelu:
        return map1(s, [](vec x) { return gelu(x); });
      case C::gelu_tanh:
        return map1(s, [](vec x) { return gelu_tanh(x); });
      case C::softplus:
        return map1(s, [](vec x) { return softplus(x); });
      case C::round:
        return map_scalars(s, [](float x) { return std::nearbyint(x); });
      case C::round_f16:
        return map1(s, [](vec x) { return from_f16(narrow<Dtype::f16>(x)); });
      case C::round_e4m3:
        return map1(s, [](vec x) {  // the sum has three bits left for x, and fewer for a subnormal
          vec shift = max((vec)((uvec)x & 0x7f800000u), splat(0x1p-6f)) * 0x1.8p20f;
          return with_sign_of(select(abs(x) > 448.0f, splat(448), (abs(x) + shift) - shift), x);
        });
      case C::add:
        return map2(s, [](vec a, vec b) { return a + b; });
      case C::sub:
        return map2(s, [](vec a, vec b) { return a - b; });
      case C::mul:
        return map2(s, [](vec a, vec b) { return a * b; });
      case C::div:
        return map2(s, [](vec a, vec b) { return a / b; });
      case C::pow:
        return map2(s, [](vec a, vec b) {
          for (int i = 0; i < LANES; i++) a[i] = std::pow(a[i], b[i]);
          return a;
        });
      case C::maximum:
        return map2(s, [](vec a, vec b) { return select(a == a, max(a, b), a); });
      case C::minimum:
        return map2(s, [](vec a, vec b) { return select(a == a, min(a, b), a); });
      case C::eq:
        return map2(s, [=](vec a, vec b) { return truth(a == b); });
      case C::lt:
        return map2(s, [=](vec a, vec b) { return truth(a < b); });
      case C::le:
        return map2(s, [=](vec a, vec b) { return truth(a <= b); });
      case C::where:
        return map3(s, [](vec a, vec b, vec c) { return select(a != 0.0f, b, c); });
      case C::add_product:
        return map3(s, [](vec a, vec b, vec c) { return a + b * c; });  // rounded as by `mul` and `add`
      case C::sum:
        return sum<false>(s);
      case C::dot:
        return sum<true>(s);
      case C::max:
        return greatest(s);
      case C::top:
        return top(s);
      case C::take:
        return take(s);
      case C::put:
        return put(s);
    }
  }

 private:
  INLINE float* at(const Place& place) const {
    return reinterpret_cast<float*>(place.address +
                                    (place.stride < 0 ? scratch_ : rows_[place.stride & 1] * (place.stride & ~1)));
  }
  INLINE const float* operand(const RowStep& s, int which, i64 block) const {
    return at(s.operands[which].places[block]);
  }

  // A run of the current token. Each access fetches the same floats of the next token: runs are too short for the
  // processor's own prefetcher, and without it most of a program's time goes to waiting.
  struct Run {
    float *floats, *next;
    INLINE vec read(i64 i) const { return __builtin_prefetch(next + i, 0, 2), load(floats + i); }
    INLINE vec read(i64 i, i64 step) const { return step ? read(i) : splat(*floats); }
    INLINE void write(i64 i, vec v) const { __builtin_prefetch(next + i, 0, 2), store(floats + i, v); }
  };
  INLINE Run run_at(const Place& place, i64 offset = 0) const {
    float* floats = at(place) + offset;
    return {floats, floats + (has_next_ ? std::max<i64>(place.stride, 0) / sizeof(float) : 0)};
  }
  INLINE Run input(const RowStep& s, int which, i64 block) const { return run_at(s.operands[which].places[block]); }
  INLINE Run output(const RowStep& s, i64 block) const { return run_at(s.out, block * s.length); }

  void gather(const RowStep& s) const {
    float* out = at(s.out);
    for (i64 block = 0; block < s.blocks; block++) out[block] = *operand(s, 0, block);
  }

  template <typename Function>
  void map1(const RowStep s, Function function) const {
    for (i64 block = 0; block < s.blocks; block++) {
      Run x = input(s, 0, block), out = output(s, block);
      for (i64 i = 0; i < s.length; i += LANES) out.write(i, function(x.read(i, s.operands[0].step)));
    }
  }

  template <typename Function>
  void map_scalars(const RowStep s, Function function) const {
    float* out = at(s.out);
    for (i64 block = 0; block < s.blocks; block++, out += s.length) {
      const float* x = operand(s, 0, block);
      for (i64 i = 0; i < s.length; i++) out[i] = function(x[i * s.operands[0].step]);
    }
  }

  template <typename Function>
  void map2(const RowStep s, Function function) const {
    for (i64 block = 0; block < s.blocks; block++) {
      Run a = input(s, 0, block), b = input(s, 1, block), out = output(s, block);
      if (s.operands[0].step && s.operands[1].step) {
        for (i64 i = 0; i < s.length; i += LANES) out.write(i, function(a.read(i), b.read(i)));
      } else if (vec second = splat(*b.floats); s.operands[0].step) {
        for (i64 i = 0; i < s.length; i += LANES) out.write(i, function(a.read(i), second));
      } else {
        vec first = splat(*a.floats);
        for (i64 i = 0; i < s.length; i += LANES) out.write(i, function(first, b.read(i, s.operands[1].step)));
      }
    }
  }

  template <typename Function>
  void map3(const RowStep s, Function function) const {
    for (i64 block = 0; block < s.blocks; block++) {
      Run a = input(s, 0, block), b = input(s, 1, block), c = input(s, 2, block), out = output(s, block);
      for (i64 i = 0; i < s.length; i += LANES) {
        out.write(
            i, function(a.read(i, s.operands[0].step), b.read(i, s.operands[1].step), c.read(i, s.operands[2].step)));
      }
    }
  }

  // The remaining operations take whole runs with a step of 1.
  template <bool PRODUCTS>
  void sum(const RowStep& s) const {
    for (i64 block = 0; block < s.blocks; block++) {
      const float *a = operand(s, 0, block), *b = PRODUCTS ? operand(s, 1, block) : a;
      auto term = [&](i64 i) { return PRODUCTS ? load(a + i) * load(b + i) : load(a + i); };
      vec sums[4] = {};
      i64 i = 0;
      for (; i + 4 * LANES <= s.length; i += 4 * LANES) {
        UNROLL for (int v = 0; v < 4; v++) sums[v] += term(i + v * LANES);
      }
      for (; i < s.length; i += LANES) sums[0] += select(lane_numbers() < int32_t(s.length - i), term(i), vec{});
      at(s.out)[block] = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

  // NaN counts as greatest, as in torch.
  static INLINE bool precedes(float a, float b) { return a > b || (a != a && b == b); }

  void greatest(const RowStep& s) const {
    for (i64 block = 0; block < s.blocks; block++) {
      const float* x = operand(s, 0, block);
      at(s.out)[block] = *std::min_element(x, x + s.length, precedes);
    }
  }

  // The indices of the `extra` greatest values, greatest first; of equal ones the earlier.
  void top(const RowStep& s) const {
    for (i64 block = 0; block < s.blocks; block++) {
      const float* x = operand(s, 0, block);
      float* best = at(s.out) + block * s.extra;
      for (i64 i = 0; i < s.length; i++) {
        i64 rank = std::min(i, s.extra);
        for (; rank > 0 && precedes(x[i], x[i64(best[rank - 1])]); rank--) {
          if (rank < s.extra) best[rank] = best[rank - 1];
        }
        if (rank < s.extra) best[rank] = i;
      }
    }
  }

  void take(const RowStep& s) const {
    for (i64 block = 0; block < s.blocks; block++) {
      const float *x = operand(s, 0, block), *indices = operand(s, 1, block);
      float* out = at(s.out) + block * s.extra;
      for (i64 i = 0; i < s.extra; i++) out[i] = indices[i] >= 0 && indices[i] < s.length ? x[i64(indices[i])] : NAN;
    }
  }

  void put(const RowStep& s) const {
    for (i64 block = 0; block < s.blocks; block++) {
      const float *indices = operand(s, 1, block), *values = operand(s, 2, block);
      float* out = at(s.out) + block * s.length;
      std::copy_n(operand(s, 0, block), s.length, out);
      for (i64 i = 0; i < s.extra; i++) {
        if (indices[i] >= 0 && indices[i] < s.length) out[i64(indices[i])] = values[i];
      }
    }
  }

  i64 scratch_, rows_[2];
  bool has_next_;
};

inline void run(const RowProgram& op, const Worker& worker) {
  static thread_local Scratch memory;
  float* scratch = memory.get<float>(op.scratch_floats);
  i64 rows = worker.count(op.rows);
  i64 first = rows * worker.index / worker.threads, last = rows * (worker.index + 1) / worker.threads;
  i64 shift = op.is_copied ? worker.index : 0;
  if (op.is_copied) first = 0, last = rows;
  if (first < last) RowRunner(scratch, first, first + shift, false).fetch(op);
  if (first < last && !op.is_copied) worker.note_work();
  for (i64 token = first; token < last; token++) {
    RowRunner runner(scratch, token, token + shift, token + 1 < last);
    for (i64 i = 0; i < op.step_count; i++) runner.run(op.steps()[i]);
  }
}

}  // namespace regraft
