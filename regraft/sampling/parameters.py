"""The caller's sampling options, checked and put into one form."""

import dataclasses
import difflib
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from regraft.errors import RequestError
from regraft.sampling.schemas import schema_text

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

MAX_SAMPLES = 1 << 14  # of one prompt. Each is an object that is made before any work starts
MAX_BEAMS = 256  # a step's candidates grow with its square
_MOST_PENALTY = 16
_MOST_BIAS = 1e30  # so that a logit stays finite in float32


@dataclass(frozen=True, kw_only=True, repr=False)
class Sampling:
    """How to generate. A field left at None takes its value from the checkpoint's `generation_config`.

    The fields up to `skip_special_tokens` have transformers' names and meanings.

    Attributes:
        max_new_tokens: With no length here or in the checkpoint, output runs to EOS or `engine.max_length`.
        temperature: A positive one turns sampling on unless `do_sample=False`; 0 is greedy.
        top_k: Off unless it is set here or in the checkpoint; 0 turns it off.
        num_beams: More than 1 is a beam search, which returns its best `num_return_sequences` outputs.
        logits_processor: Callables `(input_ids[1, length], scores[1, vocabulary]) -> scores`.
        presence_penalty: Taken off the logit of each token that the output has so far.
        frequency_penalty: The same, once for each time that the output has it.
        logit_bias: Added to the logits of these token ids, before any penalty. `-inf` rules a token out.
        ignore_eos: Go on after an EOS token.
        seed: Makes sampling repeatable. torch's global generator is never used.
        logprobs: Return each new token's log-probabilities: the model's own, and the one it was sampled with.
        top_logprobs: Also return this many of the likeliest tokens at each position.
        adapter: The name that was given to `engine.load_adapter`.
        json_schema: The output is JSON that follows this schema: a dict, its JSON text or a Pydantic type.
        regex: The whole output matches this regular expression.
        choices: The output is one of these strings.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    eos_token_id: int | Sequence[int] | None = None
    stop_strings: str | Sequence[str] | None = None
    num_return_sequences: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    logits_processor: Processor | Sequence[Processor] | None = None
    skip_special_tokens: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[Any, float] | Sequence[tuple[int, float]] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    adapter: str | None = None
    json_schema: Any = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, value in given_fields(self).items():
            object.__setattr__(self, name, checked(name, value))
        if sum(value is not None for value in (self.json_schema, self.regex, self.choices)) > 1:
            raise RequestError("json_schema, regex and choices exclude each other. Give one of them.")
        if self.max_new_tokens and self.min_new_tokens and self.min_new_tokens > self.max_new_tokens:
            raise RequestError(
                f"min_new_tokens={self.min_new_tokens} is above max_new_tokens={self.max_new_tokens}. "
                "Lower the first or raise the second."
            )

    def __repr__(self) -> str:
        return f"Sampling({', '.join(f'{name}={value!r}' for name, value in given_fields(self).items())})"


def given_fields(sampling: Sampling) -> dict[str, Any]:
    return {name: value for name, value in vars(sampling).items() if value is not None}


# Each reader returns the value in its canonical, hashable form, or None if it is not acceptable.


def _flag(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _integer(value: Any, least: float = -math.inf, most: float = math.inf) -> int | None:
    return int(value) if _is_number(value, numbers.Integral) and least <= value <= most else None


def _number(value: Any, least: float = 0.0, most: float = sys.float_info.max) -> float | None:
    return float(value) if _is_number(value, numbers.Real) and least <= value <= most else None


def _one_or_many(value: Any, read: Callable[[Any], Any]) -> tuple[Any, ...] | None:
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    items = tuple(read(item) for item in (value if many else [value]))
    return None if any(item is None for item in items) else items


def _stop_string(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _processor(value: Any) -> Processor | None:
    return value if callable(value) and not isinstance(value, type) else None


def _choices(value: Any) -> tuple[str, ...] | None:
    return None if isinstance(value, str) else _one_or_many(value, _stop_string) or None


def _token_bias(pair: Any) -> tuple[int, float] | None:
    """JSON has the ids as text."""
    match pair:
        case [token, bias]:
            token = _integer(
                int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 20 else token, least=0
            )
            bias = -math.inf if _number(bias, -math.inf, -_MOST_BIAS) else _number(bias, -_MOST_BIAS, _MOST_BIAS)
            return None if token is None or bias is None else (token, bias)
    return None


def _biases(value: Any) -> tuple[tuple[int, float], ...] | None:
    pairs = _one_or_many(value.items() if isinstance(value, Mapping) else value, _token_bias)
    return None if pairs is None or len(dict(pairs)) < len(pairs) else tuple(sorted(pairs))


_Rule = tuple[Callable[[Any], Any], str]
_FLAG: _Rule = (_flag, "True or False")
_COUNT: _Rule = (partial(_integer, least=0), "an integer, 0 or more")
_POSITIVE_COUNT: _Rule = (partial(_integer, least=1), "an integer, 1 or more")
_FRACTION: _Rule = (partial(_number, most=1.0), "a number from 0 to 1")
_SHIFT: _Rule = (partial(_number, least=-_MOST_BIAS, most=_MOST_BIAS), "a finite number (0 is off)")
_RULES: dict[str, _Rule] = {
    "max_new_tokens": _POSITIVE_COUNT,
    "min_new_tokens": _COUNT,
    "do_sample": _FLAG,
    "temperature": (_number, "a finite number, 0 (greedy) or more"),
    "top_k": (_COUNT[0], "an integer, 0 (off) or more"),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": (partial(_number, least=math.ulp(0.0)), "a positive number (1 is off)"),
    "no_repeat_ngram_size": _COUNT,
    "eos_token_id": (partial(_one_or_many, read=_COUNT[0]), "a token id or a list of them"),
    "stop_strings": (partial(_one_or_many, read=_stop_string), "a string or a list of strings, none of them empty"),
    "num_return_sequences": (partial(_integer, least=1, most=MAX_SAMPLES), f"an integer from 1 to {MAX_SAMPLES:,}"),
    "num_beams": (partial(_integer, least=1, most=MAX_BEAMS), f"an integer from 1 to {MAX_BEAMS}"),
    "length_penalty": (partial(_number, least=-_MOST_PENALTY, most=_MOST_PENALTY), f"a number within ±{_MOST_PENALTY}"),
    "early_stopping": (lambda value: value if value == "never" else _flag(value), 'True, False or "never"'),
    "logits_processor": (partial(_one_or_many, read=_processor), "a callable (input_ids, scores) or a list of them"),
    "skip_special_tokens": _FLAG,
    "presence_penalty": _SHIFT,
    "frequency_penalty": _SHIFT,
    "logit_bias": (_biases, "a mapping from distinct token ids to numbers, each finite or -inf"),
    "ignore_eos": _FLAG,
    "seed": (_integer, "an integer"),
    "logprobs": (_flag, "True or False (top_logprobs takes a count)"),
    "top_logprobs": _COUNT,
    "adapter": (_stop_string, "the name of a loaded adapter"),
    "json_schema": (schema_text, "a dict that JSON can hold, its JSON text, or a Pydantic model"),
    "regex": (_stop_string, "a regular expression, as a string that is not empty"),
    "choices": (_choices, "a list of one or more strings, none of them empty"),
}

# What other libraries call the same thing, where spelling alone would suggest the wrong field.
_OTHER_NAMES = {
    "max_length": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_length": "min_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_id",
}


def checked(name: str, value: Any) -> Any:
    """The value of one field in its canonical form: plain numbers, and a tuple where there may be several."""
    read, wanted = _RULES[name]
    result = read(value.tolist() if hasattr(value, "tolist") else value)
    if result is None:
        raise RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
    return result


def _refuse_unknown(names: Iterable[str]) -> None:
    unknown = []
    for name in names:
        if name not in _RULES:
            close = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, _RULES, 1, 0.75)
            unknown.append(f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name))
    if unknown:
        raise RequestError(
            f"Unknown sampling option {', '.join(unknown)}. The options are {', '.join(_RULES)}. "
            "Other settings go in engine.model.generation_config, and a model's inputs in the prompt's mapping."
        )


def per_prompt(
    sampling: Sampling | Iterable[Sampling] | None, overrides: Mapping[str, Any], count: int
) -> tuple[list[Sampling], bool]:
    """One Sampling for each of `count` prompts, and whether their seed is one that the whole call shares.

    A keyword in `overrides` wins over the same field of `sampling`, unless it is None.
    """
    _refuse_unknown(overrides)
    changes = given_fields(Sampling(**overrides))
    if sampling is None or isinstance(sampling, Sampling):
        return [dataclasses.replace(sampling or Sampling(), **changes)] * count, True
    if not isinstance(sampling, Iterable) or isinstance(sampling, str | bytes | Mapping):
        raise RequestError(
            f"sampling must be a regraft.Sampling or one per prompt, not {reprlib.repr(sampling)}. "
            "Options can also be given as keywords, and several prompts go in one list."
        )
    samplings = list(sampling)
    if len(samplings) != count:
        raise RequestError(f"Got {len(samplings)} Samplings for {count} prompts. Give one for all, or one per prompt.")
    if wrong := [index for index, each in enumerate(samplings) if not isinstance(each, Sampling)]:
        raise RequestError(
            f"sampling[{wrong[0]}] is {reprlib.repr(samplings[wrong[0]])}. Give a regraft.Sampling for each prompt.",
            wrong,
        )
    if changes:
        samplings = [dataclasses.replace(each, **changes) for each in samplings]
    return samplings, "seed" in changes
