// The boundary between the binding, which is compiled for any CPU, and the kernels, which are compiled for one level.
#pragma once

#include <cstdint>

namespace regraft {

struct Counts {
  int64_t tokens, logit_rows, segments;
};

// Runs instructions of the form [opcode, length in words, arguments...].
void run_program(const int64_t* words, int64_t length, Counts counts, int threads);

}  // namespace regraft
