"""Decides the format of each weight of a model, and packs it."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.adapter.check.comparison import EXACT, INTEGERS, ROUNDED
from regraft.adapter.checkpoint.stored import Scratch, as_dtype, is_unread, parts_of
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Lookup, Weight
from regraft.kernels.quantized import GROUP_UNIT, Format, QuantizedWeight, float8_by_column
from regraft.kernels.quantized import ROUNDED as INTEGER_FORMATS
from regraft.parallel_linear import PackedTensor

MEAN_BITS = 5  # for a weight under int4, with its share of the scales
_FEWEST_COLUMNS = 16  # a narrower or shallower weight would grow, from padding
_EXPERT_COUNT = re.compile(r"(moe_)?(n|num)_\w*experts")


def quantized_in(tensor: Any) -> QuantizedWeight | None:
    """The weight that a parameter stands for, if it is quantised."""
    weight = tensor.weight if isinstance(tensor, PackedTensor) else None
    return weight if isinstance(weight, QuantizedWeight) else None


def count_quantized(model: nn.Module) -> collections.Counter[str]:
    weights = set(filter(None, map(quantized_in, model.parameters())))
    return collections.Counter(f"{weight.format.name} weights" for weight in weights)


def require_quantized(model: nn.Module, left: dict[str, str] | None) -> None:
    """`left` says why modules were not rewritten, and is None if the model as a whole was not."""
    if not count_quantized(model):
        reasons = "; ".join(f"{name}: {reason}" for name, reason in (left or {}).items())
        cause = "they are offloaded or on several devices" if left is None else reasons or "they are too small"
        raise UnsupportedModelError(
            f"None of the weights of {type(model).__name__} can be quantised ({cause}). Leave quantization out."
        )


def _routers(model: Any) -> set[int]:
    """The ids of the modules that may choose experts. Their errors would change the choice, and they are small."""
    counts, found = set[int](), set[int]()
    for module in model.modules():
        for owner in (module, getattr(module, "config", None)):
            fields = getattr(owner, "__dict__", {}).items()
            counts.update(size for name, size in fields if type(size) is int and _EXPERT_COUNT.fullmatch(name))
        if "Router" in type(module).__name__:
            found.update(map(id, module.modules()))
    return found | {id(module) for module in model.modules() if getattr(module, "out_features", None) in counts}


class Source(NamedTuple):
    """The floats that a weight was rounded from, which may still be in their file."""

    tensor: Tensor
    transposed: bool


def _allot_bits(model: Any, skipped: set[int], widths: Sequence[int]) -> dict[tuple[int, str], int]:
    """The matrices that get more than 4 bits under int4, within `MEAN_BITS`, by their module's id and their own name.

    An error does about as much harm in a small matrix as in a large one, and each bit takes away three quarters of it.
    So bits go where they take away most for their bytes, and among equals to the model's ends first. Neighbours of one
    depth go together, as they may share a product.
    """
    units: dict[tuple, dict[tuple[int, str], int]] = collections.defaultdict(dict)
    for path, module in model.named_modules():
        for name, matrix in module.named_parameters(recurse=False) if id(module) not in skipped else ():
            depth = getattr(module, "in_features", None)
            if depth or (matrix.ndim > 1 and matrix.shape[-2] >= _FEWEST_COLUMNS):
                units[(path.rpartition(".")[0], depth) if depth else (path, name)][id(module), name] = matrix.numel()
    parts, sizes = list(units.values()), [sum(unit.values()) for unit in units.values()]
    steps = [
        (size * (more - bits) / (4.0**-bits - 4.0**-more), min(at, len(sizes) - 1 - at), at, bits, more)
        for at, size in enumerate(sizes)
        for bits, more in itertools.pairwise(widths)
    ]
    spare, allotted = (MEAN_BITS - 4.25) * sum(sizes), dict[tuple[int, str], int]()
    for _, _, at, bits, more in sorted(steps):
        if (spare := spare - sizes[at] * (more - bits)) >= 0:
            allotted |= dict.fromkeys(parts[at], more)
    return allotted


class Packer:
    """Packs a model's weights for a backend, as floats or as `quantization` says. Stored codes stay codes."""

    def __init__(self, model: Any, backend: Backend, quantization: str | None) -> None:
        self._backend, self._quantization = backend, quantization
        self.scratch = Scratch()
        self._head = id(model.get_output_embeddings()) if quantization else 0
        self._exempt = _routers(model) if quantization else set()
        self._exempt.update(id(each) for each in model.modules() if isinstance(each, nn.Embedding))
        # Latent attention multiplies by this matrix's parts, and by their transposes, in floating point.
        self._exempt.update(id(each.kv_b_proj) for each in model.modules() if hasattr(each, "kv_b_proj"))
        self._bits = (
            _allot_bits(model, {self._head, *self._exempt}, backend.code_widths) if quantization == "int4" else {}
        )
        self.sources: dict[Weight, Source] = {}  # for calibration

    def pack(self, module: nn.Module, name: str, transposed: bool) -> Weight:
        """One of a module's parameters. `transposed` says that it is [..., depth, columns]."""
        parameter: Tensor = getattr(module, name)
        if stored := quantized_in(parameter):
            return self._backend.pack_codes(stored.as_codes())
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        like = like.mT if transposed else like
        format = self._format_for(module, name, *like.shape[-2:])
        if is_unread(parameter) and not format:
            return self._backend.pack_pieces(like, self.scratch.pieces(parameter, transposed))
        source = Source(as_dtype(parameter, parameter.dtype), transposed)
        parameter = self.scratch.read(parameter)
        matrices = parameter.mT if transposed else parameter
        weight = self._backend.quantize(matrices, format) if format else self._backend.pack(matrices)
        if format and self._quantization == "int4":
            self.sources[weight] = source
        return weight

    def _format_for(self, module: nn.Module, name: str, columns: int, depth: int) -> Format | None:
        if not self._quantization or id(module) in self._exempt or columns < _FEWEST_COLUMNS or depth < GROUP_UNIT:
            return None
        # The head's errors reach the logits directly, and those of a tied embedding every layer.
        if self._quantization == "int8" or id(module) == self._head:
            return INTEGER_FORMATS[8]
        if self._quantization == "fp8":
            return float8_by_column(depth)
        return INTEGER_FORMATS[self._bits.get((id(module), name), 4)]


def rows_held(weight: Weight, backend: Backend, parameter: Tensor, transposed: bool, rows: Tensor) -> Tensor:
    """float32 [rows, depth]: what a packed matrix should multiply by."""
    if isinstance(weight, QuantizedWeight):
        return backend.run(Lookup(weight), rows.to(backend.device))
    if is_unread(parameter) and not transposed:
        return parts_of(parameter, 0, (range(row, row + 1) for row in rows.tolist())).float()
    return (parameter.T if transposed else parameter)[rows].float()


def matrices_held(weight: Weight, parameter: Tensor, transposed: bool, count: int) -> Tensor:
    """The same for the first `count` experts, in the parameter's shape."""
    if not isinstance(weight, QuantizedWeight):
        return parts_of(parameter, 0, [range(count)]).float()
    matrices = weight.first(count).dequantized()
    return matrices.mT if transposed else matrices


def tolerance_for(weight: Weight, backend: Backend) -> float:
    """Of products with this weight, against the same in float32."""
    if isinstance(weight, QuantizedWeight):
        return INTEGERS if backend.rounds_for_codes else EXACT
    return ROUNDED if backend.rounds_inputs(weight.dtype) else EXACT
