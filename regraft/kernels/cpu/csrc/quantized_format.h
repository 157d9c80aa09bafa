// How a quantised weight is stored. `Format` in format.py says what it means.
//
// A panel of 16 columns holds each of the format's parts in turn, as [length][16]: scales and the like, and then codes.
// Codes are in the 32-bit words that bits.py describes, but those that are floats are in pairs of bytes.
#pragma once

#include <cmath>

#include "gate.h"
#include "tile.h"

namespace regraft {

using i32 = int32_t;
using u8 = uint8_t;

constexpr i64 CODE_BLOCK = 32;        // codes of one column that are packed together
constexpr i64 WORD_LINE = 4 * PANEL;  // the bytes of one word of each column

// In the order of `_NUMBERS` in panels.py. `halves` has a scale in its low four bits, and an offset in the others.
enum class Number : i64 { f32, bf16, f16, e4m3, e5m2, e8m0, i8, halves };

INLINE hvec load_signed_bytes(const char* address) {
#if defined(__AVX512F__)
  return (hvec)_mm256_cvtepi8_epi16(load<__m128i>(address));
#elif defined(__AVX2__)
  return (hvec)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(address)));
#else
  typedef int8_t bytes __attribute__((vector_size(LANES)));
  return __builtin_convertvector(load<bytes>(address), hvec);
#endif
}

// An e4m3 comes out divided by this. Its one NaN does not come out as such, so floats.py refuses it.
constexpr float E4M3_UNIT = 256;

// From the high byte of each lane.
template <Number N>
INLINE vec from_float8(hvec lanes) {
  typedef int16_t signed_lanes __attribute__((vector_size(2 * LANES)));
  return from_f16(N == Number::e4m3 ? (hvec)((signed_lanes)lanes >> 1) & 0xbf80 : lanes & 0xff00);
}

// One vector of one line of a part, which is [lines][16].
template <Number N>
INLINE vec load_numbers(const char* part, i64 line, int vector, bool high_half = false) {
  i64 at = line * PANEL + vector * LANES;
  if constexpr (N == Number::f32) return load(part + 4 * at);
  if constexpr (N == Number::bf16) return first_of_pair(zero_extend(load<hvec>(part + 2 * at)));
  if constexpr (N == Number::f16) return from_f16(load<hvec>(part + 2 * at));
  if constexpr (N == Number::e4m3) return from_float8<N>(load_signed_bytes(part + at) << 8) * E4M3_UNIT;
  if constexpr (N == Number::e5m2) return from_float8<N>(load_signed_bytes(part + at) << 8);
  ivec bytes = (ivec)zero_extend(load_signed_bytes(part + at));
  if constexpr (N == Number::i8) return __builtin_convertvector(bytes << 16 >> 16, vec);
  if constexpr (N == Number::halves) return __builtin_convertvector((high_half ? bytes >> 4 : bytes) & 15, vec);
  bytes &= 255;
  return (vec)(bytes << 23 | (((bytes == 0) | (bytes == 255)) & 1 << 22));  // those are 2^-127 and NaN
}

template <int N = 0, typename Body>
INLINE void with_number(Number number, Body body) {
  if (number == Number(N)) return body(std::integral_constant<Number, Number(N)>{});
  if constexpr (N < int(Number::halves)) with_number<N + 1>(number, body);
}

NOINLINE inline float load_number(Number type, const char* part, i64 line, i64 column, bool high_half = false) {
  vec numbers;
  with_number(type, [&](auto known) { numbers = load_numbers<known()>(part, line, column / LANES, high_half); });
  return numbers[column % LANES];
}

struct Format {
  i64 bits, group_size, groups, groups_per_super;  // the last two of one column. With no second level they are equal.
  Number code_type, scale_type, super_type;        // codes that are not floats are `i8`
  i64 has_offsets, super_divides, coarse_inputs;
  i64 scales, zeros, offsets, super_scales, super_offsets, codes;  // where each begins in a panel, or -1
  i64 panel_bytes;
  i64 table_reach;  // the greatest size of `table_integers`, or 0 if there is no table
  float table[16];
  int16_t table_integers[16];  // exact if they fit a byte
  double table_unit;           // the value of the integer 1
  const i32* order;            // [groups][depth]: the input that each code multiplies, or null
  Gate gate;                   // if its `weight_columns` are not 0

  bool is_shifted() const { return zeros >= 0 || has_offsets; }

  // The scale or the offset of one group of one column.
  float factor(const char* panel, i64 group, i64 column, bool offset) const {
    float own = load_number(scale_type, panel + (offset && offsets >= 0 ? offsets : scales), group, column, offset);
    if (super_scales < 0) return own;
    const char* part = panel + (offset ? super_offsets : super_scales);
    float upper = load_number(super_type, part, group / groups_per_super, column);
    return super_divides ? own / upper : own * upper;
  }

  // The value of the code at depth `k` of one column.
  float value(const char* panel, i64 column, i64 k) const {
    if (code_type != Number::i8) {
      return load_number(code_type, panel + codes, k / 2 * 2 + column / 8, column % 8 * 2 + k % 2);
    }
    const u8* block =
        reinterpret_cast<const u8*>(panel) + codes + k / CODE_BLOCK * bits * WORD_LINE + 4 * column + k % 4;
    int code = 0, quad = k % CODE_BLOCK / 4;
    UNROLL for (int width : {8, 4, 2, 1}) {
      int first = bits & -2 * width, bit = quad * width;
      if (bits & width) code |= (block[(first + bit / 8) * WORD_LINE] >> bit % 8 & ((1 << width) - 1)) << first;
    }
    return table_reach ? table[code] : code - (has_offsets ? 0 : 1 << (bits - 1));
  }
};

}  // namespace regraft
