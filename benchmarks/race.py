"""Time regraft, the machine's limit and every configured peer, in turns, and append to the results file.

Cells that the file already holds are skipped, so a race that was interrupted goes on where it stopped.
"""

import math
import os
import re
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, field
from pathlib import Path

from benchmarks.engines import LLAMA_CPP, LLAMA_CPP_FILES, OPENVINO, TRANSFORMERS, VLLM
from benchmarks.models import GGUF_MODELS, RACE_MODELS, gguf_path, model_path, openvino_path
from benchmarks.results import LIMITS, Cell, Results, Row, command_line, fastest_peer
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import WARM_UP, WORKLOADS, requests

START = "start"  # in the place of a workload: the first token from a cold process
REPEAT_WITHIN = 1.5  # a peer whose first run takes more than this times the best peer's is not run again
SHORTEST_CUT_OFF = 10  # seconds
LONGEST_WARM_UP = 5  # seconds, for transformers, which compiles nothing
SERVERS = (*LLAMA_CPP, *LLAMA_CPP_FILES)
INTERPRETERS = dict.fromkeys(VLLM, "VLLM_PYTHON") | dict.fromkeys(OPENVINO, "OPENVINO_PYTHON")
PEER_SETTINGS = dict.fromkeys(SERVERS, "LLAMA_SERVER") | INTERPRETERS
WIDTHS = {"int8": ("openvino-int8", "llama.cpp-Q8_0"), "int4": ("openvino-int4", "llama.cpp-Q4_0")}  # with their peers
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
        ("regraft", *LIMITS, "llama.cpp", "openvino", *VLLM, *TRANSFORMERS),
    ),
    "quantised": Suite(
        "Seconds with quantised weights",
        ("dense", "moe"),
        WORKLOADS,
        ("regraft", *(engine for width, peers in WIDTHS.items() for engine in (f"regraft-{width}", *peers))),
    ),
    "gguf": Suite("Seconds from the same GGUF files", tuple(GGUF_MODELS), ("solo", "batch"), ("regraft", *LLAMA_CPP)),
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


class Entrant:
    """One engine on one model. Its worker is kept from run to run, and is paused while the others have their turns."""

    def __init__(self, suite: str, model: str, engine: str) -> None:
        self.suite, self.model, self.engine, self.path = suite, model, engine, model_path(model)
        self.starts: list[float] = []
        self._worker: Worker | None = None
        self._failure: EngineError | None = None  # to start at all

    def time(self, workload: str, seed: int, allowed: float) -> Row:
        variant = self._variant(workload)
        if not (self._worker and self._worker.is_open and self._worker.engine == variant):
            self._start(variant).time(WARM_UP, LONGEST_WARM_UP if self.engine in TRANSFORMERS else math.inf)
        assert self._worker
        cut_off = max(allowed, SHORTEST_CUT_OFF, self._worker.start_seconds)  # a stop can cost a new start
        batch = requests(workload, self.path, seed)  # fresh text each run, so no cache carries over
        self._worker.resume()
        seconds = self._worker.time(batch, cut_off)
        self._worker.pause()
        return {"seconds": seconds, "cut_off": seconds >= cut_off}

    def time_start(self) -> Row:
        if not (self.starts and self.engine in VLLM):  # it takes minutes, so an earlier start counts
            self._start(self._variant(START)).pause()
        return {"seconds": self.starts[-1], "cut_off": False}

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _variant(self, workload: str) -> str:
        """llama.cpp is fastest with 32 slots for `batch`, and otherwise with one, where it reuses a prefix."""
        return f"{self.engine}-1" if self.engine in SERVERS and workload != "batch" else self.engine

    def _start(self, variant: str) -> Worker:
        self.close()
        if self._failure:
            raise self._failure
        python = (
            os.path.abspath(os.environ[INTERPRETERS[self.engine]]) if self.engine in INTERPRETERS else sys.executable
        )
        try:
            self._worker = Worker(variant, self.model, self.path, python, SUITES[self.suite].environment)
        except EngineError as error:
            self._failure = None if self.starts else error
            raise
        self.starts.append(self._worker.start_seconds)
        return self._worker


