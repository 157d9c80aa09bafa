"""Turns conversations into prompts, through the tokenizer's or the processor's own templates."""

import contextlib
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.adapter.checkpoint.processor import MissingProcessor
from regraft.adapter.checkpoint.tokenizer import has_template_text
from regraft.errors import RequestError, describe
from regraft.text.content_parts import kind_of
from regraft.text.history import for_template
from regraft.text.media_chat import MediaChat
from regraft.text.prompts import Prompt, in_order, too_long
from regraft.text.reply_formats import ReplyFormat, format_of
from regraft.text.templates import LostInputError, Template, TooLongError, all_text, is_given

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_AS_A_PART = 'chat reads only text, and media in parts such as {"type": "image", "image": picture}'
# Arguments of apply_chat_template that would change the form of its result, or that `chat` has itself.
_RESERVED = ("continue_final_message", "padding", "return_dict", "return_tensors", "tokenize", "tools")
_FORMS = "(url|uri|link|path|file|filename|data|bytes|base|b|embed|embedding|input|value)"
_MEDIA_KEY = re.compile(
    rf"(input|base|b)?(image|img|picture|photo|screenshot|pixel|audio|video)s?({_FORMS}s?)*|multimodal{_FORMS}s?"
)
_FILE_KEY = re.compile(rf"(input)?(file|attachment)s?({_FORMS}s?)?")


def _is_sequence(value: Any) -> bool:
    # A conversation read from Parquet is an array of dictionaries.
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_conversation(value: Any) -> bool:
    return _is_sequence(value) and len(value) > 0 and isinstance(value[0], Mapping) and "role" in value[0]


def medium_in(messages: Any) -> str | None:
    """The first part of a conversation that holds a medium, described for a message. Nothing else is ever opened."""
    for position, message in enumerate(messages if _is_sequence(messages) else ()):
        content: Any = message.get("content") if isinstance(message, Mapping) else None
        for part in content if _is_sequence(content) else [content]:
            if kind_of(part):
                return f"message {position} has a part of type {part['type']!r}"
    return None


def reply_format(tokenizer: Any, tools: Any, chat_template_kwargs: Mapping[str, Any] | None) -> ReplyFormat:
    """That of the template which `render` takes. Raises RequestError if there is none."""
    chosen = dict(chat_template_kwargs or {}).get("chat_template")
    if tokenizer is None:
        raise RequestError("chat needs a tokenizer. Give one to regraft.wrap.")
    if has_template_text(tokenizer) and not (tokenizer.chat_template or chosen):
        raise RequestError(
            "This model's tokenizer has no chat template. Use engine.generate, load the model's instruction-tuned "
            "variant, or set engine.tokenizer.chat_template."
        )
    if tools is not None and not _is_sequence(tools):
        raise RequestError(f"tools must be a list of functions or of their JSON schemas, not {reprlib.repr(tools)}.")
    try:
        return format_of(tokenizer, chosen, tools)
    except (TypeError, ValueError):  # rendering will give the cause
        return ReplyFormat()


def render(
    tokenizer: Any,
    messages: Any,
    *,
    tools: Sequence[Any] | None = None,
    continue_final_message: bool | str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_length: int | None = None,
    processor: Any = None,
) -> tuple[Sequence[Prompt | str | Callable[[], Prompt | str]], bool]:
    """Each conversation as a prompt, or in its place the cause of its being bad; and whether a single one was given.

    If `continue_final_message` is None, a conversation that ends with the assistant's message is continued, as in
    transformers' pipeline.

    For a conversation with media there is a function, which decodes them, runs the processor, and gives the prompt or
    the cause. So only one conversation's pictures need be in memory at a time.
    """
    arguments, format = dict(chat_template_kwargs or {}), reply_format(tokenizer, tools, chat_template_kwargs)
    if reserved := [name for name in _RESERVED if name in arguments]:
        raise RequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}, which chat sets. Leave it out.")

    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        conversations, single = [messages], True
    else:
        items = in_order(messages, "conversations")
        single = bool(items) and isinstance(items[0], Mapping)
        conversations = [items] if single else items
    arguments["tools"] = _as_list(tools)
    have_media, media = list(map(medium_in, conversations)), MediaChat(processor, tokenizer)
    # Options for pictures are used if any conversation of the call has one.
    for_text = {name: each for name, each in arguments.items() if name != "processor_kwargs" or not any(have_media)}
    prompts: list[Prompt | str | Callable[[], Prompt | str]] = []
    for each, medium in zip(conversations, have_media, strict=True):
        if cause := _bad_conversation(each):
            prompts.append(cause)
        elif not medium:
            prompts.append(_render_one(tokenizer, None, each, format, continue_final_message, for_text, max_length))
        elif reason := _why_only_text(processor):
            prompts.append(f"{medium}, and the engine reads only text, as {reason}")
        else:
            prompts.append(_render_one(tokenizer, media, each, format, continue_final_message, arguments, max_length))
    return prompts, single


