"""A conversation with pictures or sound, through the processor's template and then the processor."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from regraft.adapter.media.inputs import InputRow
from regraft.errors import describe
from regraft.text import model_inputs
from regraft.text.content_parts import as_plain_part, kind_of, read_medium
from regraft.text.media import MAX_PIXELS, BadMediumError, Picture, Sound
from regraft.text.prompts import Prompt
from regraft.text.templates import LostInputError, Message, Template, all_text, with_texts

# For all the media of a conversation, which are decoded at once.
MAX_TOTALS = {"image": (4 * MAX_PIXELS, "pixels"), "audio": (1 << 28, "samples")}
# The arguments of the processor's apply_chat_template that chat passes on. Any other is a variable of the template.
_OWN_ARGUMENTS = (
    "chat_template", "tools", "documents", "add_generation_prompt", "continue_final_message",
    "sanitize_control_tokens", "processor_kwargs",
)  # fmt: skip
_STAND_IN = "MediumGoesHere"
_FRAME = 0.025  # seconds at the end of a sound that may fall between a feature extractor's windows


@dataclass(frozen=True)
class _Placed:
    """A medium, with the positions of its message and its part."""

    medium: Picture | Sound
    kind: str
    at: int
    position: int


class MediaChat:
    """Prepares the conversations of one call. Its methods raise LostInputError with a conversation's cause."""

    def __init__(self, processor: Any, tokenizer: Any) -> None:
        self._processor, self._tokenizer = processor, tokenizer
        self._longest_whole = 0  # samples that the processor is known to take without a cut

    def prepare(
        self, messages: list[Message], arguments: dict[str, Any], max_length: int | None
    ) -> Callable[[], Prompt | str]:
        """Makes every check that needs no decoding. The function that it returns does the rest."""
        messages, media = self._taken_out(messages)
        self._require_sizes(media, [self._attempt(each, each.medium.check) for each in media])
        template = _ProcessorTemplate(self._processor, self._tokenizer, arguments, max_length)
        fitted, text = template.fitted(messages)
        template.require_used(fitted, text)
        template.require_media(fitted, text, media)
        turn: Any = "continued" if arguments["continue_final_message"] else "new"

        def run() -> Prompt | str:
            try:
                batch = model_inputs.as_batch(template.inputs(self._filled(fitted, media)))
                (token_ids,) = batch["input_ids"].tolist()
            except LostInputError as error:
                return str(error)
            except MemoryError:
                raise
            except Exception as error:
                return f"the processor cannot prepare it ({describe(error)})"
            cause = model_inputs.faults(batch, 1).get(0)
            return cause or Prompt(token_ids, turn=turn, reply=template.reply, inputs=InputRow(batch, 0, 1))

        return run

    def _taken_out(self, messages: list[Message]) -> tuple[list[Message], list[_Placed]]:
        """The messages in transformers' format, with a stand-in for each medium, which makes them cheap to render."""
        results, media = [], []
        for at, message in enumerate(messages):
            content = message.get("content")
            if kind_of(content):
                content = [content]
            if not isinstance(content, list):
                results.append(message)
                continue
            parts = []
            for position, part in enumerate(content):
                if kind := kind_of(part):
                    with _naming(kind, at, position):
                        medium, others = read_medium(part, self._processor)
                    media.append(_Placed(medium, kind, at, position))
                    part = {**others, "type": kind, kind: _STAND_IN}
                parts.append(as_plain_part(part))
            results.append(message | {"content": parts})
        return results, media

    def _filled(self, messages: list[Message], media: list[_Placed]) -> list[Message]:
        sizes: list[int] = []
        for count, each in enumerate(media, 1):
            decoded, size = self._attempt(each, each.medium.load)
            sizes.append(size)
            self._require_total(each.kind, media[:count], sizes)
            messages = _with_part(messages, each, {**_part(messages, each), each.kind: decoded})
        self._require_sizes(media, sizes)  # those of downloads and of compressed sounds are known only now
        return messages

    @staticmethod
    def _attempt(each: _Placed, action: Callable[[], Any]) -> Any:
        with _naming(each.kind, each.at, each.position):
            return action()

    @staticmethod
    def _require_total(kind: str, media: list[_Placed], sizes: list[int]) -> None:
        limit, unit = MAX_TOTALS[kind]
        if sum(size for each, size in zip(media, sizes, strict=True) if each.kind == kind) > limit:
            raise LostInputError(f"its media have more than {limit:,} {unit} in all; give fewer or smaller ones")

    def _require_sizes(self, media: list[_Placed], sizes: list[int]) -> None:
        for kind in MAX_TOTALS:
            self._require_total(kind, media, sizes)
        for each, size in zip(media, sizes, strict=True):
            if isinstance(sound := each.medium, Sound) and size > self._longest_whole:
                with _naming(each.kind, each.at, each.position):
                    if self._cuts(size, sound.rate):
                        raise BadMediumError(
                            f"lasts {size / sound.rate:.1f} seconds, and the processor would cut its end off; split it"
                        )
                # Ten seconds more are tried too, so that sounds of rising lengths do not each need a trial.
                more = size + 10 * sound.rate
                self._longest_whole = size if self._cuts(more, sound.rate) else more

    def _cuts(self, samples: int, rate: int) -> bool:
        """Whether the processor gives the same for two sounds that differ from this length on.

        Its settings would not say: some processors cut at the feature extractor's length, and others split there.
        """
        noise = np.random.default_rng(0).random(samples + rate, np.float32) - 0.5
        other = noise.copy()
        other[max(samples - int(_FRAME * rate), 0) :] *= 0.1
        text = str(getattr(self._processor, "audio_token", ""))
        try:
            first, second = (
                self._processor(text=[text], audio=[each], sampling_rate=rate, return_tensors="pt")
                for each in (noise, other)
            )
        except Exception:  # one that objects to the length is not silent about it
            return False
        return all(torch.equal(each, second[name]) for name, each in first.items() if isinstance(each, torch.Tensor))


