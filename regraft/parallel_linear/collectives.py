"""What ranks say to each other, on torch.distributed."""

import contextlib
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from regraft.errors import RankError, describe

_LENGTH = 8  # bytes in front of a message
_UNUSED_TAG = 1
_AWAKE_SECONDS, _ABORT_SECONDS = 0.001, 2
_KEPT_BYTES = 16 << 20  # of a buffer, once smaller tensors follow
_LINE = 64  # bytes, at a multiple of which a buffer starts
_NOT_YET = b"\xa5\xff\xd3\xff"  # NaN in floats of 16 and 32 bits


@contextlib.contextmanager
def _starting_polite_threads() -> Iterator[None]:
    """Threads that start in here do not take a core from a running thread when they wake.

    Gloo's socket thread spins on a lock that a sender holds. With every core busy it would push that very sender
    aside, and then spin for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has the policy, and a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _give_way() -> None:
    if hasattr(os, "sched_yield"):
        os.sched_yield()


def _stay_awake(until: Callable[[], bool]) -> None:
    """Yields the core without letting it sleep, for a short while. A real wait must follow.

    A message wakes several threads in turn, and waking a core that sleeps takes longer than all else that it costs.
    """
    deadline = time.perf_counter() + _AWAKE_SECONDS
    while not until() and time.perf_counter() < deadline:
        _give_way()


class _Buffers:
    """What a rank sends to its partner, and what it receives. Fresh memory would cost more than the exchange."""

    def __init__(self) -> None:
        self._memory = torch.empty(2, _LINE, dtype=torch.uint8, device="cpu")
        self._views: tuple[Tensor, Tensor, memoryview] | None = None

    def shaped(self, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Tensor, memoryview]:
        """Both tensors, and the last bytes of the second. A step has dozens of exchanges of one shape."""
        if self._views is None or (self._views[0].shape, self._views[0].dtype) != (shape, dtype):
            size = shape.numel() * dtype.itemsize
            with torch.inference_mode(False):
                if not size <= self._memory.shape[1] <= max(size + _LINE, _KEPT_BYTES):
                    self._memory = self._memory.new_empty(2, (size // _LINE + 1) * _LINE)
                sent, received = self._memory[0, :size], self._memory[1, :size]
                end = received.numpy().data[-len(_NOT_YET) :]
                self._views = sent.view(dtype).view(shape), received.view(dtype).view(shape), end
        return self._views


class Group:
    """Some ranks, in a process group of their own. Once a collective has failed, all later ones raise at once.

    No collective changes its input: in a replay that is a buffer, which may be read again.
    """

    def __init__(self, partition: Sequence[Sequence[int]], device: torch.device, timeout: float) -> None:
        """Every rank passes the same partition of all ranks, and joins its own part."""
        self.members = list(next(part for part in partition if dist.get_rank() in part))
        self.rank, self.size = self.members.index(dist.get_rank()), len(self.members)
        self.device, self._timeout = device, timeout
        self._failure: str | None = None
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._group: Any = None
        self._buffers = _Buffers()
        with self.talking(), _starting_polite_threads() if device.type == "cpu" else contextlib.nullcontext():
            backend, limit = dist.get_default_backend_for_device(device), timedelta(seconds=timeout)
            self._group, _ = dist.new_subgroups_by_enumeration([list(part) for part in partition], limit, backend)

    @contextlib.contextmanager
    def talking(self) -> Iterator[Any]:
        if self._failure:
            raise RankError(self._failure)
        try:
            yield self._group
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # nothing has been sent
                raise
            self.close(
                f"Rank {self.members[self.rank]} has lost another rank, which has died, raised an error, or not made "
                f"the same call within rank_timeout={self._timeout:g} seconds. Look at the other ranks' output, and "
                f"start all of them again. ({describe(error)})"
            )
            raise RankError(self._failure) from None

    def close(self, reason: str) -> None:
        """Hangs up, so that ranks which wait for this one fail at once. `reason` is what later uses raise."""
        group, self._group, self._failure = self._group, None, self._failure or reason
        self._buffers = _Buffers()
        if group is None:
            return
        if self.device.type == "cpu":
            self._hang_up(group)
        else:  # NCCL hangs up at once, but returns only when the graphs that hold its collectives are gone
            (thread := threading.Thread(target=self._hang_up, args=(group,), daemon=True)).start()
            thread.join(_ABORT_SECONDS)

    def _hang_up(self, group: Any) -> None:
        if self.device.type != "cpu":
            group.abort()
        # Gloo has no abort, but it drops all connections when a wait on a live one times out.
        for peer in set(range(self.size)) - {self.rank} if self.device.type == "cpu" else ():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._sending.clear()
        with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # the user has destroyed all groups
            dist.destroy_process_group(group)

    def await_device(self, has_ended: Callable[[], bool]) -> None:
        """For at most the timeout. PyTorch's own watchdog does not follow the collectives in a graph."""
        deadline = time.perf_counter() + self._timeout
        with self.talking():
            while not has_ended():
                if time.perf_counter() > deadline:
                    raise RuntimeError("a step has not ended")
                _give_way()

    def sum(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The same bits on every rank."""
        if self._is_gloo_pair:
            return torch.add(self._swap(x), x, out=out)
        total = x.clone(memory_format=torch.contiguous_format)
        with self.talking() as group:
            group.allreduce([total]).wait()
        return total if out is None else out.copy_(total)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's tensor. They have one shape."""
        if self._is_gloo_pair:
            other = self._swap(x).clone()
            return [other, x] if self.rank else [x, other]
        parts = list(x.new_empty(self.size, *x.shape))
        with self.talking() as group:
            group.allgather([parts], [x.contiguous()]).wait()
        return parts

    def gather_columns(self, x: Tensor, widths: Sequence[int], out: Tensor | None = None) -> Tensor:
        """[..., widths[rank]] -> [..., sum(widths)]"""
        missing = max(widths) - x.shape[-1]
        if self._is_gloo_pair:
            other = self._swap(x, missing)
            parts = [other, x] if self.rank else [x, other]
        else:
            parts = self.gather(functional.pad(x, (0, missing)) if missing else x)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1, out=out)

    def deal(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All to all: the lists say how many rows go to each rank, and how many come from it."""
        out = rows.new_empty(sum(received), *rows.shape[1:])
        with self.talking() as group:
            group.alltoall_base(out, rows.contiguous(), received, sent).wait()
        return out

    def send_on(self, x: Tensor) -> None:
        """To the next rank. Waits only if that one is a whole pipeline behind. `x` must not change afterwards."""
        with self.talking() as group:
            self._sending.append((group.send([x], self.rank + 1, 0), x))
            if len(self._sending) > self.size:
                self._sending.popleft()[0].wait()

    def receive(self, into: Tensor) -> Tensor:
        """From the rank before."""
        with self.talking() as group:
            group.recv([into], self.rank - 1, 0).wait()
        return into

    def post(self, message: Any, room: int, speaker: int | None = None) -> "PendingMessages":
        """Starts to share a picklable message from every rank, or the `speaker`'s alone. Only for a group on CPUs.

        All ranks give the same `room`, in bytes. A longer message takes a second collective when it is read.
        """
        data = pickle.dumps(message) if speaker in (None, self.rank) else b""
        work, parts = self.spread(len(data).to_bytes(_LENGTH, "little") + data[:room], _LENGTH + room, speaker)
        return PendingMessages(self, data[room:], speaker, work, parts)

    def spread(self, data: bytes, size: int, speaker: int | None) -> tuple[Any, list[Tensor]]:
        mine = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        with self.talking() as group:
            if speaker is not None:
                return group.broadcast(mine, speaker), [mine]
            parts = list(mine.new_empty(self.size, size))
            return group.allgather([parts], [mine]), parts

    @property
    def _is_gloo_pair(self) -> bool:
        return self.size == 2 and self.device.type == "cpu"

    def _swap(self, x: Tensor, padding: int = 0) -> Tensor:
        """One exchange on the caller's thread, where Gloo's collectives take two, and a hand-over to a worker.

        Rows grow by `padding` columns of any value. The result is valid until the next exchange.
        """
        shape = torch.Size((*x.shape[:-1], x.shape[-1] + padding)) if padding else x.shape
        mine, other, end = self._buffers.shaped(shape, x.dtype)
        (mine[..., :-padding] if padding else mine).copy_(x)
        # Gloo cannot be asked whether a receive has ended, but the last bytes of the buffer give a hint.
        end[:] = mark = _NOT_YET[: len(end)]
        _give_way()  # Gloo's socket thread may be waiting for this core. It must not get it while we hold its lock.
        with self.talking() as group:
            # Gloo sends only once the receiver has said that it is ready, so that goes out first.
            works = group.recv([other], 1 - self.rank, 0), group.send([mine], 1 - self.rank, 0)
            _stay_awake(lambda: end != mark or not mark)
            for work in works:
                work.wait()
        return other


@dataclass
class PendingMessages:
    """Messages on their way. All ranks read theirs in the same order."""

    group: Group
    rest: bytes  # of this rank's message
    speaker: int | None
    work: Any
    parts: list[Tensor]

    def wait(self, seconds: float = 0) -> None:
        """0 is the group's time-out."""
        with self.group.talking():
            _stay_awake(self.work.is_completed)
            self.work.wait(timedelta(seconds=seconds))

    def read(self) -> list[Any]:
        self.wait()
        heads = [part.numpy().tobytes() for part in self.parts]
        excess = max(_LENGTH + int.from_bytes(head[:_LENGTH], "little") - len(head) for head in heads)
        if excess > 0:
            self.work, tails = self.group.spread(self.rest, excess, self.speaker)
            self.wait()
            heads = [head + tail.numpy().tobytes() for head, tail in zip(heads, tails, strict=True)]
        return [pickle.loads(head[_LENGTH:]) for head in heads]
