"""Readies the prompts that have media, or a source, for the paged steps."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationMixin

from regraft.adapter.checkpoint.loading import missing_towers
from regraft.adapter.handover import GENERATION_SETTINGS, decoder_start
from regraft.adapter.media.encoder import MediaEncoder
from regraft.adapter.media.inputs import InputRow, count_placeholders, placeholders_of, reads_media
from regraft.adapter.media.rows import MediaRows
from regraft.adapter.media.sources import Source
from regraft.engine.lifecycle import AnyStepper
from regraft.engine.loop import Loop, require_looked
from regraft.errors import RequestError, UnsupportedModelError, describe
from regraft.layers.lora import selecting
from regraft.runtime.stepper import Stepper
from regraft.sampling.parameters import Sampling
from regraft.text.prompts import Prompt

Result = TypeVar("Result")
Unread = Prompt | str | Callable[[], Prompt | str]  # a conversation's media are read only when their turn comes
_Batches = dict[tuple[int, str | None], list[MediaRows | Source] | str]  # by the id of each, and the adapter

_KEYWORDS = {field.name for field in dataclasses.fields(Sampling)}
_OF_GENERATE = set(inspect.signature(GenerationMixin.generate).parameters)
# These act only in or after the loop of `generate`, which the engine's own takes the place of.
_FOR_THE_LOOP = re.compile(r"(return|output|condition)_.*|.*_threshold|labels|cache")


def _misplaced(name: str) -> str | None:
    """Where it belongs, if a key of a processor's output is no input of the model."""
    if _FOR_THE_LOOP.fullmatch(name) or name in _OF_GENERATE:
        return "for that, use regraft.patch and the model's own methods"
    if name in _KEYWORDS:
        return "give it as a keyword"
    return "set it in engine.model.generation_config" if name in GENERATION_SETTINGS else None


