// Attention over one span of keys, and the merging of spans.
//
// A span is a fixed range of 16 blocks. A query's result is the merge, in order, of its spans' results, each computed
// from zero. So the bits do not depend on whether the query is part of a prompt or decoding, on which thread takes a
// span, or on which other queries share the tile.
#pragma once

#include <cfloat>

#include "amx_blocks.h"
#include "blocks.h"
#include "functions.h"
#include "team.h"

namespace regraft {

struct Scoring {
  double scale, softcap;  // a cap of 0 is none
  const float* sinks;     // [query_heads], or null
};

// One query head of one token.
struct Query {
  const float* values;
  i64 begin, end;    // the slots it sees
  const void* mask;  // its row of an explicit mask or of a bias, if there is one
  float* result;     // [value_width] weighted values, then the greatest score and the sum of weights
  i64 position = 0, head = 0;
};

inline void start_result(float* result, const Heads& heads, const Scoring& scoring, i64 head) {
  i64 width = heads.value_width();
  std::fill_n(result, width, 0.0f);
  result[width] = scoring.sinks ? scoring.sinks[head] : -FLT_MAX;
  result[width + 1] = scoring.sinks ? 1 : 0;
}

INLINE void merge_result(float* total, const float* part, i64 width) {
  float top = std::max(total[width], part[width]);
  vec lesser[] = {splat((std::min(total[width], part[width]) - top) * LOG2_E)};
  exp2_together(lesser);
  ivec rises = splat(total[width]) < splat(top);
  vec keep = select(rises, lesser[0], splat(1)), add = select(rises, splat(1), lesser[0]);
  for (i64 i = 0; i < width; i += LANES) store(total + i, fma(load(part + i), add, load(total + i) * keep));
  total[width] = top;
  total[width + 1] = total[width + 1] * keep[0] + part[width + 1] * add[0];
}

inline void finish_result(float* out, const float* result, const Heads& heads) {
  float weight = result[heads.value_width() + 1], inverse = weight == 0 ? 0 : 1 / weight;
  i64 i = 0;
  for (i64 whole = heads.value_dim / LANES * LANES; i < whole; i += LANES) store(out + i, load(result + i) * inverse);
  for (; i < heads.value_dim; i++) out[i] = result[i] * inverse;
}

template <Dtype D>
using SpanProducts = std::conditional_t<ON_AMX<D>, AmxSpanProducts, VectorSpanProducts<D>>;

// Copies a query for those products, to a place of `query_stride`.
inline i64 query_stride(const Heads& heads) { return round_up(heads.key_dim, 32); }

template <Dtype D>
INLINE void stage_query(Left<D>* target, const float* query, const Heads& heads) {
  stage_left<D>(target, query, heads.key_dim);
  if constexpr (ON_AMX<D>) std::fill(target + heads.key_dim, target + query_stride(heads), 0);
}

// `adjust(query, scores, first_slot, begin, end)` may change the scores of the slots from begin to end.
template <Dtype D, typename Adjust>
class SpanAttention {
  using Products = SpanProducts<D>;
  static constexpr i64 ROWS = Products::ROWS;

 public:
  SpanAttention(const Heads& heads, const Scoring& scoring, Adjust adjust, i64 row_width = 0)
      : heads_(heads), scoring_(scoring), adjust_(adjust), stride_(query_stride(heads)), products_(heads, row_width) {}

  // Must precede `attend`, and be repeated when the queries change.
  void stage(const Query* queries, i64 count) {
    static thread_local Scratch left, parts;
    left_ = left.get<Left<D>>((count + ROWS) * stride_);
    parts_ = parts.get<float>(ROWS * heads_.result_size());
    for (i64 i = 0; i < count; i++) stage_query<D>(left_ + i * stride_, queries[i].values, heads_);
  }

  // Merges the span into each query's result, or with `merge` off stores the span's own result there.
  // `next` is fetched meanwhile.
  void attend(const Query* queries, i64 count, const Span<D>& span, const Span<D>& next, bool merge) {
    RowTiles tiles(count, ROWS);
    products_.start(span, next, tiles.count);
    for (i64 tile = 0; tile < tiles.count; tile++) {
      i64 first = tiles.first(tile);
      attend_tile(queries + first, left_ + first * stride_, tiles.rows(tile), span, merge);
    }
  }

