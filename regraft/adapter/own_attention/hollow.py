"""A forward pass whose activations have shapes and no values, so that a text of any length costs next to nothing.

Whatever does not depend on the tokens, as a mask or ALiBi, is computed as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regraft.adapter.own_attention.pairs import Pairs
from regraft.errors import UnsupportedModelError
from regraft.kernels.operations import Operation
from regraft.replay.tracer import READS_SHAPE
from regraft.torch_compat import tree_leaves, tree_map_only


def hollow_kernel(operation: Operation, execute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """A backend's `recorder`."""
    shape = len(inputs[0]), *operation.output_shape(*inputs)
    return torch.empty(shape, dtype=operation.output_dtype(*inputs), device="meta")


def _hollowed(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Hollow(TorchFunctionMode):
    """Lets tensors on the meta device pass for tensors on `device`. What is computed from one has no values either."""

    def __init__(self, device: torch.device, most_calls: int) -> None:
        super().__init__()
        self._device, self._calls_left = device, most_calls

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, self._calls_left = kwargs or {}, self._calls_left - 1
        if self._calls_left < 0:
            raise UnsupportedModelError("its code loops over the tokens")
        if Pairs in types or not any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if func == Tensor.device.__get__:
            return self._device
        if func.__name__ in READS_SHAPE:
            return func(*args, **kwargs | {"device": self._device})
        args, kwargs = tree_map_only(Tensor, _hollowed, (args, kwargs))
        if func is Tensor.to:
            args, kwargs = tree_map_only((torch.device, str), lambda _: torch.device("meta"), (args, kwargs))
        return func(*args, **kwargs)
