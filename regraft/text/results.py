"""What the engine returns."""

from dataclasses import dataclass
from html import escape
from typing import Any, Literal

FinishReason = Literal["eos", "stop", "length"]

_REPR_CHARACTERS = 80


def _shortened(text: str) -> str:
    return repr(text if len(text) <= _REPR_CHARACTERS else text[: _REPR_CHARACTERS - 3] + "...")


@dataclass(frozen=True, repr=False)
class Completion:
    """One finished sample of one prompt.

    Attributes:
        index: The prompt's position in the call.
        prompt_token_ids: The prompt as the model saw it; empty if it was given as embeddings.
        token_ids: The new tokens, the EOS included.
        text: What the new tokens add to the prompt, or a chat's reply, up to a stop string; empty without a tokenizer.
        finish_reason: "eos", "stop" or "length".
        logprobs: One per new token: the model's own, before temperature and penalties. None unless asked for.
        top_logprobs: Per new token, the likeliest ids and their log-probabilities, best first. None unless asked for.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        message: From `chat`, the reply in the form that a chat template takes.
        sampled_logprobs: One per new token, in the distribution that it was drawn from: after processors, temperature
            and filters. 0.0 for a greedy or forced token. None unless `logprobs` is asked for.
    """

    index: int
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = 0
    message: dict[str, Any] | None = None
    sampled_logprobs: list[float] | None = None

    def __repr__(self) -> str:
        return (
            f"Completion(index={self.index}, text={_shortened(self.text)}, "
            f"tokens={len(self.token_ids)}, finish_reason={self.finish_reason!r})"
        )

    def _repr_html_(self) -> str:
        summary = f"prompt {self.index}, {len(self.token_ids)} new tokens, finish reason: {self.finish_reason}"
        # The <span> keeps a leading line break, which HTML drops right after <pre>.
        return (
            f'<div><pre style="white-space: pre-wrap"><span>{escape(self.text)}</span></pre>'
            f'<small style="opacity: 0.7">{escape(summary)}</small></div>'
        )


@dataclass(frozen=True, repr=False)
class Piece:
    """A part of a streamed completion. The pieces' `text` and `token_ids` join to those of the completion.

    Attributes:
        text: New text that later tokens cannot change.
        token_ids: The tokens generated since the piece before.
        completion: The whole result, on the last piece only.
        logprobs: Those of `token_ids`, as in a completion. None unless asked for.
        top_logprobs: The same.
        delta: In a chat, what the piece adds to each part of the message. Tool calls come whole, on the last piece.
    """

    text: str
    token_ids: list[int]
    completion: Completion | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    delta: dict[str, Any] | None = None

    def __repr__(self) -> str:
        ending = "" if self.completion is None else f", finish_reason={self.completion.finish_reason!r}"
        return f"Piece(text={_shortened(self.text)}, tokens={len(self.token_ids)}{ending})"


@dataclass(frozen=True, repr=False)
class Score:
    """How likely the model finds some given tokens.

    Attributes:
        token_ids: The tokens that were scored.
        logprobs: The log-probability of each.
        is_greedy: Whether greedy decoding would have produced all of them.
        top_logprobs: For each, the likeliest ids in its place and their log-probabilities. None unless asked for.
    """

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: bool
    top_logprobs: list[dict[int, float]] | None = None

    def __repr__(self) -> str:
        return f"Score(tokens={len(self.token_ids)}, sum_logprobs={sum(self.logprobs):.4f}, is_greedy={self.is_greedy})"
