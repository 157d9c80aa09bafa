// Quantising a weight into panels. `quantize` in rounding.py is the reference.
#pragma once

#include "linear.h"
#include "quantized_format.h"

namespace regraft {

// To one of `FORMATS` in format.py.
struct Quantize {
  Format format;
  Pack pack;
};

// As `_GRIDS` in rounding.py.
struct Grid {
  float steps, shift;
};
constexpr Grid GRIDS[] = {{15, 0},        {15.67f, 0},     {15.33f, 0.2f}, {15.33f, -0.2f},
                          {15.33f, 0.4f}, {15.33f, -0.4f}, {14.33f, 0.4f}, {14.33f, -0.4f}};

template <int BITS>
INLINE vec nearest_code(vec steps) {
  constexpr float ROUNDER = 0x1.8p23f, HALF_RANGE = 1 << (BITS - 1);
  return min(max(steps, splat(-HALF_RANGE)), splat(HALF_RANGE - 1)) + ROUNDER - ROUNDER;
}

INLINE vec reciprocal_or_zero(vec x) { return select(abs(x) > 0x1p-100f, 1.0f / x, vec{}); }

INLINE vec as_bf16(vec x) { return first_of_pair(zero_extend(narrow<Dtype::bf16>(x))); }

// Each lane is a column.
struct Fit {
  vec scale, zero;
};

// The scale's sign puts the extreme value among the negative codes, of which there is one more.
INLINE Fit fit_8_bits(const vec* values, i64 count) {
  vec extreme = {};
  for (i64 k = 0; k < count; k++) {
    extreme = select(((ivec)values[k] & 0x7fffffff) > ((ivec)extreme & 0x7fffffff), values[k], extreme);
  }
  return {as_bf16(extreme / -128.0f), vec{}};
}

// Each grid gives a set of codes, and least squares its best scale and zero. The set that explains most wins.
INLINE Fit fit_4_bits(const vec* values, i64 count) {
  vec low = {}, high = {}, total = {};
  for (i64 k = 0; k < count; k++) low = min(low, values[k]), high = max(high, values[k]), total += values[k];
  vec range = high - low + total * 0.0f;  // the last term keeps a NaN
  vec inverse = reciprocal_or_zero(range), mean = total / float(count), centre = (mean - (low + high) / 2.0f) * inverse;
  vec best = splat(1.0f / 15), best_gain = {}, best_mean = centre * 15.0f - 0.5f;
  for (Grid grid : GRIDS) {
    vec along = {}, sum = {}, squares = {}, offset = centre * grid.steps + (grid.shift - 0.5f);
    for (i64 k = 0; k < count; k++) {
      vec unit = (values[k] - mean) * inverse, code = nearest_code<4>(fma(unit, splat(grid.steps), offset));
      along = fma(code, unit, along), sum += code, squares = fma(code, code, squares);
    }
    vec spread = squares - sum * sum / float(count), slope = along / spread;
    ivec better = (spread > 0.5f) & (slope * along > best_gain);
    best = select(better, slope, best), best_gain = select(better, slope * along, best_gain);
    best_mean = select(better, sum / float(count), best_mean);
  }
  vec scale = as_bf16(best * range);
  return {scale, as_bf16(best_mean - mean * reciprocal_or_zero(scale))};
}

template <int BITS>
void quantize_group(char* panel, i64 group, int vector, const vec* values, const Format& format) {
  Fit fit = BITS == 4 ? fit_4_bits(values, format.group_size) : fit_8_bits(values, format.group_size);
  i64 place = 2 * (group * PANEL + vector * LANES), words = format.group_size * BITS / 32;
  store(panel + format.scales + place, narrow<Dtype::bf16>(fit.scale));
  if (BITS == 4) store(panel + format.zeros + place, narrow<Dtype::bf16>(fit.zero));
  vec inverse = reciprocal_or_zero(fit.scale);
  for (i64 word = 0; word < words; word++) {
    uvec packed = {};
    UNROLL for (int i = 0; i < 32 / BITS; i++) {
      uvec code = (uvec) __builtin_convertvector(nearest_code<BITS>(*values++ * inverse + fit.zero), ivec);
      packed |= ((code + (1 << (BITS - 1))) & ((1 << BITS) - 1)) << (i % 4 * 8 + i / 4 * 4);
    }
    store(panel + format.codes + (group * words + word) * WORD_LINE + 4 * LANES * vector, packed);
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

inline void run(const Quantize& quantize, const Worker& worker) {
  const Format& format = quantize.format;
  const Pack& op = quantize.pack;
  static thread_local Scratch scratch;
  i64 size = format.group_size, panels = ceil_div(op.columns, PANEL), tasks = op.groups * panels;
  vec* values = scratch.get<vec>(size * PANEL_VECTORS);
  for (i64 i = tasks * worker.index / worker.threads; i < tasks * (worker.index + 1) / worker.threads; i++) {
    i64 column = i % panels * PANEL, columns = std::min(PANEL, op.columns - column);
    char* panel = op.target + i * format.panel_bytes;
    for (i64 k = 0; k < op.depth; k += size) {
      i64 offset = i / panels * op.group_stride + column * op.column_stride + k * op.depth_stride;
      with_dtype(op.dtype, [&](auto dtype) {
        read_group<dtype()>(values, size, op, offset, columns, std::min(size, op.depth - k));
      });
      for (int v = 0; v < PANEL_VECTORS; v++) {
        (format.bits == 4 ? quantize_group<4> : quantize_group<8>)(panel, k / size, v, values + v * size, format);
      }
    }
  }
}

}  // namespace regraft
