// Products with packed bfloat16 weights in matrix registers.
#pragma once

#include "amx.h"
#include "gate.h"
#include "product.h"

namespace regraft {

// Has the interface of `VectorMultiplier`. All rows of a block pass over two panels, 32 rows at a time: two adjacent
// ones, or one of the gate and one of the weight.
class AmxMultiplier {
 public:
  AmxMultiplier(i64 depth, const Gate* gate = nullptr)
      : depth_(depth), steps_(ceil_div(depth, AMX_DEPTH)), panel_size_(round_up(depth, 2) * PANEL), gate_(gate) {}

  i64 weight_bytes(i64 columns) const {
    return ceil_div(gate_ ? gate_->weight_columns : columns, PANEL) * panel_size_ * sizeof(u16);
  }

  template <typename Each>
  void cut(Product whole, Each each) const {
    i64 fitting = std::clamp<i64>(BLOCK_BYTES / (depth_ * sizeof(u16)) / HEIGHT * HEIGHT, 2 * HEIGHT, MOST_ROWS);
    i64 height = round_up(ceil_div(whole.rows, ceil_div(whole.rows, fitting)), AMX_ROWS);
    for (i64 first = 0; first < whole.rows; first += height) {
      each(Product{whole.panels, whole.bias, whole.columns, std::min(height, whole.rows - first), whole.inputs + first,
                   whole.outputs + first, whole.input_stride, true});
    }
  }

  void run(const std::vector<Product>& products, const Worker& worker) {
    auto multiply_with = [&](auto write) {
      deal_panels(products, gate_ ? 2 * depth_ : depth_, worker,
                  [&](const Product& product, i64 first, i64 last, const char* next) {
                    multiply(product, first, last, reinterpret_cast<const u16*>(next), write);
                  });
    };
    if (!gate_) {
      return multiply_with([](float* out, const float* sums, i64 columns) __attribute__((always_inline)) {
        store_first(out, load(sums), columns);
        if (columns > PANEL) store_first(out + PANEL, load(sums + PANEL), columns - PANEL);
      });
    }
    gate_->with_activation([&](auto activation) {
      multiply_with([=](float* out, const float* sums, i64)
                        __attribute__((always_inline)) { store(out, activation(load(sums + PANEL)) * load(sums)); });
    });
  }

 private:
  static constexpr i64 HEIGHT = 2 * AMX_ROWS, WIDTH = 2 * PANEL, MOST_ROWS = 256;
  static constexpr i64 BLOCK_BYTES = 1 << 20;  // half of these CPUs' second-level cache

  // Rows whose sums wait to be written. That is done bit by bit during the next product, while vector units are idle.
  struct Pending {
    float* const* out;
    i64 column, columns, rows;
  };

