// Linears, grouped experts and lookups on quantised weights.
#pragma once

#include <optional>

#include "amx_codes.h"
#include "linear.h"
#include "quantized_rounding.h"

namespace regraft {

// The instruction for plain weights, after the format of its weights. Its own dtype is unused.
template <typename Op>
struct Quantized {
  Format format;
  Op op;
};

constexpr i64 CODE_LEAD_BYTES = 4096;
constexpr i64 UNPACKED_FROM = 24;  // rows, for which codes are unpacked once, and not by each tile
constexpr i64 FEW_ROWS = 2;        // each thread rounds so many for itself, which is quicker than meeting the others

// The kernels for one decoder and span. The code around them is then compiled only once.
struct CodeKernels {
  i64 span, block_length, block_bytes;
  Lanes lanes;
  float factor_unit;  // integers have their unit in the inputs' scales
  uvec decoder[2];
  void (*round)(float* blocks, const float* x, i64 depth, const i32* order, Lanes);
  void (*tile)(const void* decoder, i64 rows, const CodePair&, const float* const* inputs, PairSums*, Ahead&);
  decltype(&read_factors<Number::f32, false>) read;
  const char* (*unpack)(const char* codes, i64 blocks, char* room) = nullptr;  // if they can be multiplied as bytes

  explicit CodeKernels(const Format& format) {
    with_decoder(format, [&](auto chosen, auto length, Lanes units) { take<length()>(chosen, units); });
    with_number(format.scale_type, [&](auto type) {
      read = format.is_shifted() ? read_factors<type(), true> : read_factors<type(), false>;
    });
  }

 private:
  template <int SPAN, typename Decoder>
  void take(Decoder chosen, Lanes units) {
    using A = typename Decoder::Arithmetic;
    using Block = InputBlock<A, SPAN>;
    span = SPAN, block_length = Block::LENGTH;
    block_bytes = sizeof(Block), lanes = units, factor_unit = std::is_same_v<A, Floats> ? units.unit : 1;
    new (decoder) Decoder(chosen);
    if constexpr (BYTE_DOTS && SPAN == WIDE_SPAN) unpack = as_bytes<Decoder>;
    round = [](float* blocks, auto... rest) { round_row(reinterpret_cast<Block*>(blocks), rest...); };
    tile = [](const void* self, i64 rows, const CodePair& pair, const float* const* inputs, PairSums* out,
              Ahead& ahead) {
      multiply_pair<SPAN>(*static_cast<const Decoder*>(self), rows, pair, inputs, out, ahead);
    };
  }
};

// Its products' inputs point to rows of `InputBlock`. Panels are taken in pairs: one from each half of a run, since a
// core reads memory fastest as several long streams, or else one with its gate.
class CodeMultiplier {
 public:
  CodeMultiplier(const Format& format, i64 depth)
      : format_(format),
        kernels_(format),
        gate_(format.gate.weight_columns ? &format.gate : nullptr),
        depth_(depth),
        blocks_(ceil_div(depth, kernels_.block_length)),
        spans_per_group_(format.group_size / kernels_.span) {
    static thread_local Scratch factors;
    factors_ = factors.get<Factors>(format.groups);
  }

  i64 weight_bytes(i64 columns) const {
    return ceil_div(gate_ ? gate_->weight_columns : columns, PANEL) * format_.panel_bytes;
  }
  i64 row_floats() const { return blocks_ * kernels_.block_bytes / sizeof(float); }

  // `count` rows. `source(i)` gives the floats of one, and the order in which they are taken.
  template <typename Source>
  float* rounded_rows(i64 count, const Worker& worker, Source source) const {
    static thread_local Scratch scratch;
    auto allocate = [&] { return scratch.get<float>(count * row_floats()); };
    bool alone = count <= FEW_ROWS || worker.threads == 1;
    float* rows = alone ? allocate() : worker.made_once(allocate);
    i64 index = alone ? 0 : worker.index, threads = alone ? 1 : worker.threads;
    for (i64 i = count * index / threads; i < count * (index + 1) / threads; i++) {
      auto [x, order] = source(i);
      kernels_.round(rows + i * row_floats(), x, depth_, order, kernels_.lanes);
    }
    if (!alone) worker.wait_for_all();
    return rows;
  }

