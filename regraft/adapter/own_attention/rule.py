"""What a module does between its product and its softmax, found by trying that code on scores of our choice."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from regraft.adapter.check.comparison import noise
from regraft.adapter.own_attention.pairs import Pairs
from regraft.errors import UnsupportedModelError
from regraft.kernels.operations import MaskSpec

_HIDDEN = -5000.0  # the oldest masks add -10,000
_LARGE = 1000.0  # a score at which a cap or a clamp shows
_EVERY_ROW = 64  # of a text up to this length
_ELEMENTS = 1 << 21  # that are compared at once


@dataclass(frozen=True, eq=False)
class Rule:
    """A visible key's logit is `scale * score + slopes * (key's position - query's) + by_key[key's position]`."""

    scale: float
    mask_spec: MaskSpec
    slopes: Tensor | None = None  # float32 [heads]
    by_key: Tensor | None = None  # float32 [positions, heads]; Falcon rounds its ALiBi to bfloat16, into stairs

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor:
        """float64 [heads or 1, queries, keys], less that of each query's own key."""
        distances = (keys - queries[:, None]).double()[None]
        bias = distances * (0 if self.slopes is None else self.slopes[:, None, None])
        return bias if self.by_key is None else bias + self.by_key.T[:, None, keys] - self.by_key.T[:, queries, None]


def _logits(logits: Pairs, queries: Tensor, scores: Tensor) -> Tensor:
    """[heads, queries, keys], in float64 so that a large bias does not swallow a score."""
    rows = logits.rows(queries, scores.double())
    return rows.reshape(-1, *rows.shape[-2:])


def _from_own_key(rows: Tensor, queries: Tensor) -> Tensor:
    """A softmax is blind to what a whole row gains."""
    return rows - rows.gather(2, queries[:, None].expand(len(rows), -1, 1))


def _tolerance(logits: Tensor, visible: Tensor) -> Tensor:
    """For each head, a few of the roundings that the model's own float32 makes."""
    return 1e-4 + 5e-7 * logits.where(visible, 0).abs().amax((1, 2), keepdim=True)


def fit(logits: Pairs) -> Rule:
    """The rule that the first, the second and the last query follow. `require_followed` says whether all do."""
    length, zero = logits.shape[-1], torch.zeros((), device=logits.device)
    keys, queries = torch.arange(length, device=logits.device), torch.tensor([0, 1, length - 1], device=logits.device)
    plain = _logits(logits, queries, zero)
    scale = (_logits(logits, queries[:1], zero + _LARGE) - plain[:, :1])[0, 0, 0].item() / _LARGE
    bias = _from_own_key(plain, queries)
    # A steep slope lowers a far key as much as a mask would, so it is taken out first.
    visible = (bias + bias[:, 1:2, :1] * (keys - queries[:, None]) > _HIDDEN)[0]
    count = max(int(visible[2].sum()), 2)
    rule = Rule(scale, MaskSpec(count if count < length else 0, causal=not visible[0, 1]))
    slopes = bias[:, 2, length - count] / (1 - count)
    rule = replace(rule, slopes=slopes.float()) if slopes.any() else rule
    rest = (bias[:, 2:] - rule.bias(queries[2:], keys)).where(visible[2], 0)
    is_straight = (rest.abs() <= _tolerance(plain[:, 2:], visible[2])).all()
    return rule if is_straight else replace(rule, by_key=rest[:, 0].T.float().contiguous())


def require_followed(rule: Rule, logits: Pairs) -> None:
    """Compares whole rows: all of a short text's, and of a long one's those at its ends and some between."""
    length, device = logits.shape[-1], logits.device
    keys, chosen = torch.arange(length, device=device), (0, 1, length // 5, length // 2, length - 2, length - 1)
    scores = noise(length, device=device) * _LARGE ** (keys % 4 / 3)
    rows = keys if length <= _EVERY_ROW else keys[list(chosen)]
    for queries in rows.split(max(_ELEMENTS * length // logits.shape.numel(), 1)):
        actual, visible = _logits(logits, queries, scores), rule.mask_spec.mask(queries, keys)
        rest = _from_own_key(actual - rule.scale * scores.double(), queries) - rule.bias(queries, keys)
        if not rule.scale > 0 or not (rest.abs() <= _tolerance(actual, visible))[:, visible].all():
            raise UnsupportedModelError("does more to its scores than to scale them, mask them and add ALiBi")
        if not (rest[:, ~visible] < _HIDDEN).all():
            raise UnsupportedModelError("has a mask that is neither causal, full nor a window")
