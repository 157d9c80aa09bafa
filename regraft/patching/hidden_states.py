"""The `hidden_states` of a patched `generate`, in the form that transformers gives them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.hidden_states import side_by_side
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.twin import twin
from regraft.patching.limits import NotServedError
from regraft.patching.transcript import Transcript
from regraft.runtime.requests import GenerateRequest

_examples: weakref.WeakKeyDictionary[PreparedModel, Any] = weakref.WeakKeyDictionary()


@torch.no_grad()
def _states(model: Any, **inputs: Tensor) -> Sequence[Tensor]:
    return model(**inputs, use_cache=False, output_hidden_states=True).hidden_states


class HiddenStates:
    """Those of one call. Raises NotServedError if the model's are not a row for each token."""

    def __init__(self, prepared: PreparedModel, config: Any) -> None:
        if config.output_hidden_states is not True or not config.use_cache or config.prefill_chunk_size:
            raise NotServedError("it asks for the hidden states of chosen layers, without a cache or in chunks")
        self._prepared, ids = prepared, prepared.probe_ids()[None]
        if prepared not in _examples:
            with torch.autocast(ids.device.type, enabled=False):
                _examples[prepared] = _states(twin(prepared.unpaged), input_ids=ids)
        self._example = _examples[prepared]  # it gives each layer's shape and dtype
        if not self._example or not all(isinstance(x, Tensor) and x.shape[:2] == ids.shape for x in self._example):
            raise NotServedError("the model's hidden states are not a row for each token")

    def assembled(
        self, requests: Sequence[GenerateRequest], samples: int, lengths: list[int], transcript: Transcript
    ) -> tuple:
        """For each column of new tokens, a [rows, tokens, ...] for each layer. `lengths` are the rows' own."""
        width, longest = transcript.prompts.shape[1], max(lengths)
        model = twin(self._prepared.unpaged) if min(lengths) < longest else None
        widths = [state[0, 0].numel() for state in self._example]
        table = side_by_side(self._example).new_zeros(len(requests), width + longest - 1, sum(widths))
        kept = [request.hidden_states or {} for request in requests]
        for row, (pads, length) in enumerate(zip(transcript.pads, lengths, strict=True)):
            known, end = kept[row - row % samples] | kept[row], width + length - 1  # the first sample has the prompt's
            table[row, pads:end] = torch.stack([known[position] for position in range(end - pads)])
            if length < longest:  # transformers feeds it on, with pad tokens
                table[row, end:] = side_by_side(_states(model, **transcript.row(model, row)))[length - longest :]
        parts = zip(table.split(widths, 2), self._example, strict=True)
        layers = [part.unflatten(2, like.shape[2:]).to(like.dtype) for part, like in parts]
        return tuple(zip(*(layer.split([width, *[1] * (longest - 1)], 1) for layer in layers), strict=True))
