"""PyTorch's arithmetic in terms of a row program's, on any backend.

A rule gets a builder, and in the place of tensors whatever stands for them there: cells on a CPU, blocks on a GPU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from regraft.replay.tape import UnrecordableError

Rule = Callable[..., Any]
Rows = Any  # it has a `shape`, an `ndim` and a `size`
Operand = Any  # that, or a number

_GREATEST_FLOAT = torch.finfo(torch.float32).max


class Builder(Protocol):
    def each(self, code: str, *operands: Operand) -> Rows:
        """An operation on each element, with broadcasting."""

    def reduce(self, code: str, x: Rows, axes: Sequence[int], keepdim: bool) -> Rows:
        """A "sum" or a "max"."""

    def top(self, x: Rows, count: int, dim: int) -> Rows:
        """The places of the greatest elements, in order."""

    def gather(self, x: Rows, dim: int, index: Rows) -> Rows: ...

    def scatter(self, x: Rows, dim: int, index: Rows, source: Operand) -> Rows: ...


def _plain(code: str) -> Rule:
    return lambda b, *operands: b.each(code, *operands)


def _scaled(b: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return x * factor if isinstance(x, int | float) else b.each("mul", x, factor)


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


def _divide(b: Builder, x: Rows, y: Operand, rounding_mode: str | None = None) -> Rows:
    quotient = x if _is_one(y) else b.each("div", x, y)
    return b.each(rounding_mode, quotient) if rounding_mode else quotient


def _power(b: Builder, x: Operand, exponent: Operand) -> Rows:
    if isinstance(exponent, int | float) and not isinstance(x, int | float):
        if exponent in (2, 3):
            square = b.each("mul", x, x)
            return square if exponent == 2 else b.each("mul", square, x)
        if exponent in (0.5, -0.5):
            return b.each("sqrt" if exponent > 0 else "rsqrt", x)
    return b.each("pow", x, exponent)


def _clamp(b: Builder, x: Rows, low: Operand | None = None, high: Operand | None = None) -> Rows:
    x = x if low is None else b.each("maximum", x, low)
    return x if high is None else b.each("minimum", x, high)


def _softplus(b: Builder, x: Rows, beta: float = 1, threshold: float = 20) -> Operand:
    return _scaled(b, b.each("softplus", _scaled(b, x, beta)), 1 / beta)


def _log_sigmoid(b: Builder, x: Rows) -> tuple[Rows, Rows]:
    """PyTorch's second result is a buffer for the backward pass."""
    return (b.each("neg", b.each("softplus", b.each("neg", x))),) * 2


def _round(b: Builder, x: Rows, decimals: int = 0) -> Rows:
    if decimals:
        raise UnrecordableError("it rounds to decimal places")
    return b.each("round", x)


def _copy_sign(b: Builder, x: Rows, sign: Operand) -> Rows:
    size, negative = b.each("abs", x), b.each("lt", b.each("minimum", sign, b.each("div", 1, sign)), 0)  # -0 too
    return b.each("where", negative, b.each("neg", size), size)


def _not(b: Builder, x: Rows) -> Rows:
    return b.each("eq", x, 0)


def truth(b: Builder, x: Rows) -> Rows:
    return _not(b, _not(b, x))


def _reduce(b: Builder, code: str, x: Rows, dims: int | Sequence[int] | None, keepdim: bool) -> Rows:
    axes = [dims % x.ndim] if isinstance(dims, int) else sorted(dim % x.ndim for dim in dims or range(x.ndim))
    return b.reduce(code, x, axes, keepdim)


