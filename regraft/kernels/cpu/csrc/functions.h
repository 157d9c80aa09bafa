// Elementary functions on vectors. A lane's result depends on that lane alone, which torch's versions do not promise.
#pragma once

#include <cmath>
#include <iterator>

#include "simd.h"

namespace regraft {

template <typename... Rest>
INLINE vec polynomial(vec x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

// For x <= 88. Exactly 1 at 0 and exactly 0 below -88, so masked attention scores weigh nothing.
INLINE vec exp_without_overflow(vec x) {
  constexpr float ROUNDER = 12582912.0f + 127;  // 1.5 * 2^23 puts the biased exponent in the lowest bits
  x = max(splat(-88.0f), x);
  vec shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  vec series = polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.041668389f, 0.0083687100f, 0.0013814613f);
  return series * (vec)((uvec)shifted << 23);
}

constexpr float LOG2_E = 1.44269504f;

// x[i] = 2^x[i], for x <= 127. Exactly 1 at 0 and exactly 0 from -127 down. One vector's chain of operations is too
// long for the processor to overlap with the next's, so this takes several through each stage together.
// A result that is to be rounded to bfloat16 takes a shorter series, whose relative error is 1e-4.
template <Dtype RESULT = Dtype::f32, int N>
INLINE void exp2_together(vec (&x)[N]) {
  constexpr float ROUNDER = 12582912.0f + 127;
  constexpr float FULL[] = {0.00132647f, 0.009671534f, 0.05550734f, 0.24022242f, 0.693147f, 1.0f};
  constexpr float SHORT[] = {0.05500893f, 0.24221096f, 0.69328293f, 1.0f};
  constexpr int TERMS = RESULT == Dtype::bf16 ? std::size(SHORT) : std::size(FULL);
  const float* terms = RESULT == Dtype::bf16 ? SHORT : FULL;
  vec shifted[N], series[N];
  UNROLL for (int i = 0; i < N; i++) {
    x[i] = max(splat(-127.0f), x[i]);
    shifted[i] = x[i] + ROUNDER;
    x[i] -= shifted[i] - ROUNDER;
    series[i] = splat(terms[0]);
  }
  UNROLL for (int power = 1; power < TERMS; power++) {
    UNROLL for (int i = 0; i < N; i++) series[i] = fma(series[i], x[i], splat(terms[power]));
  }
  UNROLL for (int i = 0; i < N; i++) x[i] = series[i] * (vec)((uvec)shifted[i] << 23);
}

INLINE vec exp(vec x) { return select(x > 88.3f, splat(INFINITY), exp_without_overflow(min(splat(88.3f), x))); }

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exp(-x)); }

INLINE vec silu(vec x) { return x / (1.0f + exp(-x)); }

INLINE vec tanh(vec x) {
  vec near_zero = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  vec decay = exp_without_overflow(-2.0f * abs(x));
  return select(abs(x) < 0.3f, near_zero, with_sign_of((1.0f - decay) / (1.0f + decay), x));
}

// log(1 + u) = 2 atanh(u / (2 + u)), whose series converges fast for u = exp(-|x|).
INLINE vec softplus(vec x) {
  vec u = exp_without_overflow(-abs(x)), s = u / (2.0f + u);
  vec series = polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
  return fma(s, series, max(vec{}, x));
}

// Abramowitz and Stegun 7.1.26: the absolute error is under 1.5e-7.
INLINE vec erf(vec x) {
  vec t = 1.0f / fma(abs(x), splat(0.3275911f), splat(1.0f));
  vec tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return with_sign_of(abs(1.0f - tail * exp_without_overflow(-x * x)), x);
}

INLINE vec gelu(vec x) { return 0.5f * x * (1.0f + erf(x * 0.70710678f)); }

// (1 + tanh(y)) / 2 = sigmoid(2y)
INLINE vec gelu_tanh(vec x) { return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f))); }

template <typename Function>
INLINE vec lane_by_lane(vec x, Function function) {
  for (int i = 0; i < LANES; i++) x[i] = function(x[i]);
  return x;
}

}  // namespace regraft
