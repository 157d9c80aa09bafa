"""PyTorch's arithmetic in terms of the row program's. A rule gets cells in place of tensors, and returns cells."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from regraft.replay.cpu.builder import Builder
from regraft.replay.cpu.graph import Cells, constant
from regraft.replay.tape import UnrecordableError

Rule = Callable[..., Any]
Operand = Cells | float

_GREATEST_FLOAT = float(np.finfo(np.float32).max)


def _plain(code: str) -> Rule:
    return lambda b, *operands: b.each(code, *operands)


def _scaled(b: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return x * factor if not isinstance(x, np.ndarray) else b.each("mul", x, factor)


def _is_one(x: Operand) -> bool:
    return not isinstance(x, np.ndarray) and x == 1


def _divide(b: Builder, x: Cells, y: Operand, rounding_mode: str | None = None) -> Cells:
    quotient = x if _is_one(y) else b.each("div", x, y)
    return b.each(rounding_mode, quotient) if rounding_mode else quotient


def _power(b: Builder, x: Operand, exponent: Operand) -> Cells:
    if isinstance(x, np.ndarray) and not isinstance(exponent, np.ndarray):
        if exponent in (2, 3):
            square = b.each("mul", x, x)
            return square if exponent == 2 else b.each("mul", square, x)
        if exponent in (0.5, -0.5):
            return b.each("sqrt" if exponent > 0 else "rsqrt", x)
    return b.each("pow", x, exponent)


def _clamp(b: Builder, x: Cells, low: Operand | None = None, high: Operand | None = None) -> Cells:
    x = x if low is None else b.each("maximum", x, low)
    return x if high is None else b.each("minimum", x, high)


def _softplus(b: Builder, x: Cells, beta: float = 1, threshold: float = 20) -> Operand:
    return _scaled(b, b.each("softplus", _scaled(b, x, beta)), 1 / beta)


def _log_sigmoid(b: Builder, x: Cells) -> tuple[Cells, Cells]:
    """PyTorch's second result is a buffer for the backward pass."""
    return (b.each("neg", b.each("softplus", b.each("neg", x))),) * 2


def _round(b: Builder, x: Cells, decimals: int = 0) -> Cells:
    if decimals:
        raise UnrecordableError("it rounds to decimal places")
    return b.each("round", x)


def _copy_sign(b: Builder, x: Cells, sign: Operand) -> Cells:
    size, negative = b.each("abs", x), b.each("lt", b.each("minimum", sign, b.each("div", 1, sign)), 0)  # -0 too
    return b.each("where", negative, b.each("neg", size), size)


def _not(b: Builder, x: Cells) -> Cells:
    return b.each("eq", x, 0)


def truth(b: Builder, x: Cells) -> Cells:
    return _not(b, _not(b, x))


def _reduce(b: Builder, code: str, x: Cells, dims: int | Sequence[int] | None, keepdim: bool) -> Cells:
    axes = [dims % x.ndim] if isinstance(dims, int) else sorted(dim % x.ndim for dim in dims or range(x.ndim))
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    lines = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1)
    out = (lines if lines.shape[-1] == 1 else b.along(code, lines))[..., 0]
    return np.expand_dims(out, tuple(axes)) if keepdim else out


