// A whole program runs in one parallel region, on torch's own OpenMP threads.
#include "program.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#include "checksum.h"
#include "choose_keys.h"
#include "linear.h"
#include "paged_attention.h"
#include "plain_attention.h"
#include "quantized.h"
#include "recurrent.h"
#include "row_program.h"
#include "sparse_attention.h"
#include "touch.h"

namespace regraft {
namespace {

template <typename Op>
void run_as(const i64* arguments, const Worker& worker) {
  run(*reinterpret_cast<const Op*>(arguments), worker);
}

// In the order of `Opcode` in encoding.py.
constexpr void (*INSTRUCTIONS[])(const i64*, const Worker&) = {run_as<Pack>,
                                                               run_as<Linear>,
                                                               run_as<GroupedLinear>,
                                                               run_as<Lookup>,
                                                               run_as<CacheWrite>,
                                                               run_as<PagedAttention>,
                                                               run_as<PlainAttention>,
                                                               run_as<Convolution>,
                                                               run_as<SelectiveScan>,
                                                               run_as<MatrixScan>,
                                                               run_as<RowProgram>,
                                                               run_as<Quantize>,
                                                               run_as<Quantized<Linear>>,
                                                               run_as<Quantized<GroupedLinear>>,
                                                               run_as<Quantized<Lookup>>,
                                                               run_as<Gated<Linear>>,
                                                               run_as<Gated<GroupedLinear>>,
                                                               run_as<Touch>,
                                                               run_as<Checksum>,
                                                               run_as<ChooseKeys>,
                                                               run_as<SparseAttention>,
                                                               run_as<ReadRecent>};

void run_instructions(const i64* words, i64 length, const Worker& worker) {
  AmxShapes shapes;
  for (const i64* at = words; at < words + length; at += at[1]) {
    INSTRUCTIONS[at[0]](at + 2, worker);
    worker.wait_for_all();
  }
}

}  // namespace

void run_program(const i64* words, i64 length, Counts counts, int threads) {
  std::vector<Seat> seats(threads);
  auto work = [&](int index, int count) {
    run_instructions(words, length, {index, count, counts.tokens, counts.logit_rows, counts.segments, seats.data()});
  };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num(), omp_get_num_threads());
#else
  work(0, 1);
#endif
}

}  // namespace regraft
