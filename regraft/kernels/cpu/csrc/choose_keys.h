// An indexer's scores for the entries of the cache, and its choice of the best. See `ChooseKeys` in Python.
#pragma once

#include <algorithm>
#include <functional>

#include "span.h"
#include "staging.h"

namespace regraft {

struct ChooseKeys {
  Pages pages;
  Rows queries, weights, within;  // the last two may be null
  i64 within_count;
  Rows out;
  i64 count, block, first, last, counts_unfinished, within_block, tail;
};

template <Dtype D>
class KeyChooser {
 public:
  KeyChooser(const ChooseKeys& op, const Worker& worker)
      : op_(op),
        heads_(op.pages.heads),
        worker_(worker),
        lists_(op.weights.data ? 1 : heads_.query_heads),
        products_(heads_, op.pages.row_width),
        stager_(op.pages) {}

  void run() {
    static thread_local Scratch memory;
    i64 most = op_.within.data ? 1 : std::clamp<i64>(RUN_QUERIES / heads_.query_heads, 1, MOST_TOKENS);
    const std::vector<TokenRun>& runs = token_runs(op_.pages, worker_, most);
    auto allocate = [&](const TokenRun& run) { return memory.get<float>(run.tokens * lists_ * stride()); };
    auto is_long = [&](const TokenRun& run) { return must_score(run) && run.position / op_.pages.ratio > 2 * SPAN; };
    if (i64(runs.size()) >= worker_.threads || std::none_of(runs.begin(), runs.end(), is_long)) {
      return worker_.share(runs.size(), [&](i64 task) {
        list_entries(runs[task]);
        float* scores = allocate(runs[task]);
        score(runs[task], scores, 0, 1), choose(runs[task], scores, 0, 1);
      });
    }
    for (const TokenRun& run : runs) {  // too few for the threads, so those share the keys of each
      list_entries(run);
      float* scores = worker_.made_once([&] { return allocate(run); });
      score(run, scores, worker_.index, worker_.threads);
      worker_.wait_for_all();
      choose(run, scores, worker_.index, worker_.threads);
      worker_.wait_for_all();
    }
  }

 private:
  static constexpr i64 RUN_QUERIES = 192, MOST_TOKENS = 16, ROWS = SpanProducts<D>::ROWS;

  i64 written(i64 position) const { return (position + 1) / op_.pages.ratio; }
  bool has_unfinished(i64 position) const { return op_.counts_unfinished && (position + 1) % op_.pages.ratio; }
  i64 candidates(i64 position) const { return ceil_div(written(position), op_.block) + has_unfinished(position); }
  bool must_score(const TokenRun& run) const { return candidates(run.position + run.tokens - 1) > op_.count; }
  i64 stride() const { return round_up(entries_.size(), BLOCK); }  // of the scores, from one list to the next

  // Those that the run's tokens may choose from, in ascending order.
  void list_entries(const TokenRun& run) {
    entries_.clear();
    if (!must_score(run)) return;
    i64 end = written(run.position + run.tokens - 1), size = op_.within_block * op_.block;
    auto add = [&](i64 first, i64 last) {
      while (first < std::min(last, end)) entries_.push_back(first++);
    };
    if (!op_.within.data) return add(0, end);
    for (i64 i = 0; i < op_.within_count; i++) {
      if (float number = op_.within[run.first_row][i]; number >= 0) add(i64(number) * size, (i64(number) + 1) * size);
    }
  }

