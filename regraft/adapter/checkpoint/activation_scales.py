"""What a quantised checkpoint says about activations: AWQ's divisors, W8A8's grids and the ranges of floats."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.adapter.checkpoint.keys import Keys
from regraft.adapter.checkpoint.schemes import unreadable
from regraft.adapter.checkpoint.stored import values_of
from regraft.adapter.checkpoint.tensor_files import Reader
from regraft.adapter.rewrite.twin import override
from regraft.errors import CheckpointError, UnsupportedModelError

_SIDES = ("input", "output")
_SETTINGS = ("input_grid", "output_grid", "input_limit")  # the attributes that a linear is given here
_CACHE_SCALES = re.compile(r"\.((q|k|v|kv|prob|[kv]_cache)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point))$")


class ScaledActivation(nn.Module):
    """An activation whose outputs are divided by what AWQ multiplied into the next linear's columns."""

    def __init__(self, activation: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act, self.scales = activation, nn.Parameter(torch.empty(width, dtype=dtype, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales


def add_scaled_activations(model: Any, keys: Keys, readers: dict[str, Reader]) -> None:
    """Gives the empty model a parameter for each activation whose scales are in the checkpoint."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in readers:
        if not key.endswith(".scales") or f"{key.removesuffix('scales')}qweight" in readers:
            continue
        path = keys.target(key)[0].removesuffix(".scales")
        for name in {path, f"{keys.prefix}.{path}", path.removeprefix(f"{keys.prefix}.")} & modules.keys():
            siblings = modules[name.rpartition(".")[0]].children()
            widths = [each.nx if isinstance(each, Conv1D) else getattr(each, "in_features", 0) for each in siblings]
            if any(widths) and not modules[name].state_dict() and not isinstance(modules[name], nn.Dropout):
                scaled = ScaledActivation(modules[name], next(filter(None, reversed(widths))), model.dtype)
                model.set_submodule(name, scaled)
                keys.add(f"{name}.scales", scaled.scales.shape)


def take_grids(checkpoint: str, linear: nn.Module, module: str, readers: dict[str, Reader], is_split: bool) -> None:
    """Makes a linear round its inputs or outputs, if `readers` has a scale for them under `module`."""
    for side in _SIDES:
        scale, zero = f"{module}.{side}_scale", f"{module}.{side}_zero_point"
        if scale not in readers:
            continue
        grid = [values_of(readers.pop(key)()) if key in readers else torch.zeros(1) for key in (scale, zero)]
        if any(each.numel() != 1 for each in grid):
            raise unreadable(checkpoint, f"with several values in {scale}")
        if not 0 < grid[0].item() < math.inf:
            raise CheckpointError(f"Tensor {scale} of {checkpoint!r} is {grid[0].item()}. Quantise the model again.")
        if is_split and side == "output":  # a rank may have only one term of the sum that is to be rounded
            raise UnsupportedModelError(f"{checkpoint!r} has {scale}, so it cannot be split. Use pipeline_parallel.")
        vars(linear)[f"{side}_grid"] = tuple(each.item() for each in grid)
    round_like(linear, linear)


def limit_inputs(checkpoint: str, linear: nn.Module, module: str, limit: float) -> None:
    """Makes a linear clip its inputs where FP8 or FP4 would. Inside that range they keep their precision."""
    if not 0 < limit < math.inf:
        raise CheckpointError(f"The inputs of {module} of {checkpoint!r} have the range {limit}. Quantise it again.")
    vars(linear)["input_limit"] = limit
    round_like(linear, linear)


def drop_cache_scales(keys: Keys, readers: dict[str, Reader]) -> None:
    for key in [key for key in readers if _CACHE_SCALES.search(key) and keys.target(key)[0] not in keys.shapes]:
        del readers[key]


def plain_type(module: nn.Module) -> type:
    """The module's class, less the rounding that it was given here."""
    return type(module).__mro__[1 if has_grids(module) else 0]


def has_grids(module: nn.Module) -> bool:
    return any(name in vars(module) for name in _SETTINGS)


def round_like(original: nn.Module, linear: nn.Module) -> None:
    """Makes `linear` round to the grids of `original`, if that has any."""
    if has_grids(original):
        vars(linear).update({name: vars(original).get(name) for name in _SETTINGS})
        override(linear, "forward", _with_rounding)


def _with_rounding(original: Callable) -> Callable:
    def forward(self: Any, input: Tensor) -> Tensor:
        if self.input_limit is not None:
            input = input.clamp(-self.input_limit, self.input_limit)
        return _rounded(original(self, _rounded(input, self.input_grid)), self.output_grid)

    return forward


def _rounded(x: Tensor, grid: tuple[float, float] | None) -> Tensor:
    if grid is None:
        return x
    scale, zero = grid
    return ((x / scale + zero).clamp(-128, 127).round() - zero) * scale
