// Takes no tensors, only addresses and sizes, so that one build serves every version of torch.
#include <nanobind/nanobind.h>

#include <vector>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "levels.h"
#include "program.h"

namespace nb = nanobind;

namespace {

int64_t run(uintptr_t words, int64_t length, int64_t apart, int64_t tokens, int64_t logit_rows, int64_t segments,
            int threads, uintptr_t census) {
  regraft::Counts counts{tokens, logit_rows, segments, reinterpret_cast<int64_t*>(census)};
  return regraft::run_program(reinterpret_cast<const int64_t*>(words), length, apart, counts, threads);
}

// Has the pages of fresh memory take turns among these NUMA nodes, unless the user has set a policy of their own.
bool interleave([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes, [[maybe_unused]] uint64_t nodes) {
#if defined(__linux__)
  constexpr int INTERLEAVE = 3;
  int policy = 0;
  return syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) == 0 && policy == 0 &&
         syscall(SYS_mbind, address, bytes, INTERLEAVE, &nodes, 65, 0) == 0;
#else
  return false;
#endif
}

// See addresses.py.
nb::bytes addresses(nb::list tables) {
  std::vector<uint64_t> words;
  for (nb::handle table : tables) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, &key, &value);) {
      words.push_back(reinterpret_cast<uintptr_t>(key));
      words.push_back(reinterpret_cast<uintptr_t>(value));
    }
    words.push_back(0);
  }
  return nb::bytes(words.data(), words.size() * sizeof(uint64_t));
}

}  // namespace

// The extra macro expands the name before NB_MODULE pastes it.
#define DEFINE_MODULE(name) NB_MODULE(name, module)

DEFINE_MODULE(REGRAFT_MODULE) {
  module.def("can_run", regraft::can_run);
  module.def("is_intel", regraft::is_intel);
  module.def("interleave", interleave, nb::arg("address"), nb::arg("bytes"), nb::arg("nodes"));
  module.def("addresses", addresses);
  module.def("run", run, nb::call_guard<nb::gil_scoped_release>());
}
