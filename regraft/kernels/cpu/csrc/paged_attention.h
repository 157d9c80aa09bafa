// Attention over the pages of the cache, to all the keys that a mask shows.
#pragma once

#include <tuple>
#include <utility>

#include "span.h"
#include "staging.h"

namespace regraft {

struct PagedAttention {
  Pages pages;
  Rows queries, out;
  Scoring scoring;
  i64 window, chunk;  // 0 is none
  i64 causal, cross;
  const float* bias;  // [query_heads][2 * reach + 1], or null
  i64 reach;
  const float* slopes;  // [query_heads], or null
  Rows ahead;           // how many later tokens each query sees; null for none
  Rows token_bias;      // [query_heads][reach + 1], or null
  Rows token_sinks;     // [query_heads], or null
};

// Adds any bias by distance, and hides the unused slots at the end of each page.
struct AdjustScores {
  i64 page_size;
  i64 direction;  // in which a later key lies in a query's bias; 0 if there is none
  i64 reach;
  const float* slopes;
  bool active() const { return direction || slopes || page_size % BLOCK != 0; }
  void operator()(const Query& query, float* scores, i64 first_slot, i64 begin, i64 end) const {
    const float* bias = static_cast<const float*>(query.mask);
    i64 slots = round_up(page_size, BLOCK), page = (first_slot + begin) / slots, within = (first_slot + begin) % slots;
    for (i64 i = begin; i < end; i++) {
      if (within >= page_size) {
        scores[i] = -INFINITY;
      } else {
        i64 distance = page * page_size + within - query.position;
        if (direction) scores[i] += bias[std::clamp(direction * distance, -reach, reach)];
        if (slopes) scores[i] += slopes[query.head] * distance;
      }
      if (++within == slots) within = 0, page++;
    }
  }
};

// Prompts are cut into runs of tokens, each taken through all its spans. Decoding tokens are cut by span instead, so
// that one long request keeps all threads busy and requests with a common prefix read it once.
struct AttentionPlan {
  struct Run {
    i64 segment, first_token, tokens;
  };
  struct Decoder {
    i64 segment, begin, end, first_part;
    i64 first_span() const { return begin / SPAN; }
    i64 spans() const { return ceil_div(end, SPAN) - first_span(); }
  };
  struct Visit {
    i64 span, first_page, decoder;
  };
  struct Meet {
    i64 first_visit, visits;
  };
  std::vector<Run> runs;
  std::vector<Decoder> decoders;
  std::vector<Visit> visits;
  std::vector<Meet> meets;  // visits of the same pages
  // A unit is the query heads of one key head, or some of them if threads would be idle otherwise.
  // Task i is unit i % units of meet i / units, so that a thread goes through pages from end to end.
  i64 units;
  std::vector<i64> share_starts;  // in tasks, and then their number
  float* parts;                   // [span of a decoder][query_heads] results
  Scratch part_memory;
  // For a lone request with few tasks, whoever computes a unit's last span merges them all. Else null.
  struct alignas(64) Count {
    i64 spans;
  }* finished;  // [units]
  Scratch count_memory;
};

template <Dtype D>
class PagedAttender {
 public:
  PagedAttender(const PagedAttention& op, const Worker& worker)
      : op_(op),
        pages_(op.pages),
        heads_(op.pages.heads),
        worker_(worker),
        spans_(heads_, op.scoring,
               AdjustScores{pages_.page_size, op.token_bias.data ? -1 : op.bias != nullptr, op.reach, op.slopes},
               pages_.coded_bytes ? pages_.coded_bytes / 2 : pages_.row_width),
        stager_(pages_) {}

  void run() {
    const AttentionPlan& plan = current_plan();
    i64 runs = plan.runs.size() * heads_.key_heads;
    worker_.share(runs + plan.share_starts.size() - 1, [&](i64 task) {
      if (task < runs) return attend_run(plan.runs[task / heads_.key_heads], task % heads_.key_heads);
      attend_meets(plan, plan.share_starts[task - runs], plan.share_starts[task - runs + 1]);
    });
    if (plan.decoders.empty() || plan.finished) return;
    worker_.wait_for_all();
    i64 merges = plan.decoders.size() * heads_.query_heads;
    i64 end = merges * (worker_.index + 1) / worker_.threads;
    for (i64 i = merges * worker_.index / worker_.threads, count; i < end; i += count) {
      worker_.note_work();
      count = std::min(end - i, heads_.query_heads - i % heads_.query_heads);
      merge_parts(plan, plan.decoders[i / heads_.query_heads], i % heads_.query_heads, count);
    }
  }

