"""Output that follows a JSON schema, a regular expression or a list of choices, on llguidance."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from regraft.engine.processors import Factory, Target
from regraft.engine.sampling import Processor
from regraft.errors import RequestError, describe

FIELDS = ("json_schema", "regex", "choices")
# A checkpoint's settings that force or ban tokens, which only the constraint may do.
OVERRULED = """forced_bos_token_id forced_eos_token_id min_length min_new_tokens no_repeat_ngram_size suppress_tokens
    begin_suppress_tokens encoder_no_repeat_ngram_size""".split()
# A small model that may write any white space between values often writes nothing else.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """Compiles constraints for one tokenizer."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabularies: dict[tuple[int, ...], Any] = {}  # by EOS tokens; each takes about a second to build

    def ends(self, eos: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that end a complete output."""
        if self._tokenizer is None:
            raise RequestError("Structured output needs a tokenizer. Give one to regraft.wrap.")
        if not eos and self._tokenizer.eos_token_id is None:
            raise RequestError("Structured output ends with an EOS token, and the model has none. Pass eos_token_id.")
        return eos or (self._tokenizer.eos_token_id,)

    def constrain(self, given: Mapping[str, Any], eos: tuple[int, ...], then: Factory | None) -> Factory:
        (name,) = (name for name in FIELDS if name in given)
        try:
            import llguidance
            import llguidance.hf
        except ImportError:
            raise RequestError(f"{name} needs llguidance. Install regraft with its `structured` extra.") from None
        try:
            if eos not in self._vocabularies:
                size = max(self._vocab_size, len(self._tokenizer))
                self._vocabularies[eos] = llguidance.hf.from_tokenizer(self._tokenizer, size, list(eos))
        except ValueError as error:
            raise RequestError(f"{name} cannot be used with this tokenizer ({describe(error)}).") from None
        try:
            grammar = _grammar(llguidance.LLMatcher, name, given[name])
        except ValueError as error:
            raise RequestError(f"{name} is not valid ({describe(error)}). Correct it.") from None
        start = llguidance.LLMatcher(self._vocabularies[eos], grammar, log_level=0)
        trial = start.deep_copy()
        trial.compute_bitmask()  # a grammar that nothing can match fails only here
        if trial.is_error():
            cause = " ".join(trial.get_error().split("<state>")[0].split())[:300]
            raise RequestError(f"{name} is not valid, or uses what llguidance does not support: {cause}. Correct it.")
        return _Constrained(start, then)


def _grammar(matcher: Any, name: str, value: Any) -> str:
    if name == "json_schema":
        return matcher.grammar_from_json_schema(value, defaults=_JSON_LAYOUT)
    if name == "regex":
        return matcher.grammar_from_regex(value)
    return matcher.grammar_from_lark("start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value))


@dataclasses.dataclass(frozen=True, eq=False)
class _Constrained:
    start: Any
    then: Factory | None

    def __call__(self, target: Target) -> list[Processor]:
        """The mask comes first, so that a filter such as top-k chooses among tokens that are allowed."""
        return [_Mask(self.start, len(target.context)), *(self.then(target) if self.then else ())]


class _Mask:
    def __init__(self, start: Any, context: int) -> None:
        self._start, self._context = start, context
        self._state: tuple[Any, int] | None = None  # the matcher, and how many ids it has seen

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Detached while it changes, so that after an interrupt it is built again.
        (matcher, seen), self._state = self._state or (self._start.deep_copy(), self._context), None
        matcher.consume_tokens(input_ids[0, seen:].tolist())
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split("<state>")[0].split())[:300]
            raise RuntimeError(f"The output cannot go on under its constraint: {cause}. Simplify the constraint.")
        self._state = matcher, input_ids.shape[1]
        banned = np.unpackbits(~bits, count=scores.shape[1], bitorder="little").view(np.bool_)
        return scores.masked_fill_(torch.from_numpy(banned).to(scores.device), -torch.inf)
