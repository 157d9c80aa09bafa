"""The operations that every backend provides.

An operation holds what is the same for every step: weights, cache memory and settings. Its inputs are passed to
`Backend.run`, each with one row per token. It has at most one output, which has the dtype of its first input unless
it says otherwise, and it changes nothing but the `Pages` or `States` it holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from regraft.kernels.batch import Batch


@dataclass(frozen=True, eq=False)
class Weight:
    """`groups` matrices of [columns, depth]. If `packed`, the layout of `data` is private to the backend."""

    data: Tensor
    groups: int
    columns: int
    depth: int
    packed: bool = False

    @classmethod
    def plain(cls, matrices: Tensor) -> "Weight":
        data = matrices.detach() if matrices.ndim == 3 else matrices.detach()[None]
        return cls(data, data.shape[0], data.shape[1], data.shape[2])

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def kind(self) -> tuple:
        """Weights of one kind and depth can share a product."""
        return (self.dtype,)

    def rows(self, group: int, columns: Tensor | None = None) -> Tensor:
        """[columns, depth] of one matrix, or only those of its columns. Not for a packed weight."""
        return self.data[group] if columns is None else torch.embedding(self.data[group], columns)


@dataclass(frozen=True)
class RowLayout:
    """Pages that are [entries, heads, width] on every backend, so that one entry can be read alone.

    An entry stands for a run of `ratio` tokens. The last of them writes it, in that token's page.
    """

    ratio: int = 1
    values_in_keys: bool = False  # a value is the start of its key, and is not stored again


@dataclass(frozen=True, eq=False)
class Pages:
    """The keys and values of one attention call. An indexer's keys have a `value_dim` of 0.

    Pages of int8 have rows, each of its codes and then a bfloat16 scale for each `ROW_GROUP` of them. The order
    of those rows is private to the backend.
    """

    data: Tensor  # [pages, PagedSpec.page_elements(...)]
    page_size: int
    heads: int
    key_dim: int
    value_dim: int
    batch: Batch
    group: int  # which of the batch's page tables applies
    rows: RowLayout | None = None  # or else the layout is private to the backend

    @property
    def ratio(self) -> int:
        return self.rows.ratio if self.rows else 1

    @property
    def value_start(self) -> int:
        """In a row."""
        return 0 if self.rows and self.rows.values_in_keys else self.key_dim

    @property
    def width(self) -> int:
        """Of a row."""
        return self.key_dim + (self.value_dim if self.value_start else 0)

    @property
    def is_coded(self) -> bool:
        return self.data.dtype == torch.int8


def row_elements(width: int, dtype: torch.dtype) -> int:
    return width + width % 2 + 2 * -(-width // ROW_GROUP) if dtype == torch.int8 else width


@dataclass(frozen=True, eq=False)
class States:
    """The recurrent state of one call."""

    data: Tensor  # float32 [slots, Backend.state_elements(...)]
    batch: Batch


@dataclass(frozen=True)
class MaskSpec:
    """The keys that a query sees. A window or chunk of 0 is none."""

    window: int = 0  # keys less than this far away
    chunk: int = 0  # keys in the same run of this many positions
    causal: bool = True
    cross: bool = False  # all keys of the request's source, in place of its own tokens'

    def first_visible(self, position: int) -> int:
        first = max(position - self.window + 1, 0) if self.window else 0
        return max(first, position - position % self.chunk) if self.chunk else first

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, keys], true where visible, from the positions of both."""
        distance = queries[:, None] - keys
        visible = distance >= 0 if self.causal else torch.ones_like(distance, dtype=torch.bool)
        if self.window:
            visible &= distance.abs() < self.window
        if self.chunk:
            visible &= queries[:, None] // self.chunk == keys // self.chunk
        return visible


@dataclass(frozen=True, eq=False)
class Scoring:
    scale: float
    softcap: float = 0.0  # 0 is none
    sinks: Tensor | None = None  # float32 [query heads]: one more logit in each softmax, with no value


CROSS = MaskSpec(causal=False, cross=True)


class Operation:
    """A kind of kernel call, with all that stays the same from step to step."""

    mutates: ClassVar[bool] = False

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        """The shape of one row of the output."""
        return tuple(inputs[0].shape[1:])

    def output_dtype(self, *inputs: Tensor) -> torch.dtype:
        return inputs[0].dtype

    @property
    def settings(self) -> dict[str, Any]:
        """Its fields by name, with those of its scoring."""
        return vars(self) | (vars(scoring) if (scoring := getattr(self, "scoring", None)) else {})


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    """x [T, depth] -> [T, columns]"""

    weight: Weight
    bias: Tensor | None = None  # float32 [columns]

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (self.weight.columns,)


