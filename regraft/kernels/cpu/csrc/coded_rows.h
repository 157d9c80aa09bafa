// Rows of the cache in int8: the codes, and then a bfloat16 scale for each group. See `Pages` in operations.py.
#pragma once

#include "quantized_inputs.h"
#include "team.h"

namespace regraft {

constexpr i64 ROW_GROUP = 32;

// The row is the key, and then as much of the value as fills `width`.
NOINLINE inline void write_coded_row(char* row, const float* key, const float* value, i64 key_dim, i64 width) {
  for (i64 first = 0; first < width; first += ROW_GROUP) {
    float x[ROW_GROUP] = {};
    i64 count = std::min(ROW_GROUP, width - first), keys = std::clamp<i64>(key_dim - first, 0, count);
    std::copy_n(key + first, keys, x);
    if (keys < count) std::copy_n(value + first + keys - key_dim, count - keys, x + keys);
    u16 stored = narrow<Dtype::bf16>(splat(largest_size<ROW_GROUP>(x) / 127))[0];
    store(row + round_up(width, 2) + 2 * (first / ROW_GROUP), stored);
    float scale = widen<Dtype::bf16>(stored), inverse = scale > 0x1p-100f ? 1 / scale : 0;
    for (i64 i = 0; i < count; i += LANES) {
      typedef int8_t bytes __attribute__((vector_size(LANES)));
      vec codes = min(max(load(x + i) * inverse, splat(-127)), splat(127)) + 0x1.8p23f;  // leaves them in the low bits
      store_first(row + first + i, __builtin_convertvector((ivec)codes, bytes), count - i);
    }
  }
}

INLINE vec load_codes(const char* codes) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(codes)));
#else
  return load_numbers<Number::i8>(codes, 0, 0);
#endif
}

INLINE void widen_coded_row(u16* target, const char* row, i64 width) {
  const u16* scales = reinterpret_cast<const u16*>(row + round_up(width, 2));
  i64 i = 0;
  for (; i + 2 * LANES <= width; i += 2 * LANES) {
    float scale = widen<Dtype::bf16>(scales[i / ROW_GROUP]);
    store_narrowed<Dtype::bf16>(target + i, load_codes(row + i) * scale, load_codes(row + i + LANES) * scale);
  }
  for (; i < width; i++)
    target[i] = narrow<Dtype::bf16>(splat(int8_t(row[i]) * widen<Dtype::bf16>(scales[i / ROW_GROUP])))[0];
}

}  // namespace regraft
