// A whole program runs in one parallel region: on torch's own OpenMP threads, or else on ours.
#include "program.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include "pool.h"
#endif

#include "checksum.h"
#include "choose_keys.h"
#include "draw.h"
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
                                                               run_as<ReadRecent>,
                                                               run_as<Draw>};
constexpr i64 NO_WAIT = 256;  // added to the opcode of an instruction that the next one need not wait for

void run_instructions(const i64* words, i64 length, const Worker& worker) {
  AmxShapes shapes;
  for (const i64* at = words; at < words + length; at += at[1]) {
    INSTRUCTIONS[at[0] % NO_WAIT](at + 2, worker);
    if (at[0] < NO_WAIT) worker.wait_for_all();
  }
}

}  // namespace

i64 run_program(const i64* words, i64 length, i64 apart, Counts counts, int threads) {
  std::vector<Seat> seats(threads);
  i64 waits = 0;
  auto work = [&](int index, int count) {
    Worker worker{index, count, counts.tokens, counts.logit_rows, counts.segments, seats.data(), counts.census};
    run_instructions(words + index * apart, length, worker);
    if (index == 0) waits = worker.waits;
  };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num(), omp_get_num_threads());
#else
  Pool::of_this_thread().run(threads, work);
#endif
  return waits;
}

}  // namespace regraft
