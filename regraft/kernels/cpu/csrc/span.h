// Attention over one span of keys, and the merging of spans.
//
// Keys and values are kept in blocks of 16 slots, each laid out as panels for `multiply_strip`. A span is a fixed
// range of 16 blocks. A query's result is the merge, in order, of its spans' results, each computed from zero. So the
// bits do not depend on whether the query is part of a prompt or decoding, on which thread takes a span, or on which
// other queries share the tile.
#pragma once

#include <cfloat>

#include "functions.h"
#include "team.h"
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

struct Scoring {
  double scale, softcap;  // a cap of 0 is none
  const float* sinks;     // [query_heads], or null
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
        uvec fresh = __builtin_convertvector(load<hvec>(value + first + c), uvec), old = load<uvec>(pairs + 2 * c);
        store(pairs + 2 * c, slot % 2 ? (old & 0xffffu) | (fresh << 16) : fresh);
      }
    } else {
      for (i64 c = 0; c < columns; c++) line[panel_offset<D>(0, c)] = value[first + c];
    }
  }
}

// One query head of one token.
struct Query {
  const float* values;
  i64 begin, end;    // the slots it sees
  const void* mask;  // its row of an explicit mask, if there is one
  float* result;     // [value_width] weighted values, then the greatest score and the sum of weights
};

// The blocks of one key head. A null block is one that no query may see.
template <Dtype D>
struct Span {
  i64 first_slot;
  const Stored<D>* blocks[SPAN_BLOCKS];
};

inline void start_result(float* result, const Heads& heads, const Scoring& scoring, i64 head) {
  i64 width = heads.value_width();
  std::fill_n(result, width, 0.0f);
  result[width] = scoring.sinks ? scoring.sinks[head] : -FLT_MAX;
  result[width + 1] = scoring.sinks ? 1 : 0;
}

INLINE void merge_result(float* total, const float* part, i64 width) {
  float top = std::max(total[width], part[width]);
  vec keep = exp_without_overflow(splat(total[width] - top)), add = exp_without_overflow(splat(part[width] - top));
  for (i64 i = 0; i < width; i += LANES) store(total + i, fma(load(part + i), add, load(total + i) * keep));
  total[width] = top;
  total[width + 1] = total[width + 1] * keep[0] + part[width + 1] * add[0];
}

inline void finish_result(float* out, const float* result, const Heads& heads) {
  float weight = result[heads.value_width() + 1], inverse = weight == 0 ? 0 : 1 / weight;
  for (i64 i = 0; i < heads.value_dim; i++) out[i] = result[i] * inverse;
}

// `adjust(query, scores, first_slot, begin, end)` may change the scores of the slots from begin to end.
template <Dtype D, typename Adjust>
class SpanAttention {
 public:
  SpanAttention(const Heads& heads, const Scoring& scoring, Adjust adjust)
      : heads_(heads), scoring_(scoring), adjust_(adjust), stride_(round_up(heads.key_dim, 32)) {}

  // Must precede `attend`, and be repeated when the queries change.
  void stage(const Query* queries, i64 count) {
    static thread_local Scratch left, parts;
    left_ = left.get<Left<D>>(count * stride_);
    parts_ = parts.get<float>(TILE_ROWS * heads_.result_size());
    for (i64 i = 0; i < count; i++) stage_left<D>(left_ + i * stride_, queries[i].values, heads_.key_dim);
  }

  // Merges the span into each query's result, or with `merge` off stores the span's own result there.
  // The keys of `next` are fetched meanwhile.
  void attend(const Query* queries, i64 count, const Span<D>& span, const Span<D>& next, bool merge) {
    RowTiles tiles(count);
    for (i64 tile = 0; tile < tiles.count; tile++) {
      i64 first = tiles.first(tile);
      attend_tile(queries + first, left_ + first * stride_, tiles.rows(tile), span, next, merge);
    }
  }

