// Decoders turn a block of stored codes into the lanes of an arithmetic.
//
// `lanes(block, step, vector)` gives one step for one vector of a panel's columns, from the block's `LINES` lines.
#pragma once

#include "quantized_inputs.h"

namespace regraft {

INLINE uvec load_words(const char* block, int line, int vector) {
  return load<uvec>(block + line * WORD_LINE + 4 * LANES * vector);
}

// The bits that one plane gives to the four codes of a quad, in their places.
template <int WIDTH, int FIRST>
INLINE uvec plane_of_quad(const char* block, int quad, int vector) {
  uvec words = load_words(block, FIRST + quad * WIDTH / 8, vector);
  int shift = quad * WIDTH % 8 - FIRST;
  return (shift >= 0 ? words >> shift : words << -shift) & (((1u << WIDTH) - 1) << FIRST) * 0x01010101u;
}

template <int BITS>
struct Integers {
  using Arithmetic = Bytes;
  static constexpr int LINES = BITS, LOW = BITS < 4 ? 2 : BITS < 8 ? 4 : 8;

  INLINE ivec lanes(const char* block, int step, int vector) const {
    uvec codes = plane_of_quad<LOW, 0>(block, step, vector);
    if constexpr (BITS > LOW) codes |= plane_of_quad<BITS - LOW, LOW>(block, step, vector);
    return (ivec)codes;
  }
};

// A panel's codes in the layout of `Integers<8>`.
template <typename Decoder>
const char* as_bytes(const char* codes, i64 blocks, char* room) {
  if (Decoder::LINES == 8) return codes;
  for (char* line = room; blocks--; codes += Decoder::LINES * WORD_LINE) {
    UNROLL for (int step = 0; step < 8; step++, line += WORD_LINE) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(line + 4 * LANES * v, Decoder{}.lanes(codes, step, v));
    }
  }
  return room;
}

struct WidenedBytes {
  using Arithmetic = Shorts;
  static constexpr int LINES = 8;

  INLINE ivec lanes(const char* block, int step, int vector) const {
    usvec words = (usvec)load_words(block, step / 2, vector);
    return (ivec)(step % 2 ? words >> 8 : words & 255);
  }
};

// A vector that repeats `entry(0)` to `entry(15)`.
template <typename T, typename Entry>
INLINE uvec repeated_table(Entry entry) {
  T entries[4 * LANES / sizeof(T)];
  for (size_t i = 0; i < sizeof(entries) / sizeof(T); i++) entries[i] = entry(i % 16);
  return load<uvec>(entries);
}

INLINE uvec look_up_bytes(uvec table, uvec codes) {
#if defined(__AVX512BW__)
  return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__) && REGRAFT_LANES == 8
  return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
  return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  u8 entries[4 * LANES], found[4 * LANES];
  store(entries, table), store(found, codes);
  for (u8& code : found) code = entries[code];
  return load<uvec>(found);
#endif
}

struct ByteTable {
  using Arithmetic = Bytes;
  static constexpr int LINES = 4;
  uvec table;

  explicit ByteTable(const Format& format)
      : table(repeated_table<u8>([&](int i) { return format.table_integers[i] + format.table_reach; })) {}

  INLINE ivec lanes(const char* block, int step, int vector) const {
    return (ivec)look_up_bytes(table, plane_of_quad<4, 0>(block, step, vector));
  }
};

struct ShortTable {
  using Arithmetic = Shorts;
  static constexpr int LINES = 4;
#if defined(__AVX512BW__)
  uvec table;

  explicit ShortTable(const Format& format)
      : table(repeated_table<u16>([&](int i) { return format.table_integers[i]; })) {}

  INLINE ivec lanes(const char* block, int step, int vector) const {
    uvec codes = load_words(block, step / 4, vector) >> (step % 2 * 8 + step / 2 % 2 * 4);
    return (ivec)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)table);  // a fifth bit finds the same entry
  }
