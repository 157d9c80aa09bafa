"""One description for all quantised formats: `weight = scale * (value(code) - zero) + offset`."""

import functools
from dataclasses import dataclass

import torch

GROUP_UNIT = 32  # codes are stored in blocks of so many. A group is half a block, or whole blocks.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Format:
    """A code's value is its entry in `table`, or the `float8` with its bits, or else an integer.

    Integers count from 0 if the format has offsets, and from -2 ** (bits - 1) if not. Each run of `group_size` inputs
    has a scale, and may have a zero or an offset. Each run of `super_size` may have a factor for its scales, and one
    for its offsets. All of it is computed in float32, with those factors applied first.
    """

    bits: int  # 2 to 6, or 8
    group_size: int
    scale_dtype: torch.dtype = torch.bfloat16  # and that of zeros and offsets. uint8 is a 4-bit scale below its offset.
    has_zeros: bool = False
    has_offsets: bool = False
    table: tuple[float, ...] = ()  # for 4 bits
    float8: torch.dtype | None = None
    super_size: int = 0  # a multiple of the block and of the group
    super_dtype: torch.dtype = torch.float16
    super_divides: bool = False
    coarse_inputs: bool = False  # whether inputs may be rounded to 8 bits for 8-bit codes too, and in blocks of 64
    title: str = ""

    def __post_init__(self) -> None:
        may_halve = self.table or self.bits in (2, 3, 6)
        if self.group_size % GROUP_UNIT and not (may_halve and 2 * self.group_size == GROUP_UNIT):
            raise ValueError(f"its scales are for {self.group_size} inputs, which is not a multiple of {GROUP_UNIT}")

    @property
    def name(self) -> str:
        return self.title or f"int{self.bits}"

    @property
    def lowest(self) -> int:
        """The value of the integer code 0."""
        return 0 if self.has_offsets else -(1 << self.bits - 1)

    def padded(self, depth: int) -> int:
        return depth + -depth % (self.super_size or max(self.group_size, GROUP_UNIT))

    def parts(self, depth: int) -> dict[str, tuple[torch.dtype, int]]:
        """The tensors of `Codes` that this format has, each with its dtype and its length for one column."""
        depth = self.padded(depth)
        group = self.scale_dtype, depth // self.group_size
        upper = self.super_dtype, self.super_size and depth // self.super_size
        parts = {
            "scales": group,
            "zeros": self.has_zeros and group,
            "offsets": self.has_offsets and self.scale_dtype != torch.uint8 and group,
            "super_scales": self.super_size and upper,
            "super_offsets": self.super_size and self.has_offsets and upper,
            "data": (torch.uint8, depth * self.bits // 8),
        }
        return {name: part for name, part in parts.items() if isinstance(part, tuple)}


@functools.cache
def table_on(table: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """It is kept, since a CUDA graph holds its address and cannot copy it from the host."""
    return torch.tensor(table, dtype=torch.float32, device=device)


# Those that floats can be rounded to, by their bits.
ROUNDED = {bits: Format(bits, 64, coarse_inputs=True) for bits in (4, 5, 6, 8)}


def float8_by_column(depth: int) -> Format:
    """FP8 with one scale for each column, as a GPU's tensor cores take it. Floats can be rounded to this too."""
    return Format(
        8, depth + -depth % GROUP_UNIT, torch.float32, float8=torch.float8_e4m3fn, coarse_inputs=True, title="fp8"
    )
