// Products with packed weights in vector registers.
#pragma once

#include <tuple>
#include <utility>

#include "gate.h"
#include "product.h"

namespace regraft {

// Blocks take half of the smallest common L2 cache. That is twice as large where AVX-512 has bfloat16.
constexpr i64 CACHE_FACTOR = LANES == 16 && BF16_PRODUCTS ? 2 : 1;
constexpr i64 DEPTH_BLOCK = CACHE_FACTOR * 1024, MOST_BLOCK_ROWS = CACHE_FACTOR * 192;
constexpr i64 LEFT_BLOCK_BYTES = CACHE_FACTOR * (256 << 10);
constexpr i64 STREAM_LEAD_BYTES = 1024;

template <Dtype D>
class VectorMultiplier {
 public:
  VectorMultiplier(i64 depth, const Gate* gate = nullptr)
      : depth_(depth), panel_size_(round_up(depth, 2) * PANEL), gate_(gate) {}

  i64 weight_bytes(i64 columns) const {
    return ceil_div(gate_ ? gate_->weight_columns : columns, PANEL) * panel_size_ * sizeof(Stored<D>);
  }

  // Cuts the rows of `whole` into blocks that stay in the cache.
  template <typename Each>
  void cut(const Product& whole, Each each) const {
    i64 fitting = LEFT_BLOCK_BYTES / (std::min(depth_, DEPTH_BLOCK) * sizeof(Left<D>));
    i64 blocks = ceil_div(whole.rows, std::min(fitting, MOST_BLOCK_ROWS) / TILE_ROWS * TILE_ROWS);
    i64 height = round_up(ceil_div(whole.rows, blocks), TILE_ROWS);
    for (i64 first = 0; first < whole.rows; first += height) {
      each(Product{whole.panels, whole.bias, whole.columns, std::min(height, whole.rows - first), whole.inputs + first,
                   whole.outputs + first, whole.input_stride});
    }
  }

  void run(const std::vector<Product>& products, const Worker& worker) {
    deal_panels(products, gate_ ? 2 * depth_ : depth_, worker,
                [&](const Product& product, i64 first, i64 last, const char* next) {
                  if (!LONG_STREAMS || product.rows > TILE_ROWS || fitting_panels(product.rows) == 1) {
                    multiply(product, first, last, reinterpret_cast<const Stored<D>*>(next));
                  } else if (!gate_) {
                    stream(product, first, last);
                  } else {
                    Product gates = product;
                    gates.panels += gate_->offset, gates.outputs = gate_rows(product.rows, product.columns);
                    stream(gates, first, last);
                    stream(product, first, last);
                    gate_->apply(gates.outputs, first * PANEL, product.outputs, first * PANEL, product.rows,
                                 (last - first) * PANEL);
                  }
                });
  }

 private:
  // Few rows wait for memory. A core reads it fastest as several long streams, which its own prefetcher follows, so
  // the panels are cut into equal runs, and a tile takes one panel from each.
  void stream(const Product& product, i64 first_panel, i64 last_panel) {
    i64 count = std::min(last_panel, product.columns / PANEL) - first_panel;
    i64 length = ceil_div(count, fitting_panels(product.rows));
    auto [left, stride] = stage(product, 0, depth_);
    for (i64 i = 0; i < length; i++) {
      const auto* first = reinterpret_cast<const Stored<D>*>(product.panels) + (first_panel + i) * panel_size_;
      Strip<D> strip{first,
                     ceil_div(count - i, length),
                     length * panel_size_,
                     round_up(depth_, 2),
                     length * PANEL,
                     first + STREAM_LEAD_BYTES / sizeof(Stored<D>),
                     TWO_STEPS_BYTES<D>};
      multiply_strip<D>(left, stride, product.rows, strip, product.outputs, (first_panel + i) * PANEL, false);
    }
    if (first_panel + count < last_panel) multiply(product, first_panel + count, last_panel, nullptr);
  }

