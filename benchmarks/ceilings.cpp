// The tightest loops for this CPU: prints the bytes that it reads in a second, and its operations on 16-bit weights.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

using vec = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr long LANES = sizeof(vec) / sizeof(float), BYTES = 1L << 30, ROUNDS = 1 << 22;
constexpr int SUMS = 12;
volatile float sink;

// The median of some runs of `work` on all threads.
template <typename Work>
double seconds(Work work) {
  std::vector<double> times(11);
  for (double& time : times) {
    time = omp_get_wtime();
#pragma omp parallel
    work();
    time = omp_get_wtime() - time;
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

template <typename Step>
double rate(int operations_in_a_lane, Step step) {
  return operations_in_a_lane * LANES * SUMS * ROUNDS * omp_get_max_threads() / seconds([&] {
           vec sums[SUMS], x = vec{} + sink, y = x + 1;
           for (vec& sum : sums) sum = vec{} + sink;
           for (long round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
             for (vec& sum : sums) sum = step(sum, x, y);
           }
           for (vec sum : sums) sink = sum[0];
         });
}

// How many streams keep the memory busiest depends on the CPU's prefetchers.
template <int STREAMS>
double bandwidth(const vec* data) {
  const long each = BYTES / sizeof(vec) / STREAMS / omp_get_max_threads() - 99;  // streams must not share cache sets
  return BYTES / seconds([&] {
           const vec* own = data + omp_get_thread_num() * STREAMS * each;
           vec sums[STREAMS] = {};
           for (long i = 0; i < each; i++) {
#pragma GCC unroll 8
             for (int stream = 0; stream < STREAMS; stream++) {
               __builtin_prefetch(own + stream * each + i + 2048 / sizeof(vec));
               sums[stream] += own[stream * each + i];
             }
           }
           for (vec sum : sums) sink = sum[0];
         });
}

int main() {
  auto* data = static_cast<vec*>(mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(data, BYTES, MADV_HUGEPAGE);
  std::fill(data, data + BYTES / sizeof(vec), vec{} + 1);
  double reading = std::max({bandwidth<1>(data), bandwidth<2>(data), bandwidth<4>(data), bandwidth<8>(data)});
  double best = rate(2, [](vec sum, vec x, vec y) { return sum * x + y; });
#if defined(__AVX512BF16__)
  best = std::max(best, rate(4, [](vec sum, vec x, vec y) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); }));
#endif
  std::printf("%f %f\n", reading, best);
}
