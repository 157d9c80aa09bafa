// Vectors of floats at the width of the level being compiled, and the stored number formats.
//
// Everything is written with compiler vector extensions, so every level runs the same source. The build turns
// floating-point contraction off: a fused multiply-add happens only where `fma` is written, which keeps results
// independent of how a loop was unrolled.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace regraft {

using i64 = int64_t;
using u16 = uint16_t;
using u32 = uint32_t;

constexpr int LANES = REGRAFT_LANES;
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool BF16_PRODUCTS = true;  // pairs of bfloat16 are multiplied without widening
#else
constexpr bool BF16_PRODUCTS = false;
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef u32 uvec __attribute__((vector_size(4 * LANES)));
typedef u16 hvec __attribute__((vector_size(2 * LANES)));

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// With memcpy instead, GCC holds a second copy of the value as an integer, and a full tile runs out of registers.
template <typename V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <typename V = vec>
INLINE V load(const void* address) {
  return static_cast<const Unaligned<V>*>(address)->value;
}

template <typename V>
INLINE void store(void* address, V v) {
  static_cast<Unaligned<V>*>(address)->value = v;
}

// The first `count` lanes; the others read as zero and are not written.
INLINE vec load_first(const float* address, i64 count) {
  if (count >= LANES) return load(address);
  vec v = {};
  std::memcpy(&v, address, count * sizeof(float));
  return v;
}

template <typename T, typename V>
INLINE void store_first(T* address, V v, i64 count) {
  if (count >= LANES) return store(address, v);
  std::memcpy(address, &v, count * sizeof(T));
}

INLINE vec splat(float x) { return x - vec{}; }

INLINE vec select(ivec mask, vec yes, vec no) { return mask ? yes : no; }

// Both give `b` if either is NaN.
INLINE vec max(vec a, vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return select(a > b, a, b);
#endif
}

INLINE vec min(vec a, vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return select(a < b, a, b);
#endif
}

INLINE vec abs(vec x) { return (vec)((uvec)x & 0x7fffffffu); }

INLINE vec with_sign_of(vec magnitude, vec sign) { return (vec)((uvec)magnitude | ((uvec)sign & 0x80000000u)); }

INLINE vec fma(vec a, vec b, vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// The compiler may not move loads across this, which it would do until it runs out of registers.
INLINE vec fma_in_order(vec a, vec b, vec c) {
#if defined(__AVX512F__)
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(c) : "v"(a), "v"(b) : "memory");
  return c;
#else
  return fma(a, b, c);
#endif
}

INLINE ivec lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<ivec>(numbers);
}

// A bit for each lane of a comparison's result.
INLINE u32 lane_bits(ivec mask) {
#if defined(__AVX512DQ__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE bool any(ivec mask) { return lane_bits(mask) != 0; }

// Combines the two halves of `v` until one lane is left. GCC would turn a loop over lanes into scalar operations.
template <typename V, typename Combine>
INLINE float fold_lanes(V v, Combine combine) {
  if constexpr (sizeof(V) == 16) {
    V pairs = combine(v, V{v[2], v[3], v[2], v[3]});
    return combine(pairs[0], pairs[1]);
  } else {
    typedef float Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    std::memcpy(halves, &v, sizeof(V));
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

INLINE float sum_lanes(vec v) {
  return fold_lanes(v, [](auto a, auto b) { return a + b; });
}

INLINE float max_lanes(vec v) {
  return fold_lanes(v, [](auto a, auto b) { return a > b ? a : b; });
}

// The values are those of `DTYPE_CODES` in encoding.py.
enum class Dtype : i64 { f32, bf16, f16 };

template <Dtype D>
using Stored = std::conditional_t<D == Dtype::f32, float, u16>;

// Calls `body` with the dtype as a compile-time constant.
template <typename Body>
INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::f32) body(std::integral_constant<Dtype, Dtype::f32>{});
  if (dtype == Dtype::bf16) body(std::integral_constant<Dtype, Dtype::bf16>{});
  if (dtype == Dtype::f16) body(std::integral_constant<Dtype, Dtype::f16>{});
}

// A 32-bit lane holds two bfloat16 values, the first in its low half.
INLINE vec first_of_pair(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec second_of_pair(uvec pairs) { return (vec)(pairs & 0xffff0000u); }

INLINE vec add_pair_products(vec sum, uvec a, uvec b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return (vec)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32((uint32x4_t)a),
                          vreinterpretq_bf16_u32((uint32x4_t)b));
#else
  return fma(first_of_pair(a), first_of_pair(b), fma(second_of_pair(a), second_of_pair(b), sum));
#endif
}

INLINE uvec zero_extend(hvec halves) {
#if defined(__AVX2__) && REGRAFT_LANES == 8
  return (uvec)_mm256_cvtepu16_epi32((__m128i)halves);  // GCC would take four instructions
#elif defined(__AVX512F__)
  return (uvec)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);  // GCC 12 warns about the plain form
#else
  return __builtin_convertvector(halves, uvec);
#endif
}

INLINE vec from_f16(hvec halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return (vec)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)halves));
#else
  uvec bits = __builtin_convertvector(halves, uvec), magnitude = (bits & 0x7fffu) << 13;
  vec value = select(magnitude >= 0x0f800000u, (vec)(magnitude | 0x7f800000u), (vec)magnitude * 0x1p112f);
  return with_sign_of(value, (vec)(bits << 16));
#endif
}

// Rounds to nearest, ties to even, as torch does.
template <Dtype D>
INLINE auto narrow(vec x) {
  uvec bits = (uvec)x;
  if constexpr (D == Dtype::f32) {
    return x;
  } else if constexpr (D == Dtype::bf16) {
    uvec rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return __builtin_convertvector(x == x ? rounded : uvec{} + 0x7fc0u, hvec);
  } else {
    vec magnitude = abs(x);
    uvec normal = ((uvec)magnitude - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    uvec subnormal = (uvec)(magnitude + 0.5f) - 0x3f000000u;  // 0.5 has the spacing of float16's subnormals
    uvec half = magnitude < 0x1p-14f ? subnormal : normal;
    half = magnitude >= 65520.0f ? uvec{} + 0x7c00u : half;
    half = x == x ? half : uvec{} + 0x7e00u;
    return __builtin_convertvector(half | ((bits >> 16) & 0x8000u), hvec);
  }
}

// For the factors of a product. Subnormals may become zero, as they do in the product itself.
template <Dtype D>
INLINE void store_narrowed(Stored<D>* target, vec first, vec second) {
#if defined(__AVX512BF16__)
  if constexpr (D == Dtype::bf16) return store(target, (uvec)_mm512_cvtne2ps_pbh(second, first));
#endif
  store(target, narrow<D>(first));
  store(target + LANES, narrow<D>(second));
}

template <Dtype D>
INLINE void narrow_row(Stored<D>* target, const float* source, i64 count) {
  i64 i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES)
    store_narrowed<D>(target + i, load(source + i), load(source + i + LANES));
  for (; i + LANES <= count; i += LANES) store(target + i, narrow<D>(load(source + i)));
  if (i < count) store_first(target + i, narrow<D>(load_first(source + i, count - i)), count - i);
}

template <Dtype D>
INLINE float widen(Stored<D> x) {
  if constexpr (D == Dtype::f32) {
    return x;
  } else if constexpr (D == Dtype::bf16) {
    u32 bits = u32{x} << 16;
    return load<float>(&bits);
  } else {
    return from_f16(hvec{} + x)[0];
  }
}

}  // namespace regraft
