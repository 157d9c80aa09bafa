// The innermost product with a quantised weight, in integers.
//
// A panel of 16 columns is a series of groups, each [16 scales][16 zeros, if any][words][16] with the codes of one
// column in each 32-bit word. Inputs are rounded to integers in blocks of 32, each with a scale. A block's sum is
// exact, and the blocks are added in order of depth, so an output depends neither on other rows nor on the tile.
#pragma once

#include <cmath>

#include "tile.h"

namespace regraft {

using i32 = int32_t;
typedef int16_t svec __attribute__((vector_size(4 * LANES)));

constexpr i64 INPUT_BLOCK = 32;
constexpr i64 WORD_LINE = 4 * PANEL;  // the bytes of one word of each column

struct Format {
  i64 bits, group_size;
  Dtype scale_dtype;  // and that of the zeros
  i64 has_zeros;
  const i32* order;  // [groups][depth]: the input that each code multiplies, or null

  i64 scale_bytes() const { return PANEL * (scale_dtype == Dtype::f32 ? 4 : 2); }
  i64 header_bytes() const { return scale_bytes() * (1 + has_zeros); }
  i64 group_bytes() const { return header_bytes() + group_size * PANEL * bits / 8; }
  i64 panel_bytes(i64 depth) const { return ceil_div(depth, group_size) * group_bytes(); }

  INLINE vec load_scales(const char* line, int vector) const {
    if (scale_dtype == Dtype::f32) return load(line + 4 * LANES * vector);
    hvec halves = load<hvec>(line + 2 * LANES * vector);
    return scale_dtype == Dtype::bf16 ? first_of_pair(zero_extend(halves)) : from_f16(halves);
  }
};

template <typename Body>
INLINE void with_bits(i64 bits, Body body) {
  if (bits == 4) body(Constant<4>{});
  if (bits == 8) body(Constant<8>{});
}

// Each word of codes is split into its even and its odd codes, and each half meets one word of inputs.
template <int BITS>
struct Arithmetic;

// Signed codes in the high bytes of 16-bit lanes, times inputs of 12 bits: 32 * 2^15 * 2047 < 2^31. Bytes times bytes
// would be no faster without VNNI, since their 16-bit sums saturate.
template <>
struct Arithmetic<8> {
  using Input = int16_t;
  static constexpr float LARGEST_INPUT = 2047, UNIT = 256;

  static INLINE ivec half(ivec words, int odd) { return odd ? words & i32(0xff00ff00) : (ivec)((svec)words << 8); }
  static INLINE i32 start(i32) { return 0; }
  static INLINE ivec finish(ivec sums) { return sums; }

  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
#if defined(__AVX512VNNI__)
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVX512BW__)
    return sums + (ivec)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__) && REGRAFT_LANES == 8
    return sums + (ivec)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs);
#else
    return sums + (codes << 16 >> 16) * (inputs << 16 >> 16) + (codes >> 16) * (inputs >> 16);
#endif
  }
};

// Codes plus 8 as unsigned bytes, times signed bytes. Sums start at -8 times the sum of the inputs, to take the 8 away.
// Without VNNI each is kept as two 16-bit halves, which end within 32 * 8 * 127 < 2^15.
template <>
struct Arithmetic<4> {
  using Input = int8_t;
  static constexpr float LARGEST_INPUT = 127, UNIT = 1;

  static INLINE ivec half(ivec words, int odd) { return (odd ? words >> 4 : words) & 0x0f0f0f0f; }

#if defined(__AVX512VNNI__)
  static INLINE i32 start(i32 input_sum) { return -8 * input_sum; }
  static INLINE ivec finish(ivec sums) { return sums; }
  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
  }
#else
  typedef u16 wrapping __attribute__((vector_size(4 * LANES)));

  static INLINE i32 start(i32 input_sum) { return u16(-8 * input_sum); }
  static INLINE ivec finish(ivec sums) { return Arithmetic<8>::add_products(ivec{}, sums, ivec{} + 0x10001); }
  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