def _why_only_text(processor: Any) -> str | None:
    if isinstance(processor, MissingProcessor):
        return f"it has no processor: {processor.reason}"
    if processor is None:
        return "it has no processor; for a model that takes media, give one to regraft.wrap"
    return None if hasattr(processor, "apply_chat_template") else f"{type(processor).__name__} cannot chat"


def _bad_conversation(messages: Any) -> str | None:
    if not _is_sequence(messages) or not len(messages):
        return f"it is {reprlib.repr(messages)}; give a list of messages, such as {_EXAMPLE}"
    for position, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return f"message {position} has no role; give messages such as {_EXAMPLE}"
        if cause := _bad_content(message):
            return f"message {position} {cause}"
    return None


def _render_one(
    tokenizer: Any,
    media: MediaChat | None,
    messages: Any,
    format: ReplyFormat,
    continues: bool | str | None,
    arguments: dict[str, Any],
    max_length: int | None,
) -> Prompt | str | Callable[[], Prompt | str]:
    if continues is None:
        continues = messages[-1]["role"] == "assistant" and not arguments.get("add_generation_prompt")
    limit = None if arguments.get("truncation") else max_length
    arguments = {"add_generation_prompt": not continues, **arguments, "continue_final_message": continues}
    template = Template(tokenizer, arguments, limit)

    def prompt_of(given: list[dict[str, Any]]) -> Prompt | str | Callable[[], Prompt | str]:
        if media:
            return media.prepare(given, arguments, max_length)
        # Without a template's text, to render is to tokenise.
        if not has_template_text(tokenizer) and (cause := too_long(tokenizer, all_text(given), limit)):
            return cause
        fitted, text = template.fitted(given)
        template.require_used(fitted, text)
        if not (token_ids := template.token_ids(fitted, text)):
            return "the chat template renders it as nothing; check its roles"
        return Prompt(token_ids, turn="continued" if continues else "new", reply=template.reply)

    try:
        given = [{key: _as_list(value) for key, value in message.items()} for message in messages]
        try:
            return prompt_of(for_template(given, format))
        except Exception as error:
            if any(message.get("tool_calls") for message in given):
                with contextlib.suppress(Exception):  # a few templates want arguments as text
                    return prompt_of(for_template(given, format, parses_arguments=False))
            raise error
    except (LostInputError, TooLongError) as error:
        return str(error)
    except Exception as error:
        return f"the chat template cannot render it ({describe(error)})"


def _as_list(value: Any) -> Any:
    """A template cannot look inside an array, which is how Parquet holds a list."""
    return list(value) if _is_sequence(value) else value


def _bad_content(message: Mapping[str, Any]) -> str | None:
    """Templates print a missing content as "None" or as nothing, and an image as a placeholder, without complaint."""
    if key := _media_key(message):
        return f"has the key {key!r}; {_AS_A_PART}"
    content = message.get("content")
    if content is None:
        may_lack_it = message["role"] == "assistant" or any(key in message for key in ("tools", "tool_responses"))
        return None if may_lack_it else 'has no "content"; give its text under that key'
    if isinstance(content, float) and content != content:
        return "has NaN as its content; give a string"
    for part in content if _is_sequence(content) else [content]:
        if kind_of(part):
            continue
        if message["role"] == "tool" and not (isinstance(part, Mapping) and "type" in part):
            continue  # a tool's result may be any data
        if not isinstance(part, Mapping | str | numbers.Number):
            return f"has a {type(part).__name__} in its content; {_AS_A_PART}"
        if isinstance(part, Mapping) and message["role"] != "tool" and (key := _media_key(part)):
            return f"has a part with the key {key!r}; {_AS_A_PART}"
    return None


def names_media(key: Any, with_files: bool = False) -> bool:
    """Whether a key, however it is spelt, is one under which programs hand over pictures, sound or film."""
    name = re.sub(r"[\W\d_]", "", str(key).lower())  # so image_1 is an image, and base64 is "base"
    return bool(_MEDIA_KEY.fullmatch(name) or (with_files and _FILE_KEY.fullmatch(name)))


def _media_key(fields: Mapping[Any, Any]) -> str | None:
    others = (key for key in fields if key not in ("role", "content", "type", "text"))
    return next((key for key in others if names_media(key, with_files=True) and is_given(fields[key])), None)
