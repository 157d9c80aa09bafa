// Products with packed weights: sibling linears, grouped experts, and reading rows back out of a weight.
#pragma once

#include <cmath>
#include <tuple>
#include <utility>

#include "gate.h"
#include "pack.h"
#include "team.h"
#include "tile.h"

namespace regraft {

struct Matrix {
  const char* panels;  // [groups][ceil(columns / 16)] panels, each of `depth` rounded up to even
  const float* bias;   // [groups][columns], or null
  i64 columns;
  Rows out;
};

// Several weights applied to the same input. `matrix_count` matrices follow in the program.
struct Linear {
  i64 rows, depth;
  Dtype dtype;
  Rows input;
  i64 matrix_count;
  const Matrix* matrices() const { return reinterpret_cast<const Matrix*>(this + 1); }
};

// Each token goes through `choices` of the `groups` weights: out[token][choice] = weight[ids[token][choice]] x input.
struct GroupedLinear {
  i64 rows, depth;
  Dtype dtype;
  Rows input, ids;
  i64 groups, choices;
  i64 input_step;  // from one choice's input to the next; 0 if they have the same
  Matrix matrix;
};

struct Lookup {
  i64 rows;
  Rows ids, out;
  i64 ids_per_row;
  const char* table;
  Dtype dtype;
  i64 entries, width;
  i64 stride;  // of a plain table; 0 for a packed one
};

struct Pack {
  Dtype dtype;
  const char* source;
  i64 groups, columns, depth, group_stride, column_stride, depth_stride;
  char* target;
};

constexpr i64 DEPTH_BLOCK = 1024;
constexpr i64 LEFT_BLOCK_BYTES = 256 << 10;  // half of the smallest common L2 cache
constexpr i64 LEAST_SHARE = 1 << 19;         // in panel costs times depth, which are about cycles
constexpr i64 STREAM_LEAD_BYTES = 1024;

// One block of rows against one weight.
struct Product {
  const char* panels;
  const float* bias;
  i64 columns, rows;
  const float* const* inputs;
  float* const* outputs;
  i64 input_stride = 0;  // if the inputs are evenly spaced

  i64 panel_count() const { return ceil_div(columns, PANEL); }
  i64 panel_cost() const { return std::max<i64>(rows, 3) + 1; }  // few rows wait for memory
};

inline void add_bias(const Product& product, i64 first_panel, i64 last_panel) {
  if (!product.bias) return;
  for (i64 row = 0, end = std::min(last_panel * PANEL, product.columns); row < product.rows; row++) {
    for (i64 c = first_panel * PANEL; c < end; c++) product.outputs[row][c] += product.bias[c];
  }
}

// Each thread owns an equal part of the panels, cut into runs that each hold half of what remains, and the last all.
// Long runs stage their rows once and keep memory streaming; short ones at the end even out the threads.
template <typename Multiply>
void deal_panels(const std::vector<Product>& products, i64 depth, const Worker& worker, Multiply multiply) {
  i64 total = 0;
  for (const Product& product : products) total += product.panel_count() * product.panel_cost();
  i64 runs = 1, threads = worker.threads;
  while ((total * depth / threads >> runs) >= LEAST_SHARE) runs++;
  worker.share_leftovers(runs, [&](i64 owner, i64 run) {
    i64 part_end = total * (owner + 1) / threads, part = part_end - total * owner / threads;
    i64 begin = part_end - (part >> run), end = part_end - (run + 1 < runs ? part >> (run + 1) : 0), passed = 0;
    for (size_t i = 0; i < products.size() && passed < end; i++) {
      const Product& product = products[i];
      auto panel_at = [&](i64 cost) {
        i64 panel = ceil_div(std::max<i64>(cost - passed, 0), product.panel_cost());
        if (product.rows > TILE_ROWS && panel < product.panel_count() &&
            total > 16 * STRIP * threads * product.panel_cost()) {
          panel = (panel + STRIP / 2) / STRIP * STRIP;  // narrower tiles are slower
        }
        return std::min(panel, product.panel_count());
      };
      i64 first = panel_at(begin), last = panel_at(end);
      passed += product.panel_count() * product.panel_cost();
      const char* next = passed < end ? products[i + 1].panels : nullptr;
      if (first >= last) continue;
      multiply(product, first, last, next);
      add_bias(product, first, last);
    }
  });
}

template <Dtype D>
class Multiplier {
 public:
  Multiplier(i64 depth, const Gate* gate = nullptr)
      : depth_(depth), panel_size_(round_up(depth, 2) * PANEL), gate_(gate) {}

  i64 weight_bytes(i64 columns) const {
    return ceil_div(gate_ ? gate_->weight_columns : columns, PANEL) * panel_size_ * sizeof(Stored<D>);
  }

