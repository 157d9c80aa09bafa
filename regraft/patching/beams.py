"""One call of a patched `generate` with beams."""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from regraft.adapter import compat
from regraft.patching.call import LoopCall
from regraft.patching.limits import NotServedError
from regraft.runtime.requests import BeamRequest
from regraft.sampling.resolution import ResolvedSampling


class BeamCall(LoopCall):
    """The engine in place of transformers' beam search."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self._config
        known = (EosTokenCriteria, MaxLengthCriteria, StopStringCriteria)
        if other := next((each for each in self._criteria if type(each) not in known), None):
            raise NotServedError(f"its beams have the stopping criterion {type(other).__name__}")
        self._as_dict = bool(config.return_dict_in_generate)
        if config.low_memory or (self._as_dict and config.output_hidden_states):
            raise NotServedError("it asks for low_memory, or for the hidden states of beams")
        wants_scores = self._as_dict and (config.output_scores or config.output_logits)
        settings = ResolvedSampling.stock(
            self._processors,
            config.num_beams,
            num_beams=config.num_beams,
            length_penalty=config.length_penalty,
            early_stopping=config.early_stopping,
            stopping_criteria=tuple(each for each in self._criteria if type(each) is StopStringCriteria),
            **self._sampling_fields(),
        )
        self._requests: list[BeamRequest] = self._requests_of(config.num_beams, config.num_return_sequences, settings)
        self._searches = [request.search for request in self._requests[:: config.num_return_sequences]]
        for search in self._searches:
            search.outlasts_result, search.keeps_scores = self._as_dict, bool(wants_scores)

    def run(self) -> Any:
        with self._engine.submit(self._requests, look_for_changes=False) as submission:
            submission.wait(lambda: any(request.error for request in self._requests) or self._steps() is not None)
        if (steps := self._steps()) is None:
            raise next(request.error for request in self._requests if request.error)
        config, width = self._config, self._config.num_beams
        best = [request.search.best(request.rank) for request in self._requests]
        new = self._padded([beam.tokens for beam in best], self._filler())
        prompts = self._input_ids[::width].repeat_interleave(config.num_return_sequences, 0)
        sequences = torch.cat([prompts.long(), new], 1)
        if not self._as_dict:
            return sequences
        numbered = zip(self._requests, best, strict=True)
        parents = [[request.index * width + parent for parent in beam.parents] for request, beam in numbered]
        fed = [beam.tokens[:-1] for search in self._searches for beam in search.state.trail[steps - 1].running]
        scores = torch.tensor([beam.score for beam in best], dtype=torch.float32, device=new.device)
        return (GenerateBeamEncoderDecoderOutput if self._has_encoder else GenerateBeamDecoderOnlyOutput)(
            sequences=sequences,
            sequences_scores=scores if config.output_scores else None,
            scores=self._observed(steps, 1) if config.output_scores else None,
            logits=self._observed(steps, 0) if config.output_logits else None,
            beam_indices=self._padded(parents, -1).int(),
            cache=self._cache_after(self._transcript(self._padded(fed, 0))),
        )

    def _steps(self) -> int | None:
        """How many transformers would make, once the engine has all that it would return."""
        settled = [search.state.settled_at or 0 for search in self._searches]
        is_behind = self._as_dict and any(search.steps < max(settled) for search in self._searches)
        return max(settled) if all(settled) and not is_behind else None

    def _filler(self) -> int:
        eos = compat.eos_token_tensor(self._config)
        return -1 if eos is None else int(compat.pad_token_tensor(self._config) or eos[0])

    def _padded(self, rows: list[Any], filler: int) -> Tensor:
        longest = max(map(len, rows))
        filled = [[*row, *[filler] * (longest - len(row))] for row in rows]
        return torch.tensor(filled, dtype=torch.long, device=self._input_ids.device)

    def _observed(self, steps: int, part: int) -> tuple[Tensor, ...]:
        columns = ([row for search in self._searches for row in search.state.trail[at].observed] for at in range(steps))
        return tuple(torch.stack([row[part] for row in rows]).to(self._input_ids.device) for rows in columns)
