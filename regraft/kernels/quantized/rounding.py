"""Rounds floats to integer codes."""

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Weight
from regraft.kernels.quantized.codes import Codes
from regraft.kernels.quantized.format import Format

# The steps into which a 4-bit group's range may be cut, and their shifts: the most useful on bell-shaped values.
_GRIDS = ((15, 0), (15.67, 0), (15.33, 0.2), (15.33, -0.2), (15.33, 0.4), (15.33, -0.4), (14.33, 0.4), (14.33, -0.4))


def quantize(matrices: Tensor, format: Format) -> Codes:
    """[columns, depth] or [groups, columns, depth], with any strides, to one of `FORMATS`."""
    source = Weight.plain(matrices).data
    _, columns, depth = source.shape

    def read(rows: slice) -> dict[str, Tensor]:
        index = torch.arange(rows.start, rows.stop, device=source.device)
        values = functional.pad(source[index // columns, index % columns].float(), (0, -depth % format.group_size))
        values = values.reshape(len(index), -1, format.group_size)
        scale, zero = (_fit_4_bits if format.bits == 4 else _fit_8_bits)(values)
        codes = _nearest_code(values * _reciprocal_or_zero(scale) + zero, format.bits) - format.lowest
        return {"data": codes.to(torch.uint8).flatten(1)[:, :depth], "scales": scale[..., 0], "zeros": zero[..., 0]}

    return Codes.build(format, source.shape, read, source.device)


def _nearest_code(steps: Tensor, bits: int) -> Tensor:
    return steps.clamp(-(1 << bits - 1), (1 << bits - 1) - 1).round_()


def _reciprocal_or_zero(x: Tensor) -> Tensor:
    return x.reciprocal().where(x.abs() > 2.0**-100, 0)


def _fit_8_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """The scale's sign puts the extreme value among the negative codes, of which there is one more."""
    extreme = values.gather(-1, values.abs().argmax(-1, keepdim=True))
    return (extreme / -128).bfloat16().float(), torch.zeros_like(extreme)


def _fit_4_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each grid gives a set of codes, and least squares its best scale and zero. The set that explains most wins."""
    low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
    mean, inverse = values.mean(-1, keepdim=True), _reciprocal_or_zero(high - low)
    unit, centre = (values - mean) * inverse, (mean - (low + high) / 2) * inverse
    best, best_gain, best_mean = torch.full_like(mean, 1 / 15), torch.zeros_like(mean), centre * 15 - 0.5
    for steps, shift in _GRIDS:
        codes = _nearest_code(unit * steps + (centre * steps + (shift - 0.5)), 4)
        along, mean_code = (codes * unit).sum(-1, keepdim=True), codes.mean(-1, keepdim=True)
        spread = (codes - mean_code).square().sum(-1, keepdim=True)
        slope = along / spread
        better = (spread > 0.5) & (slope * along > best_gain)
        best, best_gain = slope.where(better, best), (slope * along).where(better, best_gain)
        best_mean = mean_code.where(better, best_mean)
    scale = (best * (high - low)).bfloat16().float()
    return scale, (best_mean - mean * _reciprocal_or_zero(scale)).bfloat16().float()
