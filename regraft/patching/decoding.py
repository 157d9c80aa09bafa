"""One call of a patched `generate`.

The engine runs each row as a request, without its padding and at its own pace. The caller's thread follows behind and
puts the tokens together a column at a time, so streamers and stopping criteria see what transformers shows them.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from regraft.adapter import compat
from regraft.adapter.rewrite.twin import twin
from regraft.engine.submission import Submission
from regraft.patching.call import LoopCall
from regraft.patching.hidden_states import HiddenStates
from regraft.patching.limits import NotServedError
from regraft.patching.transcript import Transcript
from regraft.runtime.requests import GenerateRequest
from regraft.sampling.generation import Generation
from regraft.sampling.resolution import ResolvedSampling

# A generation's raw logits and processed scores at a position.
Observed = dict[tuple[Generation, int], tuple[Tensor, Tensor]]


def _observe(observed: Observed, generation: Generation, token: int, logits: Tensor, scores: Tensor) -> None:
    observed[generation, len(generation.token_ids) - 1] = logits, scores


class DecodingCall(LoopCall):
    """The engine in place of transformers' greedy and sampling loop."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, rows = self._config, len(self._input_ids)
        # With no EOS criterion, transformers lets a row that has stopped run on until all have.
        self._pads_stopped_rows = any(hasattr(criterion, "eos_token_id") for criterion in self._criteria)
        if self._pads_stopped_rows and compat.pad_token_tensor(config) is None:
            raise NotServedError("it has an EOS criterion but no pad_token_id")
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if wants_scores and self._media and rows > 1 and self._pads_stopped_rows:
            raise NotServedError("it has media or an encoder, and asks for the scores of rows that may stop apart")
        self._hidden_states = None
        if config.return_dict_in_generate and config.output_hidden_states:
            if self._engine.options.ranks > 1 or self._media:
                raise NotServedError("it asks for hidden states on several ranks, with media or with an encoder")
            self._hidden_states = HiddenStates(self._prepared, config)

        self._observed: Observed | None = {} if wants_scores else None
        # If rows must wait for others to end, no column is complete until they do. The engine has to stop those.
        stops_rows = rows > self._engine.max_requests and self._pads_stopped_rows
        settings = ResolvedSampling.stock(
            self._processors,
            samples := config.num_return_sequences,
            stopping_criteria=tuple(each for each in self._criteria if stops_rows and type(each) is StopStringCriteria),
            observer=None if self._observed is None else functools.partial(_observe, self._observed),
            **self._sampling_fields(),
        )
        self._requests: list[GenerateRequest] = self._requests_of(samples, samples, settings)
        for request in self._requests if self._hidden_states else ():
            request.hidden_states = {}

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
        transcript = self._transcript(sequences[:, self._input_ids.shape[1] : -1])
        if self._observed is not None and min(lengths) < max(lengths):
            self._score_padding(transcript, lengths, sequences, scores, logits)
        cache = self._cache_after(transcript)
        if self._has_encoder:
            return GenerateEncoderDecoderOutput(sequences=sequences, scores=scores, logits=logits, cache=cache)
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
