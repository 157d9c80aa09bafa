"""Scores and masks that note what model code does to them, and are computed only if it does something else."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.errors import UnsupportedModelError

_COMPARISONS = frozenset("lt le gt ge eq ne logical_not logical_and logical_or".split())
_POWERS = {"mul": 1, "rmul": 1, "div": -1, "truediv": -1}  # to which a number is raised, as a factor
_OTHERS = "add radd sub rsub neg and or invert where masked_fill maximum minimum clamp clamp_min clamp_max tanh"
_ELEMENTWISE = _COMPARISONS | {*_POWERS, *_OTHERS.split()}
_DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "bool": torch.bool}
_COPIES = frozenset({*_DTYPES, "to", "type", "type_as", "contiguous", "clone", "detach"})
_OPERATORS = "add radd sub rsub mul rmul truediv neg and or invert lt le gt ge eq ne matmul getitem setitem bool"
_FIELDS = frozenset({"shape", "dtype", "device"})


class Product(NamedTuple):
    """`queries @ keys`, and what is to be done if it turns out to be attention."""

    queries: Tensor  # [..., tokens, dim]
    keys: Tensor  # [..., dim, tokens]
    attend: Callable[["Pairs", Tensor, Tensor, Tensor], Tensor]  # the logits, and [1, heads, tokens, dim] thrice


@dataclass(eq=False, repr=False)
class Pairs:
    """Stands for `function(*args, **kwargs)`, a tensor of [..., queries, keys].

    It is no subclass of Tensor, so a recording never meets it, and holds none of the operations that it has noted.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    function: Callable[..., Tensor]
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_elementwise: bool = False  # or else it only rearranges its first argument, if it has one
    product: Product | None = None  # that it is made from; a mask has none
    factor: float = 1.0  # the Python numbers by which that product has been multiplied
    logits: "Pairs | None" = None  # if this is their softmax
    value: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = _call(self.function, self.args, self.kwargs, _computed)
        return self.value

    def rows(self, queries: Tensor, scores: Tensor) -> Tensor:
        """[..., queries, keys] for these queries alone, had the product given `scores` for each head."""

        def part(item: Any) -> Any:
            if isinstance(item, Pairs):
                return item.rows(queries, scores)
            if isinstance(item, Tensor) and item.is_meta:  # see `Hollow`
                raise UnsupportedModelError("adds a bias or a mask that depends on the tokens or the weights")
            has_rows = isinstance(item, Tensor) and item.ndim > 1 and item.shape[-2] > 1
            return item[..., queries, :] if has_rows else item

        shape = *self.shape[:-2], len(queries), self.shape[-1]
        if self.is_elementwise:
            return _call(self.function, self.args, self.kwargs, part).expand(shape)
        if not self.args:
            return (scores if self.product else self.function(queries)).expand(shape)
        rows = part(self.args[0])
        rows = rows if self.product and self.dtype.is_floating_point else rows.to(self.dtype)
        return rows.reshape(shape) if rows.numel() == math.prod(shape) else rows.expand(shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _FIELDS:
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.computed(), name)
        return lambda *args, **kwargs: apply(method, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return apply(func, args, kwargs or {})


def _as_operator(method: Callable) -> Callable:
    return lambda *args: apply(method, args, {})


for _name in _OPERATORS.split():
    setattr(Pairs, f"__{_name}__", _as_operator(getattr(Tensor, f"__{_name}__")))


def _computed(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_computed, item))
    return item.computed() if isinstance(item, Pairs) else item


def _settled(item: Any) -> Any:
    """Once it has values, model code may have written to them."""
    return item.value if isinstance(item, Pairs) and item.value is not None else item


def _call(function: Callable, args: tuple, kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    return function(*map(convert, args), **{name: convert(each) for name, each in kwargs.items()})


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)))


def apply(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """One of PyTorch's functions, with Pairs among its arguments."""
    name, args = function.__name__, tuple(map(_settled, args))
    kwargs = {key: _settled(each) for key, each in kwargs.items()}
    target = args[0] if args and isinstance(args[0], Pairs) else None
    if target is not None and name.endswith("_") and name[:-1] in _ELEMENTWISE:
        result = apply(getattr(Tensor, name[:-1]), (copy.copy(target), *args[1:]), kwargs)
        vars(target).update(vars(result) if isinstance(result, Pairs) else {"value": result})
        return target
    is_in_place = (name.startswith("__i") and name != "__invert__") or (name.endswith("_") and not name.endswith("__"))
    name = name if name == "__bool__" or is_in_place else name.strip("_")
    result = None
    if name in _ELEMENTWISE or (name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor | Pairs)):
        result = _elementwise(name, function, args, kwargs)
    elif target is not None:
        result = _of_one(name, function, args, kwargs)
    return _call(function, args, kwargs, _computed) if result is None else result


