"""Finds the tensors of each quantised matrix, by their names."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading as core
from transformers.pytorch_utils import Conv1D

from regraft.adapter.checkpoint.keys import Keys

Parts = dict[str, Tensor]  # the tensors of one matrix, by the last part of their names


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix or a stack of experts in a checkpoint."""

    key: str  # what it would be called if it were not quantised
    target: str  # the model's parameter that it goes into
    parts: dict[str, str]  # its keys

    @property
    def module(self) -> str:
        return self.key.removesuffix(".weight")

    def key_of(self, part: str) -> str:
        return _spellings(self.key, part)[-1]


def find_matrices(
    markers: Collection[str], parts: Collection[str], keys: Keys, stored: Collection[str]
) -> list[StoredMatrix]:
    """Those that have one of the parts in `markers`, and a place in the model."""

    def is_part(key: str) -> bool:  # a model may have a `scale` of its own
        return key in stored and keys.target(key)[0] not in keys.shapes

    found = {}
    for key in stored:
        for matrix in (each for marker in markers for each in _owners(key, marker)):
            if is_part(key) and len(keys.shapes.get(target := keys.target(matrix)[0], ())) > 1:
                names = ((part, name) for part in (*parts, *markers) for name in _spellings(matrix, part))
                own = {part: name for part, name in names if is_part(name) or (name == matrix and name in stored)}
                found[matrix] = StoredMatrix(matrix, target, own)
    return [found[key] for key in sorted(found, key=core.dot_natural_key)]


def _spellings(matrix: str, part: str) -> list[str]:
    """Stacked experts have no module to themselves: `up.weight_scale` is `up_scale` or `up_weight_scale`."""
    if matrix.endswith(".weight"):
        return [matrix.removesuffix("weight") + part]
    return [matrix + suffix for suffix in _suffixes(part)]


def _suffixes(part: str) -> list[str]:
    if part == "scale":  # that spelling is `weight_scale`'s
        return []
    return [f"_{part}", part.removeprefix("weight")] if part.startswith("weight") else [f"_{part}"]


def _owners(key: str, part: str) -> Iterator[str]:
    """The matrices of which `key` could be that part."""
    if key.endswith(f".{part}"):
        yield key.removesuffix(part) + "weight"
    else:
        yield from (key.removesuffix(suffix) for suffix in _suffixes(part) if key.endswith(suffix))


def is_transposed(owner: nn.Module, leaf: str) -> bool:
    """Whether a module's parameter is [..., inputs, outputs]. One with a name of its own is taken to go into a bmm."""
    return getattr(owner, "is_transposed", isinstance(owner, Conv1D) or leaf != "weight")


def transposition(keys: Keys, key: str) -> Any:
    """The step that transposes a tensor on its way into the model, if there is one."""
    pattern = keys.target(key)[1]
    steps = keys.converter_of[pattern].operations if pattern else ()
    return next((step for step in steps if isinstance(step, core.Transpose)), None)
