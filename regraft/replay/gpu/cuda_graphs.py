"""Steps as CUDA graphs.

A graph repeats its launches with the same sizes and addresses. So a step is padded to a bucket with requests that
live on the scratch page and slot, and all that changes reaches the kernels through buffers that never move.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft import collector
from regraft.cache.storage import Storage
from regraft.errors import RankError, describe, warn
from regraft.kernels.batch import Segment
from regraft.kernels.transfers import upload
from regraft.kernels.triton.common import INTERPRETED
from regraft.replay.interface import MOST_PADDING
from regraft.replay.tape import Form

Work = Callable[[], None]
Launch = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]

FEW = 32  # segments, or logit rows. A step with prompts has room for so many, or else for all that it may have.


def bucket_for(rows: int, most: int) -> int:
    """Powers of two up to 8, and then at most a quarter more than is needed, or 7 rows."""
    covering = 1 << (rows - 1).bit_length()
    step = min(covering, max(covering // 8, 8), MOST_PADDING)
    return min(-(-rows // step) * step, most)


class Capturer:
    """Captures work on a stream of its own. All its graphs share one pool, so they must not run at the same time."""

    description = "CUDA graphs"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        with self._aside():  # cuBLAS makes its workspaces for a stream on first use
            one = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
            torch.nn.functional.linear(one @ one, one, one[0])

    def capture(self, work: Work, room: int) -> Work:
        """Does not do the work. The pool gets one block of `room` bytes, which later graphs of any size can share."""
        graph = torch.cuda.CUDAGraph()
        try:
            with collector.paused(), self._aside():  # an old engine that was freed now would spoil the capture
                # Other threads of the user's may go on using the GPU meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    torch.empty(room, dtype=torch.uint8, device=self._device)
                    work()
                finally:
                    graph.capture_end()
        except BaseException:
            self._pool = torch.cuda.graph_pool_handle()  # a pool dies with its last graph, which this may be
            raise
        return graph.replay

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield


class Repeater(Capturer):
    """For Triton's interpreter: the same padded step, run afresh each time."""

    description = "padded replay"

    def __init__(self) -> None:
        pass

    def capture(self, work: Work, room: int) -> Work:
        return work


def capturer_for(device: torch.device) -> Capturer:
    return Repeater() if INTERPRETED else Capturer(device)


class Bucket(NamedTuple):
    """All that a step's launches depend on."""

    rows: int
    segments: int
    logit_rows: int
    decoding: bool  # each segment has one row
    shares: bool  # see `Batch.share_prefixes`


