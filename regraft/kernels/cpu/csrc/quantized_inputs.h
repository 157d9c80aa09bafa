// The three arithmetics in which codes are multiplied, and the form in which each takes its inputs.
//
// A step multiplies a 32-bit lane of each column by one word of a row's inputs. A span is the 16, 32 or 64 codes whose
// sum gets one scale. Integer inputs are rounded in blocks of a span or of 32, so the sum of a span is exact.
#pragma once

#include "quantized_format.h"

namespace regraft {

typedef int16_t svec __attribute__((vector_size(4 * LANES)));
typedef u16 usvec __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool BYTE_DOTS = true;  // four products of bytes are added to 32 bits at once
#else
constexpr bool BYTE_DOTS = false;
#endif
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int SIGN_SHIFT = 128;  // is taken off each code, as those products take only signed bytes
#else
constexpr int SIGN_SHIFT = 0;
#endif
constexpr int WIDE_SPAN = 2 * CODE_BLOCK;

// Codes of 16 bits times inputs of 12: 32 * 2^15 * 2047 < 2^31. A quad's even codes come before its odd ones.
struct Shorts {
  using Input = int16_t;
  static constexpr int STEPS = 16;
  static constexpr float LARGEST_INPUT = 2047;

  static INLINE i32 start(i32 centre, i32 first_pairs, i32 second_pairs) {
    return -u32(centre) * (u32(first_pairs) + second_pairs);
  }
  static INLINE vec finish(ivec sums) { return __builtin_convertvector(sums, vec); }

  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
#if defined(__AVX512VNNI__)
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVXVNNI__)
    return (ivec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
#elif defined(__aarch64__)
    int16x8_t a = (int16x8_t)codes, b = (int16x8_t)inputs;
    return sums + (ivec)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#elif defined(__AVX512BW__)
    return sums + (ivec)_mm512_madd_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__) && REGRAFT_LANES == 8
    return sums + (ivec)_mm256_madd_epi16((__m256i)codes, (__m256i)inputs);
#else
    return sums + (codes << 16 >> 16) * (inputs << 16 >> 16) + (codes >> 16) * (inputs >> 16);
#endif
  }
};

// Unsigned bytes times signed bytes. Sums start at minus the codes' centre times the inputs, to take the centre away.
// Without dots a sum is two 16-bit halves, for the first and the second pair of each quad. Those hold a span whose
// length times the reach of its codes from the centre is at most 512: 512 / 2 * 127 < 2^15.
struct Bytes {
  using Input = int8_t;
  static constexpr int STEPS = 8;
  static constexpr float LARGEST_INPUT = 127;

  static INLINE i32 start(i32 centre, i32 first_pairs, i32 second_pairs) {
    if (BYTE_DOTS) return Shorts::start(centre - SIGN_SHIFT, first_pairs, second_pairs);
    return u16(-u32(centre) * first_pairs) | -u32(centre) * second_pairs << 16;
  }

  static INLINE vec finish(ivec sums) {
    return Shorts::finish(BYTE_DOTS ? sums : Shorts::add_products(ivec{}, sums, ivec{} + 0x10001));
  }

  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
#if defined(__AVX512VNNI__)
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVXVNNI__)
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
#elif defined(__ARM_FEATURE_MATMUL_INT8)
    return (ivec)vusdotq_s32((int32x4_t)sums, (uint8x16_t)codes, (int8x16_t)inputs);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)((uvec)codes ^ 0x80808080u), (int8x16_t)inputs);
#else
#if defined(__AVX512BW__)
    svec pairs = (svec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__) && REGRAFT_LANES == 8
    svec pairs = (svec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
    svec pairs = ((svec)codes & 255) * ((svec)inputs << 8 >> 8) + ((svec)codes >> 8) * ((svec)inputs >> 8);
#endif
    return (ivec)((usvec)sums + (usvec)pairs);
#endif
  }
};

// As for weights in bfloat16, which holds every float8: pairs of them where the level has such products.
struct Floats {
  static constexpr int STEPS = BF16_PRODUCTS ? 16 : 32;

  static INLINE vec finish(ivec sums) { return (vec)sums; }

  static INLINE ivec add_products(ivec sums, ivec codes, ivec inputs) {
    if (BF16_PRODUCTS) return (ivec)add_pair_products((vec)sums, (uvec)inputs, (uvec)codes);
    return (ivec)fma((vec)inputs, (vec)codes, (vec)sums);
  }
};

template <typename A, int SPAN>
struct InputBlock {
  static constexpr int LENGTH = std::max<int>(SPAN, CODE_BLOCK);
  i32 words[A::STEPS * LENGTH / CODE_BLOCK];
  i32 starts[LENGTH / SPAN];
  float sums[LENGTH / SPAN];  // of the rounded inputs
  float scale;                // from a span's integer sum to its value
};

