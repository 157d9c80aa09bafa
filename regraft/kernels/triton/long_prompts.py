"""Attention for long prompts by flash-attn or cuDNN, where one of them proves right and faster on this card.

Their keys are gathered from the pages first, which takes little beside the attention itself. So any page size will do.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from regraft.errors import describe, warn
from regraft.kernels import operations as ops
from regraft.kernels.triton.providers import HALF_DTYPES
from regraft.kernels.triton.trials import on_noise

LEAST_GAIN = 1.1


class CuDnn:
    """Through PyTorch, whose causal mask starts from the first key. It builds a kernel for each length."""

    name = "cuDNN"
    LENGTH_STEP = 2048

    def serves_prompt(self, op: ops.PagedAttention, dtype: torch.dtype, position: int) -> bool:
        is_plain = op.mask_spec == ops.MaskSpec() and not op.scoring.softcap and op.scoring.sinks is None
        return is_plain and position == 0 and op.pages.key_dim == op.pages.value_dim in (64, 128)

    def prompt_attention(self, op: ops.PagedAttention, *tensors: Tensor) -> Tensor:
        length = len(tensors[0])
        padding = (0, 0, 0, 0, 0, -length % self.LENGTH_STEP)
        queries, keys, values = (functional.pad(x, padding).transpose(0, 1)[None] for x in tensors)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=op.scoring.scale, enable_gqa=True
            )
        return out[0, :, :length].transpose(0, 1)


class LongPrompts:
    """Chooses a provider for each kind of attention call, by a trial on its first long prompt."""

    SHORTEST = 2048  # rows of one request in a step, which the default step of a small card just holds

    def __init__(self, providers: list[Any]) -> None:
        self._providers = providers
        self._winners: dict[tuple, list] = {}  # the fastest first

    @property
    def may_serve(self) -> bool:
        return bool(self._providers) and (not self._winners or any(self._winners.values()))

    def provider_for(self, op: ops.PagedAttention, queries: Tensor, own: Callable) -> Any:
        """The one for the step's long prompts, or None. `own` is the kernel that it must beat."""
        pages, mask_spec, scoring = op.pages, op.mask_spec, op.scoring
        if (
            len(queries) < self.SHORTEST
            or pages.batch.is_padded
            or not pages.data.dtype == queries.dtype in HALF_DTYPES
        ):
            return None
        positions = [each.position for each in pages.batch.segments if each.length >= self.SHORTEST]
        if not positions or mask_spec.chunk or mask_spec.cross or not op.bias is op.slopes is pages.rows is None:
            return None
        able = [each for each in self._providers if each.serves_prompt(op, queries.dtype, max(positions))]
        kind = queries.shape[1:], queries.dtype, pages.heads, mask_spec, scoring.softcap, *able
        if kind not in self._winners:
            self._winners[kind] = able and self._trial(able, op, queries, own)
        return next(iter(self._winners[kind]), None)

    def attend(self, provider: Any, op: ops.PagedAttention, queries: Tensor, own: Callable) -> Tensor:
        pages, out = op.pages, own(op, queries, longest=self.SHORTEST - 1)
        tables = pages.batch.on_device(queries.device).pages[pages.group]
        for number, segment in enumerate(pages.batch.segments):
            if segment.length >= self.SHORTEST:
                begin, end = op.mask_spec.first_visible(segment.position), segment.position + segment.length
                held = pages.data[tables[number, begin // pages.page_size : -(-end // pages.page_size)]]
                rows = held.view(-1, pages.heads, pages.width)[begin % pages.page_size :][: end - begin]
                out[segment.rows] = provider.prompt_attention(op, queries[segment.rows], *rows.chunk(2, -1))
        return out

    def _trial(self, providers: list, op: ops.PagedAttention, queries: Tensor, own: Callable) -> list:
        op, queries = on_noise(op, queries, [(0, self.SHORTEST)])
        expected, seconds = own(op, queries), {}
        for provider in providers:
            run = functools.partial(self.attend, provider, op, queries, own)
            try:
                torch.testing.assert_close(run(), expected, rtol=0.03, atol=0.03)
                seconds[provider] = _seconds(run)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._providers.remove(provider)
                warn(f"regraft is not using {provider.name} for long prompts: {describe(error)}")
        to_beat = _seconds(functools.partial(own, op, queries)) / LEAST_GAIN
        return sorted((each for each in seconds if seconds[each] < to_beat), key=seconds.__getitem__)


def _seconds(run: Callable[[], Tensor]) -> float:
    def once() -> float:
        started = time.perf_counter()
        float([run() for _ in range(3)][-1][0, 0, 0])
        return time.perf_counter() - started

    return min(once() for _ in range(3))
