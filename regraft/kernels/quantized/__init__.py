"""Quantised weights: their formats, the layout that they are read into, and rounding floats to them."""

from regraft.kernels.quantized.bits import split_bytes
from regraft.kernels.quantized.codes import Codes, QuantizedWeight, gather_rows, has_quantized_weight
from regraft.kernels.quantized.format import GROUP_UNIT, ROUNDED, Format, float8_by_column
from regraft.kernels.quantized.rounding import Feedback, quantize

__all__ = [
    "GROUP_UNIT",
    "ROUNDED",
    "Codes",
    "Feedback",
    "Format",
    "QuantizedWeight",
    "float8_by_column",
    "gather_rows",
    "has_quantized_weight",
    "quantize",
    "split_bytes",
]
