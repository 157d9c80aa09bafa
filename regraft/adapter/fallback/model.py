"""Forward passes over a batch, on the model's own code and cache."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.generation.utils import ALL_CACHE_NAMES, MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.utils import ModelOutput

from regraft.adapter import compat
from regraft.adapter.fallback.inputs import Inputs
from regraft.adapter.handover import Handover, decoder_start, take_over, without_sampling
from regraft.adapter.paged_model import body_of, pad_token_of
from regraft.adapter.rewrite.twin import in_eval_mode, reached_from, twin
from regraft.errors import UnsupportedModelError


def _holds_past(model: Any, outputs: Any, cache: Any) -> bool:
    """Custom code may ignore the cache that it is given, and must then see the whole sequence in every pass."""
    if type(model).__module__.startswith("transformers."):  # RecurrentGemma's past is in its modules
        return True
    returned = any(outputs.get(name) is not None for name in ALL_CACHE_NAMES)  # RWKV's is called "state"
    return returned or (cache is not None and cache.get_seq_length() > 0)


def _parameters(module: nn.Module) -> Mapping[str, Any]:
    return inspect.signature(module.forward).parameters


class FallbackModel:
    """A twin of a model that runs on transformers' own cache. `Batching` knows which rows may share a pass."""

    def __init__(self, model: Any, source: Any, device: torch.device) -> None:
        self.module, self.device, self.source = twin(model), device, source
        self.positions = range(0)  # of each row's tokens in the forward pass that is running
        self.is_hooked = False  # a hook on the head must see all those tokens, and a batch must keep its rows
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        pad_id = pad_token_of(model)
        size = getattr(model.config.get_text_config(), "vocab_size", None) or 0
        self.pad_id = pad_id if isinstance(pad_id, int) and 0 <= pad_id < size else 0
        self._shared = reached_from(model, source)
        inner = [each for each in self.module.modules() if each is not self.module]
        self._inner_configs = [(each, each.generation_config) for each in inner if "generation_config" in vars(each)]

    def evaluating(self) -> contextlib.AbstractContextManager:
        return in_eval_mode(self._shared)

    def _arguments(self, inputs: Inputs, with_mask: bool = False) -> dict[str, Any]:
        self.positions = range(inputs.width)
        arguments = {name: self._placed(value) for name, value in inputs.values.items()}
        if not (with_mask or inputs.is_padded):  # custom code need not take one
            del arguments["attention_mask"]
        return arguments

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and value.ndim > 1:
            return value.to(self.device, self.module.dtype)
        return value.to(self.device, copy=True)  # a `generate` of the model's own may write to the ids

    def logits(self, inputs: Inputs, last: int) -> Tensor:
        """[rows, tokens, vocabulary] at the labels if there are any, and otherwise at the `last` tokens."""
        arguments = self._arguments(inputs)
        with self.evaluating():
            if inputs.labels is not None:
                return self._logits_at_labels(arguments, inputs.labels.to(self.device, copy=True))
            if not self.is_hooked and "logits_to_keep" in _parameters(self.module):
                arguments["logits_to_keep"] = last
            return self.module(**arguments, use_cache=False).logits[:, -last:]

    def _logits_at_labels(self, source: dict[str, Any], labels: Tensor) -> Tensor:
        encoded = self.module.get_encoder()(**source)
        self.positions = range(labels.shape[1])
        # The decoder starts as in `generate`. Given `labels`, some models would start with the last of those.
        start = decoder_start(self.source.generation_config)
        target = {"labels": labels}
        if isinstance(start, int):
            target = {"decoder_input_ids": functional.pad(labels.where(labels >= 0, self.pad_id), (1, -1), value=start)}
        return self.module(**source, **target, encoder_outputs=encoded, use_cache=False).logits

    def hidden_states(self, inputs: Inputs) -> Tensor:
        """[rows, tokens, width]: the last ones, or an encoder-decoder's encoder's."""
        with self.evaluating():
            if inputs.has_media:
                return self._hidden_states_with_media(inputs)
            body = self.module.get_encoder() if self.is_encoder_decoder else body_of(self.module)
            return body(**self._arguments(inputs))[0]

    def _hidden_states_with_media(self, inputs: Inputs) -> Tensor:
        model, ids, state, _ = self.hand_over(inputs)
        if model.config.is_encoder_decoder:
            unread = [name for name in inputs.values if name.startswith("decoder_")]
            hidden = None if unread else state["encoder_outputs"][0]
        else:
            arguments, body = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **state), body_of(model)
            arguments = {name: x for name, x in arguments.items() if name != "logits_to_keep" and x is not None}
            # The body's **kwargs would swallow what only the whole model reads.
            unread = [name for name in arguments if name in _parameters(model) and name not in _parameters(body)]
            unread = [name for name in unread if name in inputs.values or name == "mm_encoder_outputs"]
            hidden = None if unread or body is model else body(**arguments)[0]
        if hidden is None or hidden.shape[1] != inputs.width:
            cause = f"would not depend on {unread[0]}" if unread else "are not one for each token"
            raise UnsupportedModelError(f"The hidden states of {type(self.module).__name__} {cause}. Call the model.")
        return hidden

    def hand_over(self, inputs: Inputs) -> Handover:
        for module, config in [(self.module, self.source.generation_config), *self._inner_configs]:
            module.generation_config = without_sampling(config)
        with self.evaluating():
            return take_over(self.module, self._arguments(inputs, with_mask=True))


