// Copies rows of the cache into blocks, which is the layout that attention's products take.
#pragma once

#include <utility>

#include "pages.h"

namespace regraft {

// float16 is widened on the way, since only whole words are transposed.
inline Dtype staged_dtype(const Pages& pages) { return pages.dtype == Dtype::f16 ? Dtype::f32 : pages.dtype; }

// The words of one half of `a` and of `b`, in turns.
template <int HALF, int... LANE>
INLINE uvec zip(uvec a, uvec b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, uvec{u32(HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

INLINE void transpose(uvec (&square)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    uvec zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = zip<0>(square[i], square[i + LANES / 2], lanes);
      zipped[2 * i + 1] = zip<1>(square[i], square[i + LANES / 2], lanes);
    }
    UNROLL for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
}

// Holds the blocks of one span, in the `staged_dtype` D.
template <Dtype D>
class Stager {
 public:
  explicit Stager(const Pages& pages) : pages_(pages), heads_(pages.heads) {
    if (!pages.row_width) return;
    static thread_local Scratch blocks, rows;
    blocks_ = blocks.get<Stored<D>>(SPAN_BLOCKS * heads_.block_size());
    zeros_ = rows.get<Stored<D>>((BLOCK + 1) * pages.row_width);
    std::fill_n(zeros_, pages.row_width, 0);
  }

  // Fills the span's block `index`. A null row is zeros.
  NOINLINE const Stored<D>* block(i64 index, const char* const* given) const {
    const Stored<D>* rows[BLOCK];
    for (i64 i = 0; i < BLOCK; i++) {
      rows[i] = given[i] ? reinterpret_cast<const Stored<D>*>(given[i]) : zeros_;
      if constexpr (D == Dtype::f32) {
        if (!given[i] || pages_.dtype == D) continue;
        widen_row<Dtype::f16>(zeros_ + (i + 1) * pages_.row_width, given[i], pages_.row_width);
        rows[i] = zeros_ + (i + 1) * pages_.row_width;
      } else if (given[i] && pages_.coded_bytes) {
        widen_coded_row(zeros_ + (i + 1) * pages_.row_width, given[i], pages_.row_width);
        rows[i] = zeros_ + (i + 1) * pages_.row_width;
      }
    }
    Stored<D>* block = blocks_ + index * heads_.block_size();
    stage_keys(block, rows);
    stage_values(block + heads_.keys_size(), rows);
    return block;
  }

  // The span of a list of rows that starts at `first`. Each block's rows are fetched while the one before is staged.
  Span<D> span(const std::vector<const char*>& rows, i64 first) const {
    Span<D> staged{first, {}};
    for (i64 b = 0, at = first, size = rows.size(); b < SPAN_BLOCKS && at < size; b++, at += BLOCK) {
      const char* some[BLOCK] = {};
      std::copy_n(&rows[at], std::min(BLOCK, size - at), some);
      for (i64 i = at + BLOCK; i < std::min(at + 2 * BLOCK, size); i++) fetch_ahead<2>(rows[i], pages_.row_bytes());
      staged.blocks[b] = block(b, some);
    }
    return staged;
  }

 private:
  INLINE void stage_keys(Stored<D>* keys, const Stored<D>* const* rows) const {
    constexpr i64 PER_WORD = 4 / sizeof(Stored<D>), STEP = LANES * PER_WORD;
    i64 k = 0;
    for (; k + STEP <= heads_.key_dim; k += STEP) {
      for (i64 slot = 0; slot < BLOCK; slot += LANES) {
        uvec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = load<uvec>(rows[slot + i] + k);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) store(keys + panel_offset<D>(k + i * PER_WORD, slot), square[i]);
      }
    }
    for (; k < heads_.key_depth(); k++) {
      for (i64 slot = 0; slot < BLOCK; slot++) keys[panel_offset<D>(k, slot)] = k < heads_.key_dim ? rows[slot][k] : 0;
    }
  }

  INLINE void stage_values(Stored<D>* values, const Stored<D>* const* rows) const {
    auto place = [&](i64 slot, i64 c) { return values + c / PANEL * PANEL * BLOCK + panel_offset<D>(slot, c % PANEL); };
    i64 c = 0, start = pages_.value_start;
    for (; c + LANES <= heads_.value_dim; c += LANES) {
      UNROLL for (i64 slot = 0; slot < BLOCK; slot += 2) {
        const Stored<D>*even = rows[slot] + start + c, *odd = rows[slot + 1] + start + c;
        if constexpr (D == Dtype::bf16) {
          store(place(slot, c), zero_extend(load<hvec>(even)) | zero_extend(load<hvec>(odd)) << 16);
        } else {
          store(place(slot, c), load(even)), store(place(slot + 1, c), load(odd));
        }
      }
    }
    for (; c < heads_.value_width(); c++) {
      for (i64 slot = 0; slot < BLOCK; slot++) *place(slot, c) = c < heads_.value_dim ? rows[slot][start + c] : 0;
    }
  }

  const Pages& pages_;
  const Heads heads_;
  Stored<D>*blocks_ = nullptr, *zeros_ = nullptr;  // after the row of zeros there is room for widened rows
};

// Calls `body` with the constant for the staged dtype.
template <typename Body>
INLINE void with_staged_dtype(const Pages& pages, Body body) {
  with_dtype(staged_dtype(pages), [&](auto dtype) {
    if constexpr (dtype() != Dtype::f16) body(dtype);
  });
}

// Consecutive tokens of one segment.
struct TokenRun {
  i64 segment, first_row, position, tokens;
};

// The step's tokens in runs of at most `most`. Later tokens see more keys, so those of each segment come first.
inline const std::vector<TokenRun>& token_runs(const Pages& pages, const Worker& worker, i64 most) {
  static thread_local std::vector<TokenRun> runs;
  runs.clear();
  for (i64 s = 0; s < worker.segments; s++) {
    const Segment& segment = pages.segments[s];
    for (i64 first = (segment.length - 1) / most * most; first >= 0; first -= most) {
      runs.push_back({s, segment.first_row + first, segment.position + first, std::min(most, segment.length - first)});
    }
  }
  return runs;
}

}  // namespace regraft
