// Attention on ordinary [batch][heads][tokens][dim] tensors with any mask. Each span is laid out as blocks when needed.
#pragma once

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

template <Dtype D>
void attend_plain(const PlainAttention& op, const Worker& worker) {
  constexpr i64 RUN_QUERIES = 384;  // enough to repay laying out the keys
  const Heads& heads = op.heads;
  i64 group = heads.group(), run_tokens = std::max<i64>(RUN_QUERIES / group, 1);
  i64 runs = ceil_div(op.query_tokens, run_tokens), lanes = op.batch * heads.key_heads;
  static thread_local Scratch scratch;
  Stored<D>* blocks = scratch.get<Stored<D>>(SPAN_BLOCKS * heads.block_size());
  SpanAttention<D, ApplyMask> spans(heads, op.scoring, {op.mask.data != nullptr, op.boolean_mask != 0});

  worker.share(runs * lanes, [&](i64 task) {
    i64 batch = task % lanes / heads.key_heads, key_head = task % heads.key_heads;
    i64 first = (runs - 1 - task / lanes) * run_tokens, tokens = std::min(run_tokens, op.query_tokens - first);
    QueryList& list = QueryList::of_this_thread();
    float* result = list.results.get<float>(tokens * group * heads.result_size());
    for (i64 token = first; token < first + tokens; token++) {
      i64 end = op.causal ? std::min(token + 1, op.key_tokens) : op.key_tokens;
      for (i64 head = key_head * group; head < (key_head + 1) * group; head++, result += heads.result_size()) {
        const void* mask = op.boolean_mask ? static_cast<void*>(op.mask.at<uint8_t>(batch, head, token))
                                           : op.mask.at<float>(batch, head, token);
        list.queries.push_back({op.queries.at<float>(batch, head, token), 0, end, mask, result});
        start_result(result, heads, op.scoring, head);
      }
    }
    spans.stage(list.queries.data(), tokens * group);
    for (i64 start = 0, end = list.queries.back().end; start < end; start += SPAN) {
      Span<D> span{start, {}};
      for (i64 slot = 0; slot < std::min(SPAN, end - start); slot++) {
        Stored<D>* block = blocks + slot / BLOCK * heads.block_size();
        span.blocks[slot / BLOCK] = block;
        write_slot<D>(block, slot % BLOCK, op.keys.at<Stored<D>>(batch, key_head, start + slot),
                      op.values.at<Stored<D>>(batch, key_head, start + slot), heads);
      }
      spans.attend(list.queries.data(), tokens * group, span, span, true);
    }
    for (i64 i = 0; i < tokens * group; i++) {
      float* out = op.out.at<float>(batch, key_head * group + i % group, first + i / group);
      finish_result(out, list.queries[i].result, heads);
    }
  });
}

inline void run(const PlainAttention& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) { attend_plain<dtype()>(op, worker); });
}

}  // namespace regraft
