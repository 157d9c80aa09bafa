// Checksums of stretches of memory, at the speed of reading them. reference/checksum.py defines the sum.
#pragma once

#include "team.h"

namespace regraft {

struct Stretch {
  const char* data;
  i64 bytes;
  i64 first_task;  // the stretches before it have this many, each of at most `task_bytes`
};

struct Checksum {
  const Stretch* stretches;
  i64 count, tasks, task_bytes;  // task_bytes is a multiple of 64
  u32* sums;                     // [count], zeros at first
};

constexpr u32 PLACE_FACTOR = 0x9e3779b1;

template <typename Words>
INLINE Words scrambled(Words x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

INLINE u32 checksum_of(const char* data, i64 at, i64 end) {
  constexpr i64 AHEAD = 2048;  // the processor's own prefetch stops at each page's end
  uvec places, sums = {};
  for (int lane = 0; lane < LANES; lane++) places[lane] = u32(at / 4 + lane) * PLACE_FACTOR;
  for (; at + 64 <= end; at += 64) {
    __builtin_prefetch(data + std::min(at + AHEAD, end - 1), 0, 2);
    UNROLL
    for (int part = 0; part < 64; part += sizeof(uvec)) {
      sums += scrambled(load<uvec>(data + at + part) + places);
      places += u32(LANES) * PLACE_FACTOR;
    }
  }
  u32 sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  for (; at < end; at += 4) {
    u32 word = 0;
    std::memcpy(&word, data + at, std::min<i64>(end - at, 4));
    sum += scrambled(word + u32(at / 4) * PLACE_FACTOR);
  }
  return sum;
}

inline void run(const Checksum& op, const Worker& worker) {
  worker.share(op.tasks, [&](i64 task) {
    auto starts_later = [](i64 number, const Stretch& each) { return number < each.first_task; };
    const Stretch* stretch = std::upper_bound(op.stretches, op.stretches + op.count, task, starts_later) - 1;
    i64 start = (task - stretch->first_task) * op.task_bytes;
    u32 sum = checksum_of(stretch->data, start, std::min(start + op.task_bytes, stretch->bytes));
    __atomic_fetch_add(op.sums + (stretch - op.stretches), sum, __ATOMIC_RELAXED);
  });
}

}  // namespace regraft
