"""What goes into the model in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regraft.adapter.media.layers import Field
from regraft.adapter.media.rows import fields_of, media_input
from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import CachedSequence
from regraft.kernels.batch import Segment
from regraft.runtime.scheduler import Chunk, kind_of

NOT_YET = -1  # in the place of an id that the step in flight is choosing


@dataclass
class StepInputs:
    """One packed row: where each request lies in it and in the cache, and the model's inputs by name.

    `PagedModel.forward` lists the names. Each input is a list of integers, or a tensor that is on the device already.
    """

    head: bool  # whether the output is logits, or hidden states
    segments: list[Segment]
    pages: list[Sequence[Sequence[int]]]  # [segment][page group]
    named: dict[str, Any]
    hidden_states: bool = False  # whether those of every layer and token are wanted too
    fields: tuple[Field, ...] = ()  # of the input "media"
    last_states: bool = False  # whether those that prediction heads read are wanted too, of every token

    @classmethod
    def empty(cls, head: bool = True) -> "StepInputs":
        return cls(head, [], [], {"ids": [], "positions": [], "logit_rows": []})

    def add(
        self, sequence: CachedSequence, ids: list[int], positions: Sequence[int], wanted: int, uncommitted: int = 0
    ) -> None:
        """Appends tokens that follow the sequence's cached ones, and `uncommitted` more. The last `wanted` are read."""
        named, row = self.named, len(self.named["ids"])
        start, source = sequence.computed + uncommitted, sequence.next_slot if uncommitted else sequence.slot
        self.segments.append(
            Segment(row, len(ids), start, source, max(sequence.next_slot, 0), _source_length(sequence))
        )
        self.pages.append(sequence.page_tables)
        named["ids"] += ids
        named["positions"] += positions
        named["logit_rows"] += range(row + len(ids) - wanted, row + len(ids))


def _source_length(sequence: CachedSequence) -> int:
    return sequence.source.length if sequence.source else 1


def step_inputs(chunks: list[Chunk], model: PagedModel, adapters: Mapping[Any, int], decoding: bool) -> StepInputs:
    """The inputs for a plan. `adapters` numbers the loaded ones by name, and their count stands for none."""
    inputs = _decode_inputs(chunks) if decoding else _mixed_inputs(chunks, model)
    if (rope := model.rope_scaling).original:
        spans = ((each, range(each.sequence.computed, each.sequence.computed + count)) for each, count, _ in chunks)
        inputs.named["rope_lengths"] = [x for each, span in spans for x in rope.of_tokens(span, *each.lengths())]
    if adapters and any(request.adapter is not None for request, _, _ in chunks):
        numbers = ((adapters.get(request.adapter, len(adapters)), count) for request, count, _ in chunks)
        inputs.named["adapters"] = [number for number, count in numbers for _ in range(count)]
    return inputs


def _mixed_inputs(chunks: list[Chunk], model: PagedModel) -> StepInputs:
    kind = kind_of(chunks[0].request)
    inputs, embeddings = StepInputs.empty(kind.head), []
    inputs.hidden_states = kind.hidden_states
    if any(request.prompt.token_types for request, _, _ in chunks):
        inputs.named["token_types"] = []
    for request, count, wanted in chunks:
        sequence, prompt = request.sequence, request.prompt
        start, end = sequence.computed, sequence.computed + count
        ids = sequence.tokens[start:end] + request.draft[: count - 1] or [NOT_YET]
        if prompt.media:
            inputs.add(sequence, ids, prompt.media.positions_between(start, end), wanted)
        else:
            inputs.add(sequence, ids, model.positions(prompt.token_ids and sequence.tokens, start, end), wanted)
        if "token_types" in inputs.named:
            inputs.named["token_types"] += prompt.token_types[start:end] if prompt.token_types else [0] * count
        if kind.embeddings and prompt.embeddings is not None:
            embeddings.append(prompt.embeddings[start:end].to(model.backend.device, model.dtype))
    media = [(request.prompt.media, start := request.sequence.computed, start + count) for request, count, _ in chunks]
    if fields := fields_of(media):
        inputs.fields, inputs.named["media"] = fields, media_input(media, fields, model.backend.device)
    if embeddings:
        inputs.named["embeddings"] = torch.cat(embeddings)
    return inputs


def _decode_inputs(chunks: list[Chunk]) -> StepInputs:
    """One token for each request, at a fraction of the cost: with a small model on a GPU, the host bounds a step."""
    sequences = [chunk.request.sequence for chunk in chunks]
    segments = [
        Segment(row, 1, each.computed, each.slot, max(each.next_slot, 0), _source_length(each))
        for row, each in enumerate(sequences)
    ]
    shifts = [media.shift if (media := chunk.request.prompt.media) else 0 for chunk in chunks]
    named = {
        "ids": [NOT_YET] * len(sequences),
        "positions": [each.computed + shift for each, shift in zip(sequences, shifts, strict=True)],
        "logit_rows": list(range(len(sequences))),
    }
    return StepInputs(True, segments, [each.page_tables for each in sequences], named)
