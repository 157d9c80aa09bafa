// Convolutions and scans over packed requests. Each token is one step of the recurrence, in float32, so cutting a
// prompt into chunks changes nothing.
#pragma once

#include "functions.h"
#include "team.h"

namespace regraft {

constexpr i64 STATE_ALIGNMENT = 16;  // the innermost width of a state is padded to this

struct States {
  Rows slots;
  const Segment* segments;

  // Brings part of the request's state to its target slot, where the step then changes it in place.
  float* resume(const Segment& segment, i64 offset, i64 count) const {
    float* state = slots[segment.target_slot] + offset;
    if (segment.source_slot < 0) {
      std::fill_n(state, count, 0.0f);
    } else if (segment.source_slot != segment.target_slot) {
      std::copy_n(slots[segment.source_slot] + offset, count, state);
    }
    return state;
  }
};

// State: [taps - 1][padded channels], the latest inputs.
struct Convolution {
  States states;
  Rows input, out;
  i64 channels, taps;
  const float *weight, *bias;  // [taps][channels] and [channels]
};

// Mamba-1. State: [padded channels / LANES][state_size][LANES].
struct SelectiveScan {
  States states;
  Rows input, step, write, read, out;
  i64 channels, state_size;
  const float* rate;  // [state_size][channels]
};

// Mamba-2 and gated delta nets. State: [heads][runs of columns][key_dim][columns of the run].
struct MatrixScan {
  States states;
  Rows queries, keys, values, decay, strength, out;  // without `strength` there is no delta correction
  i64 heads, key_heads, key_dim, value_dim;
  i64 decay_width;  // 1 or key_dim
};

// One token's output for `count` channels from `first` on. TAPS is 0 if it is not known when compiling.
template <int TAPS>
INLINE void convolve(const Convolution& op, const float* const* sources, float* out, i64 first, i64 count) {
  const i64 taps = TAPS ? TAPS : op.taps, channels = op.channels;
  const float *weight = op.weight + first, *bias = op.bias + first;
  auto convolve_vector = [&](i64 c, i64 lanes) __attribute__((always_inline)) {
    vec sum = load_first(bias + c, lanes);
    for (i64 j = 0; j < taps; j++) {
      sum = fma(load_first(weight + j * channels + c, lanes), load_first(sources[j] + c, lanes), sum);
    }
    store_first(out + c, sum, lanes);
  };
  i64 c = 0;
  for (; c + LANES <= count; c += LANES) convolve_vector(c, LANES);
  if (c < count) convolve_vector(c, count - c);
}

inline void run(const Convolution& op, const Worker& worker) {
  i64 width = worker.task_size(worker.segments * op.channels, STATE_ALIGNMENT, 1024);
  i64 pieces = ceil_div(op.channels, width), padded = round_up(op.channels, STATE_ALIGNMENT), kept = op.taps - 1;
  static thread_local Scratch scratch;
  const float** sources = scratch.get<const float*>(op.taps);
  worker.share(worker.segments * pieces, [&](i64 task) {
    const Segment& segment = op.states.segments[task / pieces];
    i64 first = task % pieces * width, count = std::min(width, op.channels - first);
    for (i64 j = 0; j < kept; j++) fetch_ahead(op.states.resume(segment, j * padded + first, count), count);
    float* state = op.states.slots[segment.target_slot] + first;
    auto input_at = [&](i64 t) {
      return t < 0 ? state + (kept + t) * padded : op.input[segment.first_row + t] + first;
    };
    for (i64 t = 0; t < segment.length; t++) {
      float* out = op.out[segment.first_row + t] + first;
      if (t + 2 < segment.length) fetch_ahead(input_at(t + 2), count), fetch_ahead(out + 2 * op.out.stride, count);
      if (op.taps == 4) {
        const float* four[] = {input_at(t - 3), input_at(t - 2), input_at(t - 1), input_at(t)};
        convolve<4>(op, four, out, first, count);
      } else {
        for (i64 j = 0; j < op.taps; j++) sources[j] = input_at(t - kept + j);
        convolve<0>(op, sources, out, first, count);
      }
    }
    for (i64 j = 0; j < kept; j++) std::copy_n(input_at(segment.length - kept + j), count, state + j * padded);
  });
}

// One token's step on N rows of the state of one vector of channels. Returns their part of the output.
template <int N>
INLINE vec advance_rows(float* state, const float* rates, const float* write, const float* read, vec step, vec input) {
  vec decays[N], sum = {};
  UNROLL for (int n = 0; n < N; n++) decays[n] = step * load(rates + n * LANES);
  exp2_together(decays);
  UNROLL for (int n = 0; n < N; n++) {
    vec value = fma(decays[n], load(state + n * LANES), input * write[n]);
    store(state + n * LANES, value);
    sum = fma(value, splat(read[n]), sum);
  }
  return sum;
}

// One token's step on `count` channels from `first` on. `rates` is laid out like the state.
NOINLINE inline void advance_channels(const SelectiveScan& op, i64 row, i64 first, i64 count, float* state,
                                      const float* rates) {
  const float *steps = op.step[row] + first, *inputs = op.input[row] + first;
  const float *write = op.write[row], *read = op.read[row];
  float* out = op.out[row] + first;
  for (i64 c = 0, size = op.state_size; c < count; c += LANES) {
    vec step = load_first(steps + c, count - c), input = step * load_first(inputs + c, count - c), sum = {};
    step *= LOG2_E;
    i64 n = 0;
    for (; n + 4 <= size; n += 4, state += 4 * LANES, rates += 4 * LANES) {
      sum += advance_rows<4>(state, rates, write + n, read + n, step, input);
    }
    for (; n < size; n++, state += LANES, rates += LANES) {
      sum += advance_rows<1>(state, rates, write + n, read + n, step, input);
    }
    store_first(out + c, sum, count - c);
  }
}

inline void run(const SelectiveScan& op, const Worker& worker) {
  i64 width = worker.task_size(worker.segments * op.channels, STATE_ALIGNMENT, 512);
  i64 pieces = ceil_div(op.channels, width), size = op.state_size;
  static thread_local Scratch scratch;
  float* rates = scratch.get<float>(width * size);
  i64 staged = -1;
  worker.share(worker.segments * pieces, [&](i64 task) {
    const Segment& segment = op.states.segments[task % worker.segments];
    i64 first = task / worker.segments * width, count = std::min(width, op.channels - first);
    for (i64 c = 0; staged != first && c < count; c += LANES) {
      for (i64 n = 0; n < size; n++) {
        store(rates + c * size + n * LANES, load_first(op.rate + n * op.channels + first + c, count - c));
      }
    }
    staged = first;
    float* state = op.states.resume(segment, first * size, round_up(count, LANES) * size);
    for (i64 t = 0; t < segment.length; t++) advance_channels(op, segment.first_row + t, first, count, state, rates);
  });
}

// One token's step on VECTORS * LANES columns of one head's state.
template <int VECTORS>
INLINE void advance_columns(const MatrixScan& op, i64 row, i64 head, i64 column, float* state) {
  constexpr i64 stride = VECTORS * LANES;
  i64 key_offset = head / (op.heads / op.key_heads) * op.key_dim, at = head * op.value_dim + column;
  const float *key = op.keys[row] + key_offset, *query = op.queries[row] + key_offset;
  const float* decay = op.decay[row] + head * op.decay_width;
  i64 decay_step = op.decay_width > 1, left = op.value_dim - column, key_dim = op.key_dim;
  vec written[VECTORS], sums[VECTORS] = {};
  UNROLL for (int v = 0; v < VECTORS; v++) written[v] = load_first(op.values[row] + at + v * LANES, left - v * LANES);
  if (op.strength.data) {
    vec even[VECTORS] = {}, odd[VECTORS] = {};  // one sum for each vector would wait on itself
    auto recall = [&](vec* sums, i64 k) __attribute__((always_inline)) {
      vec weight = splat(key[k] * decay[k * decay_step]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = fma(load(state + k * stride + v * LANES), weight, sums[v]);
    };
    for (i64 k = 0; k + 1 < key_dim; k += 2) recall(even, k), recall(odd, k + 1);
    if (key_dim % 2) recall(even, key_dim - 1);
    UNROLL for (int v = 0; v < VECTORS; v++) written[v] = (written[v] - (even[v] + odd[v])) * op.strength[row][head];
  }
  for (i64 k = 0; k < key_dim; k++) {
    vec kept = splat(decay[k * decay_step]), write = splat(key[k]), read = splat(query[k]);
    UNROLL for (int v = 0; v < VECTORS; v++) {
      vec value = fma(write, written[v], load(state + k * stride + v * LANES) * kept);
      store(state + k * stride + v * LANES, value);
      sums[v] = fma(value, read, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) store_first(op.out[row] + at + v * LANES, sums[v], left - v * LANES);
}

inline void run(const MatrixScan& op, const Worker& worker) {
  constexpr i64 RUN = 4 * LANES;
  i64 width = round_up(op.value_dim, STATE_ALIGNMENT), runs = ceil_div(op.value_dim, RUN);
  worker.share(worker.segments * op.heads * runs, [&](i64 task) {
    const Segment& segment = op.states.segments[task / runs / op.heads];
    i64 head = task / runs % op.heads, first = task % runs * RUN, end = segment.first_row + segment.length;
    float* state =
        op.states.resume(segment, (head * width + first) * op.key_dim, std::min(RUN, width - first) * op.key_dim);
    if (first + RUN <= op.value_dim) {
      for (i64 row = segment.first_row; row < end; row++) advance_columns<4>(op, row, head, first, state);
      return;
    }
    for (i64 column = first; column < op.value_dim; column += LANES, state += LANES * op.key_dim) {
      for (i64 row = segment.first_row; row < end; row++) advance_columns<1>(op, row, head, column, state);
    }
  });
}

}  // namespace regraft
