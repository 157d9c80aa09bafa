"""Which calls of `forward` the engine serves. Whatever is not known to give the same result is not."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.adapter.changes.hooks import any_hooked
from regraft.adapter.heads.head import Head, Side, ignores_token_types
from regraft.adapter.heads.stand_ins import tensors_in
from regraft.adapter.paged_model import pad_token_of
from regraft.adapter.token_types import count_token_types, zeros_change_nothing
from regraft.engine.request_builder import RequestBuilder
from regraft.options import EngineOptions
from regraft.patching.limits import NotServedError, require_fixed_frequencies
from regraft.text.prompts import Prompt

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_FOR_THE_HEAD = ("labels", "num_items_in_batch", "return_dict")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_IGNORED_LABEL = -100
_LARGE_TABLE = 1 << 22  # elements
_TOKENS_FOR_A_READ = 10  # on this many, the engine saves the time that one read of the layers' weights takes


def fewest_tokens(model: Any, options: EngineOptions) -> float:
    """With fewer in a call, the look for changes costs more than the engine saves.

    The look reads the whole table of embeddings, where a forward pass reads a row for each token.
    """
    table = max((each.weight.numel() for each in model.modules() if isinstance(each, nn.Embedding)), default=0)
    if options.frozen or options.quantization or model.device.type != "cpu" or table < _LARGE_TABLE:
        return 0
    return _TOKENS_FOR_A_READ * table / max(sum(each.numel() for each in model.parameters()) - table, 1)


def require_inference(model: Any) -> None:
    if torch.is_grad_enabled():
        raise NotServedError("gradients are on; for inference, call it under torch.no_grad()")
    if torch.jit.is_tracing() or torch_compat.are_functorch_transforms_active():
        raise NotServedError("it is being traced or transformed")
    if any(module.training for module in model.modules()):
        raise NotServedError("the model is in train mode")
    if any_hooked(model):
        raise NotServedError("the model has a forward hook, which may index the rows or positions of a batch")


def plain_inputs(model: Any, signature: inspect.Signature, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, without those that are None."""
    try:
        bound = signature.bind(model, *args, **kwargs)
    except TypeError:
        raise NotServedError("its arguments do not fit the model's") from None
    named = dict(zip(list(signature.parameters)[1:], bound.args[1:], strict=False)) | bound.kwargs
    inputs = {name: value for name, value in named.items() if value is not None}
    for name, value in inputs.items():
        is_off = value is False and name in ("use_cache", *_EXTRA_OUTPUTS)
        if not (is_off or name in _PER_TOKEN or name in _FOR_THE_HEAD):
            raise NotServedError(f"it sets {name}")
    for name in _EXTRA_OUTPUTS:
        if name not in inputs and getattr(model.config, name, False):
            raise NotServedError(f"the model's config sets {name}")
    if not model.config.return_dict:
        raise NotServedError("the model's config turns return_dict off")
    return inputs


class Batch:
    """The tokens of a call.

    Attributes:
        kept: [rows, width], false for padding.
        side: Where the padding is, if there is any.
    """

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        given: list[Any] = [inputs.get(name) for name in _PER_TOKEN]
        ids, mask, self.types = given
        self.ids: Tensor = ids
        if type(ids) is not Tensor or ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int64, torch.int32):
            raise NotServedError("its input_ids are not a batch of sequences")
        for name, each in zip(_PER_TOKEN, given, strict=True):
            if each is not None and (type(each) is not Tensor or (each.shape, each.device) != (ids.shape, ids.device)):
                raise NotServedError(f"its {name} has another shape or device than its input_ids")
        if ids.is_meta or (self.types is not None and self.types.dtype not in (torch.int64, torch.int32)):
            raise NotServedError("its inputs hold no integers")
        if torch.is_autocast_enabled(ids.device.type):
            raise NotServedError("autocast is on")
        self.kept: Tensor = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask == 1
        self.side = None if self.kept.all() else self._side(mask)

    def _side(self, mask: Any) -> Side:
        lengths, places = self.kept.sum(1, keepdim=True), torch.arange(mask.shape[1], device=mask.device)
        if lengths.all() and torch.equal(self.kept, mask != 0):
            if torch.equal(self.kept, places < lengths):
                return "right"
            if torch.equal(self.kept, places.flip(0) < lengths):
                return "left"
        raise NotServedError("its attention_mask marks more than padding on one side")

    def prompts(self, model: Any) -> list[Prompt]:
        rows, lengths = self.ids.tolist(), self.kept.sum(1).tolist()
        spans = [slice(-length, None) if self.side == "left" else slice(length) for length in lengths]
        if self.types is None or not self.types.any() or ignores_token_types(model):
            return [Prompt(row[span]) for row, span in zip(rows, spans, strict=True)]
        found = zip(rows, self.types.tolist(), spans, strict=True)
        return [Prompt(row[span], token_types=types[span]) for row, types, span in found]


def require_served(model: Any, builder: RequestBuilder, head: Head, batch: Batch, inputs: Mapping[str, Any]) -> None:
    """What can be told only once the engine has looked at the model. A bad input is left to raise the stock error."""
    prepared, width = builder.prepared, batch.ids.shape[1]
    if head.why_not:
        raise NotServedError(head.why_not)
    if head.caches and "use_cache" not in inputs:
        raise NotServedError("its output holds a cache; pass use_cache=False, or set that in the config")
    if batch.ids.device != prepared.backend.device or not _is_below(batch.ids, prepared.vocabulary):
        raise NotServedError("its input_ids are outside the vocabulary, or on another device than the model")
    if width > (builder.reader.max_length or width):
        raise NotServedError("it is longer than engine.max_length")
    require_fixed_frequencies(prepared, width)
    if batch.types is not None and not _are_served(model, batch.types):
        raise NotServedError("it has token_type_ids that the engine does not apply")
    if batch.side:
        _require_idle_padding(model, head, batch, inputs.get("labels"))


def _is_below(numbers: Tensor, limit: int) -> bool:
    least, most = numbers.aminmax()
    return int(least) >= 0 and int(most) < limit


def _are_served(model: Any, types: Tensor) -> bool:
    if count := count_token_types(model):
        return _is_below(types, count)
    return ignores_token_types(model) or (not types.any() and zeros_change_nothing(model, "token_type_ids"))


def _require_idle_padding(model: Any, head: Head, batch: Batch, labels: Any) -> None:
    padding = ~batch.kept
    if batch.side not in head.sides:
        raise NotServedError(f"padding on the {batch.side} reaches this model's output")
    # A decoder's head finds the last token by its id, and ColBERT reads the states of masked [MASK] tokens.
    if (pad_token := pad_token_of(model)) is not None and (batch.ids[padding] != pad_token).any():
        raise NotServedError("its attention_mask hides tokens other than the config's pad_token_id")
    if labels is not None and any(each.ndim == 3 for each in tensors_in(head.example)):
        fits = isinstance(labels, Tensor) and labels.shape == padding.shape
        if not fits or (labels[padding.to(labels.device)] != _IGNORED_LABEL).any():
            raise NotServedError("its padding has labels")
