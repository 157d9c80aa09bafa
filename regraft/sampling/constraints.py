"""Output that follows a JSON schema, a regular expression, a list of choices or a choice of tools, on llguidance."""

import dataclasses
import functools
import json
import re
import reprlib
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from regraft.errors import RequestError, describe
from regraft.kernels.draws import DrawRow
from regraft.sampling import schemas
from regraft.sampling.call_grammar import CallGrammar
from regraft.sampling.edits import Edit
from regraft.sampling.parameters import Processor
from regraft.sampling.processors import Factory, Target
from regraft.sampling.vocabulary import Vocabulary

FIELDS = ("json_schema", "regex", "choices")  # of Sampling
KINDS = ("tool_choice", *FIELDS)  # the first is a CallGrammar, and may come with one of the others
# A checkpoint's settings that force or ban tokens, which only the constraint may do.
OVERRULED = """forced_bos_token_id forced_eos_token_id min_length min_new_tokens no_repeat_ngram_size suppress_tokens
    begin_suppress_tokens encoder_no_repeat_ngram_size bad_words_ids exponential_decay_length_penalty""".split()
# A small model that may write any white space between values often writes nothing else.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance's own limits keep a server's steps short, and end at a few thousand choices or members of an enum.
_LIMITS: Any = {
    "initial_lexer_fuel": 100_000_000,
    "step_lexer_fuel": 20_000_000,
    "max_items_in_row": 50_000,
    "step_max_items": 5_000_000,
    "verbose_errors": False,
}
_SPELLINGS_KEPT = 1024  # every request of a constraint asks for the tokens of the same forced texts
_SPECIAL = b"\xff"  # llguidance's mark on a token that matches no text


class Grammars:
    """Compiles constraints for one tokenizer."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._tries: dict[tuple[int, ...], Any] = {}  # llguidance's form of the vocabulary, by EOS tokens

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size)

    def ends(self, eos: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that end a complete output."""
        if self._tokenizer is None:
            raise RequestError("Structured output needs a tokenizer. Give one to regraft.wrap.")
        if not eos and self._tokenizer.eos_token_id not in range(self._vocab_size):
            raise RequestError("Structured output ends with an EOS token, and the model has none. Pass eos_token_id.")
        return eos or (self._tokenizer.eos_token_id,)

    def constrain(self, given: Mapping[str, Any], eos: tuple[int, ...], then: Factory | None) -> "Constraint":
        calls, name = given.get("tool_choice"), [name for name in KINDS if name in given][-1]
        if calls and name != "tool_choice" and not calls.is_optional:
            raise RequestError(f"tool_choice asks for a call, so {name} would have nothing to hold. Leave one out.")
        try:
            import llguidance

            value = schemas.prepared(given[name]) if name == "json_schema" else given[name]
        except ImportError as error:
            raise RequestError(f"{name} needs {error.name}. Install regraft with its `structured` extra.") from None
        try:
            vocabulary = self._vocabulary
            if eos not in self._tries:
                source = llguidance.TokenizerWrapper(_TokenSource(vocabulary, eos))
                self._tries[eos] = llguidance.LLTokenizer(source, eos_token=list(eos))
        except ValueError as error:
            raise RequestError(f"{name} cannot be used with this tokenizer ({describe(error)}).") from None
        try:
            body = None
            if name != "tool_choice":
                json.dumps(value, ensure_ascii=False).encode()  # raises for a lone surrogate
                body = _body(llguidance, name, value)
            body = calls.rules(_json_rule, self._special_id, body) if calls else f"body: {body}"
        except ImportError as error:
            raise RequestError(f"{name} needs {error.name}. Install regraft with its `structured` extra.") from None
        except RequestError:
            raise
        except ValueError as error:
            raise RequestError(f"{name} is not valid ({describe(error)}). Correct it.") from None
        _require_tokens(vocabulary, name, value)
        if not vocabulary.is_complete:  # llguidance would force the tokens of a text that it cannot tokenise
            body += '\n%llguidance {"no_forcing": true}'

        def start(rule: str) -> _Start:
            grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {rule}\n{body}")
            limits = llguidance.LLParserLimits(**_LIMITS)
            return _Start(llguidance.LLMatcher(self._tries[eos], grammar, log_level=0, limits=limits), self._vocab_size)

        bare, spaced = start("body"), start('" " body') if vocabulary.drops_first_space else None
        if not (bare.allowed.any() or (spaced and spaced.allowed.any())):
            what = name if not calls else "A tool's schema" if name == "tool_choice" else f"{name} or a tool's schema"
            raise RequestError(f"{what} is not valid, or uses what llguidance does not support: {bare.cause}.")
        return Constraint(bare, spaced, vocabulary.anchor, given.get("regex"), then, calls, name != "tool_choice")

    def _special_id(self, marker: str) -> int | None:
        token = self._tokenizer.convert_tokens_to_ids(marker)
        is_known = token in range(self._vocab_size) and token != self._tokenizer.unk_token_id
        return token if is_known and not self._vocabulary.tokens[token] else None


