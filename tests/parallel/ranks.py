"""Real processes over Gloo on loopback. They are forked from one server, so the imports are paid for once."""

import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from torch import distributed as dist

_A_MODEL = "transformers.models.jamba.modeling_jamba"  # it brings in what all models import
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["regraft", "tests.conform", "tests.parallel.ranks", "pytest", _A_MODEL])
PATIENCE = 120  # seconds for one job


class Failed(Exception):
    pass


def _serve(rank, count, store, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0", HF_HUB_OFFLINE="1")
    faulthandler.enable()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    while job := connection.recv():
        function, args, kwargs = job
        try:
            connection.send(function(*args, **kwargs))
        except BaseException:
            connection.send(Failed(f"rank {rank}: {traceback.format_exc()}"))


class World:
    """`world(function, ...)` runs the function on every rank, and returns what each returned."""

    def __init__(self, count, may_die=False):
        self._count, self._may_die = count, may_die
        self._start()

    def _start(self):
        count, self._lost = self._count, False
        self._folder = tempfile.TemporaryDirectory()
        store = (Path(self._folder.name) / "store").as_uri()
        self._connections, self.processes = [], []
        for rank in range(count):
            ours, theirs = _context.Pipe()
            self.processes.append(_context.Process(target=_serve, args=(rank, count, store, theirs), daemon=True))
            self.processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def __call__(self, function, *args, **kwargs):
        if self._lost:  # a late reply would be taken for this job's
            self.__exit__()
            self._start()
        for connection in self._connections:
            connection.send((function, args, kwargs))
        results = [self._result(connection) for connection in self._connections]
        if failures := [str(result) for result in results if isinstance(result, Failed)]:
            raise Failed("\n".join(failures))
        return results

    def same(self, function, *args, **kwargs):
        """The result, which must be the same on all ranks."""
        first, *others = self(function, *args, **kwargs)
        assert all(other == first for other in others), (first, others)
        return first

    def _result(self, connection):
        """None from a rank that has died, where one may."""
        if answers := connection.poll(PATIENCE):
            with contextlib.suppress(EOFError, ConnectionError):
                return connection.recv()
        self._lost = True
        return None if answers and self._may_die else Failed("a rank has died" if answers else "a rank hangs")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()
