// Laying out a strided matrix as one panel.
#pragma once

#include "tile.h"

namespace regraft {

// Transposes 8 by 8 words of 32 bits. Strides are in bytes.
INLINE void transpose_words(char* target, i64 target_stride, const char* source, i64 source_stride) {
#if defined(__AVX2__)
  for (int half = 0; half < 2; half++, source += 16, target += 4 * target_stride) {
    __m256 rows[4];  // four words of rows i and i + 4
    UNROLL for (int i = 0; i < 4; i++) {
      rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(source + i * source_stride)),
                                     load<__m128>(source + (i + 4) * source_stride), 1);
    }
    __m256 low[2] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    __m256 high[2] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    store(target, _mm256_shuffle_ps(low[0], low[1], 0x44));
    store(target + target_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
    store(target + 2 * target_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
    store(target + 3 * target_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
  }
#else
  for (int i = 0; i < 8; i++) {
    UNROLL for (int j = 0; j < 8; j++) {
      store(target + i * target_stride + 4 * j, load<u32>(source + j * source_stride + 4 * i));
    }
  }
#endif
}

// Columns past `columns`, and the step after an odd depth, become zeros.
template <Dtype D>
INLINE void pack_panel(Stored<D>* panel, const Stored<D>* source, i64 columns, i64 depth, i64 column_stride,
                       i64 depth_stride) {
  constexpr i64 SIZE = sizeof(Stored<D>), SQUARE_DEPTH = 32 / SIZE;
  i64 k = 0;
  if (columns == PANEL && depth_stride == 1 && D != Dtype::f16) {
    for (; k + SQUARE_DEPTH <= depth; k += SQUARE_DEPTH) {
      UNROLL for (i64 c = 0; c < PANEL; c += 8) {
        transpose_words(reinterpret_cast<char*>(panel + panel_offset<D>(k, c)), 4 * PANEL,
                        reinterpret_cast<const char*>(source + c * column_stride + k), column_stride * SIZE);
      }
    }
  } else if (columns == PANEL && column_stride == 1) {
    for (; k + 2 <= depth; k += 2) {
      const Stored<D>*first = source + k * depth_stride, *second = first + depth_stride;
      if constexpr (D == Dtype::bf16) {
        UNROLL for (i64 c = 0; c < PANEL; c += LANES) {
          store(panel + k * PANEL + 2 * c, zero_extend(load<hvec>(first + c)) | zero_extend(load<hvec>(second + c))
                                                                                    << 16);
        }
      } else {
        std::memcpy(panel + k * PANEL, first, PANEL * SIZE);
        std::memcpy(panel + (k + 1) * PANEL, second, PANEL * SIZE);
      }
    }
  }
  if (columns < PANEL || depth % 2) std::fill(panel + k * PANEL, panel + round_up(depth, 2) * PANEL, 0);
  for (; k < depth; k++) {
    for (i64 c = 0; c < columns; c++) panel[panel_offset<D>(k, c)] = source[c * column_stride + k * depth_stride];
  }
}

}  // namespace regraft
