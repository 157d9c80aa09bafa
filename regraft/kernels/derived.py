"""Copies of a model's tensors in other forms, which take new values in place so that their addresses stay valid."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.operations import Weight


class Derived(NamedTuple):
    """A tensor or a packed weight, and how to compute it again."""

    target: Tensor | Weight
    sources: Collection[int]  # the ids of the tensors and weights that `compute` reads, and keeps alive
    compute: Callable[[], Tensor]

    @classmethod
    def copy_of(cls, source: Tensor, target: Tensor | Weight, transposed: bool = False) -> "Derived":
        return cls(target, (id(source),), lambda: source.detach().mT if transposed else source.detach())


def renew(derived: Iterable[Derived], changed: set[int], backend: Backend) -> None:
    """Computes again, in order, whatever has a source among `changed`, and adds its id to those.

    Weights are packed together at the end, so none may be a source within one call.
    """
    weights = []
    for target, sources, compute in derived:
        if changed.isdisjoint(sources):
            continue
        changed.add(id(target))
        if isinstance(target, Weight):
            weights.append((target, compute()))
        elif (values := compute()).data_ptr() != target.data_ptr():  # else it is a view, maybe of the user's tensor
            target.copy_(values)
    backend.repack(weights)
