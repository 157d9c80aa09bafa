// The choice of each row's next token. `DrawRow` in draws.py says what it means.
#pragma once

#include <functional>

#include "functions.h"
#include "team.h"

namespace regraft {

template <typename T>
struct List {
  const T* items;
  i64 count;
  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

struct DrawRow {
  const float* scores;  // in the place of the logits, or null
  i64 target;           // the token whose log-probability is wanted, or -1 for the chosen one
  i64 wants_logprobs, top_count, top_k;
  double uniform, inverse_temperature, top_p, min_p;  // a negative uniform number is greedy
  double repetition, presence, frequency;
  List<int32_t> history;
  i64 first_new;  // in the history
  List<int32_t> biased;
  const float* biases;
  List<int32_t> ruled_out;
  List<uint8_t> allowed;  // a bit for each token, or null for all

  bool has_edits() const { return history.count || biased.count || ruled_out.count || allowed.items; }
};

// `rows` of `DrawRow` follow in the program.
struct Draw {
  Rows logits;
  i64 rows, vocabulary;
  double* out;  // [rows][5 + 2 * top_count]
  i64 top_count;
};

class Drawer {
 public:
  explicit Drawer(i64 vocabulary) : size_(vocabulary), room_(round_up(vocabulary, RUN) + RUN) {
    static thread_local Scratch floats, integers;
    edited_ = floats.get<float>(3 * room_), weights_ = edited_ + room_, spare_ = weights_ + room_;
    ids_ = integers.get<int32_t>(room_);
  }

  void run(const float* raw, const DrawRow& row, double* out, i64 top_count) {
    const Best raw_best = best_of(raw);
    const float* scores = row.has_edits() ? edited(raw, row) : row.scores ? row.scores : raw;
    const Best best = scores == raw ? raw_best : best_of(scores);
    out[0] = best.token, out[1] = raw_best.score, out[2] = best.score, out[3] = NAN, out[4] = 0;
    if (row.uniform >= 0 && std::isfinite(best.score)) draw(scores, best.score, row, out);
    if (!row.wants_logprobs || !std::isfinite(raw_best.score)) return;
    weigh(raw, size_, raw_best.score, 1);
    double log_total = raw_best.score + std::log(total_of(size_));
    out[3] = raw[row.target < 0 ? i64(out[0]) : row.target] - log_total;
    if (!row.top_count) return;
    i64 count = largest(raw, row.top_count);
    std::stable_sort(ids_, ids_ + count, [=](int32_t a, int32_t b) { return raw[a] > raw[b]; });
    for (i64 i = 0; i < row.top_count; i++) out[5 + i] = ids_[i], out[5 + top_count + i] = raw[ids_[i]] - log_total;
  }

 private:
  static constexpr int TOGETHER = 4;
  static constexpr i64 RUN = TOGETHER * LANES, STRETCH = 512;  // floats are summed in stretches, and those as doubles

  struct Best {
    i64 token;
    float score;  // NaN if any is
  };

  static INLINE vec load_or(const float* x, i64 count, float rest) {
    if (count >= LANES) return load(x);
    return select(lane_numbers() < int32_t(count), load_first(x, std::max<i64>(count, 0)), splat(rest));
  }

  Best best_of(const float* scores) const {
    Best best{0, -INFINITY};
    ivec unordered = {};
    for (i64 first = 0; first < size_; first += STRETCH) {
      vec tops[TOGETHER];
      UNROLL for (vec& top : tops) top = splat(-INFINITY);
      i64 i = first, end = std::min(first + STRETCH, size_);
      auto take = [&](vec& top, vec x) __attribute__((always_inline)) { top = max(x, top), unordered |= x != x; };
      for (; i + RUN <= end; i += RUN) {
        UNROLL for (int v = 0; v < TOGETHER; v++) take(tops[v], load(scores + i + v * LANES));
      }
      for (; i < end; i += LANES) take(tops[0], load_or(scores + i, end - i, -INFINITY));
      if (float top = max_lanes(max(max(tops[0], tops[1]), max(tops[2], tops[3]))); top > best.score) {
        best = {first, top};
      }
    }
    if (any(unordered)) return {0, NAN};
    return {std::find(scores + best.token, scores + size_, best.score) - scores, best.score};
  }

