"""Time regraft, the machine's limit and every configured peer, one after the other, and append to the results file."""

import math
import os
import sys
from dataclasses import dataclass, field
from statistics import median

from benchmarks.models import CACHE, model_path
from benchmarks.results import Cell, Results, command_line, fastest_peer, in_fresh_process
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import WORKLOADS, Request, requests

START = "start"  # in the place of a workload: the first token from a cold process
REPEAT_WITHIN = 1.5  # a peer whose first run takes more than this times the best peer's median is not run again
WARM_UP = [Request(list(range(200 + i, 264 + i)), 4) for i in range(4)]
LONGEST_WARM_UP = 10  # seconds, for an engine that has a cut-off
PEER_SETTINGS = {"vllm": "VLLM_PYTHON", "llama.cpp": "LLAMA_SERVER"}


@dataclass(frozen=True)
class Suite:
    models: tuple[str, ...]
    workloads: tuple[str, ...]
    engines: tuple[str, ...]  # fastest first, so that slow runs are seldom repeated
    environment: dict[str, str] = field(default_factory=dict)


RACE_MODELS = ("dense", "moe", "jamba")
SUITES = {
    "main": Suite(RACE_MODELS, (*WORKLOADS, START), ("regraft", "limit", "vllm", "llama.cpp", "transformers")),
    "hybrids": Suite(("mamba2", "gated-delta"), ("batch",), ("regraft", "transformers")),
    "shapes": Suite(("qwen3-0.6b", "gemma3-1b"), ("solo",), ("regraft", "limit")),
    "avx2": Suite(
        RACE_MODELS,
        WORKLOADS,
        ("regraft", "transformers-float32", "transformers"),
        {
            "REGRAFT_CPU_LEVEL": "avx2",
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        },
    ),
}


class Heat:
    """One engine's runs on one model. Its worker is kept from one workload to the next where it can be."""

    def __init__(self, results: Results, suite: str, model: str, engine: str, runs: int, give_up: float) -> None:
        self.results, self.suite, self.model, self.engine = results, suite, model, engine
        self.runs, self.give_up, self.path = runs, give_up, model_path(model)
        self._worker: Worker | None = None
        self._starts: list[float] = []

    def run(self, workloads: list[str]) -> None:
        try:
            if self.engine == "limit":
                self._record_limits([workload for workload in workloads if workload != START])
                return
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

    def _record_limits(self, workloads: list[str]) -> None:
        from benchmarks.limit import limits

        for workload, figures in in_fresh_process(limits, self.path, workloads).items():
            self._record(workload, **figures)

    def _time(self, workload: str) -> dict:
        others = self.results.timed(self.suite, self.model, workload)
        others.pop(self.engine, None)
        best, cut_off = fastest_peer(others), math.inf
        if self.engine.startswith("transformers"):
            if "regraft" in others:
                cut_off = self.give_up * others["regraft"]["seconds"]
            if "transformers-float32" in others:  # only the faster dtype counts
                cut_off = min(cut_off, others["transformers-float32"]["seconds"])
        can_be_outrun = self.engine != "regraft" and best and not best["cut_off"]
        worth_repeating = min(REPEAT_WITHIN * best["seconds"] if can_be_outrun else math.inf, cut_off)
        runs = []
        for seed in range(self.runs):  # fresh text each run, so no cache carries over
            batch = requests(workload, self.path, seed)
            runs.append(self._warm_worker(workload, cut_off).time(batch, cut_off))
            if runs[0] >= worth_repeating:
                break
        return {"seconds": median(runs), "runs": runs, "cut_off": median(runs) >= cut_off}

    def _time_start(self) -> dict:
        # Only these two are compared on it, and vLLM takes minutes to start.
        while len(self._starts) < (self.runs if self.engine in ("regraft", "transformers") else 1):
            self._start(self._variant(START))
        return {"seconds": median(self._starts), "runs": self._starts, "cut_off": False}

    def _variant(self, workload: str) -> str:
        """llama.cpp is fastest with 32 slots for `batch`, and otherwise with one, where it reuses a prefix."""
        return "llama.cpp-1" if self.engine == "llama.cpp" and workload != "batch" else self.engine

    def _warm_worker(self, workload: str, cut_off: float) -> Worker:
        variant = self._variant(workload)
        if not (self._worker and self._worker.is_open and self._worker.engine == variant):
            self._start(variant).time(WARM_UP, math.inf if math.isinf(cut_off) else LONGEST_WARM_UP)
        assert self._worker
        return self._worker

    def _start(self, variant: str) -> Worker:
        self._stop()
        python = os.path.abspath(os.environ["VLLM_PYTHON"]) if self.engine == "vllm" else sys.executable
        self._worker = Worker(variant, self.model, self.path, python, SUITES[self.suite].environment)
        self._starts.append(self._worker.start_seconds)
        return self._worker

    def _stop(self) -> None:
        if self._worker:
            self._worker.close()


def _missing(engine: str, model: str) -> str | None:
    if engine in PEER_SETTINGS and not os.access(os.environ.get(PEER_SETTINGS[engine], ""), os.X_OK):
        return f"{PEER_SETTINGS[engine]} does not name a program"
    if engine == "llama.cpp" and not (CACHE / f"{model}.gguf").exists():
        return f"there is no {CACHE / model}.gguf"
    return None


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="main")
    for part in ("models", "workloads", "engines"):
        parser.add_argument(f"--{part}", nargs="+", help=f"only these of the suite's {part}")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument(
        "--give-up", type=float, default=math.inf, metavar="K", help="stop transformers at K times regraft's time"
    )
    args = parser.parse_args()
    if args.runs < 1 or not args.give_up > 0:
        parser.error("--runs and --give-up must be positive")

    def chosen(part: str) -> list[str]:
        offered = getattr(SUITES[args.suite], part)
        wanted = getattr(args, part) or offered
        if not set(wanted) <= set(offered):
            parser.error(f"the {part} of the suite {args.suite} are {', '.join(offered)}")
        return [name for name in offered if name in wanted]

    models, workloads, engines = chosen("models"), chosen("workloads"), chosen("engines")
    for model in models:
        for engine in engines:
            if reason := _missing(engine, model):
                print(f"Skipping {engine} on {model}: {reason}. See benchmarks/README.md.", file=sys.stderr)
            else:
                Heat(args.results, args.suite, model, engine, args.runs, args.give_up).run(workloads)


if __name__ == "__main__":
    main()