  template <typename Write>
  NOINLINE void multiply(const Product& product, i64 first_panel, i64 last_panel, const u16* next_weight, Write write) {
    const u16 *left = stage(product), *weight = reinterpret_cast<const u16*>(product.panels);
    const i64 steps = steps_, whole_steps = panel_size_ / AMX_SIZE, stride = gate_ ? 1 : 2;
    const i64 apart = gate_ ? gate_->offset / i64(sizeof(u16)) : panel_size_;
    const i64 lines = ceil_div(AMX_ROWS, ceil_div(product.rows, HEIGHT)), rows_per_step = ceil_div(HEIGHT, steps);
    alignas(64) float sums[HEIGHT][WIDTH];
    alignas(64) u16 ends[2][AMX_SIZE];
    Pending pending{};
    auto write_until = [&](i64& row, i64 end) __attribute__((always_inline)) {
      for (; row < std::min(end, pending.rows); row++) {
        write(pending.out[row] + pending.column, sums[row], pending.columns);
      }
    };
    for (i64 panel = first_panel; panel < last_panel; panel += stride) {
      i64 column = panel * PANEL;
      i64 columns = std::min(std::min(panel + stride, last_panel) * PANEL, product.columns) - column;
      const u16* right[] = {weight + panel * panel_size_, weight + panel * panel_size_};
      if (gate_ || columns > PANEL) right[1] += apart;
      for (int p = 0; p < 2 && whole_steps < steps; p++) {
        copy_padded(ends[p], right[p] + whole_steps * AMX_SIZE, panel_size_ % AMX_SIZE, AMX_SIZE);
      }
      const u16* ahead = panel + stride < last_panel ? right[0] + stride * panel_size_ : next_weight;
      i64 fetched = ahead ? 0 : panel_size_;
      for (i64 row = 0; row < product.rows; row += HEIGHT) {
        const i64 rows = std::min(HEIGHT, product.rows - row);
        const bool tall = rows > AMX_ROWS;
        const u16* factors = left + row * steps * AMX_DEPTH;
        float* const* out = product.outputs + row;
        i64 written = 0, asked = 0;
        amx_zero<0>(), amx_zero<1>(), amx_zero<2>(), amx_zero<3>();
        for (i64 step = 0; step < steps; step++, factors += 2 * AMX_SIZE) {
          amx_load_in_passing<4>(factors);
          amx_load<6>(step < whole_steps ? right[0] + step * AMX_SIZE : ends[0]);
          amx_add_product<0, 4, 6>();
          amx_load<7>(step < whole_steps ? right[1] + step * AMX_SIZE : ends[1]);
          amx_add_product<1, 4, 7>();
          if (tall) {
            amx_load_in_passing<5>(factors + AMX_SIZE);
            amx_add_product<2, 5, 6>(), amx_add_product<3, 5, 7>();
          }
          for (i64 end = std::min(fetched + lines * AMX_DEPTH, panel_size_); fetched < end; fetched += AMX_DEPTH) {
            __builtin_prefetch(ahead + fetched, 0, 2), __builtin_prefetch(ahead + apart + fetched, 0, 2);
          }
          write_until(written, written + rows_per_step);
          for (i64 end = std::min(asked + rows_per_step, rows); asked < end; asked++) {
            __builtin_prefetch(out[asked] + column, 0, 2), __builtin_prefetch(out[asked] + column + columns - 1, 0, 2);
          }
        }
        amx_store<0>(sums[0], WIDTH), amx_store<1>(sums[0] + PANEL, WIDTH);
        if (tall) amx_store<2>(sums[AMX_ROWS], WIDTH), amx_store<3>(sums[AMX_ROWS] + PANEL, WIDTH);
        pending = {out, column, columns, rows};
      }
    }
    i64 written = 0;
    write_until(written, HEIGHT);
  }

  // The rows in bfloat16, as [rows / HEIGHT][steps][HEIGHT][AMX_DEPTH].
  const u16* stage(const Product& product) {
    static thread_local Scratch scratch;
    u16* left = scratch.get<u16>(round_up(product.rows, HEIGHT) * steps_ * AMX_DEPTH);
    if (staged_inputs_ == product.inputs) return left;
    for (i64 row = 0; row < product.rows; row++) {
      const float *source = product.inputs[row], *next = product.inputs[std::min(row + 2, product.rows - 1)];
      u16* target = left + (row / HEIGHT * steps_ * HEIGHT + row % HEIGHT) * AMX_DEPTH;
      i64 k = 0;
      for (; k + AMX_DEPTH <= depth_; k += AMX_DEPTH, target += HEIGHT * AMX_DEPTH) {
        fetch_ahead<2>(next + k, AMX_DEPTH);
        store_narrowed<Dtype::bf16>(target, load(source + k), load(source + k + LANES));
      }
      if (k == depth_) continue;
      vec second = depth_ - k > LANES ? load_first(source + k + LANES, depth_ - k - LANES) : vec{};
      store_narrowed<Dtype::bf16>(target, load_first(source + k, depth_ - k), second);
    }
    staged_inputs_ = product.inputs;
    return left;
  }

  i64 depth_, steps_, panel_size_;
  const Gate* gate_;
  const float* const* staged_inputs_ = nullptr;
};

}  // namespace regraft
