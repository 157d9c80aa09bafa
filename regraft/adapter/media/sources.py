"""The source of an encoder-decoder: what its encoder reads, and the states that cross-attention reads in turn."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from regraft.adapter.check.comparison import noise
from regraft.adapter.media.towers import digest
from regraft.adapter.rewrite.twin import names_used

PROBE_STATES = 7
MOST_STATES = 8192  # of a sound or a picture. A text has the limit of any prompt
_BATCH_TOKENS, _SPARE_TOKENS = 4096, 96  # a pass of its own costs about as much as this many tokens of padding


@dataclass(frozen=True, eq=False)
class Source:
    """A text is kept as it is, and encoded when its request is admitted. Anything else has been encoded."""

    start: list[int]  # the decoder's first tokens
    text: list[int] | Tensor | None = None  # ids, or embeddings
    states: Tensor | None = None  # [length, width]

    def __len__(self) -> int:
        return len(self.text if self.states is None else self.states)  # type: ignore[arg-type]

    @functools.cached_property
    def name(self) -> bytes:
        return digest(self.text, self.states)


class EncoderStates(BaseModelOutput):
    """In the place of any encoder's output. Some have further fields, such as a mask, which may be None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return None


def decoder_inputs(ids: Tensor, states: Tensor) -> dict[str, Any]:
    """The arguments of an encoder-decoder's forward pass, for ids [1, tokens] and states [length, width]."""
    return {"decoder_input_ids": ids, "encoder_outputs": EncoderStates(last_hidden_state=states[None])}


def probe_states(model: Any, device: torch.device) -> Tensor:
    """float32 noise in the place of an encoder's output."""
    config = getattr(model.get_encoder(), "config", model.config)
    width = getattr(config, "hidden_size", None) or model.config.get_text_config(decoder=True).hidden_size
    return noise(PROBE_STATES, width, device=device)


def uses_interface(encoder: nn.Module) -> bool:
    """Sparse attention, which has code of its own, may choose its blocks by the padded length."""
    return any("ALL_ATTENTION_FUNCTIONS" in names_used(module) for module in encoder.modules())


def similar_lengths(lengths: Sequence[int], may_pad: bool) -> Iterator[list[int]]:
    """The numbers of texts that are worth a pass together, the longest of each group first."""
    group, padding = list[int](), 0
    for number in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        longest = lengths[group[0] if group else number]
        padding += longest - lengths[number]
        if group and (padding > _SPARE_TOKENS * may_pad or longest * (len(group) + 1) > _BATCH_TOKENS):
            yield group
            group, padding = [], 0
        group.append(number)
    if group:
        yield group


def encode_texts(encoder: Any, texts: Sequence[list[int] | Tensor], like: Tensor, may_pad: bool) -> list[Tensor]:
    """[length, width] for each. `like` has the model's device and dtype."""
    states: dict[int, Tensor] = {}
    for name, kind in (("input_ids", list), ("inputs_embeds", Tensor)):
        numbers = [number for number, text in enumerate(texts) if isinstance(text, kind)]
        rows = [
            torch.tensor(x, device=like.device) if isinstance(x := texts[at], list) else x.to(like) for at in numbers
        ]
        for group in similar_lengths(list(map(len, rows)), may_pad):
            padded = nn.utils.rnn.pad_sequence([rows[at] for at in group], batch_first=True)
            lengths = torch.tensor([len(rows[at]) for at in group], device=like.device)
            mask = torch.arange(padded.shape[1], device=like.device) < lengths[:, None]
            encoded = encoder(**{name: padded}, attention_mask=mask.long())[0]
            states |= {numbers[at]: own[: len(rows[at])] for at, own in zip(group, encoded, strict=True)}
    return [states[number] for number in range(len(texts))]