  // Cuts the rows of `whole` into blocks that stay in the cache.
  template <typename Each>
  void cut(const Product& whole, Each each) const {
    i64 fitting = LEFT_BLOCK_BYTES / (std::min(depth_, DEPTH_BLOCK) * sizeof(Left<D>));
    i64 blocks = ceil_div(whole.rows, std::min<i64>(fitting, 192) / TILE_ROWS * TILE_ROWS);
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

// Every thread plans for itself, which is cheaper than waiting for one that does.
struct ProductPlan {
  std::vector<const float*> inputs;
  std::vector<float*> outputs;
  std::vector<Product> products;
  std::vector<i64> group_ends;

  static ProductPlan& of_this_thread(i64 input_count, i64 output_count) {
    static thread_local ProductPlan plan;
    plan.inputs.resize(input_count);
    plan.outputs.resize(output_count);
    plan.products.clear();
    return plan;
  }
};

template <typename M>
void run_products(const Linear& op, Rows input, M multiplier, const Worker& worker) {
  i64 rows = worker.count(op.rows);
  if (rows == 0) return;
  ProductPlan& plan = ProductPlan::of_this_thread(rows, rows * op.matrix_count);
  for (i64 row = 0; row < rows; row++) {
    plan.inputs[row] = input[row];
    for (i64 m = 0; m < op.matrix_count; m++) plan.outputs[m * rows + row] = op.matrices()[m].out[row];
  }
  multiplier.cut({nullptr, nullptr, 0, rows, plan.inputs.data(), plan.outputs.data()}, [&](Product block) {
    for (i64 m = 0; m < op.matrix_count; m++) {
      const Matrix& matrix = op.matrices()[m];
      plan.products.push_back({matrix.panels, matrix.bias, matrix.columns, block.rows, block.inputs,
                               block.outputs + m * rows, input.stride});
    }
  });
  multiplier.run(plan.products, worker);
}

inline void run(const Linear& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) { run_products(op, op.input, Multiplier<dtype()>(op.depth), worker); });
}

template <typename M>
void run_products(const GroupedLinear& op, M multiplier, const Worker& worker) {
  i64 rows = worker.count(op.rows);
  const Matrix& matrix = op.matrix;
  ProductPlan& plan = ProductPlan::of_this_thread(rows * op.choices, rows * op.choices);
  // An id outside the groups means "no expert here", and gives zeros.
  auto each_choice = [&](auto visit) {
    for (i64 row = 0; row < rows; row++) {
      for (i64 choice = 0; choice < op.choices; choice++) {
        float id = op.ids[row][choice];
        visit(id >= 0 && id < op.groups ? i64(id) : op.groups, row, choice);
      }
    }
  };
  std::vector<i64>& ends = plan.group_ends;
  ends.assign(op.groups + 2, 0);
  each_choice([&](i64 group, i64, i64) { ends[group + 1]++; });
  for (i64 group = 0; group < op.groups; group++) ends[group + 1] += ends[group];
  each_choice([&](i64 group, i64 row, i64 choice) {
    float* out = matrix.out[row] + choice * matrix.columns;
    if (group == op.groups && worker.index == 0) std::fill_n(out, matrix.columns, 0.0f);
    plan.inputs[ends[group]] = op.input[row] + choice * op.input_step;
    plan.outputs[ends[group]++] = out;
  });
  for (i64 group = 0, first = 0; group < op.groups; first = ends[group++]) {
    if (first == ends[group]) continue;
    multiplier.cut({matrix.panels + group * multiplier.weight_bytes(matrix.columns),
                    matrix.bias ? matrix.bias + group * matrix.columns : nullptr, matrix.columns, ends[group] - first,
                    &plan.inputs[first], &plan.outputs[first]},
                   [&](Product block) { plan.products.push_back(block); });
  }
  multiplier.run(plan.products, worker);
}

inline void run(const GroupedLinear& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) { run_products(op, Multiplier<dtype()>(op.depth), worker); });
}

inline void run(const Gated<Linear>& gated, const Worker& worker) {
  const Linear& op = gated.op;
  with_dtype(op.dtype,
             [&](auto dtype) { run_products(op, op.input, Multiplier<dtype()>(op.depth, &gated.gate), worker); });
}

inline void run(const Gated<GroupedLinear>& gated, const Worker& worker) {
  const GroupedLinear& op = gated.op;
  with_dtype(op.dtype, [&](auto dtype) { run_products(op, Multiplier<dtype()>(op.depth, &gated.gate), worker); });
}

inline void run(const Lookup& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) {
    constexpr Dtype D = dtype();
    const auto* table = reinterpret_cast<const Stored<D>*>(op.table);
    worker.share(worker.count(op.rows) * op.ids_per_row, [&](i64 i) {
      i64 row = i / op.ids_per_row, column = i % op.ids_per_row;
      float id = op.ids[row][column], *out = op.out[row] + column * op.width;
      if (!(id >= 0 && id < op.entries)) {
        std::fill_n(out, op.width, NAN);  // the sampler reports it; reading past the table would be silent
      } else if (i64 entry = id; op.stride) {
        for (i64 k = 0; k < op.width; k++) out[k] = widen<D>(table[entry * op.stride + k]);
      } else {
        const Stored<D>* panel = table + entry / PANEL * round_up(op.width, 2) * PANEL;
        for (i64 k = 0; k < op.width; k++) out[k] = widen<D>(panel[panel_offset<D>(k, entry % PANEL)]);
      }
    });
  });
}

inline void run(const Pack& op, const Worker& worker) {
  with_dtype(op.dtype, [&](auto dtype) {
    constexpr Dtype D = dtype();
    i64 panels = ceil_div(op.columns, PANEL), panel_size = round_up(op.depth, 2) * PANEL, tasks = op.groups * panels;
    for (i64 i = tasks * worker.index / worker.threads; i < tasks * (worker.index + 1) / worker.threads; i++) {
      i64 first = i % panels * PANEL, columns = std::min(PANEL, op.columns - first);
      const auto* source =
          reinterpret_cast<const Stored<D>*>(op.source) + i / panels * op.group_stride + first * op.column_stride;
      Stored<D>* panel = reinterpret_cast<Stored<D>*>(op.target) + i * panel_size;
      pack_panel<D>(panel, source, columns, op.depth, op.column_stride, op.depth_stride);
    }
  });
}

}  // namespace regraft
