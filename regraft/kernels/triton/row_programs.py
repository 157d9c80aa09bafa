"""Launches the kernels that are generated from a model's small operations, and holds the functions that those call."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.triton.activation import activated
from regraft.kernels.triton.common import tanh
from regraft.kernels.triton.fused_operations import RowProgram
from regraft.kernels.triton.overlap import early_start, take_turn

LEAST = tl.constexpr(-(2**31))


@triton.jit
def log1p(x):
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return tl.where((total == 1) | (x == float("inf")), x, tl.log(total) * (x / (total - 1)))


@triton.jit
def greatest(x, AXIS: tl.constexpr):
    """NaN if any is, as in PyTorch."""
    return tl.max(x, AXIS) + tl.sum(tl.where(x != x, x, 0.0), AXIS)


@triton.jit
def top(x, inside, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """The places of the greatest along the last axis, in order, [..., WIDTH]. NaN is greatest; of equals, the first."""
    bits = tl.where(x != x, 0x7FFFFFFF, tl.where(x == 0, 0, x.to(tl.int32, bitcast=True)))
    keys = tl.where(inside, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), LEAST)
    places, turns = tl.arange(0, x.shape[-1]), tl.arange(0, WIDTH)
    found = tl.max(tl.zeros_like(keys), -1, keep_dims=True) + 0 * turns
    for turn in range(COUNT):
        is_best = keys == tl.max(keys, -1, keep_dims=True)
        place = tl.min(tl.where(is_best, places, x.shape[-1]), -1, keep_dims=True)
        found, keys = tl.where(turns == turn, place, found), tl.where(places == place, LEAST, keys)
    return found.to(tl.float32)


@triton.jit
def take(x, index):
    """Along the last axis."""
    is_wanted = tl.expand_dims(index, -1) == tl.arange(0, x.shape[-1]).to(tl.float32)
    return tl.sum(tl.where(is_wanted, tl.expand_dims(x, -2), 0.0), -1)


@triton.jit
def put(x, index, source):
    """Along the last axis. An index of -1 names nothing. Of two for one place, the greater source stands."""
    is_named = tl.expand_dims(index, -2) == tl.expand_dims(tl.arange(0, x.shape[-1]).to(tl.float32), -1)
    given = tl.max(tl.where(is_named, tl.expand_dims(source, -2), float("-inf")), -1)
    return tl.where(tl.max(is_named.to(tl.int32), -1) > 0, given, x)


@functools.cache
def _kernel(source: str) -> Any:
    # Triton reads a kernel's text back through `inspect`.
    file = f"<row program {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    helpers = activated, tanh, take_turn, log1p, greatest, top, take, put
    scope = {"__name__": __name__, "tl": tl} | {each.fn.__name__: each for each in helpers}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["run"])


def row_program(op: RowProgram, rows: int, *arguments: Any) -> None:
    if rows:
        first: Tensor = arguments[0]
        _kernel(op.source)[rows, op.parts](*arguments, num_warps=op.warps, **early_start(first))
