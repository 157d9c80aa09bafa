"""Steps in which every request has one token, as CUDA graphs.

A graph repeats its launches with the same sizes and addresses. So a step is padded to a bucket with requests that
live on the scratch page and slot, and all that changes reaches the kernels through buffers that never move.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.cache.storage import Storage
from regraft.errors import describe, warn
from regraft.kernels.batch import Segment
from regraft.kernels.transfers import upload
from regraft.kernels.triton.common import INTERPRETED
from regraft.replay.tape import Form
from regraft.replay.tracer import Forward

Work = Callable[[], None]


def bucket_for(requests: int, most: int) -> int:
    """Powers of two up to 8, and then at most a quarter more than is needed, or 7 rows."""
    covering = 1 << (requests - 1).bit_length()
    step = min(covering, max(covering // 8, 8))
    return min(-(-requests // step) * step, most)


class Capturer:
    """Captures work on a stream of its own. All its graphs share one pool, so they must not run at the same time."""

    description = "CUDA graphs"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        """Does the work, so that Triton compiles its kernels and cuBLAS makes its workspace for this stream."""
        with self._aside():
            work()

    def capture(self, work: Work) -> Work:
        """Does not do the work."""
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads of the user's may go on using the GPU meanwhile.
            with self._aside(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        except BaseException:
            self._pool = torch.cuda.graph_pool_handle()  # a pool dies with its last graph, which this may be
            raise
        return graph.replay

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Also puts the caller's stream back, which a capture that fails does not."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


class Repeater(Capturer):
    """For Triton's interpreter: the same padded step, run afresh each time."""

    description = "padded replay"

    def __init__(self) -> None:
        pass

    def warm_up(self, work: Work) -> None:
        work()

    def capture(self, work: Work) -> Work:
        return work


def capturer_for(device: torch.device) -> Capturer:
    return Repeater() if INTERPRETED else Capturer(device)


class DecodeGraphs:
    """The graphs of one recording, one for each bucket, and the buffers that they read and write."""

    def __init__(self, inputs: list[str], output: Form, storage: Storage, device: torch.device) -> None:
        self.failure: str | None = None  # why no more graphs are captured
        self._names, self._storage, self._device = inputs, storage, device
        self._most, self._capturer = len(storage.batch.segment_table), capturer_for(device)
        self._graphs: dict[int, Work] = {}
        self._inputs = torch.zeros(len(inputs), self._most, dtype=torch.int64, device=device)
        # One output for all buckets: logits of their own would take gigabytes.
        self._output = torch.empty(self._most, output.shape[1], dtype=output.dtype, device=device)

    @property
    def description(self) -> str:
        return f"replay, since a capture failed with {self.failure}" if self.failure else self._capturer.description

    def run(self, launch: Forward, inputs: Mapping[str, Any], count: int) -> Tensor:
        """`Replay.run` for `count` requests of one token each. The host does not wait for the result."""
        storage, bucket = self._storage, bucket_for(count, self._most)
        if padding := [Segment(row, 1, 0, -1, storage.scratch_slot) for row in range(count, bucket)]:
            storage.batch.fill(padding, [[storage.scratch_pages[:1]] * len(storage.page_pools)] * len(padding), count)
        storage.batch.on_device(self._device)
        padded, on_device = np.zeros(self._inputs.shape, np.int64), {}
        for row, name in enumerate(self._names):
            if type(inputs[name]) is list:
                padded[row, :count] = inputs[name]
            else:
                on_device[row] = inputs[name]
        upload(self._inputs, torch.from_numpy(padded))
        for row, tensor in on_device.items():
            self._inputs[row, :count] = tensor
        if bucket in self._graphs:
            self._graphs[bucket]()
        else:
            self._run_and_capture(launch, bucket)
        return self._output[:count]

    def _run_and_capture(self, launch: Forward, bucket: int) -> None:
        """The warm-up is the step itself: a second run would advance recurrent states twice."""
        inputs, output = dict(zip(self._names, self._inputs[:, :bucket], strict=True)), self._output[:bucket]

        def work() -> None:
            output.copy_(launch(inputs))

        if self.failure:
            return work()
        self._capturer.warm_up(work)
        try:
            self._graphs[bucket] = self._capturer.capture(work)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failure = describe(error)
            warn(f"regraft decodes without CUDA graphs, which is slower: {self.failure}")
