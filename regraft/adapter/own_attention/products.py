"""Where Pairs come from: the products that may be attention's scores, and transformers' masks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from regraft.adapter.own_attention.pairs import Pairs, Product, broadcast

_MATMULS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)


class LazyProducts(TorchFunctionMode):
    """Puts off each batched product with a square result. One that a softmax and values follow goes to `attend`."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _MATMULS and not kwargs:
            return self._matmul(*args)
        if func in (torch.baddbmm, Tensor.baddbmm) and "out" not in kwargs:
            return self._baddbmm(*args, **kwargs)
        if func is torch.einsum and len(args) == 3 and (result := self._einsum(*args)) is not None:
            return result
        if (
            func is torch.zeros
            and kwargs.keys() == {"dtype", "device"}
            and (zeros := _lazy_zeros(args, **kwargs)) is not None
        ):
            return zeros
        if func is functional.scaled_dot_product_attention:
            return self._fused(*args, **kwargs)
        return func(*args, **kwargs)

    def _matmul(self, left: Any, right: Any) -> Any:
        are_batches = all(isinstance(each, Tensor) and each.ndim > 2 for each in (left, right))
        if not are_batches or left.shape[-2] != right.shape[-1]:
            return torch.matmul(left, right)
        shape = torch.Size((*broadcast(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))
        compute = functools.partial(torch.ops.aten.matmul.default, left, right)  # which this mode lets pass
        return Pairs(shape, left.dtype, left.device, compute, product=Product(left, right, self.attend))

    def _baddbmm(self, input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
        product = self._matmul(batch1, batch2) * alpha
        return torch.add(product, input, alpha=beta) if beta else product

    def _einsum(self, equation: str, left: Any, right: Any) -> Any:
        """None unless it is a batched matrix product."""
        inputs, _, output = equation.replace(" ", "").partition("->")
        first, _, second = inputs.partition(",")
        batch = "".join(axis for axis in first if axis in second and axis in output)
        rows, summed, columns = set(first) - set(second), set(first) - set(output), set(second) - set(first)
        if "." in equation or not len(rows) == len(summed) == len(columns) == 1:
            return None
        (row,), (depth,), (column,) = rows, summed, columns
        orders = batch + row + depth, batch + depth + column, batch + row + column
        if list(map(sorted, orders)) != list(map(sorted, (first, second, output))):
            return None

        def arranged(tensor: Any, old: str, new: str) -> Any:
            return tensor if old == new else tensor.permute(*map(old.index, new))

        product = self._matmul(arranged(left, first, orders[0]), arranged(right, second, orders[1]))
        return arranged(product, orders[2], output)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scores = self._matmul(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores + lazy_mask(_is_earlier, query.shape[-2], key.shape[-2], query.dtype, query.device)
        if attn_mask is not None:
            scores = torch.where(attn_mask, scores, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return functional.dropout(scores.softmax(-1), dropout_p) @ value


def _lazy_zeros(sizes: tuple, dtype: torch.dtype, device: torch.device) -> Pairs | None:
    """What `baddbmm` may be given to add its product to."""
    if len(sizes) != 3 or sizes[1] != sizes[2]:
        return None

    def rows(queries: Tensor | None = None) -> Tensor:
        return torch.full(sizes if queries is None else (), 0, dtype=dtype, device=device)

    return Pairs(torch.Size(sizes), dtype, device, rows)


def _is_earlier(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def lazy_mask(
    mask_function: Callable[..., Tensor], q_length: int, kv_length: int, dtype: torch.dtype, device: torch.device
) -> Pairs:
    """What eager attention is given for one of transformers' mask functions: [1, 1, queries, keys], to be added."""
    shape = torch.Size((1, 1, q_length, kv_length))

    def rows(queries: Tensor | None = None) -> Tensor:
        queries = torch.arange(q_length, device=device) if queries is None else queries
        zero, keys = queries.new_zeros(1, 1), torch.arange(kv_length, device=device)
        visible = mask_function(zero, zero, queries[:, None], keys[None]).expand(1, 1, len(queries), kv_length)
        return torch.where(visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

    return Pairs(shape, dtype, device, rows)