 private:
  static constexpr i64 LEAST_SHARE_TASKS = 4, FEW_TASKS = 8;  // for each thread
  static constexpr i64 READ_COST = 16;                        // of a slot from memory, in queries that meet it
  static constexpr i64 RUN_QUERIES = ON_AMX<D> ? 192 : 96, MEET_QUERIES = 48, MOST_PART_FLOATS = 4 << 20;

  std::pair<i64, i64> visible_slots(const Segment& segment, i64 token) const {
    if (op_.cross) return {0, pages_.slot(segment.source_length - 1) + 1};
    i64 position = segment.position + token, begin = 0, end = position + 1;
    if (op_.ahead.data) end += std::min(i64(*op_.ahead[segment.first_row + token]), segment.length - 1 - token);
    if (!op_.causal) end = std::min(segment.position + segment.length, op_.window ? position + op_.window : INT64_MAX);
    if (op_.window) begin = std::max<i64>(position - op_.window + 1, 0);
    if (op_.chunk) {
      i64 chunk_begin = position / op_.chunk * op_.chunk;
      begin = std::max(begin, chunk_begin);
      end = std::min(end, chunk_begin + op_.chunk);
    }
    return {pages_.slot(begin), pages_.slot(end - 1) + 1};
  }

  // Points to the bias for the query's own key.
  const float* bias_of(i64 row, i64 head) const {
    if (op_.token_bias.data) return op_.token_bias[row] + head * (op_.reach + 1);
    return op_.bias ? op_.bias + head * (2 * op_.reach + 1) + op_.reach : nullptr;
  }

  Scoring scoring_of(i64 row) const {
    return {op_.scoring.scale, op_.scoring.softcap, op_.token_sinks.data ? op_.token_sinks[row] : op_.scoring.sinks};
  }

  // Layers that follow one another mostly have the same plan.
  const AttentionPlan& current_plan() const {
    auto inputs = [](const PagedAttention& op) {
      const Pages& pages = op.pages;
      return std::tie(pages.table, pages.page_size, pages.dtype, pages.heads.query_heads, pages.heads.key_heads,
                      pages.heads.value_dim, pages.row_width, op.window, op.chunk, op.causal, op.cross);
    };
    static thread_local const AttentionPlan* plan;
    auto last = static_cast<const PagedAttention*>(std::exchange(worker_.last_attention, &op_));
    if (!last || inputs(*last) != inputs(op_)) plan = worker_.made_once([&] { return make_plan(); });
    return *plan;
  }

  const AttentionPlan* make_plan() const {
    static thread_local AttentionPlan plan;
    plan.runs.clear(), plan.decoders.clear(), plan.visits.clear(), plan.meets.clear();
    i64 parts = 0, part_size = heads_.query_heads * heads_.result_size();
    i64 queries = 0;
    for (i64 s = 0; s < worker_.segments; s++) queries += pages_.segments[s].length * heads_.query_heads;
    i64 run_tokens = std::max<i64>(worker_.task_size(queries, RUN_QUERIES / 4, RUN_QUERIES) / heads_.group(), 1);
    for (i64 s = 0; s < worker_.segments; s++) {
      const Segment& segment = pages_.segments[s];
      auto [begin, end] = visible_slots(segment, 0);
      AttentionPlan::Decoder decoder{s, begin, end, parts};
      if (segment.length == 1 && (parts + decoder.spans()) * part_size <= MOST_PART_FLOATS) {
        for (i64 span = decoder.first_span(); span * SPAN < end; span++) {
          i64 first_page = pages_.page(s, std::max(span * SPAN, begin) / BLOCK);
          plan.visits.push_back({span, first_page, i64(plan.decoders.size())});
        }
        parts += decoder.spans();
        plan.decoders.push_back(decoder);
        continue;
      }
      // Later tokens see more keys, and long tasks should start first.
      for (i64 first = (segment.length - 1) / run_tokens * run_tokens; first >= 0; first -= run_tokens) {
        plan.runs.push_back({s, first, std::min(run_tokens, segment.length - first)});
      }
    }
    std::sort(plan.visits.begin(), plan.visits.end(), [](const auto& a, const auto& b) {
      return std::tie(a.first_page, a.span, a.decoder) < std::tie(b.first_page, b.span, b.decoder);
    });
    for (size_t i = 0; i < plan.visits.size(); i++) {
      if (i > 0 && plan.meets.back().visits * heads_.group() < MEET_QUERIES &&
          same_pages(plan, plan.visits[i - 1], plan.visits[i])) {
        plan.meets.back().visits++;
      } else {
        plan.meets.push_back({i64(i), 1});
      }
    }
    // Shared spans wait for arithmetic and the others for memory, in a ratio that depends on the machine. So each
    // thread gets its part of both.
    std::sort(plan.meets.begin(), plan.meets.end(), [](const auto& a, const auto& b) {
      return std::pair(a.visits == 1, a.first_visit) < std::pair(b.visits == 1, b.first_visit);
    });
    i64 shared = std::count_if(plan.meets.begin(), plan.meets.end(), [](const auto& meet) { return meet.visits > 1; });
    choose_units(plan);
    plan.share_starts.assign(1, 0);
    add_shares(plan, 0, shared), add_shares(plan, shared, plan.meets.size());
    plan.parts = plan.part_memory.get<float>(parts * part_size);
    return &plan;
  }

