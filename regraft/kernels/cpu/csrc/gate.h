// The gate of an MLP, applied while the sums of both products are still in the cache.
#pragma once

#include "functions.h"
#include "team.h"

namespace regraft {

// In the order of `GATE_ACTIVATIONS` in operations.py.
enum class Activation : i64 { silu, gelu, gelu_tanh };

struct Gate {
  Activation activation;
  i64 offset;          // in bytes, from each panel of the product's weight to the gate's
  i64 weight_columns;  // of one group, of which the product may use only a part

  template <typename Body>
  INLINE void with_activation(Body body) const {
    if (activation == Activation::silu) body([](vec x) { return silu(x); });
    if (activation == Activation::gelu) body([](vec x) { return gelu(x); });
    if (activation == Activation::gelu_tanh) body([](vec x) { return gelu_tanh(x); });
  }

  // Multiplies `columns` floats of each row of `out` by the activation of `gates`.
  void apply(const float* const* gates, i64 gate_column, float* const* out, i64 column, i64 rows, i64 columns) const {
    with_activation([&](auto function) {
      for (i64 row = 0; row < rows; row++) {
        const float* gate = gates[row] + gate_column;
        float* up = out[row] + column;
        for (i64 i = 0; i < columns; i += LANES) store(up + i, function(load(gate + i)) * load(up + i));
      }
    });
  }
};

// The instruction of the product that is gated, with whole panels and no bias.
template <typename Op>
struct Gated {
  Gate gate;
  Op op;
};

// The thread's own memory for a gate's sums.
inline float* const* gate_rows(i64 rows, i64 columns) {
  static thread_local Scratch sums, starts;
  i64 stride = columns | 16;  // an odd number of lines spreads rows over the cache's sets
  float *first = sums.get<float>(rows * stride), **row_starts = starts.get<float*>(rows);
  for (i64 row = 0; row < rows; row++) row_starts[row] = first + row * stride;
  return row_starts;
}

}  // namespace regraft