  // Cuts the rows of `whole` into blocks that stay in the cache.
  template <typename Each>
  void cut(const Product& whole, Each each) const {
    i64 fitting = std::max<i64>(LEFT_BLOCK_BYTES / (row_floats() * sizeof(float)), 8 * CODE_ROWS);
    i64 height = round_up(ceil_div(whole.rows, ceil_div(whole.rows, fitting)), CODE_ROWS);
    for (i64 first = 0; first < whole.rows; first += height) {
      each(Product{whole.panels, whole.bias, whole.columns, std::min(height, whole.rows - first), whole.inputs + first,
                   whole.outputs + first});
    }
  }

  void run(const std::vector<Product>& products, const Worker& worker) const {
    deal_panels(
        products, gate_ ? depth_ : depth_ / 2, worker,
        [&](const Product& product, i64 first, i64 last, const char* next) { multiply(product, first, last, next); });
  }

 private:
  void multiply(const Product& product, i64 first, i64 last, const char* next_weight) const {
    const i64 bytes = format_.panel_bytes, pairs = gate_ ? last - first : ceil_div(last - first, 2);
    const i64 apart = gate_ ? gate_->offset : pairs * bytes;
    const RowTiles tiles(product.rows, CODE_ROWS);
    std::optional<AmxCodes> amx;
    if constexpr (HAS_AMX) {
      if (kernels_.unpack && product.rows >= AmxCodes::FEWEST_ROWS) amx.emplace(product.inputs, product.rows, blocks_);
    }
    static thread_local Scratch scratch;
    const i64 unpacked_bytes = blocks_ * WIDE_SPAN * PANEL;
    const bool unpacks = amx || (kernels_.unpack && product.rows >= UNPACKED_FROM);
    char* room = unpacks ? scratch.get<char>(2 * unpacked_bytes) : nullptr;
    const i64 passes = amx ? ceil_div(product.rows, AMX_ROWS) : tiles.count * PAIR_VECTORS / tile_width(product.rows);
    const i64 ahead_step = ceil_div(bytes - FACTOR_FETCH * format_.groups, blocks_ * passes);
    const char* start = product.panels + first * bytes;
    Ahead{{start, start + apart}, 0}.fetch(CODE_LEAD_BYTES);
    for (i64 panel = first; panel < first + pairs; panel++) {
      const char* one = product.panels + panel * bytes;
      const bool lone = !gate_ && panel + pairs == last;  // it is paired with itself
      const char* other = lone ? one : one + apart;
      CodePair pair{
          {one + format_.codes, other + format_.codes}, factors_, blocks_, spans_per_group_, format_.is_shifted()};
      const i64 columns[2] = {panel * PANEL, (lone ? panel : panel + pairs) * PANEL};
      PairSums sums[HAS_AMX ? AMX_ROWS : CODE_ROWS];
      // One pass fetches just ahead of itself. Several share the fetching of the next pair.
      const char* next = panel + 1 < first + pairs ? one + bytes : next_weight ? next_weight : one;
      if (passes == 1) next = one + CODE_LEAD_BYTES;
      Ahead ahead{{next, next + apart}, ahead_step};
      kernels_.read(factors_, format_, {one, other}, kernels_.factor_unit, ahead);
      for (int p = 0; unpacks && p < 2; p++) {
        pair.codes[p] = kernels_.unpack(pair.codes[p], blocks_ * WIDE_SPAN / CODE_BLOCK, room + p * unpacked_bytes);
      }
      if constexpr (HAS_AMX) {
        for (i64 row = 0; amx && row < product.rows; row += AMX_ROWS) {
          amx->multiply(pair, row, std::min(AMX_ROWS, product.rows - row), sums, ahead);
          write(sums, product.outputs + row, std::min(AMX_ROWS, product.rows - row), columns, product.columns);
        }
      }
      for (i64 tile = 0; !amx && tile < tiles.count; tile++) {
        const float* const* inputs = product.inputs + tiles.first(tile);
        if (BYTE_DOTS && unpacks) {
          multiply_pair<WIDE_SPAN>(Integers<8>{}, tiles.rows(tile), pair, inputs, sums, ahead);
        } else {
          kernels_.tile(kernels_.decoder, tiles.rows(tile), pair, inputs, sums, ahead);
        }
        write(sums, product.outputs + tiles.first(tile), tiles.rows(tile), columns, product.columns);
      }
    }
  }

