"""The step that is running. Models do not hand keyword arguments down to every layer, so it travels out of band."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from regraft.cache.specs import PagedSpec, StateSpec
from regraft.cache.storage import Memory
from regraft.kernels.backend import Backend
from regraft.kernels.operations import Pages, States

_current: ContextVar["Step"] = ContextVar("step")


@dataclass
class Step:
    """What the modules of a paged model need to know about the forward pass that is running."""

    backend: Backend
    memory: Memory
    positions: Tensor  # [tokens]
    rope_lengths: Tensor  # [tokens]: the sequence length that decides each token's rotary frequencies
    logit_rows: Tensor  # the rows that the head is to see
    calls: Sequence[Any] = ()  # an `AttentionCall` for each that the pass will make
    ids: Tensor | None = None  # [tokens], unless the step is given embeddings
    additions: Any = None  # the `Additions` of media to the layers' arguments
    ahead: Tensor | None = None  # [tokens]: how many later tokens each sees in the running layer
    selection: Any = None  # the `Selection` of keys for the next attention call
    writes_sources: bool = False  # the pass only stores the keys and values of cross-attention
    head_input: Tensor | None = None  # [logit rows, width], once the head has been called
    attention_pages: list[Pages] = field(default_factory=list)  # what each attention call so far has read
    _paged_calls: int = 0
    _state_calls: int = 0

    @staticmethod
    def current() -> "Step":
        return _current.get()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def next_call(self) -> Any:
        return self.calls[len(self.attention_pages)]

    @property
    def dtype(self) -> torch.dtype:
        """That of the cache."""
        return self.calls[0].dtype

    def next_pages(self, spec: PagedSpec) -> Pages:
        self._paged_calls += 1
        return self.memory.pages(self._paged_calls - 1, spec)

    def next_states(self, rows: int, width: int) -> States:
        self._state_calls += 1
        return self.memory.states(self._state_calls - 1, StateSpec(rows, width))
