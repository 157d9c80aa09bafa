"""Quantised weights in the layout of the native kernels, which quantized_format.h describes."""

import dataclasses
import functools
import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.memory import Slabs
from regraft.kernels.quantized import Codes, Format, QuantizedWeight

PANEL = 16  # columns of a packed weight, and slots of a page, that are stored together
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# As the C++ `Number`, and the places in the C++ `Format`.
_NUMBERS = [*DTYPE_CODES, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.int8, torch.uint8]
_PARTS = "scales", "zeros", "offsets", "super_scales", "super_offsets", "data"
_LINE = 64  # bytes


@functools.cache
def _places(format: Format, depth: int) -> tuple[dict[str, slice], int]:
    """The bytes of each part in a panel, and the panel's size."""
    places, end = {}, 0
    for name, (dtype, width) in format.parts(depth).items():
        start = end + -end % (_LINE if name == "data" else PANEL)
        end = start + PANEL * width * dtype.itemsize
        places[name] = slice(start, end)
    return places, end


@functools.cache
def _format_words(format: Format, depth: int) -> tuple[int, ...]:
    places, size = _places(format, depth)
    groups = format.padded(depth) // format.group_size
    table = format.table or (1.0,) * 16
    largest = max(map(abs, table))
    exact = (unit for unit in (1, 2) if largest * unit < 128 and all(value * unit % 1 == 0 for value in table))
    unit = next(exact, None) or 32767 / largest
    integers = [round(value * unit) for value in table]
    tables = struct.pack("16f16hd", *table, *integers, 1 / unit)
    numbers = [_NUMBERS.index(dtype) for dtype in (format.float8 or torch.int8, format.scale_dtype, format.super_dtype)]
    return (
        *(format.bits, format.group_size, groups, format.super_size // format.group_size or groups, *numbers),
        *(format.has_offsets, format.super_divides, format.coarse_inputs),
        *(places[name].start if name in places else -1 for name in _PARTS),
        size,
        max(map(abs, integers)) if format.table else 0,
        *struct.unpack("13q", tables),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class CodePanels(QuantizedWeight):
    """`data` is uint8 [groups, panels, bytes]."""

    gate: tuple[int, int, int] = (0, 0, 0)  # the C++ `Gate`

    @classmethod
    def empty(
        cls, slabs: Slabs, groups: int, columns: int, depth: int, format: Format, order: Tensor | None = None
    ) -> "CodePanels":
        shape = torch.Size([groups, -(-columns // PANEL), _places(format, depth)[1]])
        return cls(
            slabs.empty(shape.numel(), torch.uint8).view(shape), groups, columns, depth, format=format, order=order
        )

    @classmethod
    def of(cls, codes: Codes, slabs: Slabs) -> "CodePanels":
        self = cls.empty(slabs, codes.groups, codes.columns, codes.depth, codes.format, codes.order)
        whole, rest = divmod(codes.columns, PANEL)
        for name, target in self._parts().items():
            source = codes.parts[name].view(target.dtype)
            target[:, :whole] = source[:, : whole * PANEL].unflatten(1, (whole, PANEL))
            target[:, whole:, :rest] = source[:, None, whole * PANEL :]
        return self

    def gated(self, op: ops.Gated) -> "CodePanels":
        """This weight is that of `op.up`. A product with the result is all of `op`."""
        gate, up = op.gate.weight.data[:, op.gate_first // PANEL :], self.data[:, op.up_first // PANEL :]
        words = ops.GATE_ACTIVATIONS.index(op.activation), gate.data_ptr() - up.data_ptr(), self.columns
        return dataclasses.replace(self, data=up, columns=op.columns, gate=words)

    def format_words(self) -> list[int]:
        """The fields of the C++ `Format`."""
        return [*_format_words(self.format, self.depth), 0 if self.order is None else self.order.data_ptr(), *self.gate]

    def as_codes(self) -> Codes:
        dtypes, sizes = self.format.parts(self.depth), (self.groups, self.columns, self.depth)
        parts: dict[str, Any] = {
            name: part.flatten(1, 2)[:, : self.columns]
            .clone(memory_format=torch.contiguous_format)
            .view(dtypes[name][0])
            for name, part in self._parts().items()
        }
        return Codes(parts.pop("data"), *sizes, format=self.format, order=self.order, **parts)

    def _parts(self) -> dict[str, Tensor]:
        """Views of each part as integers, [groups, panels, 16, ...]."""
        views, dtypes = {}, self.format.parts(self.depth)
        for name, place in _places(self.format, self.depth)[0].items():
            size = (2 if self.format.float8 else 4) if name == "data" else dtypes[name][0].itemsize
            part = self.data[..., place].view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[size])
            views[name] = part.unflatten(2, (-1, PANEL)).mT
        return views
