// Keys and values in blocks of 16 slots, and the two products that attention takes with them.
//
// A block holds one panel of keys, whose columns are the slots, and then panels of values, whose depth is the slots.
#pragma once

#include <vector>

#include "tile.h"

namespace regraft {

constexpr i64 BLOCK = PANEL;
constexpr i64 SPAN_BLOCKS = 16;
constexpr i64 SPAN = SPAN_BLOCKS * BLOCK;

struct Heads {
  i64 query_heads, key_heads, key_dim, value_dim;

  i64 group() const { return query_heads / key_heads; }
  i64 key_depth() const { return round_up(key_dim, 2); }
  i64 value_width() const { return round_up(value_dim, PANEL); }
  i64 keys_size() const { return key_depth() * BLOCK; }
  i64 block_size() const { return keys_size() + value_width() * BLOCK; }
  i64 result_size() const { return value_width() + PANEL; }
};

// A weight of zero does not hide a stale NaN, so values are cleared when a block gets its first token.
template <Dtype D>
INLINE void write_slot(Stored<D>* block, i64 slot, const Stored<D>* key, const Stored<D>* value, const Heads& heads) {
  Stored<D>* values = block + heads.keys_size();
  if (slot == 0) std::fill_n(values, heads.value_width() * BLOCK, 0);
  i64 k = 0;
  if constexpr (D == Dtype::bf16) {
    for (; k + 2 <= heads.key_dim; k += 2) store(block + k * PANEL + 2 * slot, load<u32>(key + k));
  }
  for (; k < heads.key_depth(); k++) block[panel_offset<D>(k, slot)] = k < heads.key_dim ? key[k] : 0;
  for (i64 first = 0; first < heads.value_dim; first += PANEL) {
    Stored<D>* line = values + first * BLOCK + panel_offset<D>(slot, 0);
    i64 columns = std::min(PANEL, heads.value_dim - first);
    if (D == Dtype::bf16 && columns == PANEL) {
      u16* pairs = reinterpret_cast<u16*>(line) - slot % 2;
      for (i64 c = 0; c < PANEL; c += LANES) {
        uvec fresh = zero_extend(load<hvec>(value + first + c)), old = load<uvec>(pairs + 2 * c);
        store(pairs + 2 * c, slot % 2 ? (old & 0xffffu) | (fresh << 16) : fresh);
      }
    } else {
      for (i64 c = 0; c < columns; c++) line[panel_offset<D>(0, c)] = value[first + c];
    }
  }
}

// The blocks of one key head. A null block is one that no query may see.
template <Dtype D>
struct Span {
  i64 first_slot;
  const Stored<D>* blocks[SPAN_BLOCKS];
};

// The memory to fetch while a span is worked on, in chunks that each match BLOCK steps of one panel. The products take
// chunks as they go, so memory is kept busy at an even pace.
template <Dtype D>
class FetchQueue {
 public:
  static constexpr i64 CHUNK = BLOCK * PANEL, STREAMS = 4;

  // With a `row_width`, a span is staged before it is worked on, and the next one's blocks point to rows.
  FetchQueue(const Heads& heads, i64 row_width)
      : chunks_(ceil_div(row_width ? row_width * BLOCK : heads.block_size(), CHUNK)),
        key_chunks_(row_width ? chunks_ : heads.keys_size() / CHUNK) {
    static thread_local std::vector<const Stored<D>*> memory;
    memory.resize(2 * SPAN_BLOCKS * chunks_ + 1);
    cursor_ = end_ = next_begin_ = begin_ = memory.data();
  }

  // First the values of `span` that are not yet fetched (it is too late for its keys), then all of `next`.
  void refill(const Span<D>& span, const Span<D>& next) {
    bool expected = std::equal(span.blocks, span.blocks + SPAN_BLOCKS, expected_.blocks);
    i64 fetched = expected ? std::max<i64>(cursor_ - next_begin_, 0) / (chunks_ * STREAMS) * STREAMS : 0;
    cursor_ = end_ = begin_;
    append(span, fetched, key_chunks_, chunks_);
    next_begin_ = end_;
    append(next, 0, 0, chunks_);
    *end_ = reinterpret_cast<const Stored<D>*>(begin_);
    expected_ = next;
  }

