// Takes no tensors, only addresses and sizes, so that one build serves every version of torch.
#include <nanobind/nanobind.h>

#include <vector>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "program.h"

namespace nb = nanobind;

namespace {

#if defined(__x86_64__)
#define CPU_SUPPORTS __builtin_cpu_supports
#define CPU_IS __builtin_cpu_is
#else
#define CPU_SUPPORTS(feature) false
#define CPU_IS(vendor) false
#endif

bool has_avx2() { return CPU_SUPPORTS("avx2") && CPU_SUPPORTS("fma"); }
bool has_avx512f() { return CPU_SUPPORTS("avx512bw") && CPU_SUPPORTS("avx512vl") && CPU_SUPPORTS("avx512dq"); }
bool has_avx512() { return has_avx512f() && CPU_SUPPORTS("avx512bf16") && CPU_SUPPORTS("avx512vnni"); }
bool is_intel() { return CPU_IS("intel"); }

// Linux lets a process use the matrix registers only once it has asked.
bool has_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned BF16_AND_TILES = 1u << 22 | 1u << 24, REQUEST_STATE = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx;
  return has_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_AND_TILES) == BF16_AND_TILES &&
         syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
#else
  return false;
#endif
}

void run(uintptr_t words, int64_t length, int64_t tokens, int64_t logit_rows, int64_t segments, int threads) {
  regraft::run_program(reinterpret_cast<const int64_t*>(words), length, {tokens, logit_rows, segments}, threads);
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
  module.def("has_avx2", has_avx2);
  module.def("has_avx512f", has_avx512f);
  module.def("has_avx512", has_avx512);
  module.def("has_amx", has_amx);
  module.def("is_intel", is_intel);
  module.def("addresses", addresses);
  module.def("run", run, nb::call_guard<nb::gil_scoped_release>());
}