@dataclass(frozen=True, eq=False)
class GroupedLinear(Operation):
    """x [T, 1 or choices, depth], ids [T, choices] -> [T, choices, columns]. An id past the groups gives zeros."""

    weight: Weight
    bias: Tensor | None = None  # float32 [groups, columns]

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (inputs[1].shape[1], self.weight.columns)


ROW_GROUP = 32
GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True, eq=False)
class Gated(Operation):
    """activation(gate(...)) * up(...), on `columns` of each from its first on. Grouped, the two are one operation."""

    gate: Linear | GroupedLinear
    up: Linear | GroupedLinear
    gate_first: int
    up_first: int
    columns: int
    activation: str

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (*self.up.output_shape(*inputs)[:-1], self.columns)


@dataclass(frozen=True, eq=False)
class Lookup(Operation):
    """ids [T, ...] -> [T, ..., depth], in the weight's dtype"""

    weight: Weight

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (*inputs[0].shape[1:], self.weight.depth)

    def output_dtype(self, *inputs: Tensor) -> torch.dtype:
        return self.weight.dtype


class TakeRows(Operation):
    """rows [R], x [T, width] -> x[rows]"""

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return tuple(inputs[1].shape[1:])

    def output_dtype(self, *inputs: Tensor) -> torch.dtype:
        return inputs[1].dtype


@dataclass(frozen=True, eq=False)
class CacheWrite(Operation):
    """keys [T, heads, key_dim], values [T, heads, value_dim] if any are stored -> an empty row"""

    mutates = True
    pages: Pages

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (0,)


@dataclass(frozen=True, eq=False)
class PagedAttention(Operation):
    """queries [T, query heads, key_dim] -> [T, query heads, value_dim]. The step's own keys are already written.

    `extras` names any further inputs:

    ahead [T], with a causal mask: how many later tokens of its segment each query sees too. No query sees further than
        a later one does.
    bias [T, query heads, reach + 1], in the place of the table: for keys from the query's own to `reach` before it.
    sinks [T, query heads], in the place of the scoring's.
    """

    pages: Pages
    scoring: Scoring
    mask_spec: MaskSpec
    # float32 [query heads, 2 * reach + 1], added to the scores: for keys from `reach` before the query to as far after
    # it. Keys that are further away get the nearest.
    bias: Tensor | None = None
    slopes: Tensor | None = None  # float32 [query heads]: ALiBi, which adds `slope * (key - query)` of their positions
    extras: tuple[str, ...] = ("ahead",)

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The inputs after the queries."""
        return dict(zip(self.extras, inputs, strict=False))

    def output_shape(self, *inputs: Tensor) -> tuple[int, ...]:
        return (inputs[0].shape[1], self.pages.value_dim)


@dataclass(frozen=True, eq=False)
class Convolution(Operation):
    """Causal and depthwise: x [T, channels] -> [T, channels]. The state is [taps - 1, channels]."""

    mutates = True
    states: States
    weight: Tensor  # float32 [taps, channels]
    bias: Tensor  # float32 [channels]


@dataclass(frozen=True, eq=False)
class SelectiveScan(Operation):
    """Mamba-1: x and step [T, channels], write and read [T, size] -> [T, channels].

    The state [size, channels] becomes `exp(step * rate) * state + write * step * x`; the output is `read @ state`.
    """

    mutates = True
    states: States
    rate: Tensor  # float32 [size, channels], negative


@dataclass(frozen=True, eq=False)
class MatrixScan(Operation):
    """Mamba-2 and gated delta nets, with a state of [heads * key_dim, value_dim].

    values [T, heads, value_dim], queries and keys [T, key heads, key_dim], decay [T, heads, 1 or key_dim], and for a
    delta net strength [T, heads] -> [T, heads, value_dim].

    Each head's state is multiplied by the decay and gains `outer(key, value)`; the output is `query @ state`. With a
    strength, `strength * (value - key @ state)` is written in place of the value.
    """

    mutates = True
    states: States


@dataclass(frozen=True, eq=False)
class Callback(Operation):
    """Python code that must run afresh in every step. It returns one tensor with a row per token.

    Its `place` says what lets a CUDA graph hold the step all the same:

    "device": it only launches work there, the same for all steps of one size.
    "before": it can take the step's inputs on the host, and give its result there.
    "after": it takes one tensor, and nothing reads its result.
    """

    name: str
    function: Callable[..., Tensor]
    takes_out: bool = False  # the function writes to `out=`, if given, a tensor of its result's shape and dtype
    place: Literal["host", "device", "before", "after"] = "host"


class EffectCallback(Callback):
    """A callback that is run in its place, even if nothing reads its result."""

    mutates = True
