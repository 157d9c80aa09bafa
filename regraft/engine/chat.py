"""Conversations in, messages out, through the tokenizer's own templates."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.engine.prompts import Prompt, in_order
from regraft.engine.results import Completion
from regraft.engine.text import Decoder
from regraft.errors import RequestError, describe

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
# Arguments of apply_chat_template that would change the form of its result, or that `chat` has itself.
_RESERVED = ("continue_final_message", "padding", "return_dict", "return_tensors", "tokenize", "tools")


def _is_sequence(value: Any) -> bool:
    # A conversation read from Parquet is an array of dictionaries.
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_conversation(value: Any) -> bool:
    return _is_sequence(value) and len(value) > 0 and isinstance(value[0], Mapping) and "role" in value[0]


def render(
    tokenizer: Any,
    messages: Any,
    *,
    tools: Sequence[Any] | None = None,
    continue_final_message: bool | str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> tuple[list[Prompt | str], bool]:
    """Each conversation as a prompt, or in its place the cause of its being bad; and whether a single one was given.

    If `continue_final_message` is None, a conversation that ends with the assistant's message is continued, as in
    transformers' pipeline.
    """
    arguments = dict(chat_template_kwargs or {})
    if tokenizer is None:
        raise RequestError("chat needs a tokenizer. Give one to regraft.wrap.")
    if not (getattr(tokenizer, "chat_template", True) or arguments.get("chat_template")):
        raise RequestError(
            "This model's tokenizer has no chat template. Use engine.generate, load the model's instruction-tuned "
            "variant, or set engine.tokenizer.chat_template."
        )
    if reserved := [name for name in _RESERVED if name in arguments]:
        raise RequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}, which chat sets. Leave it out.")

    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        conversations, single = [messages], True
    else:
        items = in_order(messages, "conversations")
        single = bool(items) and isinstance(items[0], Mapping)
        conversations = [items] if single else items
    arguments["tools"] = tools
    return [_render_one(tokenizer, each, continue_final_message, arguments) for each in conversations], single


def _render_one(tokenizer: Any, messages: Any, continues: bool | str | None, arguments: dict[str, Any]) -> Prompt | str:
    if not _is_sequence(messages) or not len(messages):
        return f"it is {reprlib.repr(messages)}; give a list of messages, such as {_EXAMPLE}"
    for position, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return f"message {position} has no role; give messages such as {_EXAMPLE}"
        if cause := _bad_content(message):
            return f"message {position} {cause}"
    if continues is None:
        continues = messages[-1]["role"] == "assistant" and not arguments.get("add_generation_prompt")
    try:
        # The template writes any BOS itself, so this adds no special tokens.
        token_ids = tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            **{"add_generation_prompt": not continues, **arguments},
            continue_final_message=continues,
            tokenize=True,
            return_dict=False,
        )
    except Exception as error:
        return f"the chat template cannot render it ({describe(error)})"
    return Prompt(list(token_ids)) if len(token_ids) else "the chat template renders it as nothing; check its roles"


def _bad_content(message: Mapping[str, Any]) -> str | None:
    """Templates print a missing content as "None" or as nothing, and an image as a placeholder, without complaint."""
    content = message.get("content")
    if content is None:
        may_lack_it = message["role"] == "assistant" or any(key in message for key in ("tools", "tool_responses"))
        return None if may_lack_it else 'has no "content"; give its text under that key'
    if isinstance(content, float) and content != content:
        return "has NaN as its content; give a string"
    for part in content if _is_sequence(content) else ():
        if isinstance(part, Mapping) and str(part.get("type")).startswith(("image", "audio", "video", "input_audio")):
            return f"has a part of type {part['type']!r}; the engine reads only text"
    return None


def with_message(tokenizer: Any, completion: Completion, tools: Sequence[Any] | None) -> Completion:
    """The completion with its `message`: parsed if the tokenizer has a response template, else all of it content."""
    message = {"role": "assistant", "content": completion.text}
    if getattr(tokenizer, "response_template", None) and completion.token_ids:
        # A model can write a malformed tool call, or be cut off inside one. The text is then all there is.
        with contextlib.suppress(Exception):
            response = _response(tokenizer, completion)
            parsed = tokenizer.parse_response(response, prefix=completion.prompt_token_ids, tools=tools)
            message = {"role": "assistant", **parsed}
    return dataclasses.replace(completion, message=message)


def _response(tokenizer: Any, completion: Completion) -> list[int] | str:
    """The output with its special tokens, which mark the parts of a message, but without a stop string."""
    if completion.finish_reason == "stop":
        whole = Decoder(tokenizer, completion.prompt_token_ids, False).continuation(completion.token_ids)
        plain = Decoder(tokenizer, completion.prompt_token_ids, True).continuation(completion.token_ids)
        text = plain if plain.startswith(completion.text) else whole
        if cut := text[len(completion.text) :]:
            return whole.removesuffix(cut)
    return completion.token_ids
