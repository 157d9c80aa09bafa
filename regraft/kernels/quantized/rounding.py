"""Rounds floats to codes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Weight
from regraft.kernels.quantized.codes import Codes
from regraft.kernels.quantized.format import Format

# How far past the last code a group's extreme value may be put: the most useful on bell-shaped values.
_STRETCHES = (1, 0.88, 0.92, 0.96, 1.04, 1.08, 1.13, 1.2)
_DAMPING = 0.01


class Feedback(NamedTuple):
    """How the weights of each block of inputs make up for each other's rounding errors, as in GPTQ and LDLQ.

    They are rounded in `order`, and each first gets its `shares` of the errors of those before it. All tensors are
    contiguous and start with [1 or groups, blocks]. The last block may reach past the last input.
    """

    order: Tensor  # int32 [..., block]
    shares: Tensor  # float32 [..., block, block], by turn: a row for the weight that gets them
    importance: Tensor  # float32 [..., block], by input: what an error costs once the later weights have made up for it

    @classmethod
    def of(cls, moments: Tensor, samples: Tensor) -> "Feedback":
        """From the sums of the inputs' products [groups, blocks, block, block], each group's over so many samples."""
        size = moments.shape[-1]
        squares = moments.diagonal(dim1=-2, dim2=-1)
        # Few samples show correlations that are not there.
        doubt = (size / samples.clamp(min=1).float() / 2)[:, None, None]
        damping = doubt * squares + (_DAMPING + doubt / 4) * squares.median(-1, keepdim=True).values + 1e-20
        damping += 1e-5 * squares.amax(-1, keepdim=True)
        rising = squares.argsort(dim=-1, stable=True)
        damped = (moments + damping.diag_embed()).gather(-1, rising[..., None, :].expand_as(moments))
        root, failed = torch.linalg.cholesky_ex(damped.gather(-2, rising[..., None].expand_as(moments)))
        is_sound = (failed == 0) & root.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)
        root = root.where(is_sound[..., None, None], torch.eye(size, dtype=root.dtype, device=root.device))
        pivots = root.diagonal(dim1=-2, dim2=-1)
        importance = torch.empty_like(squares).scatter_(-1, rising, (pivots / pivots.amax(-1, keepdim=True)) ** 2)
        shares = (root / pivots[..., None, :]).mT.flip(-1, -2)
        return cls(rising.flip(-1).int().contiguous(), shares.contiguous(), importance.contiguous())


def quantize(matrices: Tensor, format: Format, feedback: Feedback | None = None) -> Codes:
    """[columns, depth] or [groups, columns, depth], with any strides, to one of `ROUNDED` or to FP8."""
    source = Weight.plain(matrices).data
    (_, columns, depth), size = source.shape, format.group_size
    block = size if feedback is None else feedback.order.shape[-1]

    def read(rows: slice) -> dict[str, Tensor]:
        pieces = []
        for group in range(rows.start // columns, -(-rows.stop // columns)):
            values = source[group, max(rows.start - group * columns, 0) : rows.stop - group * columns].float()
            if format.float8:
                pieces.append(_to_float8(values, format.float8))
                continue
            own = feedback and Feedback(*(part[group % len(part)] for part in feedback))
            pieces.append(_round(functional.pad(values, (0, -depth % block)), format, own))
        codes, scales = map(torch.cat, zip(*pieces, strict=True))
        data = codes if format.float8 else (codes[:, :depth] - format.lowest).to(torch.uint8)
        return {"data": data, "scales": scales[:, : -(-depth // size)]}

    return Codes.build(format, source.shape, read, source.device)


def _to_float8(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    most = torch.finfo(dtype).max
    scales = values.abs().amax(1, keepdim=True) / most
    return (values * _reciprocal_or_zero(scales)).clamp(-most, most).to(dtype).view(torch.uint8), scales


def _round(values: Tensor, format: Format, feedback: Feedback | None) -> tuple[Tensor, Tensor]:
    """values [columns, whole blocks] -> their codes, and the scales [columns, groups]"""
    grouped = values.unflatten(1, (-1, format.group_size))
    scales = _fit(grouped, format.bits, feedback.importance.view(-1, format.group_size) if feedback else 1.0)
    if feedback is None:
        return _nearest_code(grouped * _reciprocal_or_zero(scales), format.bits).flatten(1), scales[..., 0]
    blocks, block = feedback.order.shape
    order = (feedback.order + block * torch.arange(blocks, device=values.device)[:, None]).flatten()
    # [blocks, block, columns], by turn
    wanted, steps = (x.flatten(1).T[order].view(blocks, block, -1) for x in (grouped, scales.expand_as(grouped)))
    codes, errors, inverses = torch.empty_like(wanted), torch.zeros_like(wanted), _reciprocal_or_zero(steps)
    for turn in range(block):
        own = slice(turn, turn + 1)
        value = wanted[:, own].baddbmm(feedback.shares[:, own, :turn], errors[:, :turn])
        codes[:, own] = code = _nearest_code(value * inverses[:, own], format.bits)
        errors[:, own] = wanted[:, own] - code * steps[:, own]
    return codes.flatten(0, 1)[order.argsort()].T, scales[..., 0]


def _nearest_code(steps: Tensor, bits: int) -> Tensor:
    return steps.clamp(-(1 << bits - 1), (1 << bits - 1) - 1).round_()


def _reciprocal_or_zero(x: Tensor) -> Tensor:
    return x.reciprocal().where(x.abs() > 2.0**-100, 0)


def _fit(values: Tensor, bits: int, importance: Tensor | float) -> Tensor:
    """The scale's sign puts the extreme value among the negative codes, of which there is one more.

    Each stretch gives a set of codes, and least squares its best scale. The set that explains most wins.
    """
    plain = values.gather(-1, values.abs().argmax(-1, keepdim=True)) / -(1 << bits - 1)
    steps, best, best_gain = values * _reciprocal_or_zero(plain), torch.ones_like(plain), torch.zeros_like(plain)
    for stretch in _STRETCHES if bits < 8 else ():
        codes = _nearest_code(steps * stretch, bits)
        along, squares = ((codes * importance * each).sum(-1, keepdim=True) for each in (steps, codes))
        better = (gain := along * along / squares) > best_gain
        best, best_gain = (along / squares).where(better, best), gain.where(better, best_gain)
    return (best * plain).bfloat16().float()