#if defined(__AVX512BW__)
    svec pairs = (svec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__) && REGRAFT_LANES == 8
    svec pairs = (svec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
    svec pairs = ((svec)codes & 15) * ((svec)inputs << 8 >> 8) + ((svec)codes >> 8) * ((svec)inputs >> 8);
#endif
    return (ivec)((wrapping)sums + (wrapping)pairs);
  }
#endif
};

template <int BITS>
struct InputBlock {
  i32 words[BITS][2];  // for each word of codes, its even and its odd inputs
  i32 start;
  float scale, sum;  // both in the units of the integer sums
};

// A block with an infinity or a NaN gets one as its scale, which reaches every output of its row.
template <int BITS>
INLINE void round_block(InputBlock<BITS>& block, const float* x) {
  using A = Arithmetic<BITS>;
  i32 largest_bits = 0, sum = 0;
#if defined(__AVX2__)
  auto fold = [](__m256i v, auto combine) {
    __m128i x = combine(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    x = combine(x, _mm_shuffle_epi32(x, 0x4e));
    return _mm_cvtsi128_si32(combine(x, _mm_shuffle_epi32(x, 0xb1)));
  };
  __m256i v[4];
  UNROLL for (int i = 0; i < 4; i++) v[i] = load<__m256i>(x + 8 * i) & _mm256_set1_epi32(0x7fffffff);
  largest_bits = fold(_mm256_max_epi32(_mm256_max_epi32(v[0], v[1]), _mm256_max_epi32(v[2], v[3])),
                      [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); });
#else
  for (int k = 0; k < INPUT_BLOCK; k++) largest_bits = std::max(largest_bits, load<i32>(x + k) & 0x7fffffff);
#endif
  float largest = load<float>(&largest_bits), factor = largest > 0x1p-100f ? A::LARGEST_INPUT / largest : 0;
#if defined(__AVX2__)
  UNROLL for (int i = 0; i < 4; i++) v[i] = _mm256_cvtps_epi32(load<__m256>(x + 8 * i) * factor);
  sum = fold(_mm256_add_epi32(_mm256_add_epi32(v[0], v[1]), _mm256_add_epi32(v[2], v[3])),
             [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
  __m256i pairs[2] = {_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])};
  if constexpr (BITS == 8) {
    __m256i parted = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
    UNROLL for (int i = 0; i < 2; i++) {
      store(block.words[4 * i], _mm256_shuffle_epi8(_mm256_permute4x64_epi64(pairs[i], 0xd8), parted));
    }
  } else {
    __m256i parted = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
    __m256i bytes = _mm256_packs_epi16(pairs[0], pairs[1]), in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(block.words, _mm256_shuffle_epi8(_mm256_permutevar8x32_epi32(bytes, in_order), parted));
  }
#else
  constexpr int PER_WORD = 32 / BITS;
  auto* inputs = reinterpret_cast<typename A::Input*>(block.words);
  UNROLL for (int k = 0; k < INPUT_BLOCK; k++) {
    float shifted = x[k] * factor + 0x1.8p23f;  // which leaves the nearest integer in the lowest bits
    sum += inputs[k - k % PER_WORD + k % 2 * PER_WORD / 2 + k % PER_WORD / 2] = load<i32>(&shifted);
  }
#endif
  block.start = A::start(int16_t(sum));
  block.scale = largest * (1 / (A::LARGEST_INPUT * A::UNIT));
  block.sum = float(sum) * A::UNIT;
}

template <int BITS>
NOINLINE void round_row(InputBlock<BITS>* blocks, const float* x, i64 depth, const i32* order) {
  for (i64 first = 0; first < depth; first += INPUT_BLOCK) {
    const float* source = x + first;
    float gathered[INPUT_BLOCK];
    if (order || first + INPUT_BLOCK > depth) {
      for (i64 k = first; k < first + INPUT_BLOCK; k++) gathered[k - first] = k < depth ? x[order ? order[k] : k] : 0;
      source = gathered;
    }
    round_block(*blocks++, source);
  }
}

