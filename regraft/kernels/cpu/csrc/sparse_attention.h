// Attention over chosen entries of the cache. A token's entries are lined up in order, and cut into spans there.
#pragma once

#include "paged_attention.h"

namespace regraft {

struct SparseAttention {
  Pages pages, recent;
  Rows queries, out;
  Scoring scoring;
  Rows chosen;  // [lists][count], or null for all entries
  i64 lists, count, block, window;
};

template <Dtype D>
class SparseAttender {
 public:
  SparseAttender(const SparseAttention& op, const Worker& worker)
      : op_(op),
        heads_(op.pages.heads),
        worker_(worker),
        spans_(heads_, op.scoring, AdjustScores{BLOCK, 0, 0, nullptr}, op.pages.row_width),
        stager_(op.pages) {}

  void run() {
    i64 group = heads_.group();
    const std::vector<TokenRun>& runs = token_runs(op_.pages, worker_, std::max<i64>(RUN_QUERIES / group, 1));
    // Few tokens keep the threads busy only if these share out the heads, though each then stages the same keys.
    i64 tasks = runs.size() * heads_.key_heads;
    i64 slices = std::clamp<i64>(worker_.threads / std::max<i64>(tasks, 1), 1, ceil_div(group, SpanProducts<D>::ROWS));
    worker_.share(tasks * slices, [&](i64 task) {
      i64 head = task / slices % heads_.key_heads, first = head * group, slice = task % slices;
      attend_run(runs[task / slices / heads_.key_heads], head, first + group * slice / slices,
                 first + group * (slice + 1) / slices);
    });
  }

 private:
  static constexpr i64 RUN_QUERIES = 96;

  i64 written(i64 position) const { return (position + 1) / op_.pages.ratio; }

  // Calls `visit(first, end)` for each range of entries that a token has chosen.
  template <typename Visit>
  void chosen_ranges(i64 row, i64 position, i64 key_head, Visit visit) const {
    i64 end = written(position);
    if (!op_.chosen.data) return visit(0, end);
    const float* list = op_.chosen[row] + key_head % op_.lists * op_.count;
    for (i64 i = 0; i < op_.count; i++) {
      if (!(list[i] >= 0 && list[i] * op_.block < end)) continue;
      visit(i64(list[i]) * op_.block, std::min((i64(list[i]) + 1) * op_.block, end));
    }
  }

  bool sees_all(i64 row, i64 position, i64 key_head) const {
    i64 count = 0;
    chosen_ranges(row, position, key_head, [&](i64 first, i64 end) { count += end - first; });
    return count == written(position) && !op_.window;
  }

  // Tokens that are still within their budget have the same rows as far as each sees, so those are staged once.
  void attend_run(const TokenRun& run, i64 key_head, i64 first_head, i64 end_head) {
    i64 together = 0;
    while (together < run.tokens && sees_all(run.first_row + together, run.position + together, key_head)) together++;
    for (i64 token = 0, count; token < run.tokens; token += count) {
      count = std::max<i64>(together - token, 1);
      attend({run.segment, run.first_row + token, run.position + token, count}, key_head, first_head, end_head);
    }
  }

  void attend(const TokenRun& run, i64 key_head, i64 first_head, i64 end_head) {
    static thread_local std::vector<const char*> rows;
    rows.clear();
    i64 last = run.position + run.tokens - 1, size = heads_.result_size();
    chosen_ranges(run.first_row + run.tokens - 1, last, key_head, [&](i64 first, i64 end) {
      while (first < end) rows.push_back(op_.pages.entry(run.segment, key_head, first++));
    });
    for (i64 at = std::max<i64>(last - op_.window + 1, 0); at <= last; at++) {
      rows.push_back(op_.recent.entry(run.segment, key_head, at));
    }

    QueryList& list = QueryList::of_this_thread();
    float* result = list.results.get<float>(run.tokens * (end_head - first_head) * size);
    for (i64 token = 0; token < run.tokens; token++) {
      i64 end = rows.size() - (written(last) - written(run.position + token));
      for (i64 head = first_head; head < end_head; head++, result += size) {
        list.add(op_.queries[run.first_row + token] + head * heads_.key_dim, 0, end, result, nullptr, token, head);
        start_result(result, heads_, op_.scoring, head);
      }
    }
    spans_.stage(list.queries.data(), list.queries.size());
    for (i64 first = 0; first < i64(rows.size()); first += SPAN) {
      spans_.attend(list.queries.data(), list.queries.size(), stager_.span(rows, first), Span<D>{}, true);
    }
    for (const Query& query : list.queries) {
      finish_result(op_.out[run.first_row + query.position] + query.head * heads_.value_dim, query.result, heads_);
    }
  }

  const SparseAttention& op_;
  const Heads& heads_;
  const Worker& worker_;
  SpanAttention<D, AdjustScores> spans_;
  Stager<D> stager_;
};

inline void run(const SparseAttention& op, const Worker& worker) {
  with_staged_dtype(op.pages, [&](auto dtype) { SparseAttender<dtype()>(op, worker).run(); });
}

}  // namespace regraft