  const float* edited(const float* raw, const DrawRow& row) {
    float* scores = edited_;
    std::copy_n(raw, size_, scores);
    for (i64 i = 0; i < row.biased.count; i++) {
      if (u32 token = row.biased.items[i]; token < size_) scores[token] += row.biases[i];
    }
    penalize(scores, row);
    for (int32_t token : row.ruled_out) {
      if (token < size_) scores[token] = -INFINITY;
    }
    for (i64 i = 0; row.allowed.items && i < size_; i += LANES) {
      auto byte = [&](i64 at) { return at < row.allowed.count ? row.allowed.items[at] : 0; };
      int32_t bits = (byte(i / 8) | byte(i / 8 + 1) << 8) >> i % 8;
      store(scores + i, select(((ivec{} + bits) >> lane_numbers() & 1) != 0, load(scores + i), splat(-INFINITY)));
    }
    return scores;
  }

  void penalize(float* scores, const DrawRow& row) const {
    static thread_local std::vector<int32_t> marks;  // 0 between calls; else 1, and 2 for each use in the output
    if (row.history.count && i64(marks.size()) < size_) marks.resize(size_);
    for (i64 i = 0; i < row.history.count; i++) {
      if (u32 token = row.history.items[i]; token < size_) marks[token] = (marks[token] | 1) + 2 * (i >= row.first_new);
    }
    const float repetition = row.repetition, presence = row.presence, frequency = row.frequency;
    for (u32 token : row.history) {
      if (token >= size_ || !marks[token]) continue;
      float& score = scores[token];
      score = score < 0 ? score * repetition : score / repetition;
      if (int32_t uses = marks[token] / 2) score -= uses * frequency + presence;
      marks[token] = 0;
    }
  }

  // Lists in `ids_`, in rising order, the places whose values reach `least`. Returns their number.
  i64 list_from(const float* values, i64 count, float least) {
    i64 found = 0;
    for (i64 i = 0; i < count; i += LANES) {
      for (u32 bits = lane_bits(load_or(values + i, count - i, NAN) >= least); bits; bits &= bits - 1) {
        ids_[found++] = i + __builtin_ctz(bits);
      }
    }
    return found;
  }

  // Lists in `ids_` the `count` largest scores, and all that tie with the last of them.
  i64 largest(const float* scores, i64 count) {
    auto nth = [&](i64 among) {
      std::nth_element(spare_, spare_ + count - 1, spare_ + among, std::greater<>());
      return spare_[count - 1];
    };
    // So many groups reach the count-th of the groups' maxima, so that bounds the scores from below.
    float bound = -INFINITY;
    if (i64 groups = round_up(4 * count, RUN); 2 * groups <= size_) {
      std::copy_n(scores, groups, spare_);
      for (i64 first = groups; first + groups <= size_; first += groups) {
        for (i64 i = 0; i < groups; i += LANES) store(spare_ + i, max(load(scores + first + i), load(spare_ + i)));
      }
      bound = nth(groups);
    }
    i64 found = list_from(scores, size_, bound);
    for (i64 i = 0; i < found; i++) spare_[i] = scores[ids_[i]];
    return std::remove_if(ids_, ids_ + found, [=, least = nth(found)](int32_t id) { return scores[id] < least; }) -
           ids_;
  }

  // The best token's weight is exactly 1. Zeros follow the last, to the end of a run.
  void weigh(const float* scores, i64 count, float peak, float factor) {
    for (i64 i = 0; i < count; i += RUN) {
      vec x[TOGETHER];
      UNROLL for (int v = 0; v < TOGETHER; v++) {
        x[v] = (load_or(scores + i + v * LANES, count - i - v * LANES, -INFINITY) - peak) * factor * LOG2_E;
      }
      exp2_together(x);
      UNROLL for (int v = 0; v < TOGETHER; v++) store(weights_ + i + v * LANES, x[v]);
    }
  }

