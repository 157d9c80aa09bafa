// The two products of attention in matrix registers.
#pragma once

#include "amx.h"
#include "blocks.h"
#include "team.h"

namespace regraft {

// Has the interface of `VectorSpanProducts`. Queries must be padded with zeros to a multiple of AMX_DEPTH, and weights
// must be zero in the rest of the first and last pair of blocks.
class AmxSpanProducts {
  static constexpr Dtype D = Dtype::bf16;
  static constexpr i64 CHUNK = FetchQueue<D>::CHUNK, MOST_PANELS = 4, WHOLE_CREDIT = 256;

 public:
  static constexpr i64 ROWS = AMX_ROWS;

  AmxSpanProducts(const Heads& heads, i64 row_width)
      : heads_(heads), queue_(heads, row_width), key_steps_(ceil_div(heads.key_dim, AMX_DEPTH)) {
    static thread_local Scratch keys, values;
    padded_keys_ = keys.get<u16>(SPAN_BLOCKS * key_steps_ * AMX_SIZE);
    values_ = values.get<u16>(heads.value_width() * SPAN);
  }

  void start(const Span<D>& span, const Span<D>& next, i64 tiles) {
    queue_.refill(span, next);
    blocks_ = span.blocks, has_values_ = false;
    i64 present = 0, padded_size = key_steps_ * AMX_SIZE;
    for (i64 b = 0; b < SPAN_BLOCKS; b++) {
      present += blocks_[b] != nullptr;
      keys_[b] = blocks_[b];
      if (!blocks_[b] || padded_size == heads_.keys_size()) continue;
      copy_padded(padded_keys_ + b * padded_size, blocks_[b], heads_.keys_size(), padded_size);
      keys_[b] = padded_keys_ + b * padded_size;
    }
    i64 panels = heads_.value_width() / PANEL, ticks = present * (tiles * (2 * key_steps_ + panels) + 2 * panels) / 2;
    pace_ = ceil_div(queue_.size() * WHOLE_CREDIT, std::max<i64>(ticks, 1));
  }

  void score(const u16* queries, i64 stride, i64 /* rows */, i64 first, i64 last, float* scores) {
    for (i64 b = first; b < last; b += MOST_PANELS) {
      multiply(queries, stride, keys_ + b, last - b, key_steps_, scores + b * BLOCK, SCORE_STRIDE);
    }
  }

  void add_values(const u16* weights, i64 rows, i64 first, i64 last, float* const* out) {
    if (!has_values_) join_values();
    i64 slot = first / 2 * AMX_DEPTH, steps = ceil_div(last, 2) - first / 2, width = heads_.value_width();
    for (i64 column = 0; column < width; column += MOST_PANELS * PANEL) {
      alignas(64) float sums[ROWS][MOST_PANELS * PANEL];
      const u16* panels[MOST_PANELS];
      i64 count = std::min(MOST_PANELS, (width - column) / PANEL);
      for (i64 p = 0; p < count; p++) panels[p] = values_ + (column + p * PANEL) * SPAN + slot * PANEL;
      multiply(weights + slot, SCORE_STRIDE, panels, count, steps, sums[0], MOST_PANELS * PANEL);
      for (i64 r = 0; r < rows; r++) {
        UNROLL for (i64 p = 0; p < MOST_PANELS; p++) {
          if (p < count) store(out[r] + column + p * PANEL, load(sums[r] + p * PANEL));
        }
      }
    }
  }

 private:
  // A register takes the values of two blocks, which lie in different pages. So each panel is copied into one piece.
  void join_values() {
    for (i64 b = 0; b < SPAN_BLOCKS; b++) {
      if (!blocks_[b] && !blocks_[b ^ 1]) continue;
      for (i64 column = 0; column < heads_.value_width(); column += PANEL) {
        u16* target = values_ + column * SPAN + b * CHUNK;
        if (!blocks_[b]) {
          UNROLL for (i64 i = 0; i < CHUNK; i += 2 * LANES) store(target + i, vec{});
          continue;
        }
        const u16* source = blocks_[b] + heads_.keys_size() + column * BLOCK;
        UNROLL for (i64 i = 0; i < CHUNK; i += 2 * LANES) store(target + i, load(source + i));
        tick();
      }
    }
    has_values_ = true;
  }

  // Fetches at an even pace: a burst would stall until memory had answered.
  INLINE void tick() {
    for (credit_ += pace_; credit_ >= WHOLE_CREDIT; credit_ -= WHOLE_CREDIT) {
      fetch_ahead<2>(queue_.take(), CHUNK * sizeof(u16));
    }
  }

  // out = left x the first MOST_PANELS of `count` panels.
  NOINLINE void multiply(const u16* left, i64 stride, const u16* const* panels, i64 count, i64 steps, float* out,
                         i64 out_stride) {
    auto each_panel = [&](auto visit) __attribute__((always_inline)) {
      visit(Constant<0>{});
      if (count > 1) visit(Constant<1>{});
      if (count > 2) visit(Constant<2>{});
      if (count > 3) visit(Constant<3>{});
    };
    auto add_step = [&](auto left_side, i64 step) __attribute__((always_inline)) {
      amx_load<left_side()>(left + step * AMX_DEPTH, stride);
      each_panel([&](auto p) __attribute__((always_inline)) {
        amx_load_in_passing<6 + p() % 2>(panels[p()] + step * AMX_SIZE);
        amx_add_product<p(), decltype(left_side)::value, 6 + p() % 2>();
        tick();
      });
    };
    each_panel([](auto p) { amx_zero<p()>(); });
    for (i64 step = 0; step < steps; step += 2) {
      add_step(Constant<4>{}, step);
      if (step + 1 < steps) add_step(Constant<5>{}, step + 1);
    }
    each_panel([&](auto p) { amx_store<p()>(out + p() * PANEL, out_stride); });
  }

  const Heads heads_;
  FetchQueue<D> queue_;
  const i64 key_steps_;
  const u16 *const *blocks_ = nullptr, *keys_[SPAN_BLOCKS];
  u16 *padded_keys_, *values_;  // [block][key_steps_] registers, and [panel][pair of blocks] registers
  bool has_values_ = false;
  i64 pace_ = 0, credit_ = 0;
};

}  // namespace regraft