def _elementwise(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Pairs | None:
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor | Pairs)]
    lazy = [each for each in operands if isinstance(each, Pairs)]
    scores = [each for each in lazy if each.product]
    if not lazy or len(scores) > 1 or any(each.logits is not None for each in scores) or "out" in kwargs:
        return None
    first = (scores or lazy)[0]
    floats = [each.dtype for each in (first, *operands) if each.dtype.is_floating_point]
    floats += [torch.float32 for each in args if isinstance(each, float)]
    is_scaled = name in _POWERS and isinstance(args[-1], int | float) and args[-1]
    return replace(
        first,
        # A step may have more rows than a model's table of masks, so that says nothing of the last two sizes.
        shape=torch.Size((*broadcast(*(each.shape[:-2] for each in operands)), *first.shape[-2:])),
        dtype=torch.bool if name in _COMPARISONS else [*floats, first.dtype][0],
        function=function,
        args=args,
        kwargs=kwargs,
        is_elementwise=True,
        factor=first.factor * args[-1] ** _POWERS[name] if is_scaled else first.factor,
    )


def _of_one(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    pairs, *others = args
    result = replace(pairs, function=function, args=args, kwargs=kwargs, is_elementwise=False)
    given = [*others, *kwargs.values()]
    dtypes = [each for each in (getattr(each, "dtype", each) for each in given) if isinstance(each, torch.dtype)]
    result.dtype = _DTYPES.get(name, [*dtypes, pairs.dtype][0])
    if name == "dropout":
        return None if kwargs.get("training", True) and kwargs.get("p", True) else pairs
    if name == "softmax" and pairs.product and pairs.logits is None:
        result.logits = copy.copy(pairs)
        return result if kwargs.get("dim", [*others, None][0]) in (-1, pairs.ndim - 1) else None
    if name in ("matmul", "bmm") and pairs.logits is not None and len(given) == 1 and isinstance(given[0], Tensor):
        return _attend(pairs, given[0])
    if name in _COPIES:
        return result
    shape = None if kwargs or dtypes else _shape_after(name, pairs.shape, others)
    if shape is None or shape[-2:] != pairs.shape[-2:]:
        return None
    result.shape = torch.Size(shape)
    return result


def _shape_after(name: str, shape: torch.Size, args: list[Any]) -> tuple[int, ...] | None:
    """None if the operation may do more than rearrange or repeat."""
    sizes = tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else tuple(args)
    if name in ("view", "reshape"):
        return tuple(shape.numel() // -math.prod(sizes) if size == -1 else size for size in sizes)
    if name == "expand":
        return broadcast(shape, sizes)
    if name == "unsqueeze":
        return (*shape[: (axis := sizes[0] % (len(shape) + 1))], 1, *shape[axis:])
    if name != "getitem" or not all(each is None or each is ... or isinstance(each, slice) for each in sizes):
        return None
    left, result = list(shape), list[int]()
    for at, index in enumerate(sizes):
        if index is None:
            result.append(1)
        elif index is ...:
            count = len(left) - sum(isinstance(each, slice) for each in sizes[at:])
            result, left = result + left[:count], left[count:]
        elif index.indices(left[0]) == (0, left[0], 1):
            result.append(left.pop(0))
        else:
            return None
    return (*result, *left)


def _attend(weights: Pairs, values: Tensor) -> Tensor | None:
    assert weights.product is not None
    assert weights.logits is not None
    queries, keys, attend = weights.product
    before, after = broadcast(queries.shape[:-2], keys.shape[:-2]), weights.shape[:-2]
    if math.prod(before) != math.prod(after) or broadcast(after, values.shape[:-2]) != after:
        return None

    def by_head(tensor: Tensor, heads: tuple[int, ...]) -> Tensor:
        return tensor.to(values.dtype).expand(*heads, -1, -1).reshape(1, math.prod(heads), *tensor.shape[-2:])

    out = attend(weights.logits, by_head(queries, before), by_head(keys.mT, before), by_head(values, after))
    return out.reshape(*after, *out.shape[-2:])
