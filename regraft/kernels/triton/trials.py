"""Checks a kernel against its plain counterpart on its first use, since it may never have run on this kind of card."""

import dataclasses
import itertools
from array import array
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from regraft.errors import describe, warn
from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from regraft.kernels.draws import DrawRow, Draws

TOLERANCE = 0.05  # of a row's length: several times what rounding to 16 bits gives, and far below a misread tile


class Trials:
    """Remembers which kinds of call have passed, and which kernels have given way."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.failed: set[str] = set()
        self._passed: set[tuple[str, Hashable]] = set()

    def passes(self, name: str, kind: Hashable, trial: Callable[[], None]) -> bool:
        """Whether the kernel may serve. `trial` raises if it is wrong, and runs once for each kind of call."""
        if name in self.failed:
            return False
        if not self.enabled or (name, kind) in self._passed:
            return True
        # A trial that finds no memory is not repeated: a capture may come next, in which the host cannot wait.
        self._passed.add((name, kind))
        try:
            trial()
        except torch.OutOfMemoryError:
            pass
        except Exception as error:
            self.failed.add(name)
            warn(f"regraft is not using its kernel for {name} on this GPU, so it is slower: {describe(error)}")
        return name not in self.failed


def require_close(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Row by row. Those of padding may hold anything, so a row counts only if it should be finite."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    errors, lengths = (actual - expected).norm(dim=1), expected.norm(dim=1)
    if wrong := int((lengths.isfinite() & ~(errors <= tolerance * lengths + 1e-4)).sum()):
        raise ArithmeticError(f"{wrong} of {len(errors)} rows differ from the plain path's")


def on_noise(
    op: ops.PagedAttention, queries: Tensor, spans: Sequence[tuple[int, int]]
) -> tuple[ops.PagedAttention, Tensor]:
    """A call of the same kind, on segments that have these positions and lengths in one run of random pages."""
    pages, generator = op.pages, torch.Generator(queries.device).manual_seed(0)
    keys, starts = max(map(sum, spans)), list(itertools.accumulate((length for _, length in spans), initial=0))
    count = -(-keys // pages.page_size)

    def noise(like: Tensor, rows: int) -> Tensor:
        return queries.new_empty(rows, *like.shape[1:]).normal_(generator=generator).to(like.dtype)

    segments = [Segment(row, size, at, source_length=keys) for row, (at, size) in zip(starts, spans, strict=False)]
    (batch := Batch(len(spans), count, 1)).fill(segments, [[range(count)]] * len(spans))
    pages = dataclasses.replace(pages, data=noise(pages.data, count), batch=batch, group=0)
    return dataclasses.replace(op, pages=pages, extras=()), noise(queries, starts[-1])


def require_same_draws(like: Tensor, *samplers: Callable[[Tensor, list[DrawRow]], Draws]) -> None:
    """On peaked logits, where rounding cannot decide a token, with every filter and edit."""
    size, generator = like.shape[1], torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(6, size, generator=generator, device="cpu")).to(like)
    best = [array("i", row) for row in logits.topk(min(3, size - 1)).indices.tolist()]
    rows = [
        DrawRow(wants_logprobs=True),
        DrawRow(0.8, 0.5, top_p=0.9, wants_logprobs=True),
        DrawRow(0.6, 0.25, top_k=20, min_p=0.1),
        DrawRow(repetition=1.5, presence=2.0, frequency=3.0, history=best[3] * 2),
        DrawRow(0.3, biased=array("i", [size - 1]), biases=array("f", [40.0]), ruled_out=best[4]),
        DrawRow(0.5, allowed=array("B", [0b10010010] * (size // 8 + 1))),
    ]
    actual, expected = (torch.tensor(draw(logits, rows).wait(), device="cpu")[:, :3] for draw in samplers)
    if not torch.allclose(actual, expected, rtol=0, atol=0.01):
        raise ArithmeticError("it draws other tokens than the plain sampler")