 private:
  void attend_tile(const Query* queries, const Left<D>* left, i64 rows, const Span<D>& span, bool merge) {
    i64 begins[ROWS], ends[ROWS], first_block = SPAN_BLOCKS, last_block = 0;
    float* results[ROWS];
    for (i64 r = 0; r < rows; r++) {
      begins[r] = std::max<i64>(queries[r].begin - span.first_slot, 0);
      ends[r] = std::min(queries[r].end - span.first_slot, SPAN);
      results[r] = merge ? parts_ + r * heads_.result_size() : queries[r].result;
      if (begins[r] >= ends[r]) continue;
      first_block = std::min(first_block, begins[r] / BLOCK);
      last_block = std::max(last_block, ceil_div(ends[r], BLOCK));
    }
    if (first_block >= last_block) return;

    i64 width = heads_.value_width(), first = first_block * BLOCK, last = last_block * BLOCK;
    products_.score(left, stride_, rows, first_block, last_block, scores_[0]);

    float scale = scoring_.scale, tops[ROWS];
    if (scoring_.softcap != 0 || adjust_.active() || scale <= 0) {
      for (i64 r = 0; r < rows; r++) {
        scale_and_cap(scores_[r], first, last);
        if (adjust_.active() && begins[r] < ends[r])
          adjust_(queries[r], scores_[r], span.first_slot, begins[r], ends[r]);
      }
      scale = 1;
    }
    i64 low = first / RUN * RUN, high = round_up(last, RUN);
    for (i64 r = 0; r < rows; r++) tops[r] = hide_and_find_top(scores_[r], low, high, begins[r], ends[r]);
    for (i64 r = 0; r < rows; r++) {
      results[r][width] = std::max(tops[r] * scale, -FLT_MAX);
      results[r][width + 1] = weigh(scores_[r], weights_[r], low, high, tops[r], scale);
    }

    products_.add_values(weights_[0], rows, first_block, last_block, results);
    for (i64 r = 0; merge && r < rows; r++) {
      if (begins[r] < ends[r]) merge_result(queries[r].result, results[r], width);
    }
  }

  INLINE void scale_and_cap(float* scores, i64 first, i64 last) const {
    float scale = scoring_.scale, cap = scoring_.softcap;
    for (i64 i = first; i < last; i += LANES) {
      vec scaled = load(scores + i) * scale;
      store(scores + i, cap != 0 ? tanh(scaled / cap) * cap : scaled);
    }
  }

  // Of the scores from low to high, those outside begin to end become -infinity. Returns the greatest.
  static INLINE float hide_and_find_top(float* scores, i64 low, i64 high, i64 begin, i64 end) {
    auto hide = [=](i64 i) {
      ivec slots = lane_numbers() + int32_t(i);
      store(scores + i, select((slots >= int32_t(begin)) & (slots < int32_t(end)), load(scores + i), splat(-INFINITY)));
    };
    begin = std::min(begin, high), end = std::max(end, low);
    for (i64 i = low; i < begin; i += LANES) hide(i);
    for (i64 i = end / LANES * LANES; i < high; i += LANES) hide(i);
    vec tops[TOGETHER];
    UNROLL for (int v = 0; v < TOGETHER; v++) tops[v] = splat(-FLT_MAX);
    for (i64 i = low; i < high; i += RUN) {
      UNROLL for (int v = 0; v < TOGETHER; v++) tops[v] = max(load(scores + i + v * LANES), tops[v]);
    }
    UNROLL for (int v = 1; v < TOGETHER; v++) tops[0] = max(tops[v], tops[0]);
    return max_lanes(tops[0]);
  }

  // Turns scores into weights relative to the greatest, and returns their sum.
  static INLINE float weigh(const float* scores, Left<D>* weights, i64 low, i64 high, float top, float scale) {
    vec sum = {};
    for (i64 i = low; i < high; i += RUN) {
      vec x[TOGETHER];
      UNROLL for (int v = 0; v < TOGETHER; v++) x[v] = (load(scores + i + v * LANES) - top) * (scale * LOG2_E);
      exp2_together<LEFT<D>>(x);
      UNROLL for (int v = 0; v < TOGETHER; v += 2) store_narrowed<LEFT<D>>(weights + i + v * LANES, x[v], x[v + 1]);
      sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    return sum_lanes(sum);
  }

  // The softmax takes runs of scores that start at multiples of their length, which fixes the order of its sum.
  static constexpr i64 TOGETHER = 4, RUN = TOGETHER * LANES;
  alignas(64) float scores_[ROWS][SCORE_STRIDE];
  alignas(64) Left<D> weights_[ROWS][SCORE_STRIDE];
  const Heads heads_;
  const Scoring scoring_;
  Adjust adjust_;
  i64 stride_;
  Products products_;
  Left<D>* left_ = nullptr;
  float* parts_ = nullptr;
};

// The working memory of a task that takes some queries through all their spans.
struct QueryList {
  std::vector<Query> queries;
  Scratch results;

  // Field by field: copying a Query that was just built would stall until its stores had completed.
  void add(const float* values, i64 begin, i64 end, float* result, const void* mask, i64 position, i64 head = 0) {
    Query& query = queries.emplace_back();
    query.values = values, query.begin = begin, query.end = end, query.result = result;
    query.mask = mask, query.position = position, query.head = head;
  }

  static QueryList& of_this_thread() {
    static thread_local QueryList list;
    list.queries.clear();
    return list;
  }
};

}  // namespace regraft