  // Of the weights under `limit`, in one stretch.
  static INLINE float sum_under(const float* weights, i64 count, float limit) {
    vec sums[TOGETHER] = {};
    for (i64 i = 0; i < std::min(count, STRETCH); i += RUN) {
      UNROLL for (int v = 0; v < TOGETHER; v++) {
        vec x = load(weights + i + v * LANES);
        sums[v] = select(x < limit, sums[v] + x, sums[v]);
      }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  double total_of(i64 count, float limit = INFINITY) const {
    double total = 0;
    for (i64 first = 0; first < count; first += STRETCH) total += sum_under(weights_ + first, count - first, limit);
    return total;
  }

  // Zeroes the least likely tokens that together weigh at most `budget`, but never the best.
  void keep_nucleus(i64 count, double budget) {
    // Positive floats are ordered as their bits are, so a bisection finds the least weight that stays.
    float edge = 0;
    for (u32 low = 0, high = 0x3f800000; low < high; edge = load<float>(&low)) {
      u32 middle = high - (high - low) / 2;
      total_of(count, load<float>(&middle)) <= budget ? low = middle : high = middle - 1;
    }
    // Of tokens that tie at the edge, transformers drops the lowest ids.
    double ties = std::count(weights_, weights_ + count, edge);
    i64 surplus = std::min((budget - total_of(count, edge)) / edge, ties - 1);
    for (i64 i = 0; i < count; i++) {
      if (weights_[i] < edge || (weights_[i] == edge && surplus-- > 0)) weights_[i] = 0;
    }
  }

  // Moves to the front, and lists, the weights over a floor that is under the nucleus. Takes the others off `budget`.
  i64 shorten_for_nucleus(double& budget) {
    float floor = 0x1p-9f;
    double under = 0;
    while ((under = total_of(size_, floor)) > budget) floor *= 0x1p-3f;
    i64 count = list_from(weights_, size_, floor);
    for (i64 i = 0; i < count; i++) weights_[i] = weights_[ids_[i]];
    std::fill_n(weights_ + count, RUN, 0.0f);
    return budget -= under, count;
  }

  void draw(const float* scores, float peak, const DrawRow& row, double* out) {
    bool listed = row.top_k > 0 && row.top_k < size_;
    i64 count = listed ? largest(scores, row.top_k) : size_;
    for (i64 i = 0; listed && i < count; i++) spare_[i] = scores[ids_[i]];
    weigh(listed ? spare_ : scores, count, peak, row.inverse_temperature);
    if (row.top_p < 1) {
      double budget = (1 - row.top_p) * total_of(count);
      if (!listed) count = shorten_for_nucleus(budget), listed = true;
      keep_nucleus(count, budget);
    }
    for (i64 i = 0; row.min_p > 0 && i < count; i += LANES) {
      store(weights_ + i, select(load(weights_ + i) < float(row.min_p), vec{}, load(weights_ + i)));
    }
    double total = total_of(count);
    i64 place = place_of(row.uniform * total, count);
    out[0] = listed ? ids_[place] : place;
    out[4] = std::log(weights_[place] / total);
  }

  // Where the running total passes `target`. If rounding keeps it from doing so, the last weight that is not 0.
  i64 place_of(double target, i64 count) const {
    i64 i = 0;
    for (double sum; i < count && (sum = sum_under(weights_ + i, count - i, INFINITY)) <= target; i += STRETCH) {
      target -= sum;
    }
    for (; i < count; i++) {
      if ((target -= weights_[i]) < 0) return i;
    }
    while (weights_[--count] == 0) continue;
    return count;
  }

  const i64 size_, room_;
  float *edited_, *weights_, *spare_;
  int32_t* ids_;
};

inline void run(const Draw& op, const Worker& worker) {
  const auto* rows = reinterpret_cast<const DrawRow*>(&op + 1);
  Drawer drawer(op.vocabulary);
  worker.share(op.rows, [&](i64 row) {
    drawer.run(op.logits[row], rows[row], op.out + row * (5 + 2 * op.top_count), op.top_count);
  });
}

}  // namespace regraft