  void choose_units(AttentionPlan& plan) const {
    i64 meets = plan.meets.size(), split = 1, group = heads_.group();
    while (split < group && (group % split || meets * heads_.key_heads * split < worker_.threads)) split++;
    plan.units = heads_.key_heads * split;
    bool is_small = worker_.segments == 1 && meets * plan.units <= FEW_TASKS * worker_.threads;
    plan.finished = is_small ? plan.count_memory.get<AttentionPlan::Count>(plan.units) : nullptr;
    if (is_small) std::fill_n(plan.finished, plan.units, AttentionPlan::Count{0});
  }

  // Cuts the tasks of some meets into shares. In each round the threads get half of what remains, and in the last all:
  // long shares keep memory streaming, and short ones at the end even out the threads.
  void add_shares(AttentionPlan& plan, i64 first_meet, i64 last_meet) const {
    auto cost = [&](const AttentionPlan::Meet& meet) {
      const AttentionPlan::Visit& visit = plan.visits[meet.first_visit];
      const AttentionPlan::Decoder& decoder = plan.decoders[visit.decoder];
      i64 slots = std::min(decoder.end, (visit.span + 1) * SPAN) - std::max(decoder.begin, visit.span * SPAN);
      return (slots + BLOCK) * (meet.visits * heads_.query_heads / plan.units + READ_COST);
    };
    i64 heads = plan.units, total = 0, passed = 0, share = 1;
    i64 threads = worker_.threads, rounds = 1;
    while (((last_meet - first_meet) * heads / threads >> rounds) >= LEAST_SHARE_TASKS) rounds++;
    if (i64 tasks = (last_meet - first_meet) * heads; tasks <= threads) {
      for (i64 task = 1; task <= tasks; task++) plan.share_starts.push_back(first_meet * heads + task);
      return;
    }
    auto cost_through = [&](i64 share) {
      i64 round = std::min(share / threads, rounds - 1), rest = total >> round;
      return total - rest + (round + 1 < rounds ? rest - rest / 2 : rest) * (share - round * threads) / threads;
    };
    for (i64 meet = first_meet; meet < last_meet; meet++) total += cost(plan.meets[meet]) * heads;
    for (i64 meet = first_meet; meet < last_meet; meet++) {
      i64 each = cost(plan.meets[meet]);
      for (; share <= rounds * threads && cost_through(share) <= passed + each * heads; share++) {
        i64 end = meet * heads + (cost_through(share) - passed + each / 2) / each;
        if (end > plan.share_starts.back()) plan.share_starts.push_back(end);
      }
      passed += each * heads;
    }
  }