constexpr int INTEGER_SUMS = LANES == 16 ? 16 : 8;  // in registers
constexpr int INTEGER_ROWS = std::min(8, INTEGER_SUMS / PANEL_VECTORS);

// Evenly spaced panels, and where their outputs go.
struct CodeStrip {
  const char* first;
  i64 panel_step, column, column_step;
  // Memory that is needed next is fetched meanwhile, spaced like the panels: `ahead_step` bytes for each block.
  const char* ahead;
  i64 ahead_step;
};

// Compilers would rather add integers in a tree, for which there are too few registers.
INLINE void keep_in_register([[maybe_unused]] ivec& v) {
#if defined(__AVX2__) && (REGRAFT_LANES == 8 || defined(__AVX512F__))
  asm volatile("" : "+v"(v));
#endif
}

template <int BITS, int ROWS, int PANELS>
NOINLINE void multiply_codes(const Format format, i64 blocks, const float* const* inputs, const CodeStrip strip,
                             float* const* out) {
  using A = Arithmetic<BITS>;
  constexpr int WIDTH = PANELS * PANEL_VECTORS;
  auto place = [&](const char* line, int v) { return line + v / PANEL_VECTORS * strip.panel_step; };
  const InputBlock<BITS>* left[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) left[r] = reinterpret_cast<const InputBlock<BITS>*>(inputs[r]);
  vec totals[ROWS][WIDTH] = {};
  const char *codes = strip.first, *header = nullptr, *ahead = strip.ahead;
  for (i64 b = 0, group_end = 0; b < blocks; b++, codes += BITS * WORD_LINE, ahead += strip.ahead_step) {
    if (b == group_end) header = codes, codes += format.header_bytes(), group_end += format.group_size / INPUT_BLOCK;
    UNROLL for (int p = 0; p < PANELS; p++) {
      const i64 bytes = ROWS == 1 ? (BITS + 1) * WORD_LINE : strip.ahead_step;  // one row has no time for a loop
      for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + p * strip.panel_step + at, 0, 2);
    }
    ivec sums[ROWS][WIDTH];
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = ivec{} + (BITS == 4 ? left[r][b].start : 0);
    }
    UNROLL for (int step = 0; step < 2 * BITS; step++) {
      UNROLL for (int p = 0; p < PANELS; p++) {
        ivec halves[PANEL_VECTORS];
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
          halves[v] =
              A::half(load<ivec>(codes + p * strip.panel_step + step / 2 * WORD_LINE + 4 * LANES * v), step % 2);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
          ivec x = ivec{} + left[r][b].words[step / 2][step % 2];
          UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            ivec sum = A::add_products(sums[r][p * PANEL_VECTORS + v], halves[v], x);
            keep_in_register(sum);
            sums[r][p * PANEL_VECTORS + v] = sum;
          }
        }
      }
    }
    UNROLL for (int v = 0; v < WIDTH; v++) {
      vec scales = format.load_scales(place(header, v), v % PANEL_VECTORS), exact[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++) exact[r] = __builtin_convertvector(A::finish(sums[r][v]), vec);
      if (format.has_zeros) {
        vec zeros = format.load_scales(place(header + format.scale_bytes(), v), v % PANEL_VECTORS);
        UNROLL for (int r = 0; r < ROWS; r++) exact[r] = fma(-zeros, splat(left[r][b].sum), exact[r]);
      }
      UNROLL for (int r = 0; r < ROWS; r++) totals[r][v] = fma(exact[r], scales * left[r][b].scale, totals[r][v]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < WIDTH; v++) {
      store(out[r] + strip.column + v / PANEL_VECTORS * strip.column_step + v % PANEL_VECTORS * LANES, totals[r][v]);
    }
  }
}

}  // namespace regraft
