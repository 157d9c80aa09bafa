"""Layers whose ranks exchange more than a sum of their outputs. Each function wraps the `forward` of a module that has
a `collectives`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Callback


def normed_across_ranks(original: Callable) -> Callable:
    """Mamba-2's gated RMS norm, where a rank holds only a part of one of its `whole_groups`."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        group, gate_last = self.collectives.group, getattr(self, "norm_before_gate", False)
        x, gate = hidden_states.float(), functional.silu(gate.float())
        x = x if gate_last else x * gate
        sharers = group.size // self.whole_groups
        first = group.rank - group.rank % sharers

        def mean_of_group(own: Tensor) -> Tensor:
            return torch.stack(group.gather(own)[first : first + sharers]).mean(0)

        variance = self.collectives.run("mean over ranks", mean_of_group, x.square().mean(-1, keepdim=True))
        out = self.weight * (x * torch.rsqrt(variance + self.variance_epsilon))
        return (out * gate if gate_last else out).to(hidden_states.dtype)

    return forward


def on_own_tokens(original: Callable) -> Callable:
    """Sequence parallelism: each rank runs the module on its share of the tokens, and the outputs are gathered.

    The arguments are all [tokens, ...] or all [1, tokens, ...]. Of a tuple of outputs only the first is kept.
    """

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Any:
        group, given, others = self.collectives.group, [*args, *kwargs.values()], list[None]()
        batched = given[0].ndim == 3

        def run(*inputs: Tensor) -> Tensor:
            tokens, each = len(inputs[0]), -(-len(inputs[0]) // group.size)
            # The last token fills the shares up: a rank with no rows would skip the exchanges that others wait in.
            own = (torch.arange(each, device=inputs[0].device) + group.rank * each).clamp(max=tokens - 1)
            rows = [x[own][None] if batched else x[own] for x in inputs]
            out = original(self, *rows[: len(args)], **dict(zip(kwargs, rows[len(args) :], strict=True)))
            if isinstance(out, tuple):
                out, others[:] = out[0], [None] * (len(out) - 1)
            return torch.cat(group.gather(out.reshape(each, -1)))[:tokens]

        out = self.collectives.backend.run(
            Callback("experts over ranks", run), *(x[0] if batched else x for x in given)
        )
        out = out[None] if batched else out
        return (out, *others) if others else out

    return forward


def dispatched(original: Callable) -> Callable:
    """Experts that are dealt out whole. A token travels once to each rank that holds any of its experts."""

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, ids, weights = *args, *kwargs.values()
        group, cut, (_, choices) = self.collectives.group, self.cut, ids.shape
        bounds = ids.new_tensor([(runs[0].start, runs[0].stop) for runs in cut.shares])[:, None, None]
        held = (ids >= bounds[..., 0]) & (ids < bounds[..., 1])  # [ranks, tokens, choices]
        ranks, tokens = held.any(-1).nonzero(as_tuple=True)
        counts, ones = held.any(-1).sum(1), [1] * group.size
        sent, received = counts.tolist(), group.deal(counts, ones, ones).tolist()

        # One message holds a token and its routing. An id past the rank's experts gives zeros.
        own_ids = torch.where(held[ranks, tokens], ids[tokens] - bounds[ranks, 0, :, 0], cut.size)
        routing = torch.cat([own_ids.float(), weights[tokens].float()], 1).view(hidden.dtype)
        rows = group.deal(torch.cat([hidden[tokens], routing], 1), sent, received)
        out = rows[:, : hidden.shape[1]]
        if len(rows):
            routing = rows[:, hidden.shape[1] :].clone(memory_format=torch.contiguous_format).view(torch.float32)
            out = original(self, out, routing[:, :choices].long().clamp(max=cut.width), routing[:, choices:])
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for part, places in zip(group.deal(out, received, sent).split(sent), tokens.split(sent), strict=True):
            total[places] += part  # rank by rank, so that the order of the sum is fixed
        return total.to(hidden.dtype)

    return forward
