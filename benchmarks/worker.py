"""One engine on one model, in a process and interpreter of its own, so that it starts cold and can be killed."""

import contextlib
import math
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from benchmarks.engines import ENGINES, TRANSFORMERS, Run
from benchmarks.models import CACHE
from benchmarks.workloads import Request

LONGEST_START = 600  # seconds; vLLM compiles for minutes, and can hang once it has failed
GRACE_SECONDS = 8  # for the operation that is running at an alarm; past it, a kill and a new start are quicker


class EngineError(Exception):
    pass


class Worker:
    def __init__(self, engine: str, model: str, path: str, python: str, environment: dict[str, str]) -> None:
        """Returns once the engine has given its first token; `start_seconds` counts from before the interpreter."""
        self.engine = engine
        self._log = CACHE / "logs" / f"{engine}-{model}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._pipe, theirs = Pipe()
        search_path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"  # vLLM runs tools from there
        start = time.perf_counter()
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.worker", str(theirs.fileno()), engine, model, path],
                cwd=Path(__file__).parents[1],
                env=os.environ | environment | {"PATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its servers and children can be killed with it
            )
        if self.time([Request(list(range(100, 116)), 1)], LONGEST_START) >= LONGEST_START:
            self.close(patience=0)
            raise EngineError(f"it gave no token within {LONGEST_START} s (see {self._log})")
        self.start_seconds = time.perf_counter() - start

    @property
    def is_open(self) -> bool:
        return not self._pipe.closed

    def time(self, batch: list[Request], cut_off: float = math.inf) -> float:
        """The seconds that the batch took, or `cut_off` if it was stopped there."""
        # An alarm stops transformers cleanly. The others would go on working in their servers, so they are killed.
        alarm, kill = (cut_off, cut_off + GRACE_SECONDS) if self.engine in TRANSFORMERS else (math.inf, cut_off)
        try:
            self._pipe.send((batch, alarm))
            if not self._pipe.poll(None if math.isinf(kill) else kill):
                self.close(patience=0)
                return cut_off
            reply = self._pipe.recv()
        except (EOFError, OSError):
            reply = "its process died"
        except BaseException:
            self.close(patience=0)
            raise
        if isinstance(reply, str):
            self.close()
            raise EngineError(f"{reply} (see {self._log})")
        return min(reply, cut_off)

    def pause(self) -> None:
        """Some engines poll while they have no work."""
        if self.is_open:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        """A short request brings back any weights that the system has dropped from its file cache meanwhile."""
        self._signal(signal.SIGCONT)
        self.time([Request(random.sample(range(100, 10_000), 32), 1)])

    def close(self, patience: float = 10) -> None:
        if not self.is_open:
            return
        self._signal(signal.SIGCONT)
        self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _timed(run: Run, batch: list[Request], alarm: float) -> float:
    start = time.perf_counter()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0 if math.isinf(alarm) else alarm)
        outputs = run(batch)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:  # the alarm
        return math.inf
    seconds = time.perf_counter() - start
    if [len(output) for output in outputs] != [request.new_tokens for request in batch]:
        raise RuntimeError("the engine returned the wrong number of tokens")
    return seconds


def _serve(pipe: Connection, engine: str, model: str, path: str) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with ENGINES[engine](model, path) as run:
            while True:
                try:
                    batch, alarm = pipe.recv()
                except EOFError:
                    return
                pipe.send(_timed(run, batch, alarm))
    except Exception as error:
        pipe.send(" ".join(f"{type(error).__name__}: {error}".split())[:200])
        raise


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), *sys.argv[2:])