  bool empty() const { return cursor_ == end_; }
  i64 size() const { return end_ - cursor_; }

  // Once the queue is empty, this gives memory that is already in the cache.
  INLINE const char* take() {
    const Stored<D>* chunk = *cursor_;
    cursor_ += cursor_ != end_;
    return reinterpret_cast<const char*>(chunk);
  }

 private:
  // Several blocks at a time, since a core reads several streams faster than one.
  void append(const Span<D>& span, i64 skipped_blocks, i64 first_chunk, i64 last_chunk) {
    i64 first = 0, last = SPAN_BLOCKS;
    while (first < last && !span.blocks[first]) first++;
    while (first < last && !span.blocks[last - 1]) last--;
    const Stored<D>** end = end_;
    for (first += skipped_blocks; first < last; first += STREAMS) {
      const Stored<D>* blocks[STREAMS];
      UNROLL for (i64 i = 0; i < STREAMS; i++) blocks[i] = span.blocks[std::min(first + i, last - 1)];
      for (i64 chunk = first_chunk; chunk < last_chunk; chunk++, end += STREAMS) {
        UNROLL for (i64 i = 0; i < STREAMS; i++) end[i] = blocks[i] + chunk * CHUNK;
      }
    }
    end_ = end;
  }

  const i64 chunks_, key_chunks_;
  const Stored<D>**begin_, **next_begin_, **cursor_, **end_;
  Span<D> expected_{};
};

constexpr i64 SCORE_STRIDE = SPAN + 32;  // from one query's scores or weights to the next's

// Fetches FETCHES chunks meanwhile.
template <Dtype D, int FETCHES, int ROWS, int WIDTH, int PANELS>
INLINE void add_chunk(vec (&sums)[ROWS][WIDTH], const Left<D>* left, i64 stride, const Stored<D>* (&right)[PANELS],
                      i64 depth, FetchQueue<D>& queue) {
  const char* ahead[PANELS];
  UNROLL for (int p = 0; p < FETCHES; p++) ahead[p] = queue.take();
  _Pragma("GCC unroll 1") for (i64 k = 0; k < depth; k += 2) {
    UNROLL for (int p = 0; p < FETCHES; p++) fetch_two_steps<D>(ahead[p] + k * PANEL * sizeof(Stored<D>));
    add_two_steps<D>(sums, left + k, stride, right, k * PANEL);
  }
}

// scores[r][slot] = queries[r] x the keys of BLOCKS blocks.
template <Dtype D, int ROWS, int BLOCKS, int FETCHES>
NOINLINE void score_tile(const Left<D>* queries, i64 stride, const Stored<D>* const* blocks, i64 depth, float* scores,
                         FetchQueue<D>& queue) {
  constexpr int WIDTH = BLOCKS * PANEL_VECTORS;
  vec sums[ROWS][WIDTH];
  UNROLL for (int r = 0; r < ROWS; r++) { UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = vec{}; }
  i64 k = 0;
  if constexpr (TAKES_LONG_STEPS<ROWS, BLOCKS> && FETCHES == 0) {
    const float* rows[ROWS];
    const Stored<D>* keys[BLOCKS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = queries + r * stride;
    UNROLL for (int b = 0; b < BLOCKS; b++) keys[b] = blocks[b];
    k = depth / LONG_STEP * LONG_STEP;
    while (rows[0] != queries + k) add_long_step<D>(sums, rows, keys);
  }
  for (constexpr i64 CHUNK_DEPTH = FETCHES ? BLOCK : INT32_MAX; k < depth; k += CHUNK_DEPTH) {
    const Stored<D>* keys[BLOCKS];
    UNROLL for (int b = 0; b < BLOCKS; b++) keys[b] = blocks[b] + k * PANEL;
    add_chunk<D, FETCHES>(sums, queries + k, stride, keys, std::min(CHUNK_DEPTH, depth - k), queue);
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < WIDTH; v++) store(scores + r * SCORE_STRIDE + v * LANES, sums[r][v]);
  }
}

// out[r][column...] = weights[r] x the PANELS panels of values that start at `offset` in each of the blocks.
template <Dtype D, int ROWS, int PANELS, int FETCHES>
NOINLINE void value_tile(const Left<D>* weights, const Stored<D>* const* blocks, i64 block_count, i64 offset,
                         float* const* out, i64 column, FetchQueue<D>& queue) {
  constexpr int WIDTH = PANELS * PANEL_VECTORS;
  vec sums[ROWS][WIDTH];
  UNROLL for (int r = 0; r < ROWS; r++) { UNROLL for (int v = 0; v < WIDTH; v++) sums[r][v] = vec{}; }
  i64 b = 0;
  if constexpr (TAKES_LONG_STEPS<ROWS, PANELS> && FETCHES == 0) {
    const float* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = weights + r * SCORE_STRIDE;
    for (; b < block_count; b++) {
      const Stored<D>* values[PANELS];
      UNROLL for (int p = 0; p < PANELS; p++) values[p] = blocks[b] + offset + p * BLOCK * PANEL;
      _Pragma("GCC unroll 1") for (i64 k = 0; k < BLOCK; k += LONG_STEP) add_long_step<D>(sums, rows, values);
    }
  }
  for (; b < block_count; b++) {
    const Stored<D>* values[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) values[p] = blocks[b] + offset + p * BLOCK * PANEL;
    add_chunk<D, FETCHES>(sums, weights + b * BLOCK, SCORE_STRIDE, values, BLOCK, queue);
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    UNROLL for (int v = 0; v < WIDTH; v++) store(out[r] + column + v * LANES, sums[r][v]);
  }
}

// Both products for up to ROWS queries, with the blocks from `first` to `last` of a span.
template <Dtype D>
class VectorSpanProducts {
 public:
  static constexpr i64 ROWS = TILE_ROWS;