class MediaReader:
    """Runs the towers for one call, between the steps of others."""

    def __init__(self, loop: Loop, stepper: AnyStepper, model: Any) -> None:
        self._loop, self._stepper, self._model = loop, stepper, model
        self.placeholders = placeholders_of(model)
        self._has_source = bool(model.config.is_encoder_decoder and model.can_generate())

    def with_encoder(self, work: Callable[[MediaEncoder], Result], adapter: str | None = None) -> Result:
        """What `work` returns or raises."""
        prepared = self._stepper.prepared

        def with_adapter() -> Result:
            prepared.require_unhooked_media()
            with selecting(prepared.adapters[adapter] if adapter else None):
                return work(prepared.media)

        return self._loop.between_steps(with_adapter)

    def fault(self, prompt: Prompt) -> str | None:
        """What can be told with no work."""
        if prompt.inputs is None:
            return self._text_fault(prompt)
        if (reason := missing_towers(self._model)) or not reads_media(self._model):
            return f"it has media, and {reason or f'{type(self._model).__name__} reads only text'}"
        for name in prompt.inputs.batch:
            if remedy := _misplaced(name):
                return f"it has {name} among the model's inputs; {remedy}"
        if self._loop.lifecycle.options.ranks > 1:
            return f"it has {', '.join(prompt.inputs.batch)}, and on several ranks the engine reads only text"
        return None

    def _text_fault(self, prompt: Prompt) -> str | None:
        model = self._model
        if self._has_source and model.main_input_name != "input_ids":
            return f"{type(model).__name__} reads {model.main_input_name}; give the output of engine.processor"
        if self.placeholders and (tokens := self.placeholders.intersection(prompt.token_ids)):
            return f"it has the placeholder {min(tokens)} and no media; give the processor's whole output"
        if self._has_source and not isinstance(decoder_start(model.generation_config), int | None):
            return "the generation config has several decoder_start_token_ids; give each prompt its decoder_input_ids"
        return self.source_fault(len(prompt)) if self._has_source else None

    def source_fault(self, length: int) -> str | None:
        if isinstance(self._stepper, Stepper) and length > (most := self._stepper.max_source_length):
            return f"its source needs {length} tokens of the cache, which holds {most}; raise cache_tokens"
        return None

    def with_source(self, prompt: Prompt) -> Prompt:
        """For an encoder-decoder's text."""
        if not self._has_source or prompt.source is not None or prompt.inputs:
            return prompt
        start = decoder_start(self._model.generation_config)
        text = prompt.token_ids if prompt.embeddings is None else prompt.embeddings
        return dataclasses.replace(prompt, source=Source([start or 0], text))

    def read(
        self, prompts: Sequence[Unread], adapters: Sequence[str | None], check: Callable[[int, Prompt], Prompt | str]
    ) -> list[Prompt | str]:
        """Each prompt as the stepper takes it, or the cause of its being bad. `check` sees those that were unread.

        If the paged steps cannot take the media, the engine goes into fallback mode.
        """
        if any(callable(each) or (isinstance(each, Prompt) and each.inputs) for each in prompts):
            require_looked()
        batches: _Batches = {}
        try:
            return [
                # Nothing else holds a conversation's batch, so that its pictures are freed before the next are read.
                self._read(check(at, prompt) if isinstance(prompt := given(), Prompt) else prompt, adapter, {})
                if callable(given)
                else self._read(given, adapter, batches)
                for at, (given, adapter) in enumerate(zip(prompts, adapters, strict=True))
            ]
        except UnsupportedModelError as error:
            if not isinstance(self._stepper, Stepper):
                raise
            self._stepper = self._loop.fall_back(error)
        return self.read(prompts, adapters, check)

    def _read(self, prompt: Prompt | str, adapter: str | None, batches: _Batches) -> Prompt | str:
        if isinstance(prompt, str) or (inputs := prompt.inputs) is None:
            return prompt if isinstance(prompt, str) else self.with_source(prompt)
        if adapter and (module := self._stepper.prepared.left_out[adapter]):
            return f"it has media, and load_adapter cannot apply {adapter!r} to {module}; use PEFT and regraft.wrap"
        if not isinstance(self._stepper, Stepper):
            ids, named = inputs.batch.get("input_ids"), self.placeholders
            is_unused = named and ids is not None and not count_placeholders(ids, named)
            return (_unused(inputs.batch) if is_unused else None) or prompt
        if (key := (id(inputs.batch), adapter)) not in batches:
            batches[key] = self._encoded(inputs, adapter)
        found = batches[key]
        return found if isinstance(found, str) else self._holding(prompt, found[inputs.row])

    def _holding(self, prompt: Prompt, found: MediaRows | Source) -> Prompt | str:
        if isinstance(found, Source):
            return self.source_fault(len(found)) or dataclasses.replace(prompt, inputs=None, source=found)
        # `at_content` may have put tokens after those that the processor gave.
        return dataclasses.replace(prompt, inputs=None, media=found.extended(prompt.token_ids[len(found.ids) :]))

    def _encoded(self, inputs: InputRow, adapter: str | None) -> list[MediaRows | Source] | str:
        config, batch = self._model.generation_config, inputs.batch

        def encode(encoder: MediaEncoder) -> list[MediaRows | Source]:
            try:
                start = encoder.prepare(batch, config)
                if len(start.ids) != inputs.rows:
                    raise ValueError(f"the model makes {len(start.ids)} requests of its {inputs.rows}")
                return encoder.rows_of(start, range(inputs.rows))
            except (UnsupportedModelError, ValueError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                encoder.run_stock(batch, config)  # if that fails too, the inputs are at fault
                raise UnsupportedModelError(f"its media do not run on the engine ({describe(error)})") from error

        try:
            found = self.with_encoder(encode, adapter)
        except UnsupportedModelError as error:
            if "position_ids" not in batch:
                raise
            return f"the engine cannot follow its position_ids ({error}); leave them out"
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except RequestError as error:
            return str(error)
        except Exception as error:
            self._loop.lifecycle.require_open()
            return f"the model cannot read {'it' if inputs.rows == 1 else 'their batch'} ({describe(error)})"
        is_unused = all(isinstance(each, MediaRows) and not each.rows for each in found)
        return (_unused(batch) if is_unused else None) or found


def _unused(batch: Mapping[str, Any]) -> str | None:
    """The cause, if a batch whose tokens leave no place for media has some."""
    floats = (name for name, each in batch.items() if isinstance(each, Tensor) and each.is_floating_point())
    media = ", ".join(name for name in floats if name != "attention_mask" and batch[name].numel())
    return f"it has {media} and no placeholder for them; make it with the model's processor" if media else None