class _TokenSource:
    """A vocabulary as llguidance reads it. Text that only looks like a special token is spelt with ordinary ones."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, eos: tuple[int, ...]) -> None:
        self.eos_token_id = eos[0]
        self._spell = functools.lru_cache(_SPELLINGS_KEPT)(vocabulary.spell)
        self.tokens = [
            text if text and token not in eos and not text.startswith(_SPECIAL) else _SPECIAL + b"[%d]" % token
            for token, text in enumerate(vocabulary.tokens)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._spell(text)


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_LAYOUT | schema.get("x-guidance", {})})


def _body(llguidance: Any, name: str, value: Any) -> str:
    """The constraint as the right side of a rule of a Lark grammar."""
    if name == "json_schema":
        return _json_rule(value)
    if name == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")
        return f"/{llguidance.regex_to_lark(value, '')}/"
    # As one terminal, since the parser's work grows with the number of alternatives and the lexer's does not.
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    return "CHOICE\nCHOICE: " + literals.replace("\x7f", "\\u007f")  # Lark takes DEL only as an escape


def _require_tokens(vocabulary: Vocabulary, name: str, value: Any) -> None:
    """Refuses a constraint that spells out a text which the tokenizer cannot write."""
    text = "".join(value) if name == "choices" else ""
    if name == "json_schema":
        braces = "{}:," if any("properties" in node for node in schemas.subschemas(value)) else ""
        text = braces + "".join(schemas.fixed_texts(value))
    if character := vocabulary.lacks(text):
        raise RequestError(f"{name} needs the character {character!r}, for which the tokenizer has no token.")
    for choice in value if name == "choices" and not vocabulary.is_complete else ():
        if not (vocabulary.drops_first_space and vocabulary.can_write(f" {choice}")) and not vocabulary.can_write(
            choice
        ):
            raise RequestError(f"choices has {reprlib.repr(choice)}, which no tokens of the tokenizer decode to.")


def _allowed_bits(matcher: Any) -> bytes:
    bits = matcher.compute_bitmask()
    # llguidance calls back to tokenise forced text, and turns whatever is raised there into an error of its own.
    if matcher.is_error() and re.match(r"panic:.*<class 'KeyboardInterrupt'>", matcher.get_error()):
        raise KeyboardInterrupt
    return bits


def _unpacked(bits: bytes, width: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=width, bitorder="little").view(np.bool_)


def _cause(matcher: Any) -> str:
    # Without the listing of our grammar, and the place in it.
    cause = " ".join(re.split(r"<state>|<non-verbose|\n\s*\d+ \| ", matcher.get_error())[0].split())
    cause = re.sub(r"^(at )?\d+\(\d+\): ", "", cause)
    if "recursion limit exceeded" in cause:
        return "it is too deep, as its JSON nests more than 127 levels; move parts of it into $defs"
    if "coerce_one_of" in cause:
        return "the members of a oneOf may overlap; write anyOf if an output may match several"
    if "NoExtension" in cause:
        return "none of the tokenizer's tokens can come next"
    return cause[:300].removesuffix(".")


class _Start:
    """A matcher that has seen no token, and the tokens that it allows."""

    def __init__(self, matcher: Any, width: int) -> None:
        self.matcher, trial = matcher, matcher.deep_copy()
        self.allowed = _unpacked(_allowed_bits(trial), width)  # a grammar that nothing can match fails only here
        self.allowed &= not trial.is_error()
        self.cause = _cause(trial)


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """Makes the processors of a request whose output is constrained.

    SentencePiece and WordPiece write a text's first word with a space that decoding drops. With them, the output may
    have one such space in front of the constrained text, or a word's usual token could never come first.
    """

    bare: _Start
    spaced: _Start | None
    anchor: int  # the output is decoded behind this token
    regex: str | None
    then: Factory | None
    calls: CallGrammar | None
    holds_content: bool  # and not only calls

    def __call__(self, target: Target) -> list[Processor]:
        """The mask comes first, so that a filter such as top-k chooses among tokens that are allowed."""
        return [_Mask(self, target), *(self.then(target) if self.then else ())]

    def drops_space(self, first_token: int, continues_text: bool) -> bool:
        """Whether this first token's space is outside the constrained text."""
        if self.spaced is None or not self.spaced.allowed[first_token]:
            return False
        # If the constraint allows a space too, a continuation keeps it and a new text does not, as when unconstrained.
        return not (continues_text and self.bare.allowed[first_token])

    def spells(self, marker: str) -> bool:
        """Whether the constraint itself lays out a part of a message, such as its thinking."""
        return self.regex is not None and marker.strip() in self.regex.replace("\\", "")


class _Mask(Edit):
    keeps_state = True

    def __init__(self, constraint: Constraint, target: Target) -> None:
        self._constraint, self._context, self._continues_text = constraint, len(target.context), target.continues_text
        self._state: tuple[Any, int] | None = None  # the matcher, and how many ids it has seen

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        allowed = _unpacked(self._next(input_ids[0]), scores.shape[1])
        return scores.masked_fill_(torch.from_numpy(~allowed).to(scores.device), -torch.inf)

    def describe(self, row: DrawRow, ids: array) -> None:
        row.allowed = array("B", self._next(ids))

    def _next(self, ids: torch.Tensor | array) -> bytes:
        """A bit for each token that may follow."""
        if len(ids) == self._context:
            bare, spaced = self._constraint.bare, self._constraint.spaced
            return np.packbits(bare.allowed | (spaced or bare).allowed, bitorder="little").tobytes()
        # Detached while it changes, so that after an interrupt it is built again.
        (matcher, seen), self._state = self._state or (self._matcher(int(ids[self._context])), self._context), None
        matcher.consume_tokens(ids[seen:].tolist())
        allowed = _allowed_bits(matcher)
        if matcher.is_error():
            raise RuntimeError(
                f"The output cannot go on under its constraint: {_cause(matcher)}. Change the constraint."
            )
        self._state = matcher, len(ids)
        return allowed

    def _matcher(self, first_token: int) -> Any:
        constraint = self._constraint
        start: Any = constraint.spaced if constraint.drops_space(first_token, self._continues_text) else constraint.bare
        return start.matcher.deep_copy()
