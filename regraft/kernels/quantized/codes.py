"""Quantised weights, and the layout in which they are read, sliced and joined."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.operations import Operation, Weight
from regraft.kernels.quantized.bits import pack_bits, unpack_bits
from regraft.kernels.quantized.format import GROUP_UNIT, Format, table_on

_CHUNK = 1 << 20  # weights that are converted at a time on a CPU. A GPU needs more to be busy.


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedWeight(Weight):
    """A weight that is held as codes. Rows are read out of it, and it is unpacked, in float32."""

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

    Each tensor is contiguous, and [groups, columns, ...] as `Format.parts` says. bits.py describes `data`.
    """

    scales: Tensor
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None

    @classmethod
    def build(
        cls,
        format: Format,
        shape: Sequence[int],
        read: Callable[[slice], dict[str, Tensor]],
        device: torch.device,
        order: Tensor | None = None,
    ) -> "Codes":
        """Of [columns, depth] or [groups, columns, depth], from a few rows at a time, counted through all groups.

        `read` gives each of the format's parts as [rows, ...], with no padding, and `data` with a byte for each code.
        """
        groups, columns, depth = (1, *shape)[-3:]
        parts: dict[str, Any] = {
            name: torch.zeros(groups, columns, width * dtype.itemsize, dtype=torch.uint8, device=device).view(dtype)
            for name, (dtype, width) in format.parts(depth).items()
        }
        height, padding = max(_CHUNK * (1 if device.type == "cpu" else 32) // depth, 1), format.padded(depth) - depth
        for first in range(0, groups * columns, height):
            rows = slice(first, min(first + height, groups * columns))
            values = read(rows)
            codes = functional.pad(values["data"], (0, padding)) if padding else values["data"]
            values["data"] = pack_bits(codes, format.bits)
            for name, part in parts.items():
                part.flatten(0, 1)[rows, : values[name].shape[1]] = values[name]
        return cls(parts.pop("data"), groups, columns, depth, format=format, order=order, **parts)

    @classmethod
    def of(
        cls, codes: Tensor, bits: int, group_size: int, scales: Tensor, zeros: Tensor | None, order: Tensor | None
    ) -> "Codes":
        """From signed integers, int8 [groups, columns, depth]."""
        format = Format(bits, group_size, scales.dtype, zeros is not None)
        given = {"data": codes.view(torch.uint8), "scales": scales, "zeros": zeros}
        flat = {name: part.flatten(0, 1) for name, part in given.items() if part is not None}

        def read(rows: slice) -> dict[str, Tensor]:
            return {name: part[rows] for name, part in flat.items()} | {"data": flat["data"][rows] + -format.lowest}

        return cls.build(format, codes.shape, read, codes.device, order)

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.format.parts(self.depth)}

    def as_codes(self) -> "Codes":
        return self

    def rows(self, group: int, columns: Tensor | None = None) -> Tensor:
        format, place = self.format, group if columns is None else (group, columns)
        parts = {name: part.view(torch.uint8)[place].view(part.dtype) for name, part in self.parts.items()}
        codes = unpack_bits(parts.pop("data"), format.bits)
        if format.table:
            values = table_on(format.table, codes.device)[codes.int()]
        else:
            values = codes.view(format.float8).float() if format.float8 else codes.float().add_(format.lowest)
        if format.scale_dtype == torch.uint8:
            parts |= {"scales": parts["scales"] & 15, "offsets": parts["scales"] >> 4}

        def of_groups(name: str) -> Tensor:
            own = parts[name].float()
            if (upper := parts.get(f"super_{name}")) is not None:
                upper = upper.float().repeat_interleave(format.super_size // format.group_size, 1)
                own = own / upper if format.super_divides else own * upper
            return own[..., None]

        values = values.unflatten(1, (-1, format.group_size))
        if format.has_zeros:
            values -= of_groups("zeros")
        values *= of_groups("scales")
        if format.has_offsets:
            values += of_groups("offsets")
        values = values.flatten(1)[:, : self.depth]
        if self.order is None:
            return values
        return torch.empty_like(values).index_copy_(1, self.order[group].long(), values)

    def format_of_inputs(self, runs: Sequence[range]) -> Format:
        """The format in which those runs of the depth can be kept. A `ValueError` says why there is none."""
        if self.order is not None:
            raise ValueError("is quantised in activation order")
        old, depth = self.format, sum(map(len, runs))
        ends = [*(run.start for run in runs), *(run.stop for run in runs[:-1])]

        def size_after(size: int, least: int) -> int:
            if size >= self.depth:
                return depth + -depth % GROUP_UNIT
            smaller = math.gcd(size, *ends)
            if smaller % least:
                raise ValueError(f"would not be cut at multiples of {least}")
            return smaller

        size = size_after(old.group_size, min(old.group_size, GROUP_UNIT))
        upper = old.super_size and size_after(old.super_size, GROUP_UNIT)
        return dataclasses.replace(old, group_size=size, super_size=upper)

    def take_inputs(self, runs: Sequence[range]) -> "Codes":
        """Those runs of the depth, one after another."""
        old, format = self.format, self.format_of_inputs(runs)
        inputs = torch.cat([torch.arange(run.start, run.stop, device=self.data.device) for run in runs])
        of_groups = inputs[:: format.group_size] // old.group_size
        of_supers = inputs[:: format.super_size] // old.super_size if old.super_size else None

        def read(rows: slice) -> dict[str, Tensor]:
            parts = {name: part.flatten(0, 1)[rows] for name, part in self.parts.items()}
            codes = unpack_bits(parts.pop("data"), old.bits)[:, inputs]
            taken = {name: part[:, of_supers if "super" in name else of_groups] for name, part in parts.items()}
            return taken | {"data": codes}

        return Codes.build(format, (self.groups, self.columns, len(inputs)), read, self.data.device)


def gather_rows(sources: Sequence[Codes], rows: Tensor) -> Codes:
    """Selects, reorders, joins and stacks. `rows` is [groups, columns], and counts through all sources' matrices.

    A `ValueError` says how the sources differ, if they cannot be in one weight.
    """
    if len({(each.depth, dataclasses.replace(each.format, has_zeros=False)) for each in sources}) > 1:
        raise ValueError("in different formats")
    format = dataclasses.replace(sources[0].format, has_zeros=any(each.format.has_zeros for each in sources))
    depth, device = sources[0].depth, sources[0].data.device
    rows, sizes = rows.to(device), [each.groups * each.columns for each in sources]
    if len(sources) == 1 and torch.equal(rows, torch.arange(sizes[0], device=device).view(sources[0].groups, -1)):
        return sources[0]

    def gathered(name: str) -> Tensor:
        tensors = [each.parts.get(name) for each in sources]
        filled = [torch.zeros_like(s.scales) if t is None else t for s, t in zip(sources, tensors, strict=True)]
        flat = [tensor.view(torch.uint8).flatten(0, 1) for tensor in filled]
        return torch.embedding(torch.cat(flat) if len(flat) > 1 else flat[0], rows).view(filled[0].dtype)

    order = None
    if any(each.order is not None for each in sources):
        plain = torch.arange(depth, dtype=torch.int32, device=device)
        orders = torch.cat([plain.expand(each.groups, -1) if each.order is None else each.order for each in sources])
        orders, which = orders.unique(dim=0, return_inverse=True)
        heights = torch.tensor([each.columns for each in sources for _ in range(each.groups)], device=device)
        which = which.repeat_interleave(heights)[rows]
        if (which != which[:, :1]).any():
            raise ValueError("in different activation orders")
        order = orders[which[:, 0]]
    parts: dict[str, Any] = {name: gathered(name) for name in format.parts(depth)}
    return Codes(parts.pop("data"), len(rows), rows.shape[1], depth, format=format, order=order, **parts)


def has_quantized_weight(operation: Operation) -> bool:
    return isinstance(getattr(operation, "weight", None), QuantizedWeight)
