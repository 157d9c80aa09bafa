// Making fresh memory resident.
#pragma once

#include "team.h"

namespace regraft {

// A first write to a page can take milliseconds. Left to the kernel that fills the page, it would stall the team.
struct Touch {
  char* data;  // at the start of a huge page; the content stays
  i64 bytes;
};

inline void run(const Touch& op, const Worker& worker) {
  constexpr i64 PAGE = 4 << 10, HUGE_PAGE = 2 << 20;
  worker.share(ceil_div(op.bytes, HUGE_PAGE), [&](i64 task) {
    for (i64 at = task * HUGE_PAGE; at < std::min(op.bytes, (task + 1) * HUGE_PAGE); at += PAGE) {
      __atomic_fetch_or(static_cast<volatile char*>(op.data) + at, 0, __ATOMIC_RELAXED);  // one fault, not two
    }
  });
}

}  // namespace regraft
