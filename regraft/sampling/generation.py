"""The state of one sample while it is generated."""

import copy
import dataclasses
import hashlib
import secrets
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from regraft.errors import RequestError
from regraft.sampling.edits import Edit, as_edits
from regraft.sampling.parameters import Processor
from regraft.sampling.processors import Target
from regraft.sampling.resolution import ResolvedSampling
from regraft.text.detokenizer import Decoder, TextStream, before_stop
from regraft.text.results import Completion, FinishReason, Piece


class Choice(NamedTuple):
    """A generation's next token, and what its settings ask to know about it."""

    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    sampled_logprob: float = 0.0  # in the distribution that the token was drawn from, if `logprob` is given
    meets_criteria: bool = False  # a stopping criterion ends the output with this token
    observed: tuple[torch.Tensor, torch.Tensor] | None = None  # raw logits and processed scores, each [vocabulary]


class Generation:
    """The tokens of one sample so far, and whether they are finished. One thread at a time may use it.

    `token_ids` is the truth. Appending to it commits a token; all else is written beforehand and can be cut back, or
    can be derived from it again.

    Args:
        room: The most new tokens that the engine's `max_length` allows.
        shared_seed: Whether the seed is the whole call's, so that `index` is mixed into it.
        context: What processors and criteria see in front of the new tokens, if not the prompt: a padded row.
        continues_prompt: Whether the output's text follows on from the prompt's. A chat's reply does not, nor does an
            encoder-decoder's output.
        is_answer: Whether the output is, as it stands, the content of a chat's reply.
        source: The ids that an encoder has read, for the processors that look at those.
        row: The row of a batch that the caller's logits processors take it for.
    """

    def __init__(
        self,
        index: int,
        sample: int,
        prompt_ids: list[int],
        settings: ResolvedSampling,
        tokenizer: Any,
        *,
        room: int,
        shared_seed: bool,
        context: Sequence[int] | None = None,
        continues_prompt: bool = True,
        is_answer: bool = False,
        source: Sequence[int] | None = None,
        row: int = 0,
    ) -> None:
        self.index, self.sample, self.prompt_ids = index, sample, prompt_ids
        self.settings, self._tokenizer = settings, tokenizer
        self._continues_prompt, self.is_answer, self._row = continues_prompt, is_answer, row
        self._context = prompt_ids if context is None else context
        self._source = self._context if source is None else source
        if cause := settings.refusal(len(self._context)):
            raise RequestError(f"Prompt {index}: {cause}.", [index])

        self.limit = room if settings.max_new_tokens is None else min(room, settings.max_new_tokens)
        if settings.max_length is not None:
            self.limit = min(self.limit, settings.max_length - len(self._context))
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None if self.limit > 0 else "length"

        seed = secrets.randbits(64) if settings.seed is None and settings.do_sample else settings.seed
        self._random_key = f"({(seed, index if shared_seed else 0, sample)!r}, %d)".encode()  # of a position
        self._logprobs: list[tuple[Any, Any, float]] = []  # each token's own, top and sampled
        self._last: tuple[int, Choice] | None = None  # the choice that accept is working on, and its position
        self._sent: tuple[int, int] | None = (0, 0)  # tokens and characters given out; None after the last piece
        # Made on first use, and dropped at the end.
        self._processors: list[Processor] | None = None
        self._edits: list[Edit] | None = None
        self._ids: array | None = None
        self._stream: TextStream | None = None

    def follow_generate(self, room: int, eos: frozenset[int]) -> None:
        """Takes up what the model's own `generate` has decided. The caller's choice of EOS tokens stands."""
        self.limit, given = min(self.limit, room), self.settings.given
        if eos and given and given.eos_token_id is None and not given.ignore_eos:
            self.settings = dataclasses.replace(self.settings, eos_token_ids=eos)

    def uniform(self, ahead: int = 0) -> float:
        """The random number in [0, 1) for the next position, or a later one."""
        digest = hashlib.blake2b(self._random_key % (len(self.token_ids) + ahead), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53

    def processors(self, device: torch.device) -> list[Processor]:
        if self._processors is None:
            make, where = self.settings.make_processors, (self._continues_prompt, self._row, self._source)
            target = Target(self.index, self.sample, self._context, self.limit, device, *where)
            chain = make(target) if make else []
            self._edits, self._processors = as_edits(chain), chain
        return self._processors

    def edits(self, device: torch.device) -> list[Edit] | None:
        """Its processors, if the sampler can apply them all itself."""
        if self._processors is None:
            self.processors(device)
        return self._edits

    def ids(self) -> array:
        """The row that processors and criteria see, as int32. It grows with the output."""
        if self._ids is None:
            self._ids = array("i", self._context)
        self._ids.extend(self.token_ids[len(self._ids) - len(self._context) :])
        return self._ids

    def input_ids(self, device: torch.device, *appended: int) -> torch.Tensor:
        """The same as a new tensor [1, length]."""
        return torch.from_numpy(np.array(self.ids() + array("i", appended), np.int64)[None]).to(device)

    def which_end(self, outputs: Sequence[Sequence[int]]) -> list[bool]:
        """For outputs of one length that could take the place of this one's, which is empty."""
        settings = self.settings
        ends = [len(tokens) >= self.limit or tokens[-1] in settings.eos_token_ids for tokens in outputs]
        if settings.stopping_criteria:
            rows = torch.cat([self.input_ids(torch.device("cpu"), *tokens) for tokens in outputs])
            verdicts = torch.stack([criterion(rows, None) for criterion in settings.stopping_criteria]).any(0)
            ends = [end or verdict for end, verdict in zip(ends, verdicts.tolist(), strict=True)]
        if settings.stop_strings:
            ends = [end or self._has_stop_string(tokens) for end, tokens in zip(ends, outputs, strict=True)]
        return ends

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        stream = TextStream(self._decoder(), self.settings.stop_strings)
        for token in tokens:
            stream.push(token)
        return stream.stopped

    def with_output(self, choices: Sequence[Choice]) -> "Generation":
        """A copy of this empty one that has taken these tokens."""
        other = copy.copy(self)
        other.token_ids, other._logprobs, other._stream, other._ids = [], [], None, None  # noqa: SLF001
        for choice in choices:
            other.accept(choice)
        return other

    def accept(self, choice: Choice) -> None:
        """Appends the token. Raises only what the observer or the tokenizer raises."""
        self._last = (len(self.token_ids), choice)
        if self.settings.logprobs:
            self._logprobs.append((choice.logprob, choice.top_logprobs, choice.sampled_logprob))
        self.token_ids.append(choice.token)
        self._conclude(choice)

    def recover(self) -> None:
        """Completes or undoes an `accept` that was interrupted. The observer may then see its token twice."""
        if self._last is None:
            return
        position, choice = self._last
        if len(self.token_ids) > position:
            self._conclude(choice)
        else:
            del self._logprobs[position:]
            self._last = None

    def _conclude(self, choice: Choice) -> None:
        try:
            self.finish_reason = self._reason_to_finish(choice)
            if self.finish_reason is not None:
                self._processors = self._edits = self._ids = self._stream = None
            if self.settings.observer is not None and choice.observed is not None:
                self.settings.observer(self, choice.token, *choice.observed)
        except Exception:
            self._last = None  # recover must not run into the same error
            raise
        self._last = None

    def _reason_to_finish(self, choice: Choice) -> FinishReason | None:
        is_eos = choice.token in self.settings.eos_token_ids
        if self.settings.stop_strings and self._text_stream().stopped:
            # An EOS token that is also named as a stop string cuts nothing from the text, and stays an EOS.
            return "eos" if is_eos and self._decoder().skipped_text(choice.token) is not None else "stop"
        if is_eos:
            return "eos"
        if choice.meets_criteria:
            return "stop"
        return "length" if len(self.token_ids) >= self.limit else None

    def _decoder(self) -> Decoder:
        skip_special_tokens = self.settings.skip_special_tokens
        if (constraint := self.settings.constraint) is None or not self.token_ids:
            return Decoder(self._tokenizer, self.prompt_ids if self._continues_prompt else [], skip_special_tokens)
        space = constraint.drops_space(self.token_ids[0], self._continues_prompt)
        return Decoder(self._tokenizer, [constraint.anchor], skip_special_tokens, verbatim=True, skips=space)

    def _text_stream(self) -> TextStream:
        # The stream is detached while it changes, so after an interrupt it is rebuilt and never found half updated.
        stream, self._stream = self._stream, None
        stream = stream or TextStream(self._decoder(), self.settings.stop_strings)
        for token in self.token_ids[stream.tokens_seen :]:
            stream.push(token)
        self._stream = stream
        return stream

    def text_of(self, first_tokens: list[int]) -> str:
        return self._decoder().continuation(first_tokens)

    def _logprobs_from(self, start: int) -> dict[str, Any]:
        rest = self._logprobs[start:]
        return {
            "logprobs": [own for own, _, _ in rest] if self.settings.logprobs else None,
            "top_logprobs": [top for _, top, _ in rest] if self.settings.top_logprobs else None,
        }

    def completion(self, cached_tokens: int) -> Completion:
        assert self.finish_reason is not None, "the generation is still running"
        text = "" if self._tokenizer is None else self.text_of(self.token_ids)
        if self.finish_reason == "stop":
            text = before_stop(text, self.settings.stop_strings)
        return Completion(
            index=self.index,
            prompt_token_ids=list(self.prompt_ids),
            token_ids=list(self.token_ids),
            text=text,
            finish_reason=self.finish_reason,
            **self._logprobs_from(0),
            sampled_logprobs=[sampled for _, _, sampled in self._logprobs] if self.settings.logprobs else None,
            cached_tokens=cached_tokens,
            message={"role": "assistant", "content": self._content(text)} if self.is_answer else None,
        )

    def _content(self, text: str) -> str:
        """The text without its EOS token, which it has if special tokens are kept."""
        return self.text_of(self.token_ids[:-1]) if self.finish_reason == "eos" else text

    def resume_after(self, pieces: Sequence[Piece]) -> None:
        """Takes back whatever `take_piece` gave out after these, which an interrupt kept from being delivered."""
        self._sent = (sum(len(piece.token_ids) for piece in pieces), sum(len(piece.text) for piece in pieces))

    def take_piece(self, cached_tokens: int) -> Piece | None:
        """What can be delivered since the last call. Tokens whose text is held back come with a later piece."""
        if self._sent is None:
            return None
        tokens, characters = self._sent
        if self.finish_reason is not None:
            completion = self.completion(cached_tokens)
            piece = Piece(
                completion.text[characters:], self.token_ids[tokens:], completion, **self._logprobs_from(tokens)
            )
            self._sent = None
            return piece
        if tokens == len(self.token_ids):
            return None
        text = "" if self._tokenizer is None else self._text_stream().released(characters)
        if not text and self._tokenizer is not None:
            return None
        piece = Piece(text, self.token_ids[tokens:], **self._logprobs_from(tokens))
        self._sent = (len(self.token_ids), characters + len(text))
        return piece