def _sum(b: Builder, x: Cells, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Cells:
    return _reduce(b, "sum", x, dim, keepdim)


def _greatest(b: Builder, x: Cells, dim: Any = None, keepdim: bool = False) -> Cells:
    return _reduce(b, "max", x, dim, keepdim)


def _mean(b: Builder, x: Cells, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Cells:
    total = _sum(b, x, dim, keepdim)
    return b.each("div", total, x.size // total.size)


def _variance(b: Builder, x: Cells, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Cells:
    centred = b.each("sub", x, _mean(b, x, dim, True))
    total = _sum(b, b.each("mul", centred, centred), dim, keepdim)
    return b.each("div", total, x.size // total.size - (1 if correction is None else correction))


def _norm(b: Builder, x: Cells, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Cells:
    if order not in (1, 2):
        raise UnrecordableError(f"it takes a norm of order {order}")
    if order == 1:
        return _sum(b, b.each("abs", x), dim, keepdim)
    return b.each("sqrt", _sum(b, b.each("mul", x, x), dim, keepdim))


def _softmax(b: Builder, x: Cells, dim: int, half_to_float: bool = False) -> Cells:
    weights = b.each("exp", b.each("sub", x, _greatest(b, x, dim, True)))
    return b.each("div", weights, _sum(b, weights, dim, True))


def _log_softmax(b: Builder, x: Cells, dim: int, half_to_float: bool = False) -> Cells:
    shifted = b.each("sub", x, _greatest(b, x, dim, True))
    return b.each("sub", shifted, b.each("log", _sum(b, b.each("exp", shifted), dim, True)))


def _log_sum_exp(b: Builder, x: Cells, dim: Any, keepdim: bool = False) -> Cells:
    top = _clamp(b, _greatest(b, x, dim, True), -_GREATEST_FLOAT, _GREATEST_FLOAT)  # or an infinity would give NaN
    total = _sum(b, b.each("exp", b.each("sub", x, top)), dim, keepdim)
    return b.each("add", b.each("log", total), top.reshape(total.shape))


def _layer_norm(
    b: Builder, x: Cells, shape: Sequence[int], weight: Cells | None, bias: Cells | None, eps: float
) -> tuple[Cells, ...]:
    dims = range(-len(shape), 0)
    mean = _mean(b, x, dims, True)
    centred = b.each("sub", x, mean)
    scale = b.each("rsqrt", b.each("add", _mean(b, b.each("mul", centred, centred), dims, True), eps))
    out = b.each("mul", centred, scale)
    out = out if weight is None else b.each("mul", out, weight)
    return out if bias is None else b.each("add", out, bias), mean, scale


def _gather(b: Builder, x: Cells, dim: int, index: Cells, sparse_grad: bool = False) -> Cells:
    x, index = np.moveaxis(x, dim, -1), np.moveaxis(index, dim, -1)
    x = x[tuple(slice(size) for size in index.shape[:-1])]
    return np.moveaxis(b.along("take", x, index, extra=index.shape[-1]), -1, dim)


def _scatter(b: Builder, x: Cells, dim: int, index: Cells, source: Operand) -> Cells:
    if isinstance(source, np.ndarray):
        source = source[tuple(slice(size) for size in index.shape)]
    else:
        source = np.broadcast_to(constant(source), index.shape)
    lines = [np.moveaxis(each, dim, -1) for each in (x, index, source)]
    return np.moveaxis(b.along("put", *lines, extra=index.shape[dim]), -1, dim)


def _top(b: Builder, x: Cells, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Cells, Cells]:
    keys = x if largest else b.each("neg", x)
    index = np.moveaxis(b.along("top", np.moveaxis(keys, dim, -1), extra=k), -1, dim)
    return _gather(b, x, dim, index), index


def _extreme(b: Builder, x: Cells, dim: Any = None, keepdim: bool = False, *, largest: bool) -> Any:
    if isinstance(dim, np.ndarray):
        return b.each("maximum" if largest else "minimum", x, dim)
    if dim is None:
        raise UnrecordableError("it combines the rows of different tokens")
    return tuple(each if keepdim else each.squeeze(dim) for each in _top(b, x, 1, dim, largest))


def _sort(b: Builder, x: Cells, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Cells, Cells]:
    return _top(b, x, x.shape[dim], dim, descending)


def multiply_out(b: Builder, left: Cells, right: Cells) -> Cells:
    """A small batched matrix product, term by term."""
    if math.prod(left.shape) * right.shape[-1] > 1 << 22:
        raise UnrecordableError("it multiplies two large activations")
    return _sum(b, b.each("mul", left[:, :, None], right.swapaxes(1, 2)[:, None]), -1)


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
    "gather": _gather,
    "scatter": _scatter,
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