def _sum(b: Builder, x: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    return _reduce(b, "sum", x, dim, keepdim)


def _greatest(b: Builder, x: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
    return _reduce(b, "max", x, dim, keepdim)


def _mean(b: Builder, x: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    total = _sum(b, x, dim, keepdim)
    return b.each("div", total, x.size // total.size)


def _variance(b: Builder, x: Rows, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Rows:
    centred = b.each("sub", x, _mean(b, x, dim, True))
    total = _sum(b, b.each("mul", centred, centred), dim, keepdim)
    return b.each("div", total, x.size // total.size - (1 if correction is None else correction))


def _norm(b: Builder, x: Rows, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    if order not in (1, 2):
        raise UnrecordableError(f"it takes a norm of order {order}")
    if order == 1:
        return _sum(b, b.each("abs", x), dim, keepdim)
    return b.each("sqrt", _sum(b, b.each("mul", x, x), dim, keepdim))


def _softmax(b: Builder, x: Rows, dim: int, half_to_float: bool = False) -> Rows:
    weights = b.each("exp", b.each("sub", x, _greatest(b, x, dim, True)))
    return b.each("div", weights, _sum(b, weights, dim, True))


def _log_softmax(b: Builder, x: Rows, dim: int, half_to_float: bool = False) -> Rows:
    shifted = b.each("sub", x, _greatest(b, x, dim, True))
    return b.each("sub", shifted, b.each("log", _sum(b, b.each("exp", shifted), dim, True)))


def _log_sum_exp(b: Builder, x: Rows, dim: Any, keepdim: bool = False) -> Rows:
    top = _clamp(b, _greatest(b, x, dim, True), -_GREATEST_FLOAT, _GREATEST_FLOAT)  # or an infinity would give NaN
    total = _sum(b, b.each("exp", b.each("sub", x, top)), dim, keepdim)
    return b.each("add", b.each("log", total), _greatest(b, top, dim, keepdim))


def _layer_norm(
    b: Builder, x: Rows, shape: Sequence[int], weight: Rows | None, bias: Rows | None, eps: float
) -> tuple[Rows, ...]:
    dims = range(-len(shape), 0)
    mean = _mean(b, x, dims, True)
    centred = b.each("sub", x, mean)
    scale = b.each("rsqrt", b.each("add", _mean(b, b.each("mul", centred, centred), dims, True), eps))
    out = b.each("mul", centred, scale)
    out = out if weight is None else b.each("mul", out, weight)
    return out if bias is None else b.each("add", out, bias), mean, scale


def _top(b: Builder, x: Rows, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Rows, Rows]:
    index = b.top(x if largest else b.each("neg", x), k, dim)
    return b.gather(x, dim, index), index


def _extreme(b: Builder, x: Rows, dim: Any = None, keepdim: bool = False, *, largest: bool) -> Any:
    if not isinstance(dim, int | None):
        return b.each("maximum" if largest else "minimum", x, dim)
    if dim is None:
        raise UnrecordableError("it combines the rows of different tokens")
    return tuple(_sum(b, each, dim, keepdim) for each in _top(b, x, 1, dim, largest))


def _sort(b: Builder, x: Rows, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Rows, Rows]:
    return _top(b, x, x.shape[dim], dim, descending)


_SAME_NAME = "neg abs exp log log1p sqrt rsqrt sin cos floor trunc tanh erf sigmoid silu maximum minimum eq lt le where"

RULES: dict[str, Rule] = {name: _plain(name) for name in _SAME_NAME.split()} | {
    "add": lambda b, x, y, alpha=1: b.each("add", x, _scaled(b, y, alpha)),
    "sub": lambda b, x, y, alpha=1: b.each("sub", x, _scaled(b, y, alpha)),
    "rsub": lambda b, x, y, alpha=1: b.each("sub", y, _scaled(b, x, alpha)),
    "mul": lambda b, x, y: x if _is_one(y) else b.each("mul", x, y),
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": lambda b, x, y: b.each("sub", x, b.each("mul", _divide(b, x, y, "floor"), y)),
    "reciprocal": lambda b, x: b.each("div", 1, x),
    "pow": _power,
    "relu": lambda b, x: b.each("maximum", x, 0),
    "gelu": lambda b, x, approximate="none": b.each("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "round": _round,
    "copysign": _copy_sign,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda b, x, high: _clamp(b, x, None, high),
    "gt": lambda b, x, y: b.each("lt", y, x),
    "ge": lambda b, x, y: b.each("le", y, x),
    "ne": lambda b, x, y: _not(b, b.each("eq", x, y)),
    "logical_not": _not,
    "masked_fill": lambda b, x, mask, value: b.each("where", mask, value, x),
    "sum": _sum,
    "mean": _mean,
    "amax": _greatest,
    "var": _variance,
    "std": lambda b, *args, **kwargs: b.each("sqrt", _variance(b, *args, **kwargs)),
    "linalg_vector_norm": _norm,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _log_sum_exp,
    "native_layer_norm": _layer_norm,
    "gather": lambda b, x, dim, index, sparse_grad=False: b.gather(x, dim, index),
    "scatter": lambda b, x, dim, index, source: b.scatter(x, dim, index, source),
    "topk": _top,
    "sort": _sort,
    "max": functools.partial(_extreme, largest=True),
    "min": functools.partial(_extreme, largest=False),
    "argmax": lambda b, x, dim=None, keepdim=False: _extreme(b, x, dim, keepdim, largest=True)[1],
}

# For operands of dtype bool only.
LOGIC: dict[str, Rule] = {
    "bitwise_not": _not,
    "bitwise_and": _plain("minimum"),
    "bitwise_or": _plain("maximum"),
    "logical_and": _plain("minimum"),
    "logical_or": _plain("maximum"),
}
