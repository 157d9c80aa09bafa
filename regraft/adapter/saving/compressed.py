"""Quantised matrices in the format of compressed-tensors, as far as transformers reads that."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.quantized.integers import COMPRESSED_BITS, pack_densely
from regraft.adapter.checkpoint.quantized.own import GROUP_PREFIX, is_own
from regraft.kernels.quantized import Codes, QuantizedWeight
from regraft.kernels.quantized.bits import unpack_bits


@dataclasses.dataclass(frozen=True)
class Group:
    """The settings that some matrices share."""

    bits: int
    size: int | None  # of the inputs that share a scale. None is all of them
    is_float: bool
    is_symmetric: bool
    is_own: bool

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Group | None":
        """None if the format has no such weight."""
        format, size = weight.format, weight.format.group_size
        is_exotic = format.table or format.has_offsets or format.super_size or weight.order is not None
        if is_exotic or format.scale_dtype.itemsize < 2 or format.float8 not in (None, torch.float8_e4m3fn):
            return None
        is_whole = size >= weight.depth and not (is_own(weight) and not format.float8)
        if format.bits not in COMPRESSED_BITS or (weight.depth % size and not is_whole):
            return None
        return cls(format.bits, None if is_whole else size, bool(format.float8), not format.has_zeros, is_own(weight))

    @property
    def format(self) -> str:
        return "float-quantized" if self.is_float else "pack-quantized"

    def settings(self, targets: list[str]) -> dict[str, Any]:
        codes = {"num_bits": self.bits, "type": "float" if self.is_float else "int", "symmetric": self.is_symmetric}
        weights = {**codes, "strategy": "group" if self.size else "channel", "group_size": self.size, "dynamic": False}
        return {"targets": targets, "weights": weights, "format": self.format}

    def tensors(self, key: str, codes: Codes, dtype: torch.dtype) -> dict[str, Tensor]:
        """Of one matrix, whose floats would be under `key` and in `dtype`."""
        data = unpack_bits(codes.data[0], codes.format.bits)[:, : codes.depth]
        # transformers unpacks experts in the dtype of their scales, whatever the model's.
        tensors = {"_scale": codes.scales[0].float() if self.is_own and dtype == torch.float32 else codes.scales[0]}
        if self.is_float:
            tensors[""] = data.contiguous().view(torch.float8_e4m3fn)
        else:
            tensors["_packed"] = pack_densely(data + ((1 << self.bits - 1) + codes.format.lowest), self.bits)
            tensors["_shape"] = torch.tensor(data.shape)
        if codes.zeros is not None:
            zeros = (codes.zeros[0].T + (1 << self.bits - 1)).to(torch.uint8)
            tensors["_zero_point"] = pack_densely(zeros, self.bits).T
        return {key + suffix: tensor for suffix, tensor in tensors.items()}


def shared_by(groups: list[Group | None]) -> Group | None:
    """transformers reads all experts with one group's settings, so theirs are widened to the widest."""
    known = [group for group in groups if group]
    if len(known) < len(groups) or len({dataclasses.replace(group, bits=0) for group in known}) != 1:
        return None
    widest = max(known, key=lambda group: group.bits)
    return widest if widest.is_symmetric and not (widest.is_float and widest.size) else None


def quantization_config(groups: Mapping[str, Group], experts: set[str], base_prefix: str) -> dict[str, Any]:
    """`groups` is by the names of the model's parameters, of which `experts` are stacks."""
    # Another class, such as AutoModel's or a multimodal model's text half, has the same modules under another prefix.
    prefixes = rf"(?:(?:{'|'.join(sorted({'language_model', 'model', base_prefix} - {''}))})\.)*"
    modules: dict[tuple[Group, bool], dict[str, None]] = collections.defaultdict(dict)
    for name, group in groups.items():
        modules[group, name in experts][re.escape(re.sub(f"^{prefixes}", "", name.rpartition(".")[0]))] = None

    def target(names: Iterable[str], are_experts: bool) -> str:
        pattern = f"{prefixes}(?:{'|'.join(names)})"
        # transformers knows the experts' group by a pattern with that word.
        return rf"re:(?=.*experts){pattern}\.\d+\." if are_experts else f"re:{pattern}$"

    formats = {group.format for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [],
        "config_groups": {
            f"{GROUP_PREFIX if group.is_own else 'group_'}{at}": group.settings([target(names, are_experts)])
            for at, ((group, are_experts), names) in enumerate(modules.items())
        },
    }
