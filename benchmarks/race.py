"""Time regraft, the machine's limit and every configured peer, one after the other, and append to the results file.

Cells that the file already holds are skipped, so a race that was interrupted goes on where it stopped.
"""

import math
import os
import re
import sys
from dataclasses import astuple, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.engines import TRANSFORMERS, VLLM
from benchmarks.models import RACE_MODELS, gguf_path, model_path
from benchmarks.results import Cell, Results, Row, command_line, fastest_peer, in_fresh_process
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import WARM_UP, WORKLOADS, requests

START = "start"  # in the place of a workload: the first token from a cold process
REPEAT_WITHIN = 1.5  # a peer whose first run takes more than this times the best median so far is not run again
SHORTEST_CUT_OFF = 10  # seconds
LONGEST_WARM_UP = 5  # seconds, for transformers, which compiles nothing
PEER_SETTINGS = {"llama.cpp": "LLAMA_SERVER"} | dict.fromkeys(VLLM, "VLLM_PYTHON")
HELD_TO_AVX2 = {
    "REGRAFT_CPU_LEVEL": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Suite:
    title: str
    models: tuple[str, ...]
    workloads: tuple[str, ...]
    engines: tuple[str, ...]  # regraft first, since the peers' cut-offs follow from its times
    environment: dict[str, str] = field(default_factory=dict)


SUITES = {
    "main": Suite(
        "Seconds, against the peers and the limit",
        RACE_MODELS,
        (*WORKLOADS, START),
        ("regraft", "limit", "llama.cpp", *VLLM, *TRANSFORMERS),
    ),
    "hybrids": Suite(
        "Seconds on hybrids with random weights", ("mamba2", "gated-delta"), ("batch",), ("regraft", *TRANSFORMERS)
    ),
    "shapes": Suite(
        "Seconds on real shapes with random weights", ("qwen3-0.6b", "gemma3-1b"), ("solo",), ("regraft", "limit")
    ),
    "avx2": Suite(
        "Seconds with both engines held to AVX2", RACE_MODELS, WORKLOADS, ("regraft", *TRANSFORMERS), HELD_TO_AVX2
    ),
}


@dataclass(frozen=True)
class Effort:
    runs: int
    give_up: float  # times regraft's time
    once_over: float  # seconds


class Heat:
    """One engine's runs on one model. Its worker is kept from one workload to the next where it can be."""

    def __init__(self, results: Results, suite: str, model: str, engine: str, effort: Effort) -> None:
        self.results, self.suite, self.model, self.engine = results, suite, model, engine
        self.effort, self.path = effort, model_path(model)
        self._worker: Worker | None = None
        self._starts: list[float] = []

    def run(self, workloads: list[str]) -> None:
        if self.engine == "limit":
            from benchmarks.limit import limits

            for workload, figures in in_fresh_process(limits, self.path, workloads).items():
                self._record(workload, **figures)
            return
        try:
            for index, workload in enumerate(workloads):
                try:
                    self._record(workload, **self._time_start() if workload == START else self._time(workload))
                except EngineError as error:
                    for failed in [workload] if self._starts else workloads[index:]:
                        self._record(failed, error=str(error), started=bool(self._starts))
                    if not self._starts:
                        return
        finally:
            self._stop()

    def _record(self, workload: str, **figures: object) -> None:
        self.results.record(Cell(self.suite, self.model, workload, self.engine), **figures)

    def _time(self, workload: str) -> Row:
        cut_off, worth_repeating = self._thresholds(workload, self._warm_worker(workload).start_seconds)
        runs = []
        for seed in range(self.effort.runs):  # fresh text each run, so no cache carries over
            batch = requests(workload, self.path, seed)
            runs.append(self._warm_worker(workload).time(batch, cut_off))
            if runs[0] >= min(worth_repeating, self.effort.once_over):
                break
        return {"seconds": median(runs), "runs": runs, "cut_off": median(runs) >= cut_off}

    def _thresholds(self, workload: str, start_seconds: float) -> tuple[float, float]:
        """The seconds at which a run is stopped, and those from which a first run is not repeated."""
        others = self.results.timed(self.suite, self.model, workload)
        others.pop(self.engine, None)
        if self.engine == "regraft":
            return math.inf, math.inf
        yardstick = others.get("regraft") or others.get("limit")  # so that a failure of regraft does not cost hours
        allowed = self.effort.give_up * yardstick["seconds"] if yardstick else math.inf
        cut_off = max(allowed, SHORTEST_CUT_OFF, start_seconds)  # a stop can cost a new start
        best = fastest_peer(others)
        return cut_off, min(REPEAT_WITHIN * best["seconds"], cut_off) if best else cut_off

    def _time_start(self) -> Row:
        # vLLM takes minutes to start.
        while len(self._starts) < (1 if self.engine in VLLM else self.effort.runs):
            self._start(self._variant(START))
        return {"seconds": median(self._starts), "runs": self._starts, "cut_off": False}

    def _variant(self, workload: str) -> str:
        """llama.cpp is fastest with 32 slots for `batch`, and otherwise with one, where it reuses a prefix."""
        return "llama.cpp-1" if self.engine == "llama.cpp" and workload != "batch" else self.engine

    def _warm_worker(self, workload: str) -> Worker:
        variant = self._variant(workload)
        if not (self._worker and self._worker.is_open and self._worker.engine == variant):
            worker = self._start(variant)
            worker.time(WARM_UP, LONGEST_WARM_UP if self.engine in TRANSFORMERS else math.inf)
        assert self._worker
        return self._worker

    def _start(self, variant: str) -> Worker:
        self._stop()
        python = os.path.abspath(os.environ["VLLM_PYTHON"]) if self.engine in VLLM else sys.executable
        self._worker = Worker(variant, self.model, self.path, python, SUITES[self.suite].environment)
        self._starts.append(self._worker.start_seconds)
        return self._worker

    def _stop(self) -> None:
        if self._worker:
            self._worker.close()


def _missing(engine: str, model: str) -> str | None:
    if engine in PEER_SETTINGS and not os.access(os.environ.get(PEER_SETTINGS[engine], ""), os.X_OK):
        return f"{PEER_SETTINGS[engine]} does not name a program"
    if engine == "llama.cpp" and not gguf_path(model).exists():
        return f"there is no {gguf_path(model)}"
    return None


def _slower_vllm() -> str:
    """Without bfloat16 instructions vLLM has no kernels of its own for bfloat16 products."""
    return "vllm-float32" if re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()) else "vllm"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="main")
    for part in ("models", "workloads", "engines"):
        parser.add_argument(f"--{part}", nargs="+", help=f"only these of the suite's {part}")
    parser.add_argument("--again", action="store_true", help="also measure the cells that the file holds")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported; default: %(default)s")
    parser.add_argument(
        "--give-up",
        type=float,
        default=math.inf,
        metavar="K",
        help=f"stop a peer at K times regraft's time, {SHORTEST_CUT_OFF} s or its own time to start, whichever is most",
    )
    parser.add_argument(
        "--once-over", type=float, default=math.inf, metavar="S", help="do not repeat a run that took over S seconds"
    )
    args = parser.parse_args()
    effort = Effort(args.runs, args.give_up, args.once_over)
    if not all(value > 0 for value in astuple(effort)):
        parser.error("--runs, --give-up and --once-over must be positive")

    def chosen(part: str) -> list[str]:
        offered = getattr(SUITES[args.suite], part)
        wanted = getattr(args, part) or [name for name in offered if name != _slower_vllm()]
        if not set(wanted) <= set(offered):
            parser.error(f"the {part} of the suite {args.suite} are {', '.join(offered)}")
        return [name for name in offered if name in wanted]

    def is_due(cell: Cell) -> bool:
        return (args.again or cell not in args.results.rows) and (cell.engine, cell.workload) != ("limit", START)

    models, workloads, engines = chosen("models"), chosen("workloads"), chosen("engines")
    for model in models:
        for engine in engines:
            due = [workload for workload in workloads if is_due(Cell(args.suite, model, workload, engine))]
            if due and (reason := _missing(engine, model)):
                print(f"Skipping {engine} on {model}: {reason}. See benchmarks/README.md.", file=sys.stderr)
            elif due:
                Heat(args.results, args.suite, model, engine, effort).run(due)


if __name__ == "__main__":
    main()
