// The innermost matrix product, shared by linears, experts and both products of attention.
//
// The right-hand side is stored in panels of 16 columns: [depth / 2][16][2] for bfloat16, [depth][16] otherwise. Each
// output is one running sum in order of depth, whatever tile it falls in, so it does not depend on the other rows.
#pragma once

#include "simd.h"

namespace regraft {

constexpr i64 PANEL = 16;
constexpr int PANEL_VECTORS = PANEL / LANES;
constexpr i64 STRIP = 4;  // panels per call of `multiply_strip`

#if defined(__aarch64__) || REGRAFT_LANES == 16
constexpr int SUM_REGISTERS = 24;
#else
constexpr int SUM_REGISTERS = 12;
#endif
constexpr int TILE_ROWS = std::min(6, SUM_REGISTERS / PANEL_VECTORS);

// Whether few rows read a weight as several long streams.
constexpr bool LONG_STREAMS = LANES >= 8;

constexpr int fitting_panels(i64 rows) { return std::min(SUM_REGISTERS / (rows * PANEL_VECTORS), STRIP); }

// The format of the left-hand side, given that of the panels.
template <Dtype D>
constexpr Dtype LEFT = BF16_PRODUCTS && D == Dtype::bf16 ? Dtype::bf16 : Dtype::f32;
template <Dtype D>
using Left = Stored<LEFT<D>>;

template <Dtype D>
constexpr i64 panel_offset(i64 depth, i64 column) {
  return D == Dtype::bf16 ? (depth / 2 * PANEL + column) * 2 + depth % 2 : depth * PANEL + column;
}

// Copies a row of the left-hand side, with a zero after an odd count.
template <Dtype D>
INLINE void stage_left(Left<D>* target, const float* source, i64 count) {
  narrow_row<LEFT<D>>(target, source, count);
  if (count % 2) target[count] = 0;
}

template <Dtype D>
INLINE vec load_columns(const Stored<D>* pair, int which, int vector) {
  if constexpr (D == Dtype::bf16) {
    uvec both = load<uvec>(pair + 2 * LANES * vector);
    return which ? second_of_pair(both) : first_of_pair(both);
  } else if constexpr (D == Dtype::f16) {
    return from_f16(load<hvec>(pair + which * PANEL + LANES * vector));
  } else {
    return load(pair + which * PANEL + LANES * vector);
  }
}

// Adds two steps of depth, from `left` on and from right[panel] + offset on.
#if defined(__AVX2__) && REGRAFT_LANES == 8
// A full tile needs all 16 registers: 12 sums, one panel's columns, a factor and bfloat16's mask. Compilers keep loaded
// values for reuse and spill sums instead, which costs a third of the speed. The empty statements make them forget.
template <Dtype D, int ROWS, int WIDTH, int PANELS>
INLINE void add_two_steps(vec (&sums)[ROWS][WIDTH], const float* left, i64 stride, const Stored<D>* (&right)[PANELS],
                          i64 offset) {
  const float* lower = left + 3 * stride;  // two bases and one stride address six rows
  asm("" : "+r"(left));
  if constexpr (ROWS > 3) asm("" : "+r"(lower));
  UNROLL for (int which = 0; which < 2; which++) {
    UNROLL for (int p = 0; p < PANELS; p++) {
      vec low = load_columns<D>(right[p] + offset, which, 0), high = load_columns<D>(right[p] + offset, which, 1);
      asm volatile("" : "+x"(low), "+x"(high));
      UNROLL for (int r = 0; r < ROWS; r++) {
        vec first = sums[r][2 * p], second = sums[r][2 * p + 1];  // as operands, elements would pin the array to memory
        asm volatile("vbroadcastss %4, %%ymm15; vfmadd231ps %%ymm15, %2, %0; vfmadd231ps %%ymm15, %3, %1"
                     : "+x"(first), "+x"(second)
                     : "x"(low), "x"(high), "m"((r < 3 ? left : lower)[r % 3 * stride + which])
                     : "xmm15");
        sums[r][2 * p] = first, sums[r][2 * p + 1] = second;
      }
      asm volatile("" ::: "memory");
    }
  }
}
#else
template <Dtype D, int ROWS, int WIDTH, int PANELS>
INLINE void add_two_steps(vec (&sums)[ROWS][WIDTH], const Left<D>* left, i64 stride, const Stored<D>* (&right)[PANELS],
                          i64 offset) {
  if constexpr (LEFT<D> == Dtype::bf16) {
    uvec columns[WIDTH];
    UNROLL for (int v = 0; v < WIDTH; v++) {
      columns[v] = load<uvec>(right[v / PANEL_VECTORS] + offset + v % PANEL_VECTORS * 2 * LANES);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      uvec x = uvec{} + load<u32>(left + r * stride);
      UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = add_pair_products(sums[r][v], x, columns[v]);
    }
  } else {
    UNROLL for (int which = 0; which < 2; which++) {
      vec columns[WIDTH];
      UNROLL for (int v = 0; v < WIDTH; v++) {
        columns[v] = load_columns<D>(right[v / PANEL_VECTORS] + offset, which, v % PANEL_VECTORS);
      }
      UNROLL for (int r = 0; r < ROWS; r++) {
        vec x = splat(left[r * stride + which]);
        UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = fma(x, columns[v], sums[r][v]);
      }
    }
  }
}
#endif

constexpr int LONG_STEP = 8;

// Whether a tile goes LONG_STEP steps at a time. In a plain loop, a tile that fills AVX-512's registers spills sums and
// spends half of its instructions on other things than products.
template <int ROWS, int PANELS>
constexpr bool TAKES_LONG_STEPS = LANES == 16 && !BF16_PRODUCTS && ROWS >= 4 && PANELS == 4;

// Gives the same sums as `add_two_steps`, and advances the pointers. The empty statements keep each in a register.
template <Dtype D, int ROWS, int PANELS>
INLINE void add_long_step(vec (&sums)[ROWS][PANELS], const float* (&left)[ROWS], const Stored<D>* (&right)[PANELS]) {
  UNROLL for (int k = 0; k < LONG_STEP; k++) {
    vec columns[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) columns[p] = load_columns<D>(right[p] + k / 2 * 2 * PANEL, k % 2, 0);
    UNROLL for (int r = 0; r < ROWS; r++) {
      vec x = splat(left[r][k]);
      if (k % 2 && r < PANELS) __builtin_prefetch(right[r] + (k - 1 + LONG_STEP) * PANEL);
      UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] = fma_in_order(x, columns[p], sums[r][p]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) asm("" : "=r"(left[r]) : "0"(left[r] + LONG_STEP));
  UNROLL for (int p = 0; p < PANELS; p++) asm("" : "=r"(right[p]) : "0"(right[p] + LONG_STEP * PANEL));
}

template <Dtype D>
constexpr i64 TWO_STEPS_BYTES = 2 * PANEL * sizeof(Stored<D>);

// Fetches as much as two steps of one panel take.
template <Dtype D>
INLINE void fetch_two_steps(const char* address) {
  __builtin_prefetch(address, 0, 2);
  if constexpr (D == Dtype::f32) __builtin_prefetch(address + 64, 0, 2);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `tile(rows, panels, first_panel)`, the first two as constants, until up to TILE_ROWS rows have met all panels.
template <int ROWS = TILE_ROWS, typename Tile>
INLINE void cover_with_tiles(i64 rows, i64 panels, Tile tile) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return cover_with_tiles<ROWS - 1>(rows, panels, tile);
  }
  constexpr int FITTING = fitting_panels(ROWS);
  i64 p = 0;
  if constexpr (FITTING >= 4) {
    for (; p + 4 <= panels; p += 4) tile(Constant<ROWS>{}, Constant<4>{}, p);
  }
  if constexpr (FITTING >= 3 && LONG_STREAMS) {
    for (; p + 3 <= panels && p + 4 != panels; p += 3) tile(Constant<ROWS>{}, Constant<3>{}, p);
  }
  if constexpr (FITTING >= 2) {
    for (; p + 2 <= panels; p += 2) tile(Constant<ROWS>{}, Constant<2>{}, p);
  }
  for (; p < panels; p++) tile(Constant<ROWS>{}, Constant<1>{}, p);
}

// Up to STRIP evenly spaced panels of a weight.
template <Dtype D>
struct Strip {
  const Stored<D>* first;
  i64 panels, panel_step, depth;  // the depth is even
  i64 column_step;                // from one panel's outputs to the next's
  // Memory that is needed next is fetched meanwhile, spaced like the panels: `ahead_step` bytes for two steps of depth.
  const Stored<D>* ahead;
  i64 ahead_step;
};

template <Dtype D, int ROWS, int PANELS>
NOINLINE void multiply_tile(const Left<D>* left, i64 stride, const Strip<D>& strip, i64 first_panel, float* const* out,
                            i64 column, bool resume) {
  constexpr int WIDTH = PANELS * PANEL_VECTORS;
  const i64 depth = strip.depth, column_step = strip.column_step, ahead_step = strip.ahead_step;
  auto place = [=](int v) {
    return column + (first_panel + v / PANEL_VECTORS) * column_step + v % PANEL_VECTORS * LANES;
  };
  vec sums[ROWS][WIDTH];
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = resume ? load(out[r] + place(v)) : vec{};
    if constexpr (BF16_PRODUCTS) {
      UNROLL for (int v = 0; v < WIDTH; v++) __builtin_prefetch(out[r] + place(v), 0, 2);
    }
  }
  const Stored<D>* right[PANELS];
  const char* ahead[PANELS];
  UNROLL for (int p = 0; p < PANELS; p++) {
    right[p] = strip.first + (first_panel + p) * strip.panel_step;
    ahead[p] = reinterpret_cast<const char*>(strip.ahead + (first_panel + p) * strip.panel_step);
  }
  i64 k = 0;
  if constexpr (TAKES_LONG_STEPS<ROWS, PANELS>) {
    const float* rows[ROWS];
    const Stored<D>* columns[PANELS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      rows[r] = left + r * stride;
      UNROLL for (int v = 0; v < WIDTH; v++) __builtin_prefetch(out[r] + place(v), 0, 2);
    }
    UNROLL for (int p = 0; p < PANELS; p++) columns[p] = right[p];
    const i64 apart = strip.panel_step * sizeof(Stored<D>), stretch = ahead_step * LONG_STEP / 2;
    if (ahead_step < TWO_STEPS_BYTES<D>) k = depth / LONG_STEP * LONG_STEP;  // a lone tile waits for memory instead
    for (const char* next = ahead[0]; rows[0] != left + k; next += stretch) {
      UNROLL for (int p = 0; p < PANELS; p++) fetch_two_steps<D>(next + p * apart);
      if (stretch > TWO_STEPS_BYTES<D>) {
        UNROLL for (int p = 0; p < PANELS; p++) fetch_two_steps<D>(next + p * apart + TWO_STEPS_BYTES<D>);
      }
      add_long_step<D>(sums, rows, columns);
    }
  }
  for (i64 fetched = k / 2 * ahead_step; k < depth; k += 2, fetched += ahead_step) {
    UNROLL for (int p = 0; p < PANELS; p++) fetch_two_steps<D>(ahead[p] + fetched);
    add_two_steps<D>(sums, left + k, stride, right, k * PANEL);
  }
  UNROLL for (int r = 0; r < ROWS; r++) { UNROLL for (int v = 0; v < WIDTH; v++) store(out[r] + place(v), sums[r][v]); }
}

// out[r][column...] = left[r] x strip for up to TILE_ROWS rows, added to what is there if `resume`.
template <Dtype D>
INLINE void multiply_strip(const Left<D>* left, i64 stride, i64 rows, const Strip<D>& strip, float* const* out,
                           i64 column, bool resume) {
  cover_with_tiles(rows, strip.panels, [&](auto height, auto panels, i64 first_panel) {
    multiply_tile<D, height(), panels()>(left, stride, strip, first_panel, out, column, resume);
  });
}

// Cuts `rows` into tiles of nearly equal height: a tile of one or two rows would wait on its own sums.
struct RowTiles {
  i64 count, height, taller;
  explicit RowTiles(i64 rows, i64 most = TILE_ROWS)
      : count(ceil_div(rows, most)), height(rows / count), taller(rows % count) {}
  i64 first(i64 tile) const { return tile * height + std::min(tile, taller); }
  i64 rows(i64 tile) const { return height + (tile < taller); }
};

}  // namespace regraft
