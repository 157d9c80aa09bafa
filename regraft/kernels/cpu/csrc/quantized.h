// Linears, grouped experts and lookups on quantised weights.
#pragma once

#include "linear.h"
#include "quantized_rounding.h"
#include "quantized_tile.h"

namespace regraft {

// The instruction for plain weights, after the format of its weights. Its own dtype is unused.
template <typename Op>
struct Quantized {
  Format format;
  Op op;
};

constexpr i64 FEW_ROWS = 2;  // each thread rounds so many for itself, which is quicker than meeting the others
constexpr int CODE_STREAMS = 2;

// Its products' inputs point to rows of `InputBlock`.
template <int BITS>
class CodeMultiplier {
 public:
  CodeMultiplier(const Format& format, i64 depth)
      : format_(format),
        depth_(depth),
        blocks_(ceil_div(depth, INPUT_BLOCK)),
        panel_bytes_(format.panel_bytes(depth)) {}

  i64 weight_bytes(i64 columns) const { return ceil_div(columns, PANEL) * panel_bytes_; }
  i64 row_floats() const { return blocks_ * sizeof(InputBlock<BITS>) / sizeof(float); }

  // Memory for `count` rows, filled by `round(i, blocks)`.
  template <typename Round>
  float* rounded_rows(i64 count, const Worker& worker, Round round) const {
    static thread_local Scratch scratch;
    auto allocate = [&] { return scratch.get<InputBlock<BITS>>(count * blocks_); };
    bool alone = count <= FEW_ROWS || worker.threads == 1;
    InputBlock<BITS>* rows = alone ? allocate() : worker.made_once(allocate);
    i64 index = alone ? 0 : worker.index, threads = alone ? 1 : worker.threads;
    for (i64 i = count * index / threads; i < count * (index + 1) / threads; i++) round(i, rows + i * blocks_);
    if (!alone) worker.wait_for_all();
    return reinterpret_cast<float*>(rows);
  }

  // Cuts the rows of `whole` into blocks that stay in the cache.
  template <typename Each>
  void cut(const Product& whole, Each each) const {
    i64 fitting = std::max<i64>(LEFT_BLOCK_BYTES / (row_floats() * sizeof(float)), 4 * INTEGER_ROWS);
    i64 height = round_up(ceil_div(whole.rows, ceil_div(whole.rows, fitting)), INTEGER_ROWS);
    for (i64 first = 0; first < whole.rows; first += height) {
      each(Product{whole.panels, whole.bias, whole.columns, std::min(height, whole.rows - first), whole.inputs + first,
                   whole.outputs + first});
    }
  }

  void run(const std::vector<Product>& products, const Worker& worker) const {
    deal_panels(products, depth_ / 2, worker, [&](const Product& product, i64 first, i64 last, const char* next) {
      if (product.rows == 1) first = stream(product, first, last);
      for (i64 panel = first; panel < last; panel++) {
        const char* codes = product.panels + panel * panel_bytes_;
        multiply(product, panel, panel + 1 < last ? codes + panel_bytes_ : next ? next : codes);
      }
    });
  }

 private:
  // One row waits for memory, which a core reads fastest as several long streams. Returns the first panel left over.
  i64 stream(const Product& product, i64 first, i64 last) const {
    i64 length = std::max<i64>(std::min(last, product.columns / PANEL) - first, 0) / CODE_STREAMS;
    for (i64 panel = first; panel < first + length; panel++) {
      const char* codes = product.panels + panel * panel_bytes_;
      CodeStrip strip{codes,          length * panel_bytes_,     panel * PANEL,
                      length * PANEL, codes + STREAM_LEAD_BYTES, ceil_div(panel_bytes_, blocks_)};
      multiply_codes<BITS, 1, CODE_STREAMS>(format_, blocks_, product.inputs, strip, product.outputs);
    }
    return first + length * CODE_STREAMS;
  }

