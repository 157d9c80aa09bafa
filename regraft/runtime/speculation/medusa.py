"""Medusa heads: from the hidden state that gave a token, head i guesses the token i + 1 places after it."""

import functools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.tensor_files import read_tensors
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.sharding.sharded_model import ShardedModel
from regraft.errors import CheckpointError
from regraft.kernels.operations import Linear
from regraft.options import Medusa
from regraft.runtime.requests import GenerateRequest
from regraft.runtime.speculation.proposer import Proposer

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_KEY = re.compile(r"(?:medusa_head\.)?(?:(\d+)\.(\d+)|lm_head)\.(linear\.weight|linear\.bias|weight)")


class _Head(NamedTuple):
    blocks: list[Linear]  # each adds the SiLU of its output to its input
    output: Linear | None  # None for the model's own head


def _read_heads(choice: Medusa, main: PreparedModel, width: int) -> list[_Head]:
    """A head with no output matrix of its own shares the file's, if that has one, or else the model's."""
    source = choice.path
    try:
        tensors = read_tensors(Checkpoint(source, **choice.access).require(*_FILES))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot read Medusa heads from {os.fspath(source)!r}. {error}") from error
    these, device = f"The Medusa heads in {os.fspath(source)!r}", main.backend.device
    shapes = {"linear.weight": (width, width), "linear.bias": (width,), "weight": (main.logit_width, width)}
    heads, outputs = dict[int, dict[int, dict[str, Tensor]]](), dict[int | None, Linear]()

    def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = main.backend.pack(weight.to(device, main.dtype))
        return Linear(packed, None if bias is None else bias.to(device, torch.float32))

    for key, tensor in tensors.items():
        if (match := _KEY.fullmatch(key)) is None or tensor.shape != shapes[match[3]]:
            raise CheckpointError(
                f"{these} do not fit this model: {key} has the shape {list(tensor.shape)}. "
                "Use the model that they were trained on."
            )
        if match[1] is not None:
            heads.setdefault(int(match[1]), {}).setdefault(int(match[2]), {})[match[3]] = tensor
        if match[3] == "weight":
            outputs[None if match[1] is None else int(match[1])] = linear(tensor)

    def head(number: int) -> _Head:
        layers, blocks = heads.get(number, {}), []
        for layer in range(max(layers, default=0) + (number not in outputs)):
            if "linear.weight" not in layers.get(layer, {}):
                raise CheckpointError(f"{these} lack {number}.{layer}.linear.weight. Save them again.")
            blocks.append(linear(layers[layer]["linear.weight"], layers[layer].get("linear.bias")))
        if number not in outputs and len(outputs) > 1:
            raise CheckpointError(f"{these} lack {number}.{len(blocks)}.weight. Save them again.")
        return _Head(blocks, outputs[number] if number in outputs else next(iter(outputs.values()), None))

    return [head(number) for number in range(max(heads, default=0) + 1)]


class MedusaProposer(Proposer):
    """Proposals from Medusa heads."""

    def __init__(self, choice: Medusa, main: PreparedModel, width: int) -> None:
        super().__init__(main.backend)
        self._backend, self._dtype, self._vocabulary = main.backend, main.dtype, main.vocabulary
        kind = main.backend.device, main.dtype, width
        self._heads = choice.once(kind, functools.partial(_read_heads, choice, main, width))
        self._own_head = (main.connected if isinstance(main, ShardedModel) else main.unpaged).get_output_embeddings()
        self.longest = len(self._heads)
        self.cost += min(main.logit_width * width / main.parameters, 0.5)

    def observe(self, request: GenerateRequest, hidden: Tensor) -> None:
        self.state[request] = hidden.to(self._dtype, copy=True)

    def guess(self, asked: Sequence[tuple[GenerateRequest, int]]) -> list[list[int]]:
        known = [request for request, _ in asked if request in self.state]
        if not known:
            return [[] for _ in asked]
        hidden, best = torch.stack([self.state[request] for request in known]), []
        for head in self._heads[: max(count for _, count in asked)]:
            x = hidden
            for block in head.blocks:
                x = x + functional.silu(self._backend.run(block, x))
            logits = self._own_head(x) if head.output is None else self._backend.run(head.output, x)
            best.append(logits[:, : self._vocabulary].argmax(1))
        drafts = dict(zip(known, torch.stack(best, 1).tolist(), strict=True))
        return [drafts.get(request, []) for request, _ in asked]