#else
  uvec low, high;

  explicit ShortTable(const Format& format)
      : low(repeated_table<u8>([&](int i) { return format.table_integers[i]; })),
        high(repeated_table<u8>([&](int i) { return format.table_integers[i] >> 8; })) {}

  INLINE ivec lanes(const char* block, int step, int vector) const {
    uvec codes = plane_of_quad<4, 0>(block, step / 2, vector);
    usvec lows = (usvec)look_up_bytes(low, codes), highs = (usvec)look_up_bytes(high, codes);
    return (ivec)(step % 2 ? lows >> 8 | (highs & 0xff00) : (lows & 255) | highs << 8);
  }
#endif
};

template <Number N>
struct Float8 {
  using Arithmetic = Floats;
  static constexpr int LINES = 8;

  static INLINE vec at_depth(const char* block, int k, int vector) {
    hvec pairs = load<hvec>(block + 2 * (k / 2 * PANEL + vector * LANES));
    return from_float8<N>(k % 2 ? pairs : pairs << 8);
  }

  INLINE ivec lanes(const char* block, int step, int vector) const {
    if constexpr (!BF16_PRODUCTS) return (ivec)at_depth(block, step, vector);
#if defined(__AVX512BF16__)
    if constexpr (N == Number::e4m3) {
      // A normal number lacks only the top of its exponent. The eight others need other bits flipped, from a table.
      const usvec flips = {0, 0x3710, 0x37a0, 0x37f0, 0x3840, 0x3870, 0x3820, 0x3810}, top = usvec{} + 0x3800;
      __m512i codes = _mm512_cvtepi8_epi16(load<__m256i>(block + 2 * step * PANEL));
      __mmask32 small = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
      usvec rest = (usvec)_mm512_mask_permutexvar_epi16((__m512i)top, small, codes, (__m512i)flips);
      return (ivec)((uvec)((usvec)codes << 4) & 0x87f087f0) ^ (ivec)rest;
    }
#endif
    return (ivec)((uvec)at_depth(block, 2 * step, vector) >> 16 | (uvec)at_depth(block, 2 * step + 1, vector));
  }
};

// Calls `body(decoder, span, lanes)`, with the span as a constant. Bytes are twice as fast as shorts, if they can be
// had.
template <typename Body>
INLINE void with_decoder(const Format& format, Body body) {
  constexpr Constant<CODE_BLOCK> whole;
  constexpr Constant<CODE_BLOCK / 2> half;
  if (format.code_type == Number::e4m3) return body(Float8<Number::e4m3>{}, whole, Lanes{0, E4M3_UNIT});
  if (format.code_type == Number::e5m2) return body(Float8<Number::e5m2>{}, whole, Lanes{0, 1});
  if (i32 reach = format.table_reach) {
    auto with = [&](auto table, i32 centre) {
      Lanes lanes{centre, float(format.table_unit)};
      format.group_size % CODE_BLOCK ? body(table, half, lanes) : body(table, whole, lanes);
    };
    return reach <= (BYTE_DOTS ? 127 : 16) ? with(ByteTable(format), reach) : with(ShortTable(format), 0);
  }
  Lanes integers{1 << (format.bits - 1), 1};
  if (format.coarse_inputs && format.group_size % WIDE_SPAN == 0 && !format.is_shifted()) {
    constexpr Constant<WIDE_SPAN> wide;
    if (format.bits == 4) return body(Integers<4>{}, wide, integers);
    if constexpr (BYTE_DOTS) {
      if (format.bits == 5) return body(Integers<5>{}, wide, integers);
      if (format.bits == 6) return body(Integers<6>{}, wide, integers);
      if (format.bits == 8) return body(Integers<8>{}, wide, integers);
    } else if (format.bits == 8) {
      return body(WidenedBytes{}, wide, integers);
    }
  }
  if (format.bits == 2) return body(Integers<2>{}, half, integers);
  if (format.bits == 3) return body(Integers<3>{}, half, integers);
  if (format.bits == 4) return body(Integers<4>{}, whole, integers);
  if (format.bits == 5) return body(Integers<5>{}, whole, integers);
  if (format.bits == 6) return body(Integers<6>{}, half, integers);
  if constexpr (BYTE_DOTS) {
    if (format.coarse_inputs) return body(Integers<8>{}, whole, integers);
  }
  body(WidenedBytes{}, whole, integers);
}

}  // namespace regraft
