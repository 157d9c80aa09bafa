// The threads that run one program, and the arguments that all instructions have in common.
#pragma once

#include <atomic>
#include <thread>
#include <utility>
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
template <int LOCALITY = 3, typename T>
INLINE void fetch_ahead(const T* address, i64 count) {
  for (i64 i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(address + i, 0, LOCALITY);
}

// The rows of one request in a step. The fields are the columns of `Batch.segments`.
struct Segment {
  i64 first_row, length, position, source_slot, target_slot, source_length;
};

// What one thread shows to the others. A line takes up to 300 ns to pass between cores, so they mostly just read it.
struct Seat {
  alignas(128) std::atomic<i64> rounds{0};  // of all waits, that the thread has begun
  std::atomic<i64> announcements{0};
  const void* published = nullptr;
  alignas(128) std::atomic<i64> claimed[2] = {};  // tasks after an even and an odd wait; the idle count is cleared
};

// Waits last microseconds, so this spins. It yields when there are more threads than free cores.
template <typename Condition>
INLINE void spin_until(Condition holds) {
  for (i64 spins = 0; !holds(); spins++) {
    if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on most cores
#endif
  }
}

// One thread's view of the team.
struct Worker {
  i64 index, threads;
  i64 tokens, logit_rows, segments;
  Seat* seats;  // [threads]
  i64* census;  // or null. For each stage between two waits, how many threads have had work of their own
  mutable i64 waits = 0, rounds = 0, announcements = 0, counted = -1;
  mutable const void* last_attention = nullptr;  // in this run of the program

  // A recorded program serves any batch, so it names its row counts: -1 for tokens, -2 for logit rows.
  i64 count(i64 rows) const { return rows >= 0 ? rows : rows == -1 ? tokens : logit_rows; }

  // In each round a thread hears of eight times as many others, so 64 threads take two rounds and 512 take three.
  void wait_for_all() const {
    waits++;
    if (claimed(index).load(std::memory_order_relaxed)) claimed(index).store(0, std::memory_order_relaxed);
    for (i64 step = 1; step < threads; step *= NEIGHBOURS) {
      seats[index].rounds.store(++rounds, std::memory_order_release);
      for (i64 apart = step; apart < std::min(threads, step * NEIGHBOURS); apart += step) {
        const Seat& other = seats[index + apart - (index + apart >= threads ? threads : 0)];
        spin_until([&] { return other.rounds.load(std::memory_order_acquire) >= rounds; });
      }
    }
  }

  // For work that few others depend on. All threads announce at the same places, and wait only for whom they need.
  void announce() const { seats[index].announcements.store(++announcements, std::memory_order_release); }
  void await_announcement(i64 other) const {
    spin_until([&] { return seats[other].announcements.load(std::memory_order_acquire) >= announcements; });
  }

  void note_work() const {
    if (census && std::exchange(counted, waits) != waits) __atomic_fetch_add(census + waits, 1, __ATOMIC_RELAXED);
  }

  // Whose item this is, if each thread takes an equal run of `total`.
  i64 owner_of(i64 item, i64 total) const { return ((item + 1) * threads - 1) / total; }

  // How much of `total` to put in one task, so that every thread gets some: a multiple of `least`, at most `most`.
  i64 task_size(i64 total, i64 least, i64 most) const {
    return std::min(round_up(std::max<i64>(total / (2 * threads), 1), least), most);
  }

  // Deals tasks out as threads become free. At most one call may come between two waits.
  template <typename Task>
  void share(i64 tasks, Task task) const {
    if (index < tasks) note_work();
    for (i64 i = index; i < tasks; i = threads + claim(0)) {
      task(i);
      if (tasks <= threads) break;
    }
  }

  // Like `share`, but each thread has `each` tasks of its own, and takes its neighbours' only when it has none left.
  // So a thread mostly gets the part of the data that is in its cache. Calls `task(owner, number)`.
  template <typename Task>
  void share_leftovers(i64 each, Task task) const {
    task(index, 0);
    for (i64 turn = 0; turn < std::min(threads, NEIGHBOURS) && each > 1; turn++) {
      i64 owner = (index + turn) % threads;
      for (i64 i; claimed(owner).load(std::memory_order_relaxed) + 1 < each && (i = 1 + claim(owner)) < each;) {
        task(owner, i);
      }
    }
  }

  // Every thread gets the address that `make` returns on the first thread.
  template <typename Make>
  auto made_once(Make make) const {
    if (index == 0) seats[0].published = make();
    wait_for_all();
    return static_cast<decltype(make())>(const_cast<void*>(seats[0].published));
  }

 private:
  static constexpr i64 NEIGHBOURS = 8;  // a thread reads the seats of so many at a time, its own included

  std::atomic<i64>& claimed(i64 owner) const { return seats[owner].claimed[waits % 2]; }
  i64 claim(i64 owner) const { return claimed(owner).fetch_add(1, std::memory_order_relaxed); }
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