  // All rows pass over one panel while the next is fetched. A weight's last panel may be wider than the output.
  void multiply(const Product& product, i64 panel, const char* ahead) const {
    i64 tiles = ceil_div(product.rows, INTEGER_ROWS), column = panel * PANEL;
    bool whole = column + PANEL <= product.columns;
    CodeStrip strip{product.panels + panel * panel_bytes_,  0, whole ? column : 0, 0, ahead,
                    ceil_div(panel_bytes_, blocks_ * tiles)};
    for (i64 row = 0, rows; tiles > 0; tiles--, row += rows, strip.ahead += strip.ahead_step * blocks_) {
      rows = ceil_div(product.rows - row, tiles);
      float buffer[INTEGER_ROWS][PANEL], *out[INTEGER_ROWS];
      for (i64 r = 0; r < rows; r++) out[r] = whole ? product.outputs[row + r] : buffer[r];
      tile(rows, product.inputs + row, strip, out);
      for (i64 r = 0; r < rows && !whole; r++) {
        std::copy_n(buffer[r], product.columns - column, product.outputs[row + r] + column);
      }
    }
  }

  template <int ROWS = INTEGER_ROWS>
  void tile(i64 rows, const float* const* inputs, const CodeStrip& strip, float* const* out) const {
    if constexpr (ROWS > 1) {
      if (rows < ROWS) return tile<ROWS - 1>(rows, inputs, strip, out);
    }
    multiply_codes<BITS, ROWS, 1>(format_, blocks_, inputs, strip, out);
  }

  const Format& format_;
  i64 depth_, blocks_, panel_bytes_;
};

inline void run(const Quantized<Linear>& quantized, const Worker& worker) {
  const Linear& op = quantized.op;
  with_bits(quantized.format.bits, [&](auto bits) {
    CodeMultiplier<bits()> multiplier(quantized.format, op.depth);
    float* rows = multiplier.rounded_rows(worker.count(op.rows), worker, [&](i64 row, auto* blocks) {
      round_row(blocks, op.input[row], op.depth, quantized.format.order);
    });
    run_products(op, {rows, multiplier.row_floats()}, multiplier, worker);
  });
}

inline void run(const Quantized<GroupedLinear>& quantized, const Worker& worker) {
  const GroupedLinear& op = quantized.op;
  const i32* orders = quantized.format.order;
  i64 each = op.input_step || orders ? op.choices : 1;  // rounded rows for a token
  with_bits(quantized.format.bits, [&](auto bits) {
    CodeMultiplier<bits()> multiplier(quantized.format, op.depth);
    float* rows = multiplier.rounded_rows(worker.count(op.rows) * each, worker, [&](i64 i, auto* blocks) {
      float id = op.ids[i / each][i % each];
      const i32* order = orders && id >= 0 && id < op.groups ? orders + i64(id) * op.depth : nullptr;
      round_row(blocks, op.input[i / each] + i % each * op.input_step, op.depth, order);
    });
    GroupedLinear rounded = op;
    rounded.input = {rows, each * multiplier.row_floats()};
    rounded.input_step = each > 1 ? multiplier.row_floats() : 0;
    run_products(rounded, multiplier, worker);
  });
}

inline void run(const Quantized<Lookup>& quantized, const Worker& worker) {
  const Format& format = quantized.format;
  const Lookup& op = quantized.op;
  worker.share(worker.count(op.rows) * op.ids_per_row, [&](i64 i) {
    float id = op.ids[i / op.ids_per_row][i % op.ids_per_row];
    float* out = op.out[i / op.ids_per_row] + i % op.ids_per_row * op.width;
    if (!(id >= 0 && id < op.entries)) return (void)std::fill_n(out, op.width, NAN);
    i64 column = i64(id) % PANEL;
    auto of_column = [&](const char* line) { return format.load_scales(line, column / LANES)[column % LANES]; };
    const char* group = op.table + i64(id) / PANEL * format.panel_bytes(op.width);
    for (i64 first = 0; first < op.width; first += format.group_size, group += format.group_bytes()) {
      float scale = of_column(group), zero = format.has_zeros ? of_column(group + format.scale_bytes()) : 0;
      const char* codes = group + format.header_bytes() + 4 * column;
      for (i64 k = first, bit = 0; k < std::min(first + format.group_size, op.width); k++, bit += format.bits) {
        u32 word = load<u32>(codes + bit / 32 * WORD_LINE) >> bit % 32;
        int code = format.bits == 4 ? int(word & 15) - 8 : int8_t(word);
        out[format.order ? format.order[k] : k] = (code - zero) * scale;
      }
    }
  });
}

}  // namespace regraft