def _forget_states(model: Any) -> None:
    """RecurrentGemma keeps its state in its modules, where a prompt of one token would go on from the last run's."""
    for module in (each for each in model.modules() if type(each).__module__.startswith("transformers.")):
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and name.endswith(("_state", "_states")):
                vars(module)[name] = None


class Run:
    """A batch in the state that the loop of `generate` keeps. Making one computes the prompts.

    Some models keep a part of that state in their modules, so a model has one run at a time.
    """

    def __init__(self, model: FallbackModel, inputs: Inputs) -> None:
        self._owner, self._has_media = model, inputs.has_media
        _forget_states(model.module)
        self._model, self._ids, self._state, self.eos = model.hand_over(inputs)
        self._is_encoder_decoder = bool(self._model.config.is_encoder_decoder)
        if len(self._ids) != inputs.rows:
            raise UnsupportedModelError(
                f"The `generate` of {type(model.module).__name__} makes {len(self._ids)} sequences of "
                f"{inputs.rows} prompts. Call model.generate."
            )
        if model.is_hooked:
            self._state.pop("logits_to_keep", None)
        embeddings = None if self._is_encoder_decoder else self._state.get("inputs_embeds")
        self._has_embeddings = embeddings is not None
        self.start: int = (self._ids if embeddings is None else embeddings).shape[1]  # the decoder's first tokens
        self.fed = 0  # the tokens after those
        outputs = self._forward(0)
        if not _holds_past(self._model, outputs, self._state.get("cache")):
            self._state = {name: x for name, x in self._state.items() if name != "cache"} | {"use_cache": False}
        self.logits: Tensor = outputs.logits[:, -1:].clone()  # [rows, tokens, vocabulary], of the latest tokens

    @property
    def rows(self) -> int:
        return len(self._ids)

    @property
    def _is_cached(self) -> bool:
        return self._state.get("use_cache", True)

    @property
    def reads_media_again(self) -> bool:
        """In every pass, so that its rows must stay as they are."""
        return self._has_media and not self._is_cached

    def feed(self, tokens: Sequence[Sequence[int]]) -> None:
        """One pass, with equally many new tokens for each row."""
        if self._has_embeddings and not self._is_cached:
            raise UnsupportedModelError(f"{type(self._model).__name__} keeps no cache. Give token ids, not embeddings.")
        count = len(tokens[0])
        for _ in range(count - 1):
            self._update(ModelOutput())
        if "logits_to_keep" in self._state:
            self._state["logits_to_keep"] = count
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)], 1)
        self.fed += count
        self.logits = self._forward(count).logits[:, -count:]

    def _forward(self, count: int) -> Any:
        cached, end = count > 0 and self._is_cached, self.start + self.fed
        self._owner.positions = range(end - count if cached else 0, end)
        inputs = self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=count if cached else None, is_first_iteration=count == 0, **self._state
        )
        with self._owner.evaluating():
            outputs = self._model(**inputs, return_dict=True)
        self._update(outputs)
        return outputs

    def _update(self, outputs: Any) -> None:
        self._state = compat.update_model_kwargs(self._model)(outputs, self._state, self._is_encoder_decoder)

    def reorder(self, rows: Sequence[int]) -> None:
        """Keeps these rows. For some models that fails, or misses a part of the state: ask `Batching.reorders`."""
        index, before = torch.tensor(rows, device=self._ids.device), self.rows

        def chosen(value: Any, axis: int = 0) -> Any:
            if isinstance(value, ModelOutput):
                return type(value)(**{name: chosen(part) for name, part in value.items()})
            has_rows = isinstance(value, Tensor) and value.ndim > axis and value.shape[axis] == before
            return value.index_select(axis, index.to(value.device)) if has_rows else value

        for name, value in self._state.items():
            if name == "cache" and value is not None:
                value.reorder_cache(index)
            elif name == "position_ids" and value is not None:  # [axes, rows, tokens] if there are several axes
                self._state[name] = chosen(value, value.ndim - 2)
            elif name not in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL:
                self._state[name] = chosen(value)
        self._ids, self.logits = chosen(self._ids), chosen(self.logits)
