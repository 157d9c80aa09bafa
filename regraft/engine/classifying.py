"""The work of `classify`: the body on the engine, and the pooler and head in the model's own code."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.heads.head import head_of, ignores_token_types, padded, without_cache
from regraft.adapter.heads.own_forward import whole_model
from regraft.adapter.paged_model import pad_token_of
from regraft.adapter.rewrite.twin import in_eval_mode, reached_from
from regraft.adapter.token_types import count_token_types
from regraft.engine.reducing import HELD_TOKENS, StatesRequest
from regraft.engine.request_builder import RequestBuilder
from regraft.errors import RequestError, UnsupportedModelError
from regraft.text.prompts import Prompt, refuse
from regraft.text.truncation import TextReader


def _without_types(prompts: Any) -> Any:
    if isinstance(prompts, Mapping):
        return {name: x for name, x in prompts.items() if name != "token_type_ids" or "input_ids" not in prompts}
    is_list = isinstance(prompts, list | tuple)
    return [_without_types(x) if isinstance(x, Mapping) else x for x in prompts] if is_list else prompts


class Classification:
    """One call of `classify`. Making it reads and checks the prompts."""

    def __init__(
        self, builder: RequestBuilder, model: Any, reader: TextReader, prompts: Any, between_steps: Callable
    ) -> None:
        self._builder, self._model, self._between_steps = builder, model, between_steps
        self._types, self._ignores_types = count_token_types(model), ignores_token_types(model)
        if model.can_generate():
            raise self._no_head()
        if type(prompts) is tuple and len(prompts) == 2 and all(isinstance(each, str) for each in prompts):
            raise RequestError('A pair is {"text": ..., "text_pair": ...}. Give two separate texts as a list.')
        read = reader.read(_without_types(prompts) if self._ignores_types else prompts, pairs=True)
        refuse({index: cause for index, prompt in enumerate(read) if (cause := self._fault(prompt))})
        self.prompts = [self._as_read(prompt) for prompt in read if isinstance(prompt, Prompt)]
        self._head = between_steps(lambda: head_of(builder.prepared, model))
        if self._head.example is not None:
            self._logits(self._head.example)

    @property
    def runs_in_steps(self) -> bool:
        """Else the whole model runs its own code, where a hook sees what it would without the engine."""
        unserved = (x.embeddings is not None or (x.token_types and not self._types) for x in self.prompts)
        return not (self._head.why_not or self._builder.prepared.hooks.active or any(unserved))

    def requests(self) -> list[StatesRequest]:
        return self._builder.adopt([StatesRequest(index, prompt, None) for index, prompt in enumerate(self.prompts)])

    def reduce(self, ended: list[StatesRequest]) -> list[Tensor]:
        """The logits of requests that have ended."""
        head, results = self._head, dict[StatesRequest, Tensor]()
        order = sorted(ended, key=lambda request: -len(request.prompt))

        def run() -> None:
            while order:
                count = 2 * HELD_TOKENS // len(order[0].prompt) if head.ignores_padding and "right" in head.sides else 1
                group, order[:] = order[: count or 1], order[count or 1 :]
                inputs = self._inputs(prompts := [request.prompt for request in group])
                states = padded([request.take_states() for request in group], inputs["attention_mask"])
                results.update(zip(group, self._split(head.in_float32(states, inputs), prompts), strict=True))

        self._between_steps(run)
        return [results[request] for request in ended]

    def on_own_code(self) -> Iterator[tuple[int, Tensor]]:
        """Each prompt's index and logits. Only prompts of one length share a pass, since padding may change them."""
        prepared, options = self._builder.prepared, without_cache(self._model)
        model = self._between_steps(lambda: whole_model(prepared, self._model, self._head))

        def run(prompts: list[Prompt]) -> list[Tensor]:
            with in_eval_mode(reached_from(model, self._model)):
                return self._split(model(**self._inputs(prompts), **options), prompts)

        for group in self._groups(self._head.ignores_padding and not prepared.hooks.active):
            prompts = [self.prompts[index] for index in group]
            yield from zip(group, self._between_steps(functools.partial(run, prompts)), strict=True)

    def gathered(self, results: list[Tensor]) -> Tensor | list[Tensor]:
        """[prompts, labels], or from a head that labels tokens the list."""
        if results:
            return results if results[0].ndim > 1 else torch.stack(results)
        example = self._head.example
        shape = (1, self._model.config.num_labels) if example is None else self._logits(example).shape
        return [] if len(shape) > 2 else torch.empty(0, *shape[1:], dtype=torch.float32)

    def _groups(self, batched: bool) -> Iterator[list[int]]:
        prompts = self.prompts
        if not batched or any(prompt.embeddings is not None for prompt in prompts):
            yield from ([index] for index in range(len(prompts)))
            return
        by_length = collections.defaultdict(list)
        for index, prompt in enumerate(prompts):
            by_length[len(prompt)].append(index)
        for length, same in by_length.items():
            count = HELD_TOKENS // length or 1
            yield from (same[first : first + count] for first in range(0, len(same), count))

    def _as_read(self, prompt: Prompt) -> Prompt:
        return dataclasses.replace(prompt, token_types=None) if self._ignores_types and prompt.token_types else prompt

    def _fault(self, prompt: Prompt | str) -> str | None:
        if isinstance(prompt, str):
            return prompt.replace(
                "use engine.chat", "give the text that the tokenizer's apply_chat_template makes of it"
            )
        if prompt.inputs is not None:
            return "it has media, which classify does not take; give text or token ids"
        if 0 < self._types <= max(prompt.token_types or [0]):
            return f"the tokenizer gives it the token type {max(prompt.token_types or [0])}, which the model lacks"
        cause = self._builder.fault(prompt, 0)
        return cause and f"{cause}, or give text and truncation=True"

    def _inputs(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """Padded on the right."""
        prepared, width = self._builder.prepared, max(map(len, prompts))

        def batch(rows: Iterator[list[int]], padding: int = 0) -> Tensor:
            return torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=prepared.backend.device)

        inputs = {"attention_mask": batch([1] * len(prompt) for prompt in prompts)}
        if any(prompt.token_types for prompt in prompts):
            inputs["token_type_ids"] = batch(prompt.token_types or [] for prompt in prompts)
        if (embeddings := prompts[0].embeddings) is not None:
            return inputs | {"inputs_embeds": embeddings[None].to(prepared.backend.device, prepared.dtype)}
        return inputs | {"input_ids": batch((prompt.token_ids for prompt in prompts), pad_token_of(self._model) or 0)}

    def _split(self, output: Any, prompts: Sequence[Prompt]) -> list[Tensor]:
        logits = self._logits(output).float()
        rows = [row[: len(x)].clone() if row.ndim > 1 else row for row, x in zip(logits, prompts, strict=True)]
        if any(row.isnan().any() for row in ([logits] if logits.ndim < 3 else rows)):
            raise FloatingPointError(
                "The model's logits are NaN. If it runs in float16, load it in bfloat16 or float32."
            )
        return rows

    def _logits(self, output: Any) -> Tensor:
        logits = output.get("logits") if isinstance(output, Mapping) else output
        if not isinstance(logits, Tensor):
            raise self._no_head()
        return logits

    def _no_head(self) -> UnsupportedModelError:
        other = "engine.generate or engine.score" if self._model.can_generate() else "engine.embed"
        return UnsupportedModelError(f"{type(self._model).__name__} has no classification head. Use {other}.")
