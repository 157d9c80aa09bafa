// The pages of the cache, and the kernels that write them and read them back.
#pragma once

#include "blocks.h"
#include "coded_rows.h"
#include "team.h"

namespace regraft {

template <Dtype D>
INLINE void widen_row(float* target, const void* source, i64 count) {
  const Stored<D>* row = static_cast<const Stored<D>*>(source);
  i64 i = 0;
  if constexpr (D == Dtype::f16) {
    for (; i + LANES <= count; i += LANES) store(target + i, from_f16(load<hvec>(row + i)));
  }
  for (; i < count; i++) target[i] = widen<D>(row[i]);
}

// A page is [key_heads][blocks], and ends in unused slots if its size is no multiple of 16. With a row width it is
// [entries][key_heads][row_width] instead: see `RowLayout` in operations.py.
struct Pages {
  char* data;
  i64 stride;  // in bytes
  Dtype dtype;
  i64 page_size;
  const int32_t* table;  // [segments][table_stride]; -1 for a page that was given back
  i64 table_stride;
  const Segment* segments;
  Heads heads;
  i64 row_width, value_start, ratio;
  i64 coded_bytes;  // of a row in int8, or 0. Those are [key_heads][entries], and `dtype` is what they are widened to

  i64 row_bytes() const { return coded_bytes ? coded_bytes : row_width * (dtype == Dtype::f32 ? 4 : 2); }
  i64 entry_bytes() const { return coded_bytes ? coded_bytes : heads.key_heads * row_bytes(); }
  char* entry(i64 segment, i64 head, i64 index) const {
    u32 writer = (index + 1) * ratio - 1, page = writer / u32(page_size), within = writer - page * page_size;
    if (ratio > 1) within /= u32(ratio);
    i64 head_bytes = coded_bytes ? page_size * coded_bytes : row_bytes();
    return data + table[segment * table_stride + page] * stride + within * entry_bytes() + head * head_bytes;
  }

  i64 page_blocks() const { return ceil_div(page_size, BLOCK); }
  i64 slot(i64 position) const { return position / page_size * page_blocks() * BLOCK + position % page_size; }
  i64 page(i64 segment, i64 block) const { return table[segment * table_stride + block / page_blocks()]; }

  template <Dtype D>
  Stored<D>* block(i64 segment, i64 head, i64 index) const {
    if (page_size <= BLOCK) {  // spares two divisions
      return reinterpret_cast<Stored<D>*>(data + table[segment * table_stride + index] * stride) +
             head * heads.block_size();
    }
    return reinterpret_cast<Stored<D>*>(data + page(segment, index) * stride) +
           (head * page_blocks() + index % page_blocks()) * heads.block_size();
  }
};

struct CacheWrite {
  Pages pages;
  Rows keys, values;
};

struct ReadRecent {
  Pages pages;
  Rows out;
  i64 count;
};

// Calls `visit(segment, row, position)` for this thread's share of the step's tokens.
template <typename Visit>
void share_tokens(const Segment* segments, const Worker& worker, Visit visit) {
  i64 total = worker.segments ? segments[worker.segments - 1].first_row + segments[worker.segments - 1].length : 0;
  i64 begin = total * worker.index / worker.threads, end = total * (worker.index + 1) / worker.threads;
  for (i64 s = 0; s < worker.segments; s++) {
    const Segment& segment = segments[s];
    for (i64 row = std::max(begin, segment.first_row); row < std::min(end, segment.first_row + segment.length); row++) {
      visit(s, row, segment.position + row - segment.first_row);
    }
  }
}

template <Dtype D>
void write_rows(const CacheWrite& op, const Worker& worker) {
  const Pages& pages = op.pages;
  const Heads& heads = pages.heads;
  share_tokens(pages.segments, worker, [&](i64 segment, i64 row, i64 position) {
    for (i64 head = 0; head < heads.key_heads && (position + 1) % pages.ratio == 0; head++) {
      if (pages.coded_bytes) {
        const float* value = op.values.data ? op.values[row] + head * heads.value_dim : nullptr;
        write_coded_row(pages.entry(segment, head, position), op.keys[row] + head * heads.key_dim, value, heads.key_dim,
                        pages.row_width);
        continue;
      }
      auto* entry = reinterpret_cast<Stored<D>*>(pages.entry(segment, head, position / pages.ratio));
      narrow_row<D>(entry, op.keys[row] + head * heads.key_dim, heads.key_dim);
      if (op.values.data)
        narrow_row<D>(entry + heads.key_dim, op.values[row] + head * heads.value_dim, heads.value_dim);
    }
  });
}

inline void run(const CacheWrite& op, const Worker& worker) {
  const Pages& pages = op.pages;
  const Heads& heads = pages.heads;
  with_dtype(pages.dtype, [&](auto dtype) {
    constexpr Dtype D = dtype();
    if (pages.row_width) return write_rows<D>(op, worker);
    static thread_local Scratch scratch;
    Stored<D>*key = scratch.get<Stored<D>>(heads.key_dim + heads.value_dim), *value = key + heads.key_dim;
    i64 total = 0, passed = 0;
    for (i64 s = 0; s < worker.segments; s++) total += pages.segments[s].length * heads.key_heads;
    // Each block has one writer.
    i64 begin = total * worker.index / worker.threads, end = total * (worker.index + 1) / worker.threads;
    for (i64 s = 0; s < worker.segments; s++) {
      const Segment& segment = pages.segments[s];
      for (i64 t = 0, count; t < segment.length; t += count) {
        i64 position = segment.position + t, slot = pages.slot(position);
        count = std::min({segment.length - t, BLOCK - slot % BLOCK, pages.page_size - position % pages.page_size});
        for (i64 head = 0; head < heads.key_heads; head++, passed += count) {
          if (passed < begin || passed >= end) continue;
          Stored<D>* block = pages.block<D>(s, head, slot / BLOCK);
          for (i64 i = 0, row = segment.first_row + t; i < count; i++, row++) {
            narrow_row<D>(key, op.keys[row] + head * heads.key_dim, heads.key_dim);
            narrow_row<D>(value, op.values[row] + head * heads.value_dim, heads.value_dim);
            write_slot<D>(block, slot % BLOCK + i, key, value, heads);
          }
        }
      }
    }
  });
  worker.announce();
}

// In a step of one token, attention waits only for the thread that writes the head that it needs.
inline void await_write(const Pages& pages, i64 head, const Worker& worker) {
  if (worker.tokens != 1) return;
  worker.await_announcement(pages.row_width ? worker.owner_of(0, 1) : worker.owner_of(head, pages.heads.key_heads));
}

inline void run(const ReadRecent& op, const Worker& worker) {
  const Pages& pages = op.pages;
  with_dtype(pages.dtype, [&](auto dtype) {
    share_tokens(pages.segments, worker, [&](i64 segment, i64 row, i64 position) {
      float* out = op.out[row];
      for (i64 at = position - op.count + 1; at <= position; at++, out += pages.row_width) {
        if (at < 0) {
          std::fill_n(out, pages.row_width, 0.0f);
        } else {
          widen_row<dtype()>(out, pages.entry(segment, 0, at), pages.row_width);
        }
      }
    });
  });
}

}  // namespace regraft
