"""What the Triton kernels share.

Rows, pages, slots and experts are turned to 64 bits before they meet a stride. A count that changes from step to step
is never specialised on, so a model compiles each kernel a fixed number of times.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.batch import Batch, Segment

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FIELDS = tl.constexpr(len(Segment._fields))
SEARCH_BLOCK = tl.constexpr(256)
FEWEST_COLUMNS_ON_A_CPU = 256  # the interpreter's time goes by the number of tiles, whatever their size


class Segments(NamedTuple):
    """What the host knows of a step. A launch depends on nothing else, so a graph serves all that agree."""

    table: Tensor
    pages: Tensor
    total: int
    sharing: Tensor | None  # see `Batch.share_prefixes`
    has_single: bool  # whether any may have one row
    all_single: bool

    @classmethod
    def of(cls, batch: Batch, *inputs: Tensor) -> "Segments":
        rows = batch.segments[-1].rows.stop
        for tensor in inputs:
            if len(tensor) != rows:
                raise ValueError(f"a kernel got {len(tensor)} rows in a step of {rows}")
        table, pages, sharing = batch.on_device(inputs[0].device)
        return cls(table, pages, len(batch.segments), sharing if batch.shares else None, *batch.single_rows)

    @property
    def searched(self) -> int:
        """The count for `find_row`."""
        return 0 if self.all_single else self.total


def dense_rows(x: Tensor, *shape: int) -> Tensor:
    """`x` with each row contiguous. The kernels trust their sizes, so a row of another shape must stop here."""
    if x.shape[1:] != shape:
        raise ValueError(f"a kernel expected rows of shape {shape}, and got {tuple(x.shape[1:])}")
    return x if x[:1].is_contiguous() else x.contiguous()


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


@triton.jit
def is_last_to_arrive(counter, count):
    """True in one of `count` programs, which may then read all that the others have written. The counter ends at 0."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def find_tile(starts, STRIDE: tl.constexpr, count, tile, factor, TILE: tl.constexpr):
    """The run of rows that a program works on, and the first row of its tile within that run.

    Run `i` starts at row `starts[i * STRIDE] * factor` and owns the tiles from `start // TILE + i` on. A grid of
    `rows // TILE + count` therefore covers any runs, with at most one idle tile for each.
    """
    found = 0
    for first in range(0, count, SEARCH_BLOCK):
        runs = first + tl.arange(0, SEARCH_BLOCK)
        start = tl.load(starts + runs * STRIDE, runs < count, 0).to(tl.int32)
        found += tl.sum(((start * factor // TILE + runs <= tile) & (runs < count)).to(tl.int32))
    run = found - 1
    return run, (tile - run - tl.load(starts + run * STRIDE).to(tl.int32) * factor // TILE) * TILE


@triton.jit
def load_rows(segments, segment):
    """A segment's first row in 64 bits, its length and its position."""
    entry = segments + segment * FIELDS
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)


@triton.jit
def find_row(segments, count, row):
    """The segment of a row, and its position. A count of 0 says that each segment has one row."""
    segment = -1
    if count == 0:
        segment = row.to(tl.int32)
    else:
        for first in range(0, count, SEARCH_BLOCK):
            each = first + tl.arange(0, SEARCH_BLOCK)
            segment += tl.sum((tl.load(segments + each * FIELDS, each < count, row + 1) <= row).to(tl.int32))
    first_row, _, position = load_rows(segments, segment)
    return segment, position + (row - first_row).to(tl.int32)


@triton.jit
def find_entries(table, entries, present, page_stride, entry_stride, PAGE_SIZE: tl.constexpr, RATIO: tl.constexpr):
    """Where a request's entries start, in the pages that its `table` lists. See `RowLayout`."""
    writers = (entries + 1) * RATIO - 1
    page = tl.load(table + writers // PAGE_SIZE, present, 0).to(tl.int64)
    return page * page_stride + writers % PAGE_SIZE // RATIO * entry_stride


@triton.jit
def load_source_length(segments, segment):
    return tl.load(segments + segment * FIELDS + 5).to(tl.int32)


@triton.jit
def load_slots(segments, segment):
    entry = segments + segment * FIELDS
    return tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def only_if(mask, condition):
    """`mask & condition` for a scalar condition, which the interpreter cannot broadcast as a boolean."""
    return tl.where(condition, mask, False)


@triton.jit
def product(a, b, total):
    """`total + a @ b`, with `b` in the dtype of `a`. float32 is not rounded to the tensor cores' 10 bits."""
    b = b.to(a.dtype)
    if INTERPRETED:  # the interpreter multiplies the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x):
    decayed = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decayed - 1, 1 - decayed) / (1 + decayed)
