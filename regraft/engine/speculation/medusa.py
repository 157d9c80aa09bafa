"""Medusa heads: from the hidden state that gave a token, head i guesses the token i + 1 places after it."""

import os
import re
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from transformers.utils import cached_file

from regraft.adapter.adapted import Adapted
from regraft.engine.requests import Generating
from regraft.engine.speculation.proposer import Proposer
from regraft.errors import CheckpointError, describe
from regraft.kernels.operations import Linear

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_KEY = re.compile(r"(?:medusa_head\.)?(\d+)\.(\d+)\.(linear\.weight|linear\.bias|weight)")


class _Head(NamedTuple):
    blocks: list[Linear]  # each adds the SiLU of its output to its input
    output: Linear


def _read(source: str) -> dict[str, Tensor]:
    try:
        found = (cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in _FILES)
        file = next(filter(None, found), None)
        if file is None:
            raise FileNotFoundError(f"it has no {' or '.join(_FILES)}")
        return load_file(file) if file.endswith(".safetensors") else torch.load(file, "cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(
            f"Cannot read Medusa heads from {source!r} ({describe(error)}). Check the path."
        ) from error


class MedusaProposer(Proposer):
    def __init__(self, path: str | os.PathLike, main: Adapted, width: int) -> None:
        super().__init__()
        self._backend, self._dtype, self._vocabulary = main.backend, main.dtype, main.vocabulary
        source, parts = os.fspath(path), dict[int, dict[int, dict[str, Tensor]]]()
        shapes = {"linear.weight": (width, width), "linear.bias": (width,), "weight": (main.logit_width, width)}
        for key, tensor in _read(source).items():
            if (match := _KEY.fullmatch(key)) is None or tensor.shape != shapes[match[3]]:
                raise CheckpointError(
                    f"The Medusa heads in {source!r} do not fit this model: {key} has the shape {list(tensor.shape)}. "
                    "Use the model that they were trained on."
                )
            parts.setdefault(int(match[1]), {}).setdefault(int(match[2]), {})[match[3]] = tensor
        self._heads = [self._head(source, number, parts.get(number, {})) for number in range(max(parts, default=0) + 1)]
        self._hidden: weakref.WeakKeyDictionary[Generating, Tensor] = weakref.WeakKeyDictionary()
        self.longest = len(self._heads)
        self.cost += min(main.logit_width * width / main.parameters, 0.5)

    def _head(self, source: str, number: int, layers: dict[int, dict[str, Tensor]]) -> _Head:
        linears = []
        for layer in range(last := max(layers, default=0) + 1):
            tensors, name = layers.get(layer, {}), "weight" if layer == last - 1 else "linear.weight"
            if name not in tensors:
                raise CheckpointError(f"The Medusa heads in {source!r} lack {number}.{layer}.{name}. Save them again.")
            device, bias = self._backend.device, tensors.get("linear.bias")
            weight = self._backend.pack(tensors[name].to(device, self._dtype, copy=True))
            linears.append(Linear(weight, None if bias is None else bias.to(device, torch.float32, copy=True)))
        return _Head(linears[:-1], linears[-1])

    def observe(self, request: Generating, hidden: Tensor) -> None:
        self._hidden[request] = hidden.to(self._dtype, copy=True)

    def keep_only(self, requests: Sequence[object]) -> None:
        for request in set(self._hidden).difference(requests):
            del self._hidden[request]

    def guess(self, asked: Sequence[tuple[Generating, int]]) -> list[list[int]]:
        known = [request for request, _ in asked if request in self._hidden]
        if not known:
            return [[] for _ in asked]
        hidden, best = torch.stack([self._hidden[request] for request in known]), []
        for head in self._heads[: max(count for _, count in asked)]:
            x = hidden
            for block in head.blocks:
                x = x + functional.silu(self._backend.run(block, x))
            best.append(self._backend.run(head.output, x)[:, : self._vocabulary].argmax(1))
        drafts = dict(zip(known, torch.stack(best, 1).tolist(), strict=True))
        return [drafts.get(request, []) for request, _ in asked]
