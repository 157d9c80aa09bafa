// Products with packed weights: sibling linears, grouped experts, and reading rows back out of a weight.
#pragma once

#include <cmath>

#include "amx_multiplier.h"
#include "multiplier.h"
#include "pack.h"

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

template <Dtype D>
using Multiplier = std::conditional_t<ON_AMX<D>, AmxMultiplier, VectorMultiplier<D>>;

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
                               block.outputs + m * rows, input.stride, block.on_amx});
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
