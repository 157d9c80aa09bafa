"""Which slice of a tensor a rank holds, and the collectives that make a sliced module's output whole again."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.operations import Callback
from regraft.parallel_linear.collectives import Group

Shares = tuple[tuple[range, ...], ...]  # for each rank, the runs of indices that it holds, in order


def dealt(units: int, ranks: int, width: int = 1) -> Shares:
    """Units of `width` indices, as evenly as they go. With fewer units than ranks, neighbours hold the same one."""
    starts = [rank * units // ranks for rank in range(ranks + 1)]
    return tuple((range(starts[at] * width, max(starts[at + 1], starts[at] + 1) * width),) for at in range(ranks))


def fused(*parts: Shares) -> Shares:
    """For tensors that are stored one after another, such as a gate and its up projection."""
    shares: list[tuple[range, ...]] = [()] * len(parts[0])
    offset = 0
    for part in parts:
        for rank, runs in enumerate(part):
            shares[rank] += tuple(range(run.start + offset, run.stop + offset) for run in runs)
        offset += part[-1][-1].stop
    return tuple(shares)


@dataclass(frozen=True)
class Cut:
    """A tensor's slices along one dimension."""

    dim: int
    shares: Shares
    rank: int
    added_once: bool = False  # a bias that a sum over the ranks follows: all but the first rank hold zeros

    @property
    def size(self) -> int:
        """Of the whole, along `dim`."""
        return max(runs[-1].stop for runs in self.shares)

    @property
    def widths(self) -> list[int]:
        return [sum(map(len, runs)) for runs in self.shares]

    @property
    def width(self) -> int:
        return self.widths[self.rank]

    def along(self, dim: int) -> "Cut":
        return dataclasses.replace(self, dim=dim)

    def take(self, whole: Tensor) -> Tensor:
        """This rank's slice, in memory of its own."""
        if self.added_once and self.rank:
            return torch.zeros_like(whole)
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.shares[self.rank]], self.dim)

    def put_together(self, own: Tensor, group: Group) -> Tensor:
        parts = group.gather_columns(own.movedim(self.dim, -1), self.widths).split(self.widths, -1)
        whole = own.new_empty(*parts[0].shape[:-1], self.size)
        for runs, part in reversed(list(zip(self.shares, parts, strict=True))):
            for run, piece in zip(runs, part.split([len(run) for run in runs], -1), strict=True):
                whole[..., run.start : run.stop] = piece
        return whole.movedim(-1, self.dim).contiguous()


@dataclass(frozen=True)
class Collectives:
    """Collectives that a recorded step can repeat."""

    backend: Backend
    group: Group

    def run(
        self, name: str, function: Callable[..., Tensor], x: Tensor, takes_out: bool = False, place: Any = "device"
    ) -> Tensor:
        """x is [tokens, ...] or [1, tokens, ...]. The others are as for a `Callback`."""
        callback = Callback(name, function, takes_out, place)
        if x.ndim > 2 and len(x) == 1:
            return self.backend.run(callback, x[0])[None]
        return self.backend.run(callback, x)

    def sum(self, x: Tensor) -> Tensor:
        return self.run("sum over ranks", self.group.sum, x, takes_out=True)

    def gather(self, x: Tensor, cut: Cut) -> Tensor:
        gather = functools.partial(self.group.gather_columns, widths=cut.widths)
        return self.run("gather from ranks", gather, x, takes_out=True)


# Each of these wraps the `forward` of a module that has a `collectives`, and the `cut` of its weight.


def summed(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: self.collectives.sum(original(self, *args, **kwargs))


def gathered(original: Callable) -> Callable:
    return lambda self, input: self.collectives.gather(original(self, input), self.cut)


def split_and_summed(original: Callable) -> Callable:
    return lambda self, input: self.collectives.sum(original(self, self.cut.along(-1).take(input)))


def by_vocabulary(original: Callable) -> Callable:
    def forward(self: Any, input: Tensor) -> Tensor:
        (own,) = self.cut.shares[self.cut.rank]
        ids = input.clamp(own.start, own.stop - 1)
        return self.collectives.sum(original(self, ids - own.start).masked_fill((ids != input)[..., None], 0))

    return forward