  // Strips of adjacent panels, each fetched while all rows pass over the one before.
  void multiply(const Product& product, i64 first_panel, i64 last_panel, const Stored<D>* next_weight) {
    const auto* weight = reinterpret_cast<const Stored<D>*>(product.panels);
    RowTiles tiles(product.rows);
    // A single tile uses each weight once, so nothing is gained by blocking, and whole panels are one stream.
    i64 block = tiles.count == 1 ? depth_ : round_up(ceil_div(depth_, ceil_div(depth_, DEPTH_BLOCK)), 2);
    // A gate's sums are used up strip by strip, unless they must wait for the next block of depth.
    bool gates_wait = block < depth_;
    i64 gate_columns = (gates_wait ? last_panel - first_panel : STRIP) * PANEL;
    float* const* gates = gate_ ? gate_rows(product.rows, gate_columns) : nullptr;
    i64 to_gate = gate_ ? gate_->offset / i64(sizeof(Stored<D>)) : 0;
    for (i64 start = 0; start < depth_; start += block) {
      i64 depth = std::min(block, depth_ - start), stride;
      const Left<D>* left;
      std::tie(left, stride) = stage(product, start, depth);
      for (i64 panel = first_panel; panel < last_panel; panel += STRIP) {
        const Stored<D>*piece = weight + panel * panel_size_ + start * PANEL, *ahead = piece + STRIP * panel_size_;
        bool deeper = start + block < depth_;
        if (panel + STRIP >= last_panel) {
          ahead = deeper ? weight + first_panel * panel_size_ + (start + block) * PANEL : next_weight;
          if (!ahead) ahead = piece;
        }
        i64 panels = std::min(STRIP, last_panel - panel), gate_column = gates_wait ? (panel - first_panel) * PANEL : 0;
        auto pass = [&](const Stored<D>* first, const Stored<D>* next, float* const* out, i64 column, i64 columns) {
          Strip<D> strip{
              first, panels, panel_size_, round_up(depth, 2), PANEL, next, ceil_div(TWO_STEPS_BYTES<D>, tiles.count)};
          for (i64 tile = 0; tile < tiles.count; tile++) {
            i64 row = tiles.first(tile);
            write_tile(left + row * stride, stride, tiles.rows(tile), strip, out + row, column, columns, start > 0);
            strip.ahead += strip.ahead_step * strip.depth / 2 / sizeof(Stored<D>);
          }
        };
        if (gate_) pass(piece + to_gate, piece, gates, gate_column, gate_columns);
        pass(piece, ahead + to_gate, product.outputs, panel * PANEL, product.columns);
        if (gate_ && !deeper)
          gate_->apply(gates, gate_column, product.outputs, panel * PANEL, product.rows, panels * PANEL);
      }
    }
  }

  // Part of the depth of all rows in the form that tiles read, and the stride of the rows.
  std::pair<const Left<D>*, i64> stage(const Product& product, i64 start, i64 depth) {
    if constexpr (LEFT<D> == Dtype::f32) {
      if (product.input_stride && depth % 2 == 0) return {product.inputs[0] + start, product.input_stride};
    }
    i64 stride = round_up(depth, 32) + 64 / sizeof(Left<D>);  // the extra line spreads rows over the cache's sets
    static thread_local Scratch scratch;
    Left<D>* left = scratch.get<Left<D>>(product.rows * stride);
    if (staged_inputs_ == product.inputs && staged_start_ == start) return {left, stride};
    for (i64 row = 0; row < product.rows; row++) {
      if (row + 2 < product.rows) fetch_ahead<2>(product.inputs[row + 2] + start, depth);
      stage_left<D>(left + row * stride, product.inputs[row] + start, depth);
    }
    staged_inputs_ = product.inputs;
    staged_start_ = start;
    return {left, stride};
  }

  // The last panel of a weight may be wider than the output, so that strip goes through a buffer.
  static void write_tile(const Left<D>* left, i64 stride, i64 rows, const Strip<D>& strip, float* const* out,
                         i64 column, i64 columns, bool resume) {
    if (column + strip.panels * PANEL <= columns) {
      return multiply_strip<D>(left, stride, rows, strip, out, column, resume);
    }
    float buffer[TILE_ROWS][STRIP * PANEL] = {}, *buffer_rows[TILE_ROWS];
    for (i64 r = 0; r < rows; r++) {
      buffer_rows[r] = buffer[r];
      if (resume) std::copy(out[r] + column, out[r] + columns, buffer[r]);
    }
    multiply_strip<D>(left, stride, rows, strip, buffer_rows, 0, resume);
    for (i64 r = 0; r < rows; r++) std::copy_n(buffer[r], columns - column, out[r] + column);
  }

  i64 depth_, panel_size_;
  const Gate* gate_;
  const float* const* staged_inputs_ = nullptr;
  i64 staged_start_ = 0;
};

}  // namespace regraft
