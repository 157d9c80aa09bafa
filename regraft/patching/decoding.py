"""One call of a patched `generate`.

The engine runs each row as a request, without its padding and at its own pace. The caller's thread follows behind and
puts the tokens together a column at a time, so streamers and stopping criteria see what transformers shows them.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from regraft.adapter import compat
from regraft.adapter.lora.modules import base_of
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.twin import twin
from regraft.engine.engine import Engine
from regraft.engine.request_builder import RequestBuilder
from regraft.engine.submission import Submission
from regraft.patching.hidden_states import HiddenStates
from regraft.patching.limits import NotServedError, padding, require_no_other_inputs, require_row_by_row
from regraft.patching.stock_check import disagreement
from regraft.patching.transcript import Transcript, filled_on_first_use
from regraft.runtime.requests import GenerateRequest
from regraft.sampling.generation import Generation
from regraft.sampling.resolution import ResolvedSampling
from regraft.text.prompts import Prompt

# A generation's raw logits and processed scores at a position.
Observed = dict[tuple[Generation, int], tuple[Tensor, Tensor]]

_disagreements: weakref.WeakKeyDictionary[PreparedModel, dict[int, str | None]] = weakref.WeakKeyDictionary()


def _observe(observed: Observed, generation: Generation, token: int, logits: Tensor, scores: Tensor) -> None:
    observed[generation, len(generation.token_ids) - 1] = logits, scores


def _read_prompts(builder: RequestBuilder, inputs: Tensor, pads: list[int], new_tokens: int) -> list[Prompt]:
    prompts, _ = builder.reader.read([row[count:] for row, count in zip(inputs, pads, strict=True)])
    for prompt in prompts:
        if isinstance(prompt, str):
            raise NotServedError(f"in a row of its input, {prompt}")
        if builder.fault(prompt, new_tokens):
            raise NotServedError("its output could run past engine.max_length; lower max_new_tokens")
    return prompts  # type: ignore[return-value]


def _require_same_as_stock(prepared: PreparedModel, rows: int) -> None:
    if prepared.reason:  # transformers would at least run the rows together
        raise NotServedError(f"the engine is in fallback mode, because {prepared.reason}")
    known = _disagreements.setdefault(prepared, {})
    rows = rows if prepared.watch.has_users_code else 2  # such code may treat the rows of a batch apart
    if rows not in known:
        known[rows] = disagreement(prepared, rows)
    if reason := known[rows]:
        raise NotServedError(reason)


class DecodingCall:
    """The engine in place of transformers' decoding loop, with that loop's arguments.

    Raises NotServedError, with no effect, if the call is not served.
    """

    def __init__(
        self,
        engine: Engine,
        input_ids: Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: Any = None,  # the config has it too
        **model_inputs: Any,
    ) -> None:
        require_no_other_inputs(model_inputs)
        require_row_by_row(logits_processor, len(input_ids))
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if input_ids.ndim != 2 or not len(input_ids) or input_ids.shape[1] not in (0, inputs.shape[1]):
            raise NotServedError("its input_ids are not a batch of sequences, as long as any inputs_embeds")
        pads = padding(inputs, attention_mask, position_ids)
        self._engine, builder = engine, engine.request_builder()
        prepared = self._prepared = builder.prepared
        _require_same_as_stock(prepared, len(input_ids))
        if engine.options.ranks > 1 and any(isinstance(each, MaxTimeCriteria) for each in stopping_criteria):
            raise NotServedError("it sets max_time, on which ranks would not agree")

        self._input_ids, self._criteria, self._streamer = input_ids, stopping_criteria, streamer
        self._inputs, self._pads, self._processors = inputs, pads, logits_processor
        self._model, self._cache = base_of(engine.model), model_inputs.get("cache")
        self._config = config = generation_config
        # With no EOS criterion, transformers lets a row that has stopped run on until all have.
        self._pads_stopped_rows = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        if self._pads_stopped_rows and compat.pad_token_tensor(config) is None:
            raise NotServedError("it has an EOS criterion but no pad_token_id")
        lengths = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
        new_tokens = max(min(lengths, default=config.max_length) - input_ids.shape[1], 1)
        if 0 < (original := prepared.model.rope_scaling.original) < inputs.shape[1] + new_tokens:  # type: ignore[union-attr]
            raise NotServedError(f"past {original} tokens, the rotary frequencies depend on the whole batch")
        samples = config.num_return_sequences  # `generate` has repeated each row this many times
        prompts = _read_prompts(builder, inputs[::samples], pads[::samples], new_tokens)

        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        self._observed: Observed | None = {} if wants_scores else None
        settings = self._settings(logits_processor, new_tokens)
        self._requests: list[GenerateRequest] = []
        for index, (prompt, row) in enumerate(zip(prompts, input_ids[::samples].tolist(), strict=True)):
            self._requests += builder.samples(index, prompt, settings, samples, shared_seed=True, context=row)
        self._hidden_states = None
        if config.return_dict_in_generate and config.output_hidden_states:
            if engine.options.ranks > 1:
                raise NotServedError("it asks for hidden states on several ranks")
            self._hidden_states = HiddenStates(prepared, config)
            for request in self._requests:
                request.hidden_states = {}

    def _settings(self, processors: Any, new_tokens: int) -> ResolvedSampling:
        eos = [each.eos_token_id.view(-1).tolist() for each in self._criteria if type(each) is EosTokenCriteria]
        # If rows must wait for others to end, no column is complete until they do. The engine has to stop those.
        queues = len(self._input_ids) > self._engine.max_requests
        stop_strings = [each for each in self._criteria if type(each) is StopStringCriteria]
        return ResolvedSampling.stock(
            processors,
            self._config.num_return_sequences,
            stopping_criteria=tuple(stop_strings) if queues and self._pads_stopped_rows else (),
            do_sample=bool(self._config.do_sample),
            max_new_tokens=new_tokens,
            eos_token_ids=frozenset(token for tokens in eos for token in tokens if token >= 0),
            seed=int(torch.randint(1 << 62, (), device="cpu")) if self._config.do_sample else None,
            observer=None if self._observed is None else functools.partial(_observe, self._observed),
        )

    def run(self) -> Any:
        with self._engine.submit(look_for_changes=False) as submission:
            submission.add(self._requests)
            return self._assemble(submission)

    def _assemble(self, submission: Submission) -> Any:
        config, sequences, requests = self._config, self._input_ids, self._requests
        as_dict, device = config.return_dict_in_generate, sequences.device
        scores: Any = () if as_dict and config.output_scores else None
        logits: Any = () if as_dict and config.output_logits else None
        pad = int(compat.pad_token_tensor(config)) if self._pads_stopped_rows else 0
        stopped = torch.zeros(len(requests), dtype=torch.bool, device=device)
        running, lengths = dict(enumerate(requests)), [0] * len(requests)
        while not stopped.all():
            position = sequences.shape[1] - self._input_ids.shape[1]
            column = [pad] * len(requests)
            for row, request in running.items():
                column[row], lengths[row] = self._token(submission, request, position), position + 1
            if self._observed is not None:
                found = {row: self._observed.pop((each.generation, position)) for row, each in running.items()}
                logits = None if logits is None else (*logits, self._stacked(found, 0))
                scores = None if scores is None else (*scores, self._stacked(found, 1))
            tokens = torch.tensor(column, device="cpu")
            sequences = torch.cat([sequences, tokens.to(device)[:, None]], 1)
            stopped = stopped | self._criteria(sequences, scores)
            if self._streamer is not None:
                self._streamer.put(tokens)
            if self._pads_stopped_rows and stopped.any():
                submission.cancel([running.pop(row) for row in stopped.nonzero()[:, 0].tolist() if row in running])
        if self._streamer is not None:
            self._streamer.end()
        if not as_dict:
            return sequences
        transcript = Transcript(self._inputs.clone(), self._pads, sequences[:, self._input_ids.shape[1] : -1].clone())
        if self._observed is not None and min(lengths) < max(lengths):
            self._score_padding(transcript, lengths, sequences, scores, logits)
        if (cache := self._cache) is not None:
            cache = filled_on_first_use(cache, self._model, self._prepared.watch, transcript)
        wanted = self._hidden_states
        states: Any = wanted and wanted.assembled(requests, config.num_return_sequences, lengths, transcript)
        return GenerateDecoderOnlyOutput(
            sequences=sequences, scores=scores, logits=logits, hidden_states=states, cache=cache
        )

    def _score_padding(
        self, transcript: Transcript, lengths: list[int], sequences: Tensor, scores: Any, logits: Any
    ) -> None:
        """transformers feeds pad tokens to a row that has stopped, and reports what the model makes of them."""
        model, longest = twin(self._prepared.unpaged), max(lengths)
        tails = {row: transcript.last_logits(model, row, longest - n) for row, n in enumerate(lengths) if n < longest}
        for position in range(min(lengths), longest):
            rows = [row for row in tails if lengths[row] <= position]
            column = torch.zeros_like((scores or logits)[position])
            column[rows] = torch.stack([tails[row][position - lengths[row]] for row in rows]).to(column.device)
            if logits:
                logits[position][rows] = column[rows]
            if scores:
                scores[position][rows] = self._processors(sequences[:, : position - longest], column)[rows]

    def _token(self, submission: Submission, request: GenerateRequest, position: int) -> int:
        """Runs the engine until the token is there. An error counts only if it comes before that token."""
        generation, observed = request.generation, self._observed

        def has_token() -> bool:
            return len(generation.token_ids) > position if observed is None else (generation, position) in observed

        def has_ended() -> bool:
            return request.error is not None or (request.complete and len(generation.token_ids) <= position)

        submission.wait(lambda: has_token() or has_ended())
        if not has_token():
            changed = "The stopping criteria changed while generate ran. Use regraft.unpatch(model)."
            raise request.error or RuntimeError(changed)
        return generation.token_ids[position]

    def _stacked(self, found: dict[int, tuple[Tensor, Tensor]], part: int) -> Tensor:
        """[rows, vocabulary]. A row that has stopped has zeros until the call ends."""
        zeros = torch.zeros_like(next(iter(found.values()))[part])
        rows = [found[row][part] if row in found else zeros for row in range(len(self._requests))]
        return torch.stack(rows).to(self._input_ids.device)
