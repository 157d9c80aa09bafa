// The innermost product with a quantised weight: a few rows against a pair of panels.
//
// Spans are scaled and added in order of depth, so an output depends neither on other rows nor on the tile.
#pragma once

#include "quantized_decoders.h"

namespace regraft {

constexpr int PAIR_VECTORS = 2 * PANEL_VECTORS;
constexpr int CODE_ROWS = SUM_REGISTERS == 24 ? 6 : 4;  // of a tile

constexpr i64 FACTOR_FETCH = 64;  // bytes that are fetched while the factors of one group are read

constexpr int tile_width(i64 rows) { return rows == 1 ? PAIR_VECTORS : 2; }

// For one group: the factors of its lanes' sums, and those of its inputs' sums.
struct Factors {
  vec scales[PAIR_VECTORS], offsets[PAIR_VECTORS];
};

// Memory that is needed next, and is fetched meanwhile: `step` bytes of each of two panels for each block.
struct Ahead {
  const char* panels[2];
  i64 step;

  INLINE void fetch(i64 bytes) {
    for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch(panels[0] + at), __builtin_prefetch(panels[1] + at);
    panels[0] += bytes, panels[1] += bytes;
  }
};

template <Number N, bool SHIFTED>
NOINLINE void read_factors(Factors* factors, const Format& format, const char* const (&pair)[2], float unit,
                           Ahead& next) {
  const char* const panels[2] = {pair[0], pair[1]};
  const i64 groups = format.groups, run = format.groups_per_super, scales = format.scales;
  const i64 shifts = std::max({format.zeros, format.offsets, scales});
  // With offsets, codes count from 0, where their lanes count from the centre. A zero is an offset of -zero * scale.
  const vec centre = splat(format.has_offsets << (format.bits - 1)), of_zeros = splat(format.has_offsets - 1);
  Ahead ahead = next;
  for (i64 group = 0, line = 0; group < groups; line++) {
    vec of_scales[PAIR_VECTORS], of_offsets[PAIR_VECTORS];
    UNROLL for (int v = 0; v < PAIR_VECTORS; v++) {
      auto upper = [&](i64 part) __attribute__((always_inline)) {
        if (part < 0) return splat(1);
        const char* numbers = panels[v / PANEL_VECTORS] + part;
        vec x = format.super_type == Number::f16 ? load_numbers<Number::f16>(numbers, line, v % PANEL_VECTORS)
                                                 : load_numbers<Number::f32>(numbers, line, v % PANEL_VECTORS);
        return format.super_divides ? 1.0f / x : x;
      };
      of_scales[v] = upper(format.super_scales) * unit;
      if (SHIFTED) of_offsets[v] = upper(format.super_offsets) * (of_zeros + 1.0f);
    }
    for (i64 end = group + run; group < end; group++) {
      ahead.fetch(FACTOR_FETCH);
      UNROLL for (int v = 0; v < PAIR_VECTORS; v++) {
        const char* panel = panels[v / PANEL_VECTORS];
        vec scale = load_numbers<N>(panel + scales, group, v % PANEL_VECTORS) * of_scales[v];
        factors[group].scales[v] = scale;
        if (!SHIFTED) continue;
        vec shift = load_numbers<N>(panel + shifts, group, v % PANEL_VECTORS, true);
        factors[group].offsets[v] = fma(shift, fma(scale, of_zeros, of_offsets[v]), scale * centre);
      }
    }
  }
  next = ahead;
}

struct CodePair {
  const char* codes[2];
  const Factors* factors;
  i64 blocks, spans_per_group;
  bool shifted;
};

// Compilers would rather add integers in a tree, for which there are too few registers.
INLINE void keep_in_register([[maybe_unused]] ivec& v) {
#if defined(__AVX2__) && (REGRAFT_LANES == 8 || defined(__AVX512F__))
  asm volatile("" : "+v"(v));
#endif
}

using PairSums = vec[PAIR_VECTORS];

// Adds the products of some steps of block `b` of each row. `lanes(step, vector)` gives the codes.
template <typename A, int STEPS, int ROWS, int WIDTH, typename Block, typename Decode>
INLINE void add_steps(ivec (&sums)[ROWS][WIDTH], const Block* (&left)[ROWS], i64 b, int first, Decode lanes) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (std::is_same_v<A, Bytes> && ROWS > 1) {  // two columns meet two rows, over two steps
    int32x4_t squares[(ROWS + 1) / 2][WIDTH][2] = {};
    UNROLL for (int step = first; step < first + STEPS; step += 2) {
      uint8x16_t columns[WIDTH][2];
      UNROLL for (int v = 0; v < WIDTH; v++) {
        int32x4_t one = (int32x4_t)lanes(step, v), next = (int32x4_t)lanes(step + 1, v);
        columns[v][0] = (uint8x16_t)vzip1q_s32(one, next), columns[v][1] = (uint8x16_t)vzip2q_s32(one, next);
      }
      UNROLL for (int r = 0; r < ROWS; r += 2) {
        const i32 *upper = left[r][b].words + step, *lower = left[std::min(r + 1, ROWS - 1)][b].words + step;
        int8x16_t x = (int8x16_t)vcombine_s32(vld1_s32(upper), vld1_s32(lower));
        UNROLL for (int i = 0; i < 2 * WIDTH; i++) {
          squares[r / 2][i / 2][i % 2] = vusmmlaq_s32(squares[r / 2][i / 2][i % 2], columns[i / 2][i % 2], x);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < WIDTH; v++) {
        int32x4_t low = squares[r / 2][v][0], high = squares[r / 2][v][1];
        sums[r][v] += (ivec)(r % 2 ? vuzp2q_s32(low, high) : vuzp1q_s32(low, high));
      }
    }
    return;
  }
#endif
  _Pragma("GCC unroll 32") for (int step = first; step < first + STEPS; step++) {
    ivec codes[WIDTH];
    UNROLL for (int v = 0; v < WIDTH; v++) {
      codes[v] = lanes(step, v);
      if (ROWS > 1) keep_in_register(codes[v]);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      ivec x = ivec{} + left[r][b].words[step];
      UNROLL for (int v = 0; v < WIDTH; v++) {
        ivec sum = A::add_products(sums[r][v], codes[v], x);
        keep_in_register(sum);
        sums[r][v] = sum;
      }
    }
  }
}

// WIDTH of the pair's vectors, from `first` on.
template <int SPAN, int ROWS, int WIDTH, typename Decoder>
NOINLINE void multiply_codes(const Decoder decoder, const CodePair& pair, int first, const float* const* inputs,
                             PairSums* out, Ahead& next) {
  using A = typename Decoder::Arithmetic;
  constexpr bool INTEGERS = !std::is_same_v<A, Floats>;
  constexpr int LENGTH = InputBlock<A, SPAN>::LENGTH, SPANS = LENGTH / SPAN, STEPS = A::STEPS * SPAN / CODE_BLOCK;
  constexpr int LANE_BYTES = INTEGERS ? 4 : 2, BLOCK_BYTES = Decoder::LINES * WORD_LINE;
  if (WIDTH == PAIR_VECTORS) first = 0;
  const InputBlock<A, SPAN>* left[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) left[r] = reinterpret_cast<const InputBlock<A, SPAN>*>(inputs[r]);
  const char* codes[2] = {pair.codes[first / PANEL_VECTORS] + first % PANEL_VECTORS * LANE_BYTES * LANES,
                          pair.codes[1]};
  const Factors* factors = pair.factors;
  const bool shifted = pair.shifted;
  Ahead ahead = next;
  vec totals[ROWS][WIDTH] = {};
  for (i64 b = 0, blocks = pair.blocks, spans = pair.spans_per_group, unused = spans; b < blocks; b++) {
    ahead.fetch(ahead.step);
    UNROLL for (int span = 0; span < SPANS; span++) {
      if (unused-- == 0) factors++, unused = spans - 1;
      ivec sums[ROWS][WIDTH] = {};
      if constexpr (INTEGERS) {
        UNROLL for (int r = 0; r < ROWS; r++) {
          UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] += left[r][b].starts[span];
        }
      }
      add_steps<A, STEPS>(sums, left, b, span * STEPS, [&](int step, int v) __attribute__((always_inline)) {
        const char* block = codes[v / PANEL_VECTORS] + step / A::STEPS * BLOCK_BYTES;
        return decoder.lanes(block, step % A::STEPS, v % PANEL_VECTORS);
      });
      UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < WIDTH; v++) {
          vec scale = factors->scales[first + v];
          if constexpr (INTEGERS) scale *= left[r][b].scale;
          totals[r][v] = fma(A::finish(sums[r][v]), scale, totals[r][v]);
        }
      }
      if constexpr (INTEGERS) {
        if (SPAN == WIDE_SPAN || !shifted) continue;
        UNROLL for (int r = 0; r < ROWS; r++) {
          UNROLL for (int v = 0; v < WIDTH; v++) {
            totals[r][v] = fma(factors->offsets[first + v], splat(left[r][b].sums[span]), totals[r][v]);
          }
        }
      }
    }
    codes[0] += LENGTH / CODE_BLOCK * BLOCK_BYTES, codes[1] += LENGTH / CODE_BLOCK * BLOCK_BYTES;
  }
  UNROLL for (int r = 0; r < ROWS; r++) { UNROLL for (int v = 0; v < WIDTH; v++) out[r][first + v] = totals[r][v]; }
  next = ahead;
}

template <int SPAN, typename Decoder, int ROWS = CODE_ROWS>
INLINE void multiply_pair(const Decoder& decoder, i64 rows, const CodePair& pair, const float* const* inputs,
                          PairSums* out, Ahead& ahead) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return multiply_pair<SPAN, Decoder, ROWS - 1>(decoder, rows, pair, inputs, out, ahead);
  }
  for (int first = 0; first < PAIR_VECTORS; first += tile_width(ROWS)) {
    multiply_codes<SPAN, ROWS, tile_width(ROWS)>(decoder, pair, first, inputs, out, ahead);
  }
}

}  // namespace regraft