class _ProcessorTemplate(Template):
    """A processor's template, or for a processor that has none, its tokenizer's."""

    def __init__(self, processor: Any, tokenizer: Any, arguments: dict[str, Any], max_length: int | None) -> None:
        if not (processor.chat_template or arguments.get("chat_template")) and tokenizer.chat_template:
            arguments = {**arguments, "chat_template": tokenizer.get_chat_template(None, arguments["tools"])}
        super().__init__(tokenizer, arguments, max_length)
        self._processor = processor

    def text(self, messages: list[Message], without: str | None = None) -> str:
        return self._processor.apply_chat_template(messages, **self._passed(without, "sanitize_control_tokens"))

    def inputs(self, messages: list[Message]) -> Mapping[str, Any]:
        form = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self._processor.apply_chat_template(messages, **self._passed(), **form)

    def source(self) -> str:
        chosen, templates = self._arguments.get("chat_template"), self._processor.chat_template
        if isinstance(templates, Mapping):
            return templates.get(chosen or "default", chosen or "")
        return chosen or templates or ""

    def is_own_argument(self, name: str) -> bool:
        return name in _OWN_ARGUMENTS

    def _passed(self, *left_out: str | None) -> dict[str, Any]:
        """The processor would take a variable that the template lacks for an option of its own."""
        source = self.source()
        passed = {
            name: value
            for name, value in self._arguments.items()
            if name not in left_out and (name in _OWN_ARGUMENTS or re.search(rf"\b{re.escape(name)}\b", source))
        }
        if "processor_kwargs" in passed:  # the processor writes to it
            passed["processor_kwargs"] = copy.deepcopy(passed["processor_kwargs"])
        return passed

    def require_media(self, messages: list[Message], text: str, media: list[_Placed]) -> None:
        """Raises LostInputError unless the text has a place for each medium, and for no other."""
        if _STAND_IN in text:
            raise LostInputError("the chat template prints a medium's part as text; use a template that takes media")
        for each in media:
            with _naming(each.kind, each.at, each.position):
                self._require_placed(messages, text, each)
        self._require_picture_options(media)
        sanitizes = self._arguments.get("sanitize_control_tokens")
        if not (getattr(self._tokenizer, "sanitize_control_tokens", False) if sanitizes is None else sanitizes):
            self._refuse_written_placeholders(messages, text)

    def _require_placed(self, messages: list[Message], text: str, each: _Placed) -> None:
        token, part = getattr(self._processor, f"{each.kind}_token", None), _part(messages, each)
        rest = self.text(_with_part(messages, each, {"type": "text", "text": ""}))
        # A template may write a medium's place as something that the processor turns into its token later.
        if rest == text or (token and text.count(str(token)) == rest.count(str(token)) > 0):
            raise BadMediumError("is left out by the chat template")
        for key in part.keys() - {"type", each.kind}:
            less = {name: value for name, value in part.items() if name != key}
            if self._is_same(text, _with_part(messages, each, less)):
                raise BadMediumError(f"has the key {key!r}, which nothing reads; leave it out")

    def _require_picture_options(self, media: list[_Placed]) -> None:
        """A processor only logs an option that it does not know. Those for text and sound could cut the input."""
        options = dict(self._arguments.get("processor_kwargs") or {})
        names = {*options.pop("images_kwargs", ()), *options}
        has_picture = any(each.kind == "image" for each in media)
        known = self._processor.image_processor.valid_kwargs.__annotations__ if names and has_picture else {}
        if unknown := names - (known.keys() - {"return_tensors"}):
            raise LostInputError(
                f"processor_kwargs has {', '.join(sorted(unknown))}; chat takes only options for its pictures there"
            )

    def _refuse_written_placeholders(self, messages: list[Message], text: str) -> None:
        words, owners = all_text(messages), (self._processor, self._tokenizer)
        tokens = (getattr(owner, f"{kind}_token", None) for owner in owners for kind in ("image", "audio", "video"))
        for token in (str(each) for each in tokens if each and str(each) in words):
            # Some templates add a medium's place only if the words have none.
            if self.text(with_texts(messages, token, "")).count(token) != text.count(token):
                raise LostInputError(
                    f"its text holds {token!r}, which stands for a medium, so the counts differ; take it out, or pass "
                    'chat_template_kwargs={"sanitize_control_tokens": True} to have it read as plain text'
                )


def _part(messages: list[Message], each: _Placed) -> dict[str, Any]:
    return messages[each.at]["content"][each.position]


def _with_part(messages: list[Message], each: _Placed, part: dict[str, Any]) -> list[Message]:
    parts = list(messages[each.at]["content"])
    parts[each.position] = part
    return [*messages[: each.at], messages[each.at] | {"content": parts}, *messages[each.at + 1 :]]


@contextlib.contextmanager
def _naming(kind: str, at: int, position: int) -> Iterator[None]:
    try:
        yield
    except BadMediumError as error:
        raise LostInputError(f"the {kind} in message {at}, part {position} {error}") from None