class StepGraphs:
    """The graphs of one recording, one for each bucket, and the buffers that they read and write.

    The first output has the logit rows, and any others a row for each token. `largest` is the most of both.
    """

    def __init__(
        self,
        inputs: Mapping[str, Form],
        outputs: Sequence[Form],
        storage: Storage,
        device: torch.device,
        largest: tuple[int, int],
        token_bytes: int,
        can_capture: Callable[[], bool],
    ) -> None:
        self.failure: str | None = None  # why no more graphs are captured
        self.most_rows, self._most_logit_rows = largest[0], min(largest)
        self._storage, self._device, self._token_bytes = storage, device, token_bytes
        self._capturer, self._graphs = capturer_for(device), dict[Bucket, Work]()
        self._can_capture, self._short_of_memory = can_capture, set[Bucket]()

        def buffer(form: Form, rows: int) -> Tensor:
            return torch.zeros(rows, *form.shape[1:], dtype=form.dtype, device=device)

        self._listed = [name for name, form in inputs.items() if len(form.shape) == 1]
        self._lists = torch.zeros(len(self._listed) * self.most_rows, dtype=torch.int64, device=device)
        self._rows = {name: buffer(form, self.most_rows) for name, form in inputs.items() if name not in self._listed}
        # One output for all buckets: logits of their own would take gigabytes.
        self._outputs = [buffer(outputs[0], self._most_logit_rows), *(buffer(x, self.most_rows) for x in outputs[1:])]

    @property
    def description(self) -> str:
        return f"replay, since {self.failure}" if self.failure else self._capturer.description

    def run(self, launch: Launch, inputs: Mapping[str, Any]) -> list[Tensor]:
        """What `launch` gives for the step that fills the batch. The host does not wait for it."""
        rows, logit_rows = len(inputs["positions"]), len(inputs["logit_rows"])
        bucket = self._pad(rows, logit_rows)
        self._storage.batch.on_device(self._device)
        padded, on_device = np.zeros((len(self._listed), bucket.rows), np.int64), {}
        for place, name in enumerate(self._listed):
            if isinstance(inputs[name], Tensor):
                on_device[place * bucket.rows] = inputs[name]
            else:
                padded[place, : len(inputs[name])] = inputs[name]
        upload(self._lists[: padded.size], torch.from_numpy(padded.ravel()))
        for start, tensor in on_device.items():
            self._lists[start : start + len(tensor)] = tensor
        for name, buffer in self._rows.items():
            upload(buffer[:rows], inputs[name])
        if bucket in self._graphs:
            self._graphs[bucket]()
        else:
            self._run_and_capture(launch, bucket)
        return [self._outputs[0][:logit_rows], *(each[:rows] for each in self._outputs[1:])]

    def give_up(self, reason: str) -> None:
        """Steps stay padded, as those of other ranks are."""
        self.failure, self._graphs = reason, {}
        warn(f"regraft runs without CUDA graphs, which is slower: {reason}")

    def _pad(self, rows: int, logit_rows: int) -> Bucket:
        storage, batch = self._storage, self._storage.batch
        count, most, page_size = len(batch.segments), len(batch.segment_table), storage.page_size
        if decoding := rows == count == logit_rows:
            padded = segments = logit_rows = bucket_for(rows, min(most - 1, self._most_logit_rows))
            spans = [(row, 1) for row in range(rows, padded)]
        else:
            padded, is_few = bucket_for(rows, self.most_rows), max(count + 1, logit_rows) <= FEW
            segments = min(padded + 1, most, FEW if is_few else most)
            logit_rows = min(padded, self._most_logit_rows, FEW if is_few else padded)
            spans = [(rows, padded - rows), *[(padded, 0)] * (segments - count - 1)]
        groups, scratch = len(storage.page_pools), storage.scratch_pages[:1]
        pages = [[scratch * -(-length // page_size)] * groups for _, length in spans]
        batch.share_prefixes(page_size)
        batch.pad([Segment(row, length, 0, -1, storage.scratch_slot) for row, length in spans], pages, decoding)
        return Bucket(padded, segments, logit_rows, decoding, batch.shares)

    def _run_and_capture(self, launch: Launch, bucket: Bucket) -> None:
        """The step itself is the warm-up that compiles the kernels: a second run would advance states twice."""
        lists = self._lists[: len(self._listed) * bucket.rows].view(-1, bucket.rows)
        inputs = dict(zip(self._listed, lists, strict=True)) | {
            name: x[: bucket.rows] for name, x in self._rows.items()
        }
        inputs["logit_rows"] = inputs["logit_rows"][: bucket.logit_rows]

        def work() -> None:
            for buffer, output in zip(self._outputs, launch(inputs), strict=True):
                buffer[: len(output)] = output

        work()
        if not self._can_capture():  # there has been a warning
            self.failure = "a kernel failed its trial"
        if self.failure:
            return
        room = self._token_bytes * min(2 << ((bucket.rows - 1).bit_length() & -2), self.most_rows)
        try:
            self._graphs[bucket] = self._capturer.capture(work, room)
        except RankError:
            raise
        except torch.OutOfMemoryError:  # a capture cannot free what PyTorch keeps, so the next use tries once more
            torch.cuda.empty_cache()
            if bucket in self._short_of_memory:
                self._graphs[bucket] = work
                warn(f"regraft runs steps of {bucket.rows} tokens without a CUDA graph, for lack of memory")
            self._short_of_memory.add(bucket)
        except RuntimeError as error:  # the step has been done
            self.give_up(f"a capture failed with {describe(error)}")
