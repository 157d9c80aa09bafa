"""Rotary embeddings whose frequencies depend on the length of the sequence.

transformers takes that length from the greatest position in the row, which in a packed row is another request's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.cache.step import Step
from regraft.kernels.operations import Callback


@dataclass(frozen=True)
class RopeScaling:
    """The sequence length that decides a token's frequencies. Up to `original` they are all the same.

    LongRoPE has one other set, which a forward pass over a longer sequence uses for every token. Dynamic rope has a
    set for each length; as in transformers' cached `generate`, a token keeps the set it was first computed with.
    """

    original: int = 0  # 0 if the frequencies never change
    dynamic: bool = False

    def of_cache(self, prompt_length: int, length: int) -> int:
        """Cached keys may be shared only between sequences that agree on this, and are stale when it changes."""
        if not self.original or (prompt_length if self.dynamic else length) <= self.original:
            return 0
        return prompt_length if self.dynamic else self.original + 1

    def of_tokens(self, positions: range, prompt_length: int, length: int) -> list[int]:
        least = max(self.of_cache(prompt_length, length), self.original)
        return [max(least, position + 1) for position in positions] if self.dynamic else [least] * len(positions)


def rotate_by_request(forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call a rotary module's `forward(x, position_ids)` once for each rope length in the step.

    The module is on the host, since its Python reads the positions.
    """
    step, like = Step.current(), torch.empty(1, 1, x.shape[-1], dtype=x.dtype, device="cpu")

    def tables(given: Tensor, rope_lengths: Tensor) -> Tensor:
        positions, rope_lengths, rows, parts = given.cpu(), rope_lengths.cpu(), [], []
        for rope_length in rope_lengths.unique():
            rows.append((rope_lengths == rope_length).nonzero()[:, 0])
            forward(like, positions.new_zeros(1, 1), *args, **kwargs)  # dynamic rope resets only on a short input
            padded = torch.cat([positions[rows[-1]], rope_length[None] - 1])
            parts.append(torch.stack(forward(like, padded[None], *args, **kwargs), 2)[0, :-1])
        return torch.cat(parts)[torch.cat(rows).argsort()].to(given.device)

    callback = Callback("rotary frequencies by request", tables, place="before")
    return step.backend.run(callback, step.positions, step.rope_lengths)[None].unbind(2)