  bool same_pages(const AttentionPlan& plan, const AttentionPlan::Visit& a, const AttentionPlan::Visit& b) const {
    if (a.span != b.span || a.first_page != b.first_page) return false;
    const AttentionPlan::Decoder &x = plan.decoders[a.decoder], &y = plan.decoders[b.decoder];
    if (std::max(x.begin, y.begin) > a.span * SPAN || std::min(x.end, y.end) < (a.span + 1) * SPAN) return false;
    for (i64 block = a.span * SPAN_BLOCKS; block < (a.span + 1) * SPAN_BLOCKS; block++) {
      if (pages_.page(x.segment, block) != pages_.page(y.segment, block)) return false;
    }
    return true;
  }

  Span<D> span_of(i64 segment, i64 head, i64 span, i64 begin, i64 end) const {
    Span<D> result{span * SPAN, {}};
    i64 first = span * SPAN_BLOCKS, last = std::min(first + SPAN_BLOCKS, ceil_div(end, BLOCK));
    for (i64 block = std::max(first, begin / BLOCK); block < last; block++) {
      result.blocks[block - first] =
          pages_.row_width ? first_row_of(segment, head, block) : pages_.block<D>(segment, head, block);
    }
    return result;
  }

  const Stored<D>* first_row_of(i64 segment, i64 head, i64 block) const {
    i64 position = block / pages_.page_blocks() * pages_.page_size + block % pages_.page_blocks() * BLOCK;
    return reinterpret_cast<const Stored<D>*>(pages_.entry(segment, head, position));
  }

  // Takes the queries through a span, whose slots from `end` on may hold anything.
  void attend(const QueryList& list, const Span<D>& span, i64 end, const Span<D>& next, bool merge) {
    if (!pages_.row_width) return spans_.attend(list.queries.data(), list.queries.size(), span, next, merge);
    Span<D> staged{span.first_slot, {}};
    for (i64 b = 0; b < SPAN_BLOCKS; b++) {
      if (!span.blocks[b]) continue;
      const char* rows[BLOCK] = {};
      i64 slot = span.first_slot + b * BLOCK, in_page = pages_.page_size - slot % (pages_.page_blocks() * BLOCK);
      for (i64 i = 0; i < std::min({BLOCK, in_page, end - slot}); i++) {
        rows[i] = reinterpret_cast<const char*>(span.blocks[b]) + i * pages_.entry_bytes();
      }
      staged.blocks[b] = stager_.block(b, rows);
    }
    spans_.attend(list.queries.data(), list.queries.size(), staged, next, merge);
  }

  void attend_run(const AttentionPlan::Run& run, i64 key_head) {
    const Segment& segment = pages_.segments[run.segment];
    QueryList& list = QueryList::of_this_thread();
    i64 group = heads_.group(), count = run.tokens * group;
    float* result = list.results.get<float>(count * heads_.result_size());
    for (i64 token = run.first_token; token < run.first_token + run.tokens; token++) {
      auto [begin, end] = visible_slots(segment, token);
      fetch_ahead(op_.queries[segment.first_row + token] + key_head * group * heads_.key_dim, group * heads_.key_dim);
      for (i64 head = key_head * group; head < (key_head + 1) * group; head++, result += heads_.result_size()) {
        list.add(op_.queries[segment.first_row + token] + head * heads_.key_dim, begin, end, result,
                 bias_of(segment.first_row + token, head), segment.position + token, head);
        start_result(result, heads_, scoring_of(segment.first_row + token), head);
      }
    }
    spans_.stage(list.queries.data(), count);
    await_write(pages_, key_head, worker_);
    float* out = op_.out[segment.first_row + run.first_token] + key_head * group * heads_.value_dim;
    for (i64 token = 0; token < run.tokens; token++)
      fetch_ahead(out + token * op_.out.stride, group * heads_.value_dim);
    i64 begin = list.queries.front().begin, end = list.queries.back().end;
    Span<D> next = span_of(run.segment, key_head, begin / SPAN, begin, end);
    for (i64 index = begin / SPAN; index * SPAN < end; index++) {
      Span<D> span = std::exchange(next, span_of(run.segment, key_head, index + 1, begin, end));
      attend(list, span, end, next, true);
    }
    for (i64 token = 0; token < run.tokens; token++, out += op_.out.stride) {
      for (i64 i = 0; i < group; i++)
        finish_result(out + i * heads_.value_dim, list.queries[token * group + i].result, heads_);
    }
  }

  float* part(const AttentionPlan& plan, const AttentionPlan::Decoder& decoder, i64 span, i64 head) const {
    i64 index = decoder.first_part + span - decoder.first_span();
    return plan.parts + (index * heads_.query_heads + head) * heads_.result_size();
  }

