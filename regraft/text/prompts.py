"""Reads every kind of prompt into token ids or embeddings."""

import dataclasses
import functools
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from regraft.adapter.media.inputs import InputRow
from regraft.adapter.media.rows import MediaRows
from regraft.adapter.media.sources import Source
from regraft.errors import RequestError, describe
from regraft.text import model_inputs

EMPTY = "it is empty; give at least one token"
NO_TOKENIZER = "it is text, but the engine has no tokenizer; give token ids, or one to regraft.wrap"
_KINDS = "give a string, token ids or a float tensor of embeddings"
# What a tokenizer can add about its input_ids. No model reads these.
_DESCRIPTIONS = (
    "offset_mapping", "length", "special_tokens_mask", "overflow_to_sample_mapping", "num_truncated_tokens",
)  # fmt: skip
_BATCHES = (torch.Tensor, np.ndarray, list)
_CAUSES_SHOWN = 5
_INDICES_SHOWN = 10
_PIECE = 1 << 14  # characters of a long text that are tokenised at a time, to count its tokens
_USUAL_CHARACTERS = 6  # for each token of the limit. A text with no more than these is tokenised whole
_CUT_TOKENS, _MARGIN = 8, 256  # tokens that the count may be too high by: for each cut, and once


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt as the model takes it: token ids, or embeddings."""

    token_ids: list[int]  # empty if there are embeddings
    embeddings: torch.Tensor | None = None  # [tokens, hidden], in the caller's dtype and on the caller's device
    turn: Literal["new", "continued"] | None = None  # in a conversation, the message that the output is to be
    reply: str | None = None  # and the text that this message has so far, with the template's markers
    token_types: list[int] | None = None  # for an encoder, which of a pair's texts each token is in; None is all 0
    inputs: InputRow | None = None  # what came with the tokens, or for a speech model in their place
    # For the paged steps, `inputs` become one of these.
    media: MediaRows | None = None
    source: Source | None = None  # any prompt of an encoder-decoder

    def __len__(self) -> int:
        return len(self.token_ids or self.source or () if self.embeddings is None else self.embeddings)

    def suits(self, is_paged: bool) -> bool:
        """Whether its media are in the form that an engine in this mode takes."""
        is_encoded = self.media is not None or (self.source is not None and self.source.text is None)
        return self.inputs is None if is_paged else not is_encoded

    @property
    def decoder_ids(self) -> list[int]:
        """The tokens that the output follows in the decoder, with zeros for embeddings."""
        if self.source is not None:
            return self.source.start
        return self.media.ids if self.media else self.token_ids or [0] * len(self)


@dataclass(frozen=True)
class ModelLimits:
    """What a model can be given.

    Attributes:
        max_length: The limit in tokens, by which a huge text is refused without being tokenised whole.
        zeros_change_nothing: Whether the model gives the same with and without an input of this name that is all 0.
        token_types: How many it has, if the engine applies them.
        main_inputs: If it reads media, the names of the inputs that may have a row for each request.
        placeholders: The tokens that stand for media.
    """

    vocabulary: int
    hidden_size: int
    max_length: int | None = None
    zeros_change_nothing: Callable[[str], bool] = lambda _: False
    token_types: int = 0
    main_inputs: Sequence[str] = ()
    placeholders: frozenset[int] = frozenset()


def refuse(causes: Mapping[int, str]) -> None:
    """Raises one error for all the bad prompts of a call, if there are any."""
    if causes:
        raise refusal(causes)


def refusal(causes: Mapping[int, str]) -> RequestError:
    groups: dict[str, list[int]] = {}
    for index in sorted(causes):
        groups.setdefault(causes[index], []).append(index)
    lines = []
    for cause, indices in list(groups.items())[:_CAUSES_SHOWN]:
        shown = ", ".join(map(str, indices[:_INDICES_SHOWN]))
        more = f" and {len(indices) - _INDICES_SHOWN} more" if len(indices) > _INDICES_SHOWN else ""
        lines.append(f"{'Prompts' if len(indices) > 1 else 'Prompt'} {shown}{more}: {cause.removesuffix('.')}.")
    if len(groups) > _CAUSES_SHOWN:
        lines.append(f"In all, {len(causes)} prompts are at fault; this error's `indices` lists them.")
    return RequestError("\n".join(lines), sorted(causes))


def in_order(items: Any, what: str) -> list[Any]:
    """The items of an iterable by position, if iterating gives what its owner means by that."""
    if isinstance(items, Set):
        raise RequestError(f"A set has no order for the results to follow. Give the {what} as a list.")
    if hasattr(items, "columns"):
        raise RequestError(f"Got a whole table ({type(items).__name__}). Give the column that holds the {what}.")
    return list(items)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _is_float_array(value: Any) -> bool:
    return _is_array(value) and (
        value.dtype.kind == "f" if isinstance(value, np.ndarray) else value.is_floating_point()
    )


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, torch.Tensor | np.ndarray) else not isinstance(value, Iterable)


def _is_id(value: Any) -> bool:
    if _is_array(value) and value.ndim == 0:
        value = value.item()
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class _Row:
    """A row of a tokenizer's output."""

    row: Any
    mask: Any
    others: Mapping[Any, Any]  # the output's other keys, with this row's part of each where it has one
    output: Mapping[Any, Any]
    number: int
    count: int


