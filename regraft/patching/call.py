"""What the engine's stand-ins for transformers' decoding loops share: reading a loop's arguments into requests."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria

from regraft.adapter.lora.modules import base_of
from regraft.adapter.media.encoder import LoopInputs, MediaEncoder
from regraft.adapter.media.inputs import reads_media
from regraft.adapter.media.sources import Source
from regraft.adapter.prepared_model import PreparedModel
from regraft.engine.engine import Engine
from regraft.engine.request_builder import RequestBuilder
from regraft.errors import UnsupportedModelError, describe
from regraft.patching.limits import NotServedError, other_inputs, padding, require_fixed_frequencies, require_row_by_row
from regraft.patching.stock_check import disagreement
from regraft.patching.transcript import Transcript, filled_on_first_use
from regraft.text.prompts import Prompt

Result = TypeVar("Result")

# For each model, why a kind of call is not served, or None if it is.
_verdicts: weakref.WeakKeyDictionary[PreparedModel, dict[Any, str | None]] = weakref.WeakKeyDictionary()


def require_paged(prepared: PreparedModel) -> None:
    if prepared.reason:
        raise NotServedError(f"the engine is in fallback mode, because {prepared.reason}")


def _require_same_as_stock(prepared: PreparedModel, rows: int) -> None:
    known = _verdicts.setdefault(prepared, {})
    rows = rows if prepared.watch.has_users_code else 2  # such code may treat the rows of a batch apart
    if rows not in known:
        known[rows] = disagreement(prepared, rows)
    if reason := known[rows]:
        raise NotServedError(reason)


def with_encoder(builder: RequestBuilder, kind: Any, work: Callable[[MediaEncoder], Result]) -> Result:
    """Raises NotServedError if the work fails. If the model is the cause, this `kind` of work is not tried again."""
    require_paged(builder.prepared)
    known = _verdicts.setdefault(builder.prepared, {})
    try:
        if not known.get(kind):
            return builder.media.with_encoder(work)
    except UnsupportedModelError as error:
        known[kind] = describe(error)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # for bad inputs, transformers then raises its own
        raise NotServedError(f"its media do not run on the engine ({describe(error)})") from None
    raise NotServedError(known[kind])


class LoopCall:
    """One call of a decoding loop, with that loop's arguments. Raises NotServedError, with no effect."""

    def __init__(
        self,
        engine: Engine,
        builder: RequestBuilder,
        input_ids: Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: Any = None,  # the config has it too
        **model_inputs: Any,
    ) -> None:
        self._engine, self._builder, self._prepared = engine, builder, builder.prepared
        self._model, self._config, self._cache = base_of(engine.model), generation_config, model_inputs.get("cache")
        self._input_ids, self._criteria, self._streamer = input_ids, stopping_criteria, streamer
        self._processors, self._has_encoder = logits_processor, bool(self._model.config.is_encoder_decoder)
        others = other_inputs(model_inputs, reads_media(self._model) and engine.options.ranks == 1)
        require_row_by_row(logits_processor, len(input_ids))
        inputs = self._inputs = input_ids if inputs_embeds is None or self._has_encoder else inputs_embeds
        if input_ids.ndim != 2 or not len(input_ids) or input_ids.shape[1] not in (0, inputs.shape[1]):
            raise NotServedError("its input_ids are not a batch of sequences, as long as any inputs_embeds")
        mask = None if self._has_encoder else model_inputs.get("attention_mask")
        self._pads = padding(inputs, mask, None if others else model_inputs.get("position_ids"))
        require_paged(self._prepared)
        if not self._has_encoder:
            _require_same_as_stock(self._prepared, len(input_ids))
        if engine.options.ranks > 1 and any(isinstance(each, MaxTimeCriteria) for each in stopping_criteria):
            raise NotServedError("it sets max_time, on which ranks would not agree")
        if generation_config.cache_implementation == "quantized":
            raise NotServedError("it asks for a quantised cache")
        if others and inputs is not input_ids:
            raise NotServedError("it has media beside inputs_embeds")

        lengths = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
        self._new_tokens = max(min(lengths, default=generation_config.max_length) - input_ids.shape[1], 1)
        require_fixed_frequencies(self._prepared, inputs.shape[1] + self._new_tokens)
        if inputs.shape[1] - min(self._pads) + self._new_tokens > engine.max_length:
            raise NotServedError("its output could run past engine.max_length; lower max_new_tokens")
        self._media = {name: x for name, x in model_inputs.items() if name != "tokenizer"} if others else None

    def _requests_of(self, repeats: int, count: int, settings: Any) -> list[Any]:
        """`count` for each prompt. `generate` has repeated each one's row `repeats` times."""
        rows = range(0, len(self._input_ids), repeats)
        prompts = self._read_prompts(rows) if self._media is None else self._read_media(rows, self._media)
        requests = []
        for index, (prompt, row) in enumerate(zip(prompts, self._input_ids[::repeats].tolist(), strict=True)):
            requests += self._builder.samples(index, prompt, settings, count, shared_seed=True, context=row)
        return requests

    def _read_prompts(self, rows: range) -> list[Prompt]:
        prompts, _ = self._builder.reader.read([self._inputs[row, self._pads[row] :] for row in rows])
        if cause := next((prompt for prompt in prompts if isinstance(prompt, str)), None):
            raise NotServedError(f"in a row of its input, {cause}")
        return prompts  # type: ignore[return-value]

    def _read_media(self, rows: range, inputs: dict[str, Any]) -> list[Prompt]:
        kind, start = frozenset(inputs), LoopInputs(self._input_ids, inputs)
        found = with_encoder(self._builder, kind, lambda encoder: encoder.rows_of(start, rows))
        for each in found:
            if isinstance(each, Source) and (cause := self._builder.media.source_fault(len(each))):
                raise NotServedError(cause)
        return [Prompt([], source=each) if isinstance(each, Source) else Prompt(each.ids, media=each) for each in found]

    def _sampling_fields(self) -> dict[str, Any]:
        eos = [each.eos_token_id.view(-1).tolist() for each in self._criteria if type(each) is EosTokenCriteria]
        return {
            "do_sample": bool(self._config.do_sample),
            "max_new_tokens": self._new_tokens,
            "eos_token_ids": frozenset(token for tokens in eos for token in tokens if token >= 0),
            "seed": int(torch.randint(1 << 62, (), device="cpu")) if self._config.do_sample else None,
        }

    def _transcript(self, fed: Tensor) -> Transcript:
        """`fed` [rows, count] are the new tokens but for the last."""
        return Transcript(self._inputs.clone(), self._pads, fed.clone(), self._media)

    def _cache_after(self, transcript: Transcript) -> Any:
        return (
            None
            if self._cache is None
            else filled_on_first_use(self._cache, self._model, self._prepared.watch, transcript)
        )