  VectorSpanProducts(const Heads& heads, i64 row_width) : heads_(heads), queue_(heads, row_width) {}

  // `next` is fetched while `tiles` tiles of queries go through `span`.
  void start(const Span<D>& span, const Span<D>& next, i64 tiles) {
    blocks_ = span.blocks, tiles_ = tiles;
    queue_.refill(span, next);
  }

  INLINE void score(const Left<D>* queries, i64 stride, i64 rows, i64 first, i64 last, float* scores) {
    cover(rows, last - first, [&](auto height, auto count, auto fetches, i64 block) {
      score_tile<D, height(), count(), fetches()>(queries, stride, blocks_ + first + block, heads_.key_depth(),
                                                  scores + (first + block) * BLOCK, queue_);
    });
  }

  INLINE void add_values(const Left<D>* weights, i64 rows, i64 first, i64 last, float* const* out) {
    cover(rows, heads_.value_width() / PANEL, [&](auto height, auto count, auto fetches, i64 panel) {
      value_tile<D, height(), count(), fetches()>(weights + first * BLOCK, blocks_ + first, last - first,
                                                  heads_.keys_size() + panel * PANEL * BLOCK, out, panel * PANEL,
                                                  queue_);
    });
  }

 private:
  // A lone tile fetches as much as it reads. Many tiles share that out, or the first would wait for memory and the
  // others leave it idle.
  template <typename Tile>
  INLINE void cover(i64 rows, i64 panels, Tile tile) {
    cover_with_tiles(rows, panels, [&](auto height, auto count, i64 first) {
      if constexpr (height() >= 4) {
        if (queue_.empty()) return tile(height, count, Constant<0>{}, first);
        if (tiles_ >= count()) return tile(height, count, Constant<1>{}, first);
      }
      tile(height, count, count, first);
    });
  }

  const Heads heads_;
  FetchQueue<D> queue_;
  i64 tiles_ = 0;
  const Stored<D>* const* blocks_ = nullptr;
};

}  // namespace regraft
