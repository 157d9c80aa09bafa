// Threads of our own, for builds that cannot share torch's OpenMP runtime.
#pragma once

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "team.h"

namespace regraft {

class Pool {
 public:
  // Each calling thread has its own, as under OpenMP, so two engines never wait for each other.
  static Pool& of_this_thread() {
    struct Owner {
      Pool* pool = nullptr;
      pid_t process = 0;  // a forked child has none of the pool's threads, and must not wait for them
      ~Owner() {
        if (process == getpid()) delete pool;
      }
    };
    static thread_local Owner owner;
    if (pid_t process = getpid(); owner.process != process) owner.pool = new Pool, owner.process = process;
    return *owner.pool;
  }

  // Calls `work(index, count)` on that many threads, or on as many as the system gives. The first is the caller.
  void run(int count, const std::function<void(int, int)>& work) {
    try {
      while (int(helpers_.size()) + 1 < count) add_helper();
    } catch (const std::system_error&) {
      count = helpers_.size() + 1;
    }
    work_ = &work, count_ = count;
    unfinished_.store(count - 1, std::memory_order_relaxed);
    for (int i = 0; i + 1 < count; i++) helpers_[i]->call();
    work(0, count);
    spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

  ~Pool() {
    work_ = nullptr;
    for (auto& helper : helpers_) helper->call(), helper->thread.join();
  }

 private:
  // Longer than Python takes between two steps, since waking a thread takes as long as a layer.
  static constexpr std::chrono::microseconds PATIENCE{2000};

  struct alignas(128) Helper {
    std::atomic<bool> called{false};
    std::mutex mutex;
    std::condition_variable bell;
    std::thread thread;

    void call() {
      called.store(true, std::memory_order_release);
      std::lock_guard lock(mutex);
      bell.notify_one();
    }

    void await_call() {
      auto is_called = [&] { return called.load(std::memory_order_acquire); };
      auto end = std::chrono::steady_clock::now() + PATIENCE;
      spin_until([&] { return is_called() || std::chrono::steady_clock::now() > end; });
      if (!is_called()) {
        std::unique_lock lock(mutex);
        bell.wait(lock, is_called);
      }
      called.store(false, std::memory_order_relaxed);
    }
  };

  void add_helper() {
    auto helper = std::make_unique<Helper>();
    helper->thread = std::thread([this, own = helper.get(), index = int(helpers_.size()) + 1] {
      while (own->await_call(), work_) {
        (*work_)(index, count_);
        unfinished_.fetch_sub(1, std::memory_order_release);
      }
    });
    helpers_.push_back(std::move(helper));
  }

  std::vector<std::unique_ptr<Helper>> helpers_;
  const std::function<void(int, int)>* work_ = nullptr;
  int count_ = 0;
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace regraft
