"""Quantised weights: their formats, the layout that they are read into, and rounding floats to them."""

from regraft.kernels.quantized.bits import split_bytes
from regraft.kernels.quantized.codes import Codes, QuantizedWeight, gather_rows, has_quantized_weight
from regraft.kernels.quantized.format import FORMATS, GROUP_UNIT, Format
from regraft.kernels.quantized.rounding import quantize

__all__ = [
    "FORMATS",
    "GROUP_UNIT",
    "Codes",
    "Format",
    "QuantizedWeight",
    "gather_rows",
    "has_quantized_weight",
    "quantize",
    "split_bytes",
]