  // A weight's last panel may be wider than the output.
  INLINE void write(const PairSums* sums, float* const* out, i64 rows, const i64 (&columns)[2], i64 width) const {
    if (gate_) {
      return gate_->with_activation([&](auto function) {
        for (i64 r = 0; r < rows; r++) {
          UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            store(out[r] + columns[0] + v * LANES, function(sums[r][PANEL_VECTORS + v]) * sums[r][v]);
          }
        }
      });
    }
    UNROLL for (int v = 0; v < PAIR_VECTORS; v++) {
      i64 column = columns[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES;
      for (i64 r = 0; r < rows && column < width; r++) store_first(out[r] + column, sums[r][v], width - column);
    }
  }

  const Format& format_;
  CodeKernels kernels_;
  const Gate* gate_;
  i64 depth_, blocks_, spans_per_group_;
  Factors* factors_;
};

inline void run(const Quantized<Linear>& quantized, const Worker& worker) {
  const Linear& op = quantized.op;
  CodeMultiplier multiplier(quantized.format, op.depth);
  float* rows = multiplier.rounded_rows(worker.count(op.rows), worker,
                                        [&](i64 row) { return std::pair(op.input[row], quantized.format.order); });
  run_products(op, {rows, multiplier.row_floats()}, multiplier, worker);
}

inline void run(const Quantized<GroupedLinear>& quantized, const Worker& worker) {
  const GroupedLinear& op = quantized.op;
  const i32* orders = quantized.format.order;
  i64 each = op.input_step || orders ? op.choices : 1;  // rounded rows for a token
  CodeMultiplier multiplier(quantized.format, op.depth);
  float* rows = multiplier.rounded_rows(worker.count(op.rows) * each, worker, [&](i64 i) {
    float id = op.ids[i / each][i % each];
    const i32* order = orders && id >= 0 && id < op.groups ? orders + i64(id) * op.depth : nullptr;
    return std::pair(op.input[i / each] + i % each * op.input_step, order);
  });
  GroupedLinear rounded = op;
  rounded.input = {rows, each * multiplier.row_floats()};
  rounded.input_step = each > 1 ? multiplier.row_floats() : 0;
  run_products(rounded, multiplier, worker);
}

inline void run(const Quantized<Lookup>& quantized, const Worker& worker) {
  const Format& format = quantized.format;
  const Lookup& op = quantized.op;
  worker.share(worker.count(op.rows) * op.ids_per_row, [&](i64 i) {
    float id = op.ids[i / op.ids_per_row][i % op.ids_per_row];
    float* out = op.out[i / op.ids_per_row] + i % op.ids_per_row * op.width;
    if (!(id >= 0 && id < op.entries)) return (void)std::fill_n(out, op.width, NAN);
    const char* panel = op.table + i64(id) / PANEL * format.panel_bytes;
    for (i64 column = i64(id) % PANEL, group = 0, k = 0; k < op.width; group++) {
      float zero = format.zeros < 0 ? 0 : load_number(format.scale_type, panel + format.zeros, group, column);
      float scale = format.factor(panel, group, column, false);
      float offset = format.has_offsets ? format.factor(panel, group, column, true) : -0.0f;
      for (i64 end = std::min(k + format.group_size, op.width); k < end; k++) {
        out[format.order ? format.order[k] : k] = (format.value(panel, column, k) - zero) * scale + offset;
      }
    }
  });
}

}  // namespace regraft
