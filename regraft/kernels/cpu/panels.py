"""Quantised weights in the layout of the native kernels, which quantized_tile.h describes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels.memory import Slabs
from regraft.kernels.quantized import Codes, Format, QuantizedWeight

PANEL = 16  # columns of a packed weight, and slots of a page, that are stored together
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass(frozen=True, eq=False, kw_only=True)
class CodePanels(QuantizedWeight):
    """`data` is int32 [groups, panels, runs, words]. A run's words are its scales, its zeros and then its codes."""

    @classmethod
    def empty(
        cls, slabs: Slabs, groups: int, columns: int, depth: int, format: Format, order: Tensor | None = None
    ) -> "CodePanels":
        header = format.scale_dtype.itemsize * (1 + format.has_zeros)
        words = PANEL * (header + format.group_size * format.bits // 8) // 4
        shape = torch.Size([groups, -(-columns // PANEL), format.runs(depth), words])
        return cls(
            slabs.empty(shape.numel(), torch.int32).view(shape), groups, columns, depth, format=format, order=order
        )

    @classmethod
    def of(cls, codes: Codes, slabs: Slabs) -> "CodePanels":
        self = cls.empty(slabs, codes.groups, codes.columns, codes.depth, codes.format, codes.order)
        parts = [codes.scales, *([] if codes.zeros is None else [codes.zeros]), codes.data.view(torch.int32)]
        for target, source in zip(self._parts(), parts, strict=True):
            whole = functional.pad(source, (0, 0, 0, -codes.columns % PANEL)) if codes.columns % PANEL else source
            target.copy_(whole.view(target.shape))
        return self

    def format_words(self) -> list[int]:
        """The fields of the C++ `Format`."""
        format, order = self.format, 0 if self.order is None else self.order.data_ptr()
        return [format.bits, format.group_size, DTYPE_CODES[format.scale_dtype], format.has_zeros, order]

    def as_codes(self) -> Codes:
        scales, *zeros, words = (part.flatten(1, 2).flatten(2)[:, : self.columns] for part in self._parts())
        data, sizes = words.contiguous().view(torch.uint8), (self.groups, self.columns, self.depth)
        return Codes(data, *sizes, format=self.format, order=self.order, scales=scales, zeros=next(iter(zeros), None))

    def _parts(self) -> list[Tensor]:
        """Views of the scales, any zeros, and the words of codes, each as [groups, panels, 16, runs, ...]."""
        line = PANEL * self.format.scale_dtype.itemsize // 4
        lines = [line] * (1 + self.format.has_zeros)
        *header, words = self.data.split([*lines, self.data.shape[3] - sum(lines)], 3)
        parts = [*(part.view(self.format.scale_dtype) for part in header), words.unflatten(3, (-1, PANEL))]
        return [part.movedim(-1, 2) for part in parts]
