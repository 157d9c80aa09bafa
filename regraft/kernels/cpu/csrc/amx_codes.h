// Products with codes in matrix registers. Integer sums are exact, so the bits are those of `multiply_codes`.
#pragma once

#include "amx.h"
#include "quantized_tile.h"

namespace regraft {

// One span of a panel, as bytes, fills a register. So do those of 16 rows.
class AmxCodes {
 public:
  using Block = InputBlock<Bytes, WIDE_SPAN>;
  static constexpr i64 FEWEST_ROWS = 12, SPAN_BYTES = WIDE_SPAN * PANEL;

  // Copies the rows' inputs to [rows / 16][spans][16][64].
  AmxCodes(const float* const* inputs, i64 rows, i64 spans) : inputs_(inputs), spans_(spans) {
    static thread_local Scratch scratch;
    left_ = scratch.get<char>(ceil_div(rows, AMX_ROWS) * spans * SPAN_BYTES);
    for (i64 row = 0; row < rows; row++) {
      char* target = left_ + row / AMX_ROWS * spans * SPAN_BYTES + row % AMX_ROWS * WIDE_SPAN;
      for (i64 s = 0; s < spans; s++) std::memcpy(target + s * SPAN_BYTES, blocks(row)[s].words, WIDE_SPAN);
    }
  }

  // Up to 16 rows from `first` on, against a pair whose codes are bytes.
  NOINLINE void multiply(const CodePair& pair, i64 first, i64 rows, PairSums* out, Ahead& ahead) const {
    constexpr i64 RUN = 8;  // spans whose sums fit the first-level cache
    alignas(64) float sums[RUN][AMX_ROWS][2 * PANEL];
    const char* left = left_ + first / AMX_ROWS * spans_ * SPAN_BYTES;
    for (i64 start = 0; start < spans_; start += RUN) {
      const i64 count = std::min(RUN, spans_ - start);
      // Two sets of registers take turns, so that a product need not wait for a store.
      for (i64 s = 0; s < count; s++) {
        ahead.fetch(ahead.step);
        (s % 2 ? sum_span<2, 5> : sum_span<0, 4>)(left, pair, (start + s) * SPAN_BYTES, sums[s][0]);
      }
      const Factors* factors[RUN];
      for (i64 s = 0; s < count; s++) factors[s] = pair.factors + u32(start + s) / u32(pair.spans_per_group);
      for (i64 r = 0; r < rows; r++) {
        const Block* block = blocks(first + r) + start;
        vec totals[2] = {start ? out[r][0] : vec{}, start ? out[r][1] : vec{}};
        for (i64 s = 0; s < count; s++) {
          UNROLL for (int v = 0; v < 2; v++) {
            vec sum = Bytes::finish(load<ivec>(sums[s][r] + v * PANEL) + block[s].starts[0]);
            totals[v] = fma(sum, factors[s]->scales[v] * block[s].scale, totals[v]);
          }
        }
        out[r][0] = totals[0], out[r][1] = totals[1];
      }
    }
  }

 private:
  const Block* blocks(i64 row) const { return reinterpret_cast<const Block*>(inputs_[row]); }

  template <int SUMS, int LEFT_SIDE>
  static void sum_span(const char* left, const CodePair& pair, i64 offset, float* sums) {
    auto at = [=](const char* first) { return reinterpret_cast<const u16*>(first + offset); };
    amx_zero<SUMS>(), amx_zero<SUMS + 1>(), amx_load<LEFT_SIDE>(at(left));
    amx_load<6>(at(pair.codes[0])), amx_add_byte_product<SUMS, LEFT_SIDE, 6>();
    amx_load<7>(at(pair.codes[1])), amx_add_byte_product<SUMS + 1, LEFT_SIDE, 7>();
    amx_store<SUMS>(sums, 2 * PANEL), amx_store<SUMS + 1>(sums + PANEL, 2 * PANEL);
  }

  const float* const* inputs_;
  i64 spans_;
  char* left_;
};

}  // namespace regraft