  // Fills scores [tokens][lists][stride] for the spans that are this thread's `part`.
  void score(const TokenRun& run, float* scores, i64 part, i64 parts) {
    static thread_local Scratch staged;
    static thread_local std::vector<const char*> rows;
    i64 spans = ceil_div(entries_.size(), SPAN), begin = spans * part / parts * SPAN;
    i64 end = std::min<i64>(spans * (part + 1) / parts * SPAN, entries_.size());
    if (begin >= end) return;
    i64 heads = heads_.query_heads, count = run.tokens * heads, apart = query_stride(heads_);
    Left<D>* left = staged.get<Left<D>>((count + ROWS) * apart);
    for (i64 i = 0; i < count; i++) {
      stage_query<D>(left + i * apart, op_.queries[run.first_row + i / heads] + i % heads * heads_.key_dim, heads_);
    }
    rows.clear();
    for (i64 i = begin; i < end; i++) rows.push_back(op_.pages.entry(run.segment, 0, entries_[i]));
    RowTiles tiles(count, ROWS);
    for (i64 first = begin; first < end; first += SPAN) {
      Span<D> span = stager_.span(rows, first - begin);
      i64 blocks = ceil_div(std::min(SPAN, end - first), BLOCK);
      products_.start(span, Span<D>{}, tiles.count);
      for (i64 tile = 0; tile < tiles.count; tile++) {
        products_.score(left + tiles.first(tile) * apart, apart, tiles.rows(tile), 0, blocks, tile_[0]);
        for (i64 r = 0, i = tiles.first(tile); r < tiles.rows(tile); r++, i++) {
          if (!op_.weights.data) {
            std::copy_n(tile_[r], blocks * BLOCK, scores + i * stride() + first);
            continue;
          }
          float* sums = scores + i / heads * stride() + first;
          vec weight = splat(op_.weights[run.first_row + i / heads][i % heads]);
          if (i % heads == 0) std::fill_n(sums, blocks * BLOCK, 0.0f);
          for (i64 at = 0; at < blocks * BLOCK; at += LANES) {
            store(sums + at, fma(weight, max(load(tile_[r] + at), vec{}), load(sums + at)));
          }
        }
      }
    }
  }

  // A number that is greater for a greater score, and of equal scores for the earlier candidate.
  static i64 rank(float score, i64 candidate) {
    score += 0.0f;  // there are two zeros
    i64 bits = load<int32_t>(&score);
    return (bits < 0 ? bits ^ INT32_MAX : bits) * (i64(1) << 32) + (INT32_MAX - candidate);
  }

  void choose(const TokenRun& run, const float* scores, i64 part, i64 parts) const {
    for (i64 i = part; i < run.tokens * lists_; i += parts) {
      i64 token = i / lists_, all = candidates(run.position + token);
      float *out = op_.out[run.first_row + token] + i % lists_ * (op_.count + op_.tail), *end = out + op_.count;
      if (op_.tail) *end = written(run.position + token);
      for (i64 number = 0; number < (all <= op_.count ? all : op_.first); number++) *out++ = number;
      if (all > op_.count) {
        out = choose_between(out, scores + i * stride(), run.position + token);
        for (i64 number = all - op_.last; number < all; number++) *out++ = number;
      }
      std::fill(out, end, -1.0f);
    }
  }

  // Writes the best of the candidates between those that are always chosen. Returns the end of them.
  float* choose_between(float* out, const float* scores, i64 position) const {
    static thread_local std::vector<i64> ranks, partly_sorted;
    ranks.clear();
    i64 end = candidates(position) - op_.last, seen = written(position), wanted = op_.count - op_.first - op_.last;
    for (i64 at = 0; at < i64(entries_.size()) && entries_[at] < seen; at += op_.block) {
      i64 number = op_.block == 1 ? entries_[at] : entries_[at] / op_.block;
      if (number < op_.first || number >= end) continue;
      ranks.push_back(
          rank(*std::max_element(scores + at, scores + at + std::min(op_.block, seen - entries_[at])), number));
    }
    if (has_unfinished(position) && !op_.last) ranks.push_back(rank(0, end - 1));
    i64 best_left_out = INT64_MIN;
    if (i64(ranks.size()) > wanted) {
      partly_sorted = ranks;
      std::nth_element(partly_sorted.begin(), partly_sorted.begin() + wanted, partly_sorted.end(), std::greater<>());
      best_left_out = partly_sorted[wanted];
    }
    for (i64 each : ranks) {
      if (each > best_left_out) *out++ = INT32_MAX - (each & INT32_MAX);
    }
    return out;
  }

  alignas(64) float tile_[ROWS][SCORE_STRIDE];
  const ChooseKeys& op_;
  const Heads& heads_;
  const Worker& worker_;
  const i64 lists_;
  SpanProducts<D> products_;
  Stager<D> stager_;
  std::vector<int32_t> entries_;
};

inline void run(const ChooseKeys& op, const Worker& worker) {
  with_staged_dtype(op.pages, [&](auto dtype) { KeyChooser<dtype()>(op, worker).run(); });
}

}  // namespace regraft