class Heat:
    """One workload on one model. The engines take turns, so that a change in the machine's load meets them all."""

    def __init__(self, results: Results, place: tuple[str, str, str], effort: Effort) -> None:
        self.results, self.place, self.workload, self.effort = results, place, place[2], effort
        self._runs: dict[str, list[Row]] = {}

    def run(self, entrants: list[Entrant]) -> None:
        for seed in range(self.effort.runs):
            for entrant in entrants:
                try:
                    self._runs.setdefault(entrant.engine, []).append(self._turn(entrant, seed))
                except EngineError as error:
                    self._runs.pop(entrant.engine, None)
                    cell = Cell(*self.place, entrant.engine)
                    self.results.record(cell, error=str(error), started=bool(entrant.starts))
            entrants = [each for each in entrants if each.engine in self._runs and self._is_repeated(each.engine)]
        for engine, runs in self._runs.items():
            middle = sorted(runs, key=lambda row: row["seconds"])[(len(runs) - 1) // 2]
            self.results.record(Cell(*self.place, engine), **middle, runs=[row["seconds"] for row in runs])

    def _turn(self, entrant: Entrant, seed: int) -> Row:
        if entrant.engine in LIMITS:
            from benchmarks.limit import limit

            return limit(entrant.path, self.workload, tight=entrant.engine == "tight-limit")
        if self.workload == START:
            return entrant.time_start()
        latest = self.results.timed(*self.place) | {engine: runs[-1] for engine, runs in self._runs.items() if runs}
        ours = next((f"regraft-{width}" for width, peers in WIDTHS.items() if entrant.engine in peers), "regraft")
        yardstick = latest.get(ours) or latest.get("limit")  # so that a failure of regraft does not cost hours
        is_peer = not entrant.engine.startswith("regraft")
        allowed = self.effort.give_up * yardstick["seconds"] if yardstick and is_peer else math.inf
        return entrant.time(self.workload, seed, allowed)

    def _is_repeated(self, engine: str) -> bool:
        firsts = self.results.timed(*self.place) | {name: runs[0] for name, runs in self._runs.items()}
        if engine in LIMITS or self.workload == START:
            return engine not in VLLM  # it takes minutes to start
        first, best = firsts[engine], fastest_peer(firsts)
        in_contention = engine.startswith("regraft") or (best and first["seconds"] <= REPEAT_WITHIN * best["seconds"])
        return bool(in_contention) and not first["cut_off"] and first["seconds"] < self.effort.once_over


def _missing(engine: str, model: str) -> str | None:
    if engine in PEER_SETTINGS and not os.access(os.environ.get(PEER_SETTINGS[engine], ""), os.X_OK):
        return f"{PEER_SETTINGS[engine]} does not name a program"
    if engine in OPENVINO:
        file = openvino_path(model, OPENVINO[engine])
    elif engine in SERVERS or model in GGUF_MODELS:
        file = gguf_path(model + LLAMA_CPP_FILES.get(engine, ""))
    else:
        return None
    return None if file.exists() else f"there is no {file}"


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
        return (args.again or cell not in args.results.rows) and not (cell.engine in LIMITS and cell.workload == START)

    for number in (signal.SIGTERM, signal.SIGHUP):  # a paused worker cannot notice that the race has gone
        signal.signal(number, signal.default_int_handler)
    models, workloads, engines = chosen("models"), chosen("workloads"), chosen("engines")
    for model in models:
        with ExitStack() as stack:
            entrants = []
            for engine in engines:
                if reason := _missing(engine, model):
                    print(f"Skipping {engine} on {model}: {reason}. See benchmarks/README.md.", file=sys.stderr)
                else:
                    entrants.append(stack.enter_context(closing(Entrant(args.suite, model, engine))))
            for workload in workloads:
                due = [each for each in entrants if is_due(Cell(args.suite, model, workload, each.engine))]
                Heat(args.results, (args.suite, model, workload), effort).run(due)


if __name__ == "__main__":
    main()