def _rows(value: Any, count: int, single: bool) -> list[Any]:
    """Each prompt's part of a value, or for each the whole if it has no row for each."""
    has_rows = not single and (isinstance(value, list | tuple) or (_is_array(value) and value.ndim > 0))
    return list(value) if has_rows and len(value) == count else [value] * count


def split_prompts(prompts: Any, main_inputs: Sequence[str] = ()) -> tuple[list[Any], bool]:
    """The separate prompts, and whether the caller gave one prompt rather than a collection.

    A mapping that holds no tokens has a prompt for each row of the first of `main_inputs` that it has.
    """
    if isinstance(prompts, Mapping):
        key = next((key for key in ("inputs_embeds", "input_ids") if prompts.get(key) is not None), None)
        if key is None:
            count = next((len(prompts[name]) for name in main_inputs if isinstance(prompts.get(name), _BATCHES)), 0)
            rows = [_Row(None, None, {}, prompts, at, count) for at in range(count)]
            return rows or [prompts], not rows
        rows, single = split_prompts(prompts[key])
        mask = prompts.get("attention_mask")
        others = {
            name: _rows(value, len(rows), single)
            for name, value in prompts.items()
            if name not in (key, "attention_mask", *_DESCRIPTIONS) and value is not None
        }
        if mask is None and not others:
            return rows, single
        masks = [None] * len(rows) if mask is None else [mask] if single or _is_scalar(mask) else list(mask)
        if len(masks) != len(rows):
            raise RequestError(f"{key} has {len(rows)} rows but attention_mask has {len(masks)}. Give one for each.")
        parts = ({name: values[at] for name, values in others.items()} for at in range(len(rows)))
        numbered = enumerate(zip(rows, masks, parts, strict=True))
        return [_Row(*each, prompts, at, len(rows)) for at, each in numbered], single
    if isinstance(prompts, str | bytes | bytearray) or _is_scalar(prompts):
        return [prompts], True
    if _is_array(prompts):
        single = prompts.ndim <= (2 if _is_float_array(prompts) else 1)
        return [prompts] if single else list(prompts), single
    items = in_order(prompts, "prompts")
    single = any(map(_is_id, items)) and all(type(item) is int or _is_scalar(item) for item in items)
    return [items] if single else items, single


class _BadPromptError(Exception):
    """Its message is the cause."""


def too_long(tokenizer: Any, text: str, max_length: int | None) -> str | None:
    """The cause, if a text is far over the limit. Finding that out takes time by the limit, not by the text."""
    if max_length is None or len(text) <= _USUAL_CHARACTERS * max_length + _PIECE:
        return None
    count = 0
    for start in range(0, len(text), _PIECE):
        count += len(tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False, verbose=False))
        count -= _CUT_TOKENS
        if count > max_length + _MARGIN:
            size = f"{len(text):,} characters, which make more than {max_length} tokens"
            return f"it has {size}, and engine.max_length is {max_length}; shorten it"
    return None


def unencodable(text: str, error: Exception) -> str:
    """The cause, for a text on which the tokenizer has failed."""
    if re.search("[\ud800-\udfff]", text):
        return "it is not valid Unicode (it has a lone surrogate); check the encoding that it was read with"
    return f"the tokenizer cannot encode it ({describe(error)})"


