"""Weights as integer codes: `weight = scale * (code - zero)`, with a scale for each run of `group_size` inputs."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Operation, Weight

GROUP_UNIT = 32  # every group size is a multiple of this
# The steps into which a 4-bit group's range may be cut, and their shifts: the most useful on bell-shaped values.
_GRIDS = ((15, 0), (15.67, 0), (15.33, 0.2), (15.33, -0.2), (15.33, 0.4), (15.33, -0.4), (14.33, 0.4), (14.33, -0.4))
_CHUNK = 1 << 22  # weights that are quantised at a time


@dataclass(frozen=True)
class Format:
    bits: int  # 4 or 8
    group_size: int
    scale_dtype: torch.dtype = torch.bfloat16  # and that of the zeros
    has_zeros: bool = False

    def runs(self, depth: int) -> int:
        """The scales of one column."""
        return -(-depth // self.group_size)


FORMATS = {"int8": Format(8, 64), "int4": Format(4, 32, has_zeros=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedWeight(Weight):
    """A weight that is held as integer codes. Rows are read out of it, and it is unpacked, in float32."""

    format: Format
    order: Tensor | None = None  # int32 [groups, depth]: the input that each code multiplies
    packed: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def kind(self) -> tuple:
        return self.format, id(self.order)

    def first(self, count: int) -> "QuantizedWeight":
        """The first `count` matrices. Every tensor of every layout has them on its first axis."""
        tensors = {name: value[:count] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, groups=count, **tensors)  # type: ignore[arg-type]

    def as_codes(self) -> "Codes":
        raise NotImplementedError

    def dequantized(self) -> Tensor:
        """[groups, columns, depth]"""
        codes = self.as_codes()
        return torch.stack([codes.rows(group) for group in range(self.groups)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Codes(QuantizedWeight):
    """The layout that checkpoints are read into, and that the PyTorch and Triton kernels take.

    `data` is uint8 [groups, columns, bytes], padded to whole runs. A byte is one signed 8-bit code, or two 4-bit codes
    plus 8, the first in its low half.
    """

    scales: Tensor  # [groups, columns, runs]
    zeros: Tensor | None = None  # likewise

    @classmethod
    def of(
        cls, codes: Tensor, bits: int, group_size: int, scales: Tensor, zeros: Tensor | None, order: Tensor | None
    ) -> "Codes":
        """From int8 [groups, columns, depth]."""
        format = Format(bits, group_size, scales.dtype, zeros is not None)
        data = _to_bytes(functional.pad(codes, (0, -codes.shape[2] % group_size)), bits)
        zeros = None if zeros is None else zeros.to(scales.dtype).contiguous()
        groups, columns, depth = codes.shape
        return cls(data, groups, columns, depth, format=format, order=order, scales=scales.contiguous(), zeros=zeros)

    def as_codes(self) -> "Codes":
        return self

    def rows(self, group: int, columns: Tensor | None = None) -> Tensor:
        place = group if columns is None else (group, columns)
        data = self.data[place]
        codes = data.view(torch.int8) if self.format.bits == 8 else split_bytes(data).view(torch.int8) - 8
        values = codes.unflatten(1, (-1, self.format.group_size)).float()
        if self.zeros is not None:
            values -= self.zeros[place][..., None]
        values = values.mul_(self.scales[place][..., None]).flatten(1)[:, : self.depth]
        if self.order is None:
            return values
        return torch.empty_like(values).index_copy_(1, self.order[group].long(), values)


def has_quantized_weight(operation: Operation) -> bool:
    return isinstance(getattr(operation, "weight", None), QuantizedWeight)


def split_bytes(data: Tensor) -> Tensor:
    """uint8 [..., n] -> [..., 2n], with each byte's low half first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _to_bytes(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.contiguous().view(torch.uint8)
    halves = (codes + 8).view(torch.uint8)
    return (halves[..., 0::2] | halves[..., 1::2] << 4).contiguous()


def quantize(matrices: Tensor, format: Format) -> Codes:
    """[columns, depth] or [groups, columns, depth], with any strides, to one of `FORMATS`."""
    source = Weight.plain(matrices).data
    groups, columns, depth = source.shape
    runs, size, height = format.runs(depth), format.group_size, max(_CHUNK // depth, 1)
    data = source.new_empty(groups, columns, runs * size * format.bits // 8, dtype=torch.uint8)
    scales = source.new_empty(groups, columns, runs, dtype=format.scale_dtype)
    zeros = torch.empty_like(scales) if format.has_zeros else None
    for group in range(groups):
        for first in range(0, columns, height):
            part = group, slice(first, first + height)
            values = functional.pad(source[part].float(), (0, -depth % size)).reshape(-1, runs, size)
            scale, zero = (_fit_4_bits if format.bits == 4 else _fit_8_bits)(values)
            codes = _nearest_code(values * _reciprocal_or_zero(scale) + zero, format.bits)
            data[part], scales[part] = _to_bytes(codes.to(torch.int8).flatten(1), format.bits), scale[..., 0]
            if zeros is not None:
                zeros[part] = zero[..., 0]
    return Codes(data, groups, columns, depth, format=format, scales=scales, zeros=zeros)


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