 private:
  void attend_tile(const Query* queries, const Left<D>* left, i64 rows, const Span<D>& span, const Span<D>& next,
                   bool merge) {
    i64 begins[TILE_ROWS], ends[TILE_ROWS], first_block = SPAN_BLOCKS, last_block = 0;
    float *score_rows[TILE_ROWS], *results[TILE_ROWS];
    for (i64 r = 0; r < rows; r++) {
      begins[r] = std::max<i64>(queries[r].begin - span.first_slot, 0);
      ends[r] = std::min(queries[r].end - span.first_slot, SPAN);
      score_rows[r] = scores_[r];
      results[r] = merge ? parts_ + r * heads_.result_size() : queries[r].result;
      if (begins[r] >= ends[r]) continue;
      first_block = std::min(first_block, begins[r] / BLOCK);
      last_block = std::max(last_block, ceil_div(ends[r], BLOCK));
    }
    if (first_block >= last_block) return;

    constexpr i64 PAIR_BYTES = 2 * PANEL * sizeof(Stored<D>);
    for (i64 block = first_block; block < last_block; block += STRIP) {
      const Stored<D>* const* base = &span.blocks[block];
      Strip<D> keys{base, 1, heads_.key_depth(), {}, std::min(STRIP, last_block - block), base, {}, PAIR_BYTES};
      for (i64 p = 0; p < keys.panels; p++) {
        keys.offsets[p] = base[p] - base[0];
        keys.ahead_offsets[p] = keys.offsets[p] + heads_.keys_size();
      }
      multiply_strip<D>(left, stride_, rows, keys, score_rows, block * BLOCK, false);
    }

    i64 width = heads_.value_width(), first = first_block * BLOCK, last = last_block * BLOCK;
    for (i64 r = 0; r < rows; r++) {
      weigh(queries[r], scores_[r], weights_[r], span.first_slot, first, last, begins[r], ends[r], results[r] + width);
    }

    for (i64 column = 0; column < width; column += STRIP * PANEL) {
      Strip<D> values{&span.blocks[first_block],
                      last_block - first_block,
                      BLOCK,
                      {},
                      std::min(STRIP, (width - column) / PANEL),
                      &next.blocks[first_block],
                      {},
                      PAIR_BYTES};
      for (i64 p = 0; p < STRIP; p++) {
        values.ahead_offsets[p] = (column + p * PANEL) * BLOCK;
        values.offsets[p] = heads_.keys_size() + values.ahead_offsets[p];
      }
      multiply_strip<D>(weights_[0] + first, ROW, rows, values, results, column, false);
    }
    for (i64 r = 0; merge && r < rows; r++) {
      if (begins[r] < ends[r]) merge_result(queries[r].result, results[r], width);
    }
  }

  // Turns the scores from first to last into weights relative to the greatest; those outside begin to end weigh 0.
  INLINE void weigh(const Query& query, float* scores, Left<D>* weights, i64 first_slot, i64 first, i64 last, i64 begin,
                    i64 end, float* statistics) {
    float scale = scoring_.scale, cap = scoring_.softcap;
    if (cap != 0 || adjust_.active() || scale <= 0) {
      for (i64 i = first; i < last; i += LANES) {
        vec scaled = load(scores + i) * scale;
        store(scores + i, cap != 0 ? tanh(scaled / cap) * cap : scaled);
      }
      scale = 1;
      if (adjust_.active() && begin < end) adjust_(query, scores, first_slot, begin, end);
    }
    std::fill(scores + first, scores + std::clamp(begin, first, last), -INFINITY);
    std::fill(scores + std::clamp(end, first, last), scores + last, -INFINITY);

    vec tops[PANEL_VECTORS], sum = {};
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) tops[v] = splat(-FLT_MAX);
    for (i64 i = first; i < last; i += PANEL) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) tops[v] = max(load(scores + i + v * LANES), tops[v]);
    }
    UNROLL for (int v = 1; v < PANEL_VECTORS; v++) tops[0] = max(tops[v], tops[0]);
    float top = max_lanes(tops[0]);
    for (i64 i = first; i < last; i += LANES) {
      vec weight = exp_without_overflow((load(scores + i) - top) * scale);
      sum += weight;
      store(weights + i, narrow<LEFT<D>>(weight));
    }
    statistics[0] = std::max(top * scale, -FLT_MAX);
    statistics[1] = sum_lanes(sum);
  }

  static constexpr i64 ROW = SPAN + 32;
  alignas(64) float scores_[TILE_ROWS][ROW];
  alignas(64) Left<D> weights_[TILE_ROWS][ROW];
  const Heads heads_;
  const Scoring scoring_;
  Adjust adjust_;
  i64 stride_;
  Left<D>* left_ = nullptr;
  float* parts_ = nullptr;
};

// The working memory of a task that takes some queries through all their spans.
struct QueryList {
  std::vector<Query> queries;
  Scratch results;

  static QueryList& of_this_thread() {
    static thread_local QueryList list;
    list.queries.clear();
    return list;
  }
};

}  // namespace regraft
