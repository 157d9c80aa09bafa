"""Runs one sequence at a time on the model's own forward pass and cache."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation.utils import ALL_CACHE_NAMES

from regraft.adapter import compat
from regraft.adapter.paged_model import body_of, outputs_of
from regraft.adapter.rewrite.twin import twin
from regraft.errors import UnsupportedModelError


@contextlib.contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _prepared(model: Any, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, dict[str, Any]]:
    """Stands in for the loop of `generate`, to take away the cache and inputs that it has made."""
    loop_only = ("logits_processor", "stopping_criteria", "generation_config")
    return input_ids, {name: value for name, value in kwargs.items() if name not in loop_only}


def _holds_past(model: Any, outputs: Any, cache: Any) -> bool:
    """Custom code may ignore the cache that it is given, and must then see the whole sequence in every pass."""
    if type(model).__module__.startswith("transformers."):  # RecurrentGemma's past is in its modules
        return True
    returned = any(outputs.get(name) is not None for name in ALL_CACHE_NAMES)  # RWKV's is called "state"
    return returned or (cache is not None and cache.get_seq_length() > 0)


class FallbackModel:
    """A twin of a model that runs one sequence at a time, on transformers' own cache."""

    def __init__(self, model: Any, source: Any, device: torch.device) -> None:
        self.module, self.device = twin(model), device
        self.positions = range(0)  # of the rows in the forward pass that is running
        self.all_logits = False  # so that a hook on the head sees those rows too
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        # A forward that was set on an instance may lead back to the user's own modules, in a way that no twin follows.
        self._shared = list(source.modules()) if any("forward" in vars(each) for each in model.modules()) else []
        self._source = source

    def _take_first_tokens(self) -> None:
        """The engine's sampler applies all other settings."""
        kept = ("bos_token_id", "decoder_start_token_id")
        tokens = {name: getattr(self._source.generation_config, name, None) for name in kept}
        self.module.generation_config = GenerationConfig(**tokens)

    def inputs(self, prompt: list[int] | Tensor) -> dict[str, Tensor]:
        self.positions = range(len(prompt))
        if isinstance(prompt, Tensor):
            return {"inputs_embeds": prompt[None].to(self.device, self.module.dtype)}
        return {"input_ids": torch.tensor([prompt], device=self.device)}

    def logits(self, prompt: Any, continuation: list[int], length: int | None = None) -> Tensor:
        """[continuation, vocabulary]: the logits that predict each of its tokens. `length` may leave the last unfed."""
        with _evaluating(self._shared):
            if self.is_encoder_decoder:
                labels = torch.tensor([continuation], device=self.device)
                encoded = self.module.get_encoder()(**self.inputs(prompt))
                self.positions = range(len(continuation))
                return self.module(encoder_outputs=encoded, labels=labels, use_cache=False).logits[0]
            fed = (prompt + continuation)[:length]
            inputs: dict[str, Any] = self.inputs(fed)
            if not self.all_logits and "logits_to_keep" in inspect.signature(self.module.forward).parameters:
                inputs["logits_to_keep"] = len(continuation) + 1
            return outputs_of(self.module, True, **inputs)[len(prompt) - 1 - len(fed) :][: len(continuation)]

    def hidden_states(self, prompt: list[int] | Tensor, token_types: list[int] | None = None) -> Tensor:
        types = {"token_type_ids": torch.tensor([token_types], device=self.device)} if token_types else {}
        with _evaluating(self._shared):
            body = self.module.get_encoder() if self.is_encoder_decoder else body_of(self.module)
            return body(**self.inputs(prompt), **types)[0][0]

    def decode(self, prompt: list[int] | Tensor, new_tokens: list[int]) -> Iterator[Tensor]:
        """Yields logits [1, vocabulary]. The caller appends a token to `new_tokens` before it asks for more."""
        self._take_first_tokens()
        model, inputs = self.module, self.inputs(prompt)
        mask = torch.ones(1, len(prompt), dtype=torch.long, device=self.device)
        prepare = functools.partial(model.generate, attention_mask=mask, max_new_tokens=1, custom_generate=_prepared)
        with _evaluating(self._shared):
            try:
                ids, state = prepare(**inputs)
            except AttributeError:  # the config of custom code may lack what a cache is built from
                ids, state = prepare(**inputs, use_cache=False)
        if self.all_logits:
            state.pop("logits_to_keep", None)
        first = 1 if self.is_encoder_decoder else len(prompt)  # rows in the first pass
        for fed in itertools.count():
            if fed and isinstance(prompt, Tensor) and not state.get("use_cache", True):
                raise UnsupportedModelError(f"{type(model).__name__} keeps no cache. Give token ids, not embeddings.")
            cached = fed > 0 and state.get("use_cache", True)
            self.positions = range(first + fed - 1 if cached else 0, first + fed)
            inputs = model.prepare_inputs_for_generation(
                ids, next_sequence_length=1 if cached else None, is_first_iteration=fed == 0, **state
            )
            with _evaluating(self._shared):
                outputs = model(**inputs, return_dict=True)
            state = compat.update_model_kwargs(model)(outputs, state, self.is_encoder_decoder)
            if fed == 0 and not _holds_past(model, outputs, state.get("cache")):
                state = {name: value for name, value in state.items() if name != "cache"} | {"use_cache": False}
            if fed == len(new_tokens):  # after an interruption, the tokens so far are fed again first
                yield outputs.logits[:, -1]
            ids = torch.cat([ids, ids.new_tensor([[new_tokens[fed]]])], 1)