template <int SPAN>
struct InputBlock<Floats, SPAN> {
  static constexpr int LENGTH = CODE_BLOCK;
  i32 words[Floats::STEPS];
};

// A lane of codes holds (value / unit + centre).
struct Lanes {
  i32 centre;
  float unit;
};

template <int SPAN>
INLINE void round_block(InputBlock<Floats, SPAN>& block, const float* x, Lanes) {
  narrow_row<LEFT<Dtype::bf16>>(reinterpret_cast<Left<Dtype::bf16>*>(block.words), x, CODE_BLOCK);
}

// NaN if any is, and else infinite if any is.
template <int COUNT>
INLINE float largest_size(const float* x) {
  ivec bits = {};
  UNROLL for (int i = 0; i < COUNT; i += LANES) {
    ivec own = load<ivec>(x + i) & 0x7fffffff;
    bits = own > bits ? own : bits;
  }
  return any(bits > 0x7f800000) ? NAN : max_lanes((vec)bits);
}

// Rounds 32 inputs times `factor`. `pairs` gets the sums of each half of them, as `start` takes them.
template <typename A>
INLINE void round_inputs(i32* words, i32 (&pairs)[2][2], const float* x, float factor) {
#if defined(__AVX2__)
  __m256i v[4];
  UNROLL for (int i = 0; i < 4; i++) v[i] = _mm256_cvtps_epi32(load<__m256>(x + 8 * i) * factor);
  __m256i eight = _mm256_hadd_epi32(_mm256_add_epi32(v[0], v[1]), _mm256_add_epi32(v[2], v[3]));
  store(pairs, _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1)));
  __m256i shorts[2] = {_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])};
  if constexpr (std::is_same_v<A, Shorts>) {
    __m256i parted = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
    UNROLL for (int i = 0; i < 2; i++) {
      store(words + 8 * i, _mm256_shuffle_epi8(_mm256_permute4x64_epi64(shorts[i], 0xd8), parted));
    }
  } else {
    __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(words, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts[0], shorts[1]), in_order));
  }
#else
  auto* inputs = reinterpret_cast<typename A::Input*>(words);
  UNROLL for (int k = 0; k < CODE_BLOCK; k++) {
    float shifted = x[k] * factor + 0x1.8p23f;  // which leaves the nearest integer in the lowest bits
    int place = std::is_same_v<A, Shorts> ? k - k % 4 + k % 2 * 2 + k % 4 / 2 : k;
    pairs[k / 16][k % 4 / 2] += inputs[place] = load<i32>(&shifted);
  }
#endif
}

// A block with an infinity or a NaN gets one as its scale, which reaches every output of its row.
template <typename A, int SPAN>
INLINE void round_block(InputBlock<A, SPAN>& block, const float* x, Lanes lanes) {
  constexpr int LENGTH = InputBlock<A, SPAN>::LENGTH, HALF = CODE_BLOCK / 2;
  float largest = largest_size<LENGTH>(x), factor = largest > 0x1p-100f ? A::LARGEST_INPUT / largest : 0;
  i32 pairs[LENGTH / CODE_BLOCK][2][2] = {};
  UNROLL for (int i = 0; i < LENGTH / CODE_BLOCK; i++) {
    round_inputs<A>(block.words + i * A::STEPS, pairs[i], x + i * CODE_BLOCK, factor);
  }
  float scale = largest * (1 / A::LARGEST_INPUT);
  block.scale = scale * lanes.unit;
  UNROLL for (int span = 0; span < LENGTH / SPAN; span++) {
    u32 first = 0, second = 0;
    UNROLL for (int i = span * SPAN / HALF; i < (span + 1) * SPAN / HALF; i++) {
      first += pairs[i / 2][i % 2][0], second += pairs[i / 2][i % 2][1];
    }
    block.starts[span] = A::start(lanes.centre, first, second);
    block.sums[span] = float(i32(first + second)) * scale;
  }
}

template <typename Block>
NOINLINE void round_row(Block* blocks, const float* x, i64 depth, const i32* order, Lanes lanes) {
  constexpr i64 LENGTH = Block::LENGTH;
  i64 first = 0;
  for (; !order && first + LENGTH <= depth; first += LENGTH) round_block(*blocks++, x + first, lanes);
  for (; first < depth; first += LENGTH) {
    float gathered[LENGTH];
    for (i64 k = first; k < first + LENGTH; k++) gathered[k - first] = k < depth ? x[order ? order[k] : k] : 0;
    round_block(*blocks++, gathered, lanes);
  }
}

}  // namespace regraft
