"""What follows a model's layers, and the self-check of it: for which batches it gives the model's own output."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from regraft.adapter.check.comparison import EXACT, INTEGERS, require_close
from regraft.adapter.check.faithfulness import wide_twin
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.probe import quiet_about_kernels
from regraft.adapter.heads.stand_ins import HeadTwin, SeenPass, observe, tensors_in
from regraft.adapter.paged_model import pad_token_of, rounds_inputs
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.peft_layers import settle_peft_layers
from regraft.adapter.rewrite.quantizing import count_quantized
from regraft.adapter.rewrite.twin import twin, widen
from regraft.adapter.token_types import count_token_types
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.backend import Backend
from regraft.torch_compat import tree_leaves

Side = Literal["left", "right"]
_SHORTER = 7  # tokens in the padded row of the check

_heads: "weakref.WeakKeyDictionary[PreparedModel, tuple[int, Head]]" = weakref.WeakKeyDictionary()


def head_of(prepared: PreparedModel, source: Any) -> "Head":
    """Call it between steps. New weights get a new check, since a head that starts at zero would pass any."""
    updates, known = prepared.watch.updates, _heads.get(prepared)
    if known is None or known[0] != updates:
        known = _heads[prepared] = updates, Head(prepared, source)
    return known[1]


def ignores_token_types(model: Any) -> bool:
    """Many tokenizers give them to models that have none, such as DeBERTa-v3."""
    declared = (inspect.signature(type(each).forward).parameters for each in (model, model.base_model))
    return getattr(model.config, "type_vocab_size", None) == 0 or all("token_type_ids" not in x for x in declared)


def without_cache(model: Any) -> dict[str, bool]:
    """The keywords that keep a forward pass from making a cache."""
    parameters = inspect.signature(type(model).forward).parameters
    takes_it = "use_cache" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {"use_cache": False} if takes_it else {}


def padded(rows: Sequence[Tensor], kept: Tensor) -> Tensor:
    """Each request's [tokens, hidden], at the places that `kept` [batch, width] marks, with zeros elsewhere."""
    states = rows[0].new_zeros(*kept.shape, rows[0].shape[1])
    for target, first, each in zip(states, kept.int().argmax(1).tolist(), rows, strict=True):
        target[first : first + len(each)] = each
    return states


def clear_padding(output: Any, kept: Tensor) -> Any:
    """Sets the padded places of each [batch, width, ...] output to zero."""
    for tensor in tensors_in(output):
        if tensor.ndim == 3 and tensor.shape[:2] == kept.shape:
            tensor[~kept] = 0
    return output


