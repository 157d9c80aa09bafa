"""Low-rank adapters, with a choice of adapter for each row.

Adapters are the groups of a grouped product, and the number past the last, which gives zeros, stands for none.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.backend import Backend
from regraft.kernels.operations import GroupedLinear, Lookup, Weight

# One number for all rows, or [rows, 1]. With None, no row has an adapter and none is computed.
selected: ContextVar[Tensor | int | None] = ContextVar("adapters", default=None)


@contextmanager
def selecting(adapters: Tensor | int | None) -> Iterator[None]:
    token = selected.set(adapters)
    try:
        yield
    finally:
        selected.reset(token)


def adapter_of_rows(count: int, device: torch.device) -> Tensor | None:
    """[count, 1]"""
    adapters = selected.get()
    if isinstance(adapters, int):
        return torch.full((count, 1), adapters, device=device)
    if adapters is not None and len(adapters) != count:
        raise RuntimeError("an adapted module is not given one row for each token")
    return adapters


class Factors(NamedTuple):
    """One adapter's change to a product's output: `out * gain + up @ down @ x + shift`. All are float32."""

    down: Tensor  # [groups, rank, depth]
    up: Tensor  # [groups, columns, rank]
    gain: Tensor | None = None  # [columns]
    shift: Tensor | None = None  # [columns]


class ExpertLowRank(NamedTuple):
    """The factors of an adapter that applies to every row, for one weight of some experts."""

    backend: Backend
    down: GroupedLinear
    up: GroupedLinear

    def __call__(self, out: Tensor, x: Tensor, experts: Tensor) -> Tensor:
        return out + self.backend.run(self.up, self.backend.run(self.down, x, experts), experts)


class LowRank:
    """The factors of every adapter for one weight, padded to one rank."""

    def __init__(self, backend: Backend, adapters: Sequence[Factors | None], dtype: torch.dtype) -> None:
        given = [factors for factors in adapters if factors is not None]
        first, rank = given[0], max(factors.down.shape[1] for factors in given)
        nothing = Factors(torch.zeros_like(first.down), torch.zeros_like(first.up))
        every, ones = [factors or nothing for factors in adapters], first.up.new_ones(first.up.shape[1])
        down = torch.cat([functional.pad(each.down, (0, 0, 0, rank - each.down.shape[1])) for each in every])
        up = torch.cat([functional.pad(each.up, (0, rank - each.up.shape[2])) for each in every])
        shifts = gains = None
        if any(factors.shift is not None for factors in given):
            shifts = torch.stack([0 * ones if each.shift is None else each.shift for each in every])
        if any(factors.gain is not None for factors in given):
            gains = torch.stack([ones if each.gain is None else each.gain for each in (*every, nothing)])
        self._backend, self._groups = backend, len(first.down)
        self._down = GroupedLinear(backend.pack(down.to(dtype)))
        self._up = GroupedLinear(backend.pack(up.to(dtype)), shifts)
        self._gains = None if gains is None else Lookup(Weight.plain(gains))

    def __call__(self, out: Tensor, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """out [rows, choices, columns] was computed from x [rows, 1 or choices, depth], by experts [rows, choices]."""
        adapters, run = adapter_of_rows(len(x), x.device), self._backend.run
        if adapters is None:
            return out
        ids = adapters if experts is None else adapters * self._groups + experts
        change = run(self._up, run(self._down, x, ids), ids)
        return ((out if self._gains is None else out * run(self._gains, adapters)) + change).to(out.dtype)
