// Which levels this CPU can run. It is compiled for any CPU.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace regraft {

#if defined(__x86_64__)
inline bool is_intel() { return __builtin_cpu_is("intel"); }

// Linux lets a process use the matrix registers only once it has asked.
inline bool has_amx() {
#if defined(__linux__)
  constexpr unsigned BF16_TILES_AND_INT8 = 1u << 22 | 1u << 24 | 1u << 25, REQUEST_STATE = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_TILES_AND_INT8) == BF16_TILES_AND_INT8 &&
         syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
#else
  return false;
#endif
}

inline bool has_avx_vnni() {  // older compilers have no name for it
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1u << 4;
}

inline bool can_run(const char* name) {
  std::string_view level = name;
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512f =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  bool avx512 = avx512f && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  return level == "portable" || (level == "avx2" && avx2) || (level == "avxvnni" && avx2 && has_avx_vnni()) ||
         (level == "avx512f" && avx512f) || (level == "avx512" && avx512) || (level == "amx" && avx512 && has_amx());
}
#else
inline bool is_intel() { return false; }

inline bool can_run(const char* name) {
  std::string_view level = name;
#if defined(__aarch64__) && defined(__linux__)
  bool dot = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1,
       bf16 = getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
  auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  bool dot = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
  bool bf16 = has("hw.optional.arm.FEAT_BF16");
#else
  bool dot = false, i8mm = false, bf16 = false;
#endif
  return level == "portable" || (level == "dotprod" && dot) || (level == "i8mm" && dot && i8mm && bf16);
}
#endif

}  // namespace regraft