def with_continuations(items: list[Any], single: bool, continuations: Any) -> tuple[list[Any], list[Any], bool]:
    """Equally many prompts and continuations, with a lone one repeated; and whether there was one of each."""
    is_empty = isinstance(continuations, list) and not continuations
    ends, one_end = ([[]], True) if single and is_empty else split_prompts(continuations)
    items, ends = (items * len(ends), ends) if single else (items, ends * len(items) if one_end else ends)
    if len(ends) != len(items):
        raise RequestError(f"There are {len(items)} prompts but {len(ends)} continuations. Give one for each.")
    return items, ends, single and one_end


class PromptReader:
    """Reads the prompts of one model."""

    def __init__(self, tokenizer: Any, limits: ModelLimits) -> None:
        self._tokenizer, self._limits, self.max_length = tokenizer, limits, limits.max_length
        self.zeros_change_nothing = functools.cache(limits.zeros_change_nothing)
        self._batch: tuple[Any, dict[str, Any], dict[int, str]] = (None, {}, {})  # the last, with its bad rows

    def split(self, prompts: Any) -> tuple[list[Any], bool]:
        """See `split_prompts`."""
        return split_prompts(prompts, self._limits.main_inputs)

    def read(
        self, prompts: Any, add_special_tokens: bool = True, allow_empty: bool = False
    ) -> tuple[list[Prompt | str], bool]:
        """Each prompt, or in its place the cause of its being bad; and whether a single prompt was given."""
        items, single = self.split(prompts)
        encoded = iter(self._encode([item for item in items if isinstance(item, str)], add_special_tokens))
        results: list[Prompt | str] = []
        for item in items:
            try:
                result = next(encoded) if isinstance(item, str) else self._read_one(item)
            except _BadPromptError as error:
                result = str(error)
            # An empty string is refused even where the tokenizer would make a lone BOS of it.
            is_empty = isinstance(result, Prompt) and (not len(result) or (isinstance(item, str) and not item))
            is_empty = is_empty and not (result.inputs and "input_ids" not in result.inputs.batch)  # type: ignore[union-attr]
            results.append(EMPTY if is_empty and not allow_empty else self.check(result))
        self._batch = None, {}, {}
        return results, single

    def check(self, prompt: Prompt | str) -> Prompt | str:
        """The prompt, or the cause if one of its ids is outside the vocabulary. A cause is passed through."""
        size = self._limits.vocabulary
        if isinstance(prompt, str) or not (ids := prompt.token_ids) or (min(ids) >= 0 and max(ids) < size):
            return prompt
        replaced = self._limits.placeholders if prompt.inputs else ()
        outside = (at for at, token in enumerate(ids) if not 0 <= token < size and token not in replaced)
        if (position := next(outside, None)) is None:
            return prompt
        return (
            f"token id {ids[position]} at position {position} is outside the model's vocabulary "
            f"(0 to {size - 1}); use the model's own tokenizer"
        )

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[Prompt | str]:
        if self._tokenizer is None or not texts:
            return [NO_TOKENIZER] * len(texts)
        try:
            causes = [too_long(self._tokenizer, text, self.max_length) for text in texts]
            # Not verbose: the engine has its own limit on length, and its own message.
            output = self._tokenizer(
                ["" if cause else text for text, cause in zip(texts, causes, strict=True)],
                add_special_tokens=add_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )
            return [cause or Prompt(ids) for cause, ids in zip(causes, output["input_ids"], strict=True)]
        except Exception as error:
            if len(texts) > 1:
                return [self._encode([text], add_special_tokens)[0] for text in texts]
            return [unencodable(texts[0], error)]

    def _read_one(self, item: Any) -> Prompt:
        if isinstance(item, _Row):
            return self._read_row(item)
        if isinstance(item, Mapping):
            return self._read_mapping(item)
        if isinstance(item, str | bytes | bytearray | Set) or _is_scalar(item):
            raise _BadPromptError(f"it is {reprlib.repr(item)} ({type(item).__name__}); {_KINDS}")
        if _is_float_array(item) and 0 not in item.shape[-1:]:
            return self._read_embeddings(torch.tensor(item.copy()) if isinstance(item, np.ndarray) else item)
        if _is_array(item):
            item = (item[0] if item.ndim == 2 and len(item) == 1 else item).tolist()
        ids = list(item)
        if set(map(type, ids)) <= {int}:
            return Prompt(ids)
        for value in ids:
            if isinstance(value, Mapping) and "role" in value:
                raise _BadPromptError("it is a conversation; use engine.chat")
            if not _is_id(value):
                raise _BadPromptError(f"it holds {reprlib.repr(value)}, which is not a token id; {_KINDS}")
        return Prompt([int(value) for value in ids])

    def _read_row(self, item: _Row) -> Prompt:
        if item.row is None:
            return Prompt([], inputs=self._input_row(item))
        prompt = self._read_one(item.row)
        if self._limits.main_inputs and (self._batch[0] is item.output or self._has_media(item)):
            prompt = dataclasses.replace(prompt, inputs=self._input_row(item))
        else:
            given = {name: value for name, value in item.others.items() if not self._changes_nothing(name, value)}
            if self._limits.token_types and "token_type_ids" in given:
                prompt = dataclasses.replace(prompt, token_types=self._types(given.pop("token_type_ids"), len(prompt)))
            if given:
                raise _BadPromptError(
                    f"it has {', '.join(map(str, given))}, which the engine does not apply; "
                    "give only input_ids or inputs_embeds, with any attention_mask"
                )
        return prompt if item.mask is None else _unpadded(prompt, item.mask)

    def _has_media(self, item: _Row) -> bool:
        return not all(self._changes_nothing(name, item.output[name]) for name in item.others)

    def _input_row(self, item: _Row) -> InputRow:
        if self._batch[0] is not item.output:
            try:
                batch = model_inputs.as_batch({key: x for key, x in item.output.items() if key not in _DESCRIPTIONS})
            except model_inputs.BadInputsError as error:
                raise _BadPromptError(*error.args) from None
            self._batch = item.output, batch, model_inputs.faults(batch, item.count)
        _, batch, causes = self._batch
        if item.number in causes:
            raise _BadPromptError(causes[item.number])
        return InputRow(batch, item.number, item.count)

    def _types(self, given: Any, length: int) -> list[int]:
        types, count = given.tolist() if hasattr(given, "tolist") else given, self._limits.token_types
        if not isinstance(types, list | tuple) or len(types) != length or any(x not in range(count) for x in types):
            raise _BadPromptError(f"its token_type_ids must be a number below {count} for each of its {length} tokens")
        return list(map(int, types))

    def _changes_nothing(self, name: Any, value: Any) -> bool:
        try:
            values = value if isinstance(value, torch.Tensor) else np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            return False
        if value is None or 0 in values.shape:
            return True
        return _is_array(values) and self.zeros_change_nothing(name) and not values.any()

    def _read_mapping(self, item: Mapping[Any, Any]) -> Prompt:
        if "role" in item:
            raise _BadPromptError("it is a chat message; use engine.chat")
        rows, _ = self.split(item)
        if len(rows) != 1:
            raise _BadPromptError(f"it is a batch of {len(rows)} prompts; give the batch itself, not in a list")
        if rows[0] is item:
            raise _BadPromptError(f"it has the keys {reprlib.repr(list(item))} but no input_ids; {_KINDS}")
        return self._read_one(rows[0])

    def _read_embeddings(self, embeddings: torch.Tensor) -> Prompt:
        if embeddings.ndim == 3 and len(embeddings) == 1:
            embeddings = embeddings[0]
        if embeddings.ndim != 2 or embeddings.shape[1] != self._limits.hidden_size:
            raise _BadPromptError(
                f"it is a float tensor of shape {list(embeddings.shape)}; "
                f"give embeddings as [tokens, {self._limits.hidden_size}], and token ids as integers"
                + ("; sound and pictures go through engine.processor" if self._limits.main_inputs else "")
            )
        if not embeddings.isfinite().all():
            raise _BadPromptError("its embeddings hold NaN or infinity; check how they were computed")
        # A copy, because the caller may write to the tensor while the request waits.
        return Prompt([], embeddings.detach().clone())


def _unpadded(prompt: Prompt, mask: Any) -> Prompt:
    flags = mask.tolist() if hasattr(mask, "tolist") else mask
    if not isinstance(flags, list | tuple) or len(flags) != len(prompt) or any(flag not in (0, 1) for flag in flags):
        raise _BadPromptError(f"its attention_mask must be a 0 or a 1 for each of its {len(prompt)} tokens")
    kept = [position for position, flag in enumerate(flags) if flag]
    if types := prompt.token_types:
        prompt = dataclasses.replace(prompt, token_types=[types[position] for position in kept])
    if prompt.embeddings is not None:
        return dataclasses.replace(prompt, embeddings=prompt.embeddings[kept])
    return dataclasses.replace(prompt, token_ids=[prompt.token_ids[position] for position in kept])
