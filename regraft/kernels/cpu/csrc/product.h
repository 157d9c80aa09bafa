// Products of rows with packed weights, and how the threads share them.
#pragma once

#include "team.h"
#include "tile.h"

namespace regraft {

// The shortest run, in panel costs times depth, which are about cycles. Among more than a few cores, some are often
// slower than others, and evening them out is worth more than long runs.
inline i64 least_run(i64 threads) { return threads <= 4 ? 1 << 19 : 1 << 13; }

// One block of rows against one weight.
struct Product {
  const char* panels;
  const float* bias;
  i64 columns, rows;
  const float* const* inputs;
  float* const* outputs;
  i64 input_stride = 0;  // if the inputs are evenly spaced
  bool on_amx = false;

  i64 panel_count() const { return ceil_div(columns, PANEL); }

  // Few rows wait for memory.
  i64 panel_cost() const { return on_amx ? 6 + rows / 16 : std::max<i64>(rows, 3) + 1; }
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
  while ((total * depth / threads >> runs) >= least_run(threads)) runs++;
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
      worker.note_work();
      multiply(product, first, last, next);
      add_bias(product, first, last);
    }
  });
}

}  // namespace regraft
