// The threads that run one program, and the arguments that all instructions have in common.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "simd.h"

namespace regraft {

// Activations: one row of floats per token.
struct Rows {
  float* data;
  i64 stride;
  float* operator[](i64 row) const { return data + row * stride; }
};

// For memory that lies too far from the last access for the processor to foresee.
template <typename T>
INLINE void fetch_ahead(const T* address, i64 count) {
  for (i64 i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(address + i);
}

// The rows of one request in a step. The fields are the columns of `Batch.segments`.
struct Segment {
  i64 first_row, length, position, source_slot, target_slot;
};

// What a team's threads have in common.
struct Meeting {
  alignas(64) std::atomic<i64> arrived{0};
  alignas(64) std::atomic<i64> round{0};
  alignas(64) std::atomic<i64> claimed{0};
  alignas(64) const void* published = nullptr;
};

// One thread's view of the team.
struct Worker {
  i64 index, threads;
  i64 tokens, logit_rows, segments;
  Meeting& meeting;

  // A recorded program serves any batch, so it names its row counts: -1 for tokens, -2 for logit rows.
  i64 count(i64 rows) const { return rows >= 0 ? rows : rows == -1 ? tokens : logit_rows; }

  // Waits last microseconds, so this spins; it yields when the team has more threads than free cores.
  void wait_for_all() const {
    i64 round = meeting.round.load(std::memory_order_acquire);
    if (meeting.arrived.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
      meeting.arrived.store(0, std::memory_order_relaxed);
      meeting.claimed.store(0, std::memory_order_relaxed);
      meeting.round.store(round + 1, std::memory_order_release);
      return;
    }
    for (i64 spins = 0; meeting.round.load(std::memory_order_acquire) == round; spins++) {
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  // How much of `total` to put in one task, so that every thread gets some: a multiple of `least`, at most `most`.
  i64 task_size(i64 total, i64 least, i64 most) const {
    return std::min(round_up(std::max<i64>(total / (2 * threads), 1), least), most);
  }

  // Deals tasks out as threads become free. At most one call may come between two waits.
  template <typename Task>
  void share(i64 tasks, Task task) const {
    for (i64 i = index; i < tasks; i = threads + meeting.claimed.fetch_add(1, std::memory_order_relaxed)) {
      task(i);
      if (tasks <= threads) break;
    }
  }

  // Every thread gets the address that `make` returns on the first thread.
  template <typename Make>
  auto made_once(Make make) const {
    if (index == 0) meeting.published = make();
    wait_for_all();
    return static_cast<decltype(make())>(const_cast<void*>(meeting.published));
  }
};

// Working memory that grows to the largest request and is aligned to cache lines.
class Scratch {
 public:
  template <typename T>
  T* get(i64 count) {
    size_t lines = ceil_div(count * sizeof(T), sizeof(Line)) + 1;
    if (lines > memory_.size()) memory_.resize(lines);
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> memory_;
};

}  // namespace regraft
