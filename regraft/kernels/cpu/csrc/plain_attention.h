// Attention on ordinary [batch][heads][tokens][dim] tensors with any mask. Each span is laid out as blocks when needed.
#pragma once

#include "pack.h"
#include "span.h"

namespace regraft {

// Strides are in elements, and the last dimension is contiguous.
struct Strided {
  char* data;
  i64 batch_stride, head_stride, token_stride;

  template <typename T>
  T* at(i64 batch, i64 head, i64 token) const {
    return reinterpret_cast<T*>(data) + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct PlainAttention {
  Dtype dtype;  // of keys and values; queries and the output are floats
  Heads heads;
  i64 batch, query_tokens, key_tokens;
  Strided queries, keys, values, out;
  Strided mask;  // null, booleans (true is visible), or floats to add
  i64 boolean_mask;
  Scoring scoring;
  i64 causal;  // query i sees keys 0 to i
};

struct ApplyMask {
  bool present, boolean;
  bool active() const { return present; }
  void operator()(const Query& query, float* scores, i64 first_slot, i64 begin, i64 end) const {
    if (boolean) {
      const uint8_t* visible = static_cast<const uint8_t*>(query.mask) + first_slot;
      for (i64 i = begin; i < end; i++) scores[i] = visible[i] ? scores[i] : -INFINITY;
    } else {
      const float* bias = static_cast<const float*>(query.mask) + first_slot;
      for (i64 i = begin; i < end; i++) scores[i] += bias[i];
    }
  }
};

// A run is some tokens' queries for one key head. Many runs are each taken through all their spans. Few are cut by
// span, so that all threads have work; the spans are merged in the same order either way.
template <Dtype D>
class PlainAttender {
 public:
  PlainAttender(const PlainAttention& op, const Worker& worker)
      : op_(op),
        heads_(op.heads),
        worker_(worker),
        spans_(op.heads, op.scoring, {op.mask.data != nullptr, op.boolean_mask != 0}),
        run_tokens_(std::max<i64>(RUN_QUERIES / heads_.group(), 1)),
        lanes_(op.batch * heads_.key_heads),
        runs_(ceil_div(op.query_tokens, run_tokens_) * lanes_) {}

  void run() {
    i64 spans = ceil_div(op_.key_tokens, SPAN), queries = op_.query_tokens * heads_.group();
    if (queries > SPLIT_QUERIES || spans < 2 || op_.causal || runs_ >= 4 * worker_.threads) {
      return worker_.share(runs_, [&](i64 index) { attend_whole(run_at(index)); });
    }
    static thread_local Scratch memory;
    i64 size = heads_.result_size(), tasks = runs_ * spans;
    float* parts = worker_.made_once([&] { return memory.get<float>(tasks * queries * size); });
    for (i64 task = tasks * worker_.index / worker_.threads; task < tasks * (worker_.index + 1) / worker_.threads;
         task++) {
      Run run = run_at(task / spans);
      const std::vector<Query>& list = list_queries(run, parts + task * queries * size);
      spans_.stage(list.data(), queries);
      spans_.attend(list.data(), queries, lay_out(run, task % spans * SPAN, op_.key_tokens), {}, false);
    }
    worker_.wait_for_all();
    float* result = QueryList::of_this_thread().results.get<float>(size);
    for (i64 i = worker_.index; i < runs_ * queries; i += worker_.threads) {
      Run run = run_at(i / queries);
      start_result(result, heads_, op_.scoring, head_of(run, i % queries));
      for (i64 task = i / queries * spans; task < (i / queries + 1) * spans; task++) {
        merge_result(result, parts + (task * queries + i % queries) * size, heads_.value_width());
      }
      finish(run, i % queries, result);
    }
  }

 private:
  static constexpr i64 RUN_QUERIES = 384;  // enough to repay laying out the keys
  static constexpr i64 SPLIT_QUERIES = 64;

  struct Run {
    i64 batch, key_head, first_token, queries;
  };

  // Later tokens see more keys, and long tasks should start first.
  Run run_at(i64 index) const {
    i64 first = (runs_ / lanes_ - 1 - index / lanes_) * run_tokens_;
    return {index % lanes_ / heads_.key_heads, index % heads_.key_heads, first,
            std::min(run_tokens_, op_.query_tokens - first) * heads_.group()};
  }

  i64 head_of(const Run& run, i64 query) const { return run.key_head * heads_.group() + query % heads_.group(); }
  i64 token_of(const Run& run, i64 query) const { return run.first_token + query / heads_.group(); }

  const std::vector<Query>& list_queries(const Run& run, float* results) const {
    std::vector<Query>& queries = QueryList::of_this_thread().queries;
    for (i64 i = 0; i < run.queries; i++) {
      i64 head = head_of(run, i), token = token_of(run, i);
      i64 end = op_.causal ? std::min(token + 1, op_.key_tokens) : op_.key_tokens;
      const void* mask = op_.boolean_mask ? static_cast<void*>(op_.mask.at<uint8_t>(run.batch, head, token))
                                          : op_.mask.at<float>(run.batch, head, token);
      queries.push_back(
          {op_.queries.at<float>(run.batch, head, token), 0, end, mask, results + i * heads_.result_size()});
    }
    return queries;
  }

  Span<D> lay_out(const Run& run, i64 first_slot, i64 end) const {
    static thread_local Scratch scratch;
    Stored<D>* block = scratch.get<Stored<D>>(SPAN_BLOCKS * heads_.block_size());
    Span<D> span{first_slot, {}};
    for (i64 slot = first_slot; slot < std::min(first_slot + SPAN, end); slot += BLOCK, block += heads_.block_size()) {
      i64 slots = std::min(BLOCK, end - slot);
      span.blocks[(slot - first_slot) / BLOCK] = block;
      pack_panel<D>(block, op_.keys.at<Stored<D>>(run.batch, run.key_head, slot), slots, heads_.key_dim,
                    op_.keys.token_stride, 1);
      Stored<D>* panels = block + heads_.keys_size();
      if (slots < BLOCK) std::fill_n(panels, heads_.value_width() * BLOCK, 0);
      for (i64 column = 0; column < heads_.value_dim; column += PANEL) {
        pack_panel<D>(panels + column * BLOCK, op_.values.at<Stored<D>>(run.batch, run.key_head, slot) + column,
                      std::min(PANEL, heads_.value_dim - column), slots, 1, op_.values.token_stride);
      }
    }
    return span;
  }

  void attend_whole(const Run& run) {
    float* results = QueryList::of_this_thread().results.get<float>(run.queries * heads_.result_size());
    const std::vector<Query>& queries = list_queries(run, results);
    for (i64 i = 0; i < run.queries; i++) start_result(queries[i].result, heads_, op_.scoring, head_of(run, i));
    spans_.stage(queries.data(), run.queries);
    for (i64 start = 0, end = queries.back().end; start < end; start += SPAN) {
      spans_.attend(queries.data(), run.queries, lay_out(run, start, end), {}, true);
    }
    for (i64 i = 0; i < run.queries; i++) finish(run, i, queries[i].result);
  }

  void finish(const Run& run, i64 query, const float* result) const {
    finish_result(op_.out.at<float>(run.batch, head_of(run, query), token_of(run, query)), result, heads_);
  }

  const PlainAttention& op_;
  const Heads& heads_;
  const Worker& worker_;
  SpanAttention<D, ApplyMask> spans_;
  const i64 run_tokens_, lanes_, runs_;
};

inline void run(const PlainAttention& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) { PlainAttender<dtype()>(op, worker).run(); });
}

}  // namespace regraft
