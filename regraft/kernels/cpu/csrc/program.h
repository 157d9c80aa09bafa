// The boundary between the binding, which is compiled for any CPU, and the kernels, which are compiled for one level.
#pragma once

#include <cstdint>

namespace regraft {

struct Counts {
  int64_t tokens, logit_rows, segments;
  int64_t* census;  // or null; see `Worker`
};

// Runs instructions of the form [opcode, length in words, arguments...]. Each thread's words start `apart`
// after those of the one before. Returns how often the threads have waited for each other.
int64_t run_program(const int64_t* words, int64_t length, int64_t apart, Counts counts, int threads);

}  // namespace regraft
