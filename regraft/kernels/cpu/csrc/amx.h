// Intel's matrix registers. Each of the eight holds 16 rows of 64 bytes: sums, a left-hand side, or part of a panel.
//
// One instruction adds 32 steps of depth, and rounds in its own way. So every product of bfloat16 goes through it,
// however few its rows, and always in the same runs of depth. Rows do not meet, so unused ones may hold anything.
#pragma once

#include "tile.h"

namespace regraft {

#if defined(__AMX_BF16__) || defined(__AMXBF16__)  // the second is older Clang's name
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif

template <Dtype D>
constexpr bool ON_AMX = HAS_AMX && D == Dtype::bf16;

constexpr i64 AMX_ROWS = 16, AMX_DEPTH = 32, AMX_SIZE = AMX_ROWS * AMX_DEPTH;

// Shapes the thread's registers while it lives. PyTorch shares the thread, and gets its own shapes back.
class AmxShapes {
 public:
  AmxShapes() {
    if constexpr (HAS_AMX) {
      Shapes ours{1};
      std::fill_n(ours.row_bytes, 8, 64), std::fill_n(ours.rows, 8, AMX_ROWS);
      asm volatile("sttilecfg %0; ldtilecfg %1" : "=m"(theirs_) : "m"(ours));
    }
  }
  ~AmxShapes() {
    if constexpr (HAS_AMX) asm volatile("ldtilecfg %0" : : "m"(theirs_));
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    u16 row_bytes[16];
    uint8_t rows[16];
  } theirs_;
};

// GCC's own intrinsics take no template arguments, and do not tell it that they touch memory.
template <int R>
INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(R));
}

template <int R>
INLINE void amx_load(const u16* first, i64 stride = AMX_DEPTH) {
  asm volatile("tileloadd (%1,%2,2), %%tmm%c0" : : "i"(R), "r"(first), "r"(stride) : "memory");
}

// For an operand that should not push the other out of the first-level cache.
template <int R>
INLINE void amx_load_in_passing(const u16* first) {
  asm volatile("tileloaddt1 (%1,%2,2), %%tmm%c0" : : "i"(R), "r"(first), "r"(AMX_DEPTH) : "memory");
}

template <int R>
INLINE void amx_store(float* first, i64 stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "i"(R), "r"(first), "r"(stride) : "memory");
}

template <int SUMS, int LEFT_SIDE, int RIGHT_SIDE>
INLINE void amx_add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT_SIDE), "i"(RIGHT_SIDE));
}

// Signed bytes on the left, and unsigned ones on the right.
template <int SUMS, int LEFT_SIDE, int RIGHT_SIDE>
INLINE void amx_add_byte_product() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT_SIDE), "i"(RIGHT_SIDE));
}

// Copies `count` values and fills up to `size` with zeros.
inline void copy_padded(u16* target, const u16* source, i64 count, i64 size) {
  std::fill(std::copy_n(source, count, target), target + size, 0);
}

}  // namespace regraft
