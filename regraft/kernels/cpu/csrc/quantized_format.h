// How a quantised weight is stored. `Format` in format.py says what it means.
//
// A panel of 16 columns holds each of the format's parts in turn, as [length][16]: scales and the like, and then codes.
// Codes are in the 32-bit words that bits.py describes, but those that are floats are single bytes.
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

template <Number N>
INLINE vec load_float8(const char* address) {
  return from_f16(N == Number::e4m3 ? load_signed_bytes(address) << 7 & 0xbfff : load_signed_bytes(address) << 8);
}

// One vector of one line of a part, which is [lines][16].
template <Number N>
INLINE vec load_numbers(const char* part, i64 line, int vector, bool high_half = false) {
  i64 at = line * PANEL + vector * LANES;
  if constexpr (N == Number::f32) return load(part + 4 * at);
  if constexpr (N == Number::bf16) return first_of_pair(zero_extend(load<hvec>(part + 2 * at)));
  if constexpr (N == Number::f16) return from_f16(load<hvec>(part + 2 * at));
  if constexpr (N == Number::e4m3) return load_float8<N>(part + at) * E4M3_UNIT;
  if constexpr (N == Number::e5m2) return load_float8<N>(part + at);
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

// What turns the values of a group's codes into weights: scale * (value - zero) + offset.
struct Scaling {
  vec scale, zero, offset;
};

struct Format {
  i64 bits, group_size, super_size, padded_depth;
  Number code_type, scale_type, super_type;  // codes that are not floats are `i8`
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

  // Calls `each(scaling)` for each group of a panel in turn, with one vector of its columns.
  template <typename Each>
  INLINE void each_group(const char* panel, int vector, Each each) const {
    // Copies, since the compiler must assume that `each` writes over the fields.
    const i64 groups = u32(padded_depth) / u32(group_size),
              run = super_size ? u32(super_size) / u32(group_size) : groups;
    const bool multiplies = super_size && !super_divides, divides = super_divides, adds = has_offsets;
    const char *scale_part = panel + scales, *zero_part = zeros < 0 ? nullptr : panel + zeros;
    const char* offset_part = offsets < 0 ? scale_part : panel + offsets;
    auto load_super = [&](i64 part, i64 line) {
      if (part < 0) return vec{};
      return super_type == Number::f16 ? load_numbers<Number::f16>(panel + part, line, vector)
                                       : load_numbers<Number::f32>(panel + part, line, vector);
    };
    with_number(scale_type, [&](auto type) __attribute__((always_inline)) {
      for (i64 group = 0, line = 0; group < groups; line++) {
        const vec of_scales = load_super(super_scales, line), of_offsets = load_super(super_offsets, line);
        for (i64 end = group + run; group < end; group++) {
          Scaling s{load_numbers<type()>(scale_part, group, vector), {}, {}};
          if (zero_part) s.zero = load_numbers<type()>(zero_part, group, vector);
          if (adds) s.offset = load_numbers<type()>(offset_part, group, vector, true);
          if (multiplies) s.scale *= of_scales, s.offset *= of_offsets;
          if (divides) s.scale /= of_scales, s.offset /= adds ? of_offsets : splat(1);
          each(s);
        }
      }
    });
  }

  // The value of the code at depth `k` of one column.
  float value(const char* panel, i64 column, i64 k) const {
    if (code_type == Number::e4m3) return load_numbers<Number::e4m3>(panel + codes, k, column / LANES)[column % LANES];
    if (code_type == Number::e5m2) return load_numbers<Number::e5m2>(panel + codes, k, column / LANES)[column % LANES];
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