class Head:
    """The pooler and head of a prepared model.

    Attributes:
        why_not: Why they cannot run on the engine's hidden states, if they cannot.
        sides: Where a batch may have padding, with the outputs of the model's own forward pass on that batch.
        ignores_padding: Whether the model's own output for a prompt is the same alone and padded on the right.
        is_faithful: Whether the whole model gives the same on the engine's linears.
        example: The output for one probe, if the model runs on that.
        caches: Whether the output holds a cache, unless the caller says otherwise.
    """

    def __init__(self, prepared: PreparedModel, source: Any) -> None:
        self.why_not, self.sides = prepared.reason, set[Side]()
        self.ignores_padding, self.is_faithful, self.caches = False, True, False
        self.example: Any = None
        self._model, self._dtype, self._options = prepared.unpaged, prepared.dtype, without_cache(source)
        self._tolerance = INTEGERS if rounds_inputs(self._model, prepared.backend, self._dtype) else EXACT
        if prepared.rewrite is None:  # its twins may lead to the user's own modules
            return
        try:
            with true_float32(), quiet_about_kernels():
                self._check(prepared, source)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the model's own forward pass is still right
            self.why_not = self.why_not or describe(error)

    def in_float32(self, states: Tensor, inputs: Mapping[str, Any]) -> Any:
        """The model's output for these inputs and last hidden states [batch, width, hidden]."""
        return self._wide(states, {**inputs, **self._options})

    def in_own_dtype(self, states: Tensor, inputs: Mapping[str, Any]) -> Any:
        return self._narrow(states.to(self._dtype), {**inputs, **self._options})

    @functools.cached_property
    def whole(self) -> Any:
        """A twin of the rewritten model, with its layers."""
        return twin(self._model)

    @functools.cached_property
    def _narrow(self) -> HeadTwin:
        return self._wide if self._dtype == torch.float32 else HeadTwin(self._model, self._seen)

    def _check(self, prepared: PreparedModel, source: Any) -> None:
        own = wide_twin(self._model, prepared.backend)
        ids = torch.stack([prepared.probe_ids(0), prepared.probe_ids(1)])
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if count_token_types(source) > 1:
            batch["token_type_ids"] = (torch.arange(ids.shape[1], device=ids.device) > 3).long().expand_as(ids)
        long = {name: each[:1] for name, each in batch.items()}
        short = {name: each[1:, :_SHORTER] for name, each in batch.items()}

        if not count_quantized(self._model):
            self._check_linears(own, source, prepared.backend, long)
        self.example = own(**long)
        self.caches = not all(each is None or isinstance(each, Tensor) for each in tree_leaves(self.example))
        alone = [observe(own, each | self._options) for each in (long, short)]
        self._seen, self._wide = alone[0], HeadTwin(widen(twin(self._model), prepared.backend), alone[0])
        _passes(lambda: self._check_padding(own, batch, alone, "right"))
        _passes(lambda: self._check_padding(own, batch, alone, "left"))
        if not _passes(lambda: self._compare(self.in_float32(alone[1].states, short), alone[1].output)):
            raise UnsupportedModelError("its head reads more of its body than the last hidden states")

    def _check_linears(self, rewritten: Any, source: Any, backend: Backend, inputs: dict[str, Tensor]) -> None:
        # Weights that were made in inference mode have views only there.
        with torch.inference_mode(any(map(Tensor.is_inference, source.parameters()))), torch.no_grad():
            settle_peft_layers(original := twin(source))
            expected = wide_twin(original, backend)(**inputs, **self._options)
        self.is_faithful = _passes(lambda: self._compare(rewritten(**inputs, **self._options), expected))
        if not self.is_faithful:
            raise UnsupportedModelError("its head gives another result on the engine's linears")

    def _check_padding(self, own: Any, batch: dict[str, Tensor], alone: list[SeenPass], side: Side) -> None:
        batch, pad_token = {name: each.clone() for name, each in batch.items()}, pad_token_of(own) or 0
        for name, each in batch.items():
            each[1, _SHORTER:] = pad_token if name == "input_ids" else 0
            each[1] = each[1].roll(-_SHORTER if side == "left" else 0)
        kept, seen = batch["attention_mask"].bool(), observe(own, batch | self._options)
        if any(each.ndim == 3 and each.shape[:2] != kept.shape for each in tensors_in(seen.output)):
            raise UnsupportedModelError("at some widths, `clear_padding` would take an output for one of each token")
        states = padded([each.states[0] for each in alone], kept)
        self._compare(states[kept], seen.states[kept])
        if side == "right":
            second = [x[1:, :_SHORTER] if x.ndim == 3 else x[1:] for x in tensors_in(seen.output)]
            self.ignores_padding = _passes(lambda: self._compare(second, alone[1].output))
        self._compare(clear_padding(self.in_float32(states, batch), kept), clear_padding(seen.output, kept))
        self.sides.add(side)

    def _compare(self, actual: Any, expected: Any) -> None:
        for one, other in zip(tensors_in(actual), tensors_in(expected), strict=True):
            require_close("its head", one.float(), other.float(), self._tolerance)


def _passes(check: Callable[[], None]) -> bool:
    with contextlib.suppress(Exception):  # the model's code may fail in any way, as on a batch with no pad token
        check()
        return True
    return False