  void attend_meets(const AttentionPlan& plan, i64 first, i64 last) {
    i64 units = plan.units, group = heads_.query_heads / units, split = units / heads_.key_heads;
    auto span_of_task = [&](i64 task) {
      const AttentionPlan::Visit& visit = plan.visits[plan.meets[task / units].first_visit];
      const AttentionPlan::Decoder& decoder = plan.decoders[visit.decoder];
      return span_of(decoder.segment, task % units / split, visit.span, decoder.begin, decoder.end);
    };
    Span<D> next = span_of_task(first);
    auto fetch_queries = [&](i64 task) {
      const AttentionPlan::Meet& meet = plan.meets[task / units];
      for (i64 v = meet.first_visit; v < meet.first_visit + meet.visits; v++) {
        const float* row = op_.queries[pages_.segments[plan.decoders[plan.visits[v].decoder].segment].first_row];
        fetch_ahead(row + task % units * group * heads_.key_dim, group * heads_.key_dim);
      }
    };
    fetch_queries(first);
    for (i64 task = first; task < last; task++) {
      const AttentionPlan::Meet& meet = plan.meets[task / units];
      QueryList& list = QueryList::of_this_thread();
      for (i64 v = meet.first_visit; v < meet.first_visit + meet.visits; v++) {
        const AttentionPlan::Decoder& decoder = plan.decoders[plan.visits[v].decoder];
        const Segment& segment = pages_.segments[decoder.segment];
        const float* row = op_.queries[segment.first_row];
        for (i64 head = task % units * group; head < (task % units + 1) * group; head++) {
          list.add(row + head * heads_.key_dim, decoder.begin, decoder.end,
                   part(plan, decoder, plan.visits[v].span, head), bias_of(segment.first_row, head), segment.position,
                   head);
        }
      }
      Span<D> span = std::exchange(next, task + 1 < last ? span_of_task(task + 1) : Span<D>{});
      spans_.stage(list.queries.data(), list.queries.size());
      if (task + 1 < last) fetch_queries(task + 1);
      i64 end = list.queries.front().end;
      if (end <= span.first_slot + SPAN) await_write(pages_, task % units / split, worker_);
      attend(list, span, end, next, false);
      if (!plan.finished) continue;
      i64* spans = &plan.finished[task % units].spans;
      if (__atomic_add_fetch(spans, 1, __ATOMIC_ACQ_REL) < plan.decoders[0].spans()) continue;
      *spans = 0;  // for the next layer
      merge_parts(plan, plan.decoders[0], task % units * group, group);
    }
  }

  // The heads go through each span together, so that their chains of dependent merges overlap.
  void merge_parts(const AttentionPlan& plan, const AttentionPlan::Decoder& decoder, i64 first_head, i64 count) const {
    i64 size = heads_.result_size();
    float* results = QueryList::of_this_thread().results.get<float>(count * size);
    i64 row = pages_.segments[decoder.segment].first_row;
    float* out = op_.out[row] + first_head * heads_.value_dim;
    fetch_ahead(part(plan, decoder, decoder.first_span(), first_head), count * size);
    fetch_ahead(out, count * heads_.value_dim);
    for (i64 i = 0; i < count; i++) start_result(results + i * size, heads_, scoring_of(row), first_head + i);
    for (i64 span = decoder.first_span(); span * SPAN < decoder.end; span++) {
      const float* parts = part(plan, decoder, span, first_head);
      for (i64 i = 0; i < count; i++) {
        fetch_ahead(parts + (heads_.query_heads + i) * size, size);
        merge_result(results + i * size, parts + i * size, heads_.value_width());
      }
    }
    for (i64 i = 0; i < count; i++) finish_result(out + i * heads_.value_dim, results + i * size, heads_);
  }

  const PagedAttention& op_;
  const Pages& pages_;
  const Heads& heads_;
  const Worker& worker_;
  SpanAttention<D, AdjustScores> spans_;
  Stager<D> stager_;
};

inline void run(const PagedAttention& op, const Worker& worker) {
  with_dtype(op.pages.row_width ? staged_dtype(op.pages) : op.pages.dtype,
             [&](auto dtype) { PagedAttender<dtype()>(op, worker).run(); });
}

}  // namespace regraft
