"""One entry of a prompt file, and what may be wrong with it."""

import dataclasses
import re
import reprlib
from typing import Any

from regraft.errors import RequestError
from regraft.sampling.parameters import Sampling, per_prompt
from regraft.text.chat import is_conversation, names_media
from regraft.text.templates import is_given

Entry = dict[str, Any]

EXAMPLE = '{"prompt": "Hello"}'
KEYS = ("prompt", "sampling", "messages", "tools")


def _plain(key: str) -> str:
    """The same for max_tokens, "Max Tokens" and maxTokens."""
    return re.sub(r"[\s_-]+", "", key.lower())


# Other keys are the user's own data, but these are surely meant to have an effect: our sampling fields, and the
# options of transformers, vLLM and OpenAI's API. "choices" is not, as multiple-choice data sets have that column.
_OPTIONS = frozenset(map(_plain, {
    *(field.name for field in dataclasses.fields(Sampling) if field.name != "choices"),
    "max_length", "min_length", "typical_p", "bad_words_ids",
    "suppress_tokens", "sequence_bias", "generation_config", "generation_kwargs",
    "sampling_params", "min_tokens", "best_of", "stop_token_ids", "bad_words", "prompt_logprobs",
    "guided_json", "guided_regex", "guided_choice", "structured_outputs",
    "n", "stop", "stop_sequences", "max_tokens", "max_completion_tokens", "max_output_tokens",
    "response_format", "tool_choice",
}))  # fmt: skip
_OTHER_INPUTS = {
    _plain(key): remedy
    for keys, remedy in {
        "system system_prompt system_message": 'Put it in "messages" with the role "system", or pass --system.',
        "documents": "Put their text in the prompt, or use engine.chat.",
        "functions": 'Give them as "tools".',
        "continue_final_message add_generation_prompt": "A last message of the assistant's is always continued.",
        "chat_template chat_template_kwargs enable_thinking reasoning_effort": "For that, use engine.chat.",
        "add_special_tokens attention_mask token_type_ids": 'Give the very token ids as the "prompt".',
        "inputs_embeds prompt_embeds": "For embeddings, use engine.generate.",
    }.items()
    for key in keys.split()
}


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def entry_of(value: Any) -> Entry:
    """A bare text, token ids or conversation, as the object that it stands for."""
    return value if isinstance(value, dict) else {"messages" if is_conversation(value) else "prompt": value}


def is_option(key: str) -> bool:
    return _plain(key) in _OPTIONS


def ignored_key(entry: Entry) -> str | None:
    """The cause, if a key is surely meant to have an effect and would have none."""
    for key, value in entry.items():
        if key not in KEYS and value is not None and (remedy := _remedy(key, value)):
            return f'"{key}" would be ignored. {remedy} If it is your own data, rename it.'
    return None


def _remedy(key: str, value: Any) -> str | None:
    if is_option(key):
        return 'Options go in an object: "sampling": {"max_new_tokens": 20}.'
    if not is_given(value):
        return None
    if _plain(key) in KEYS:
        return f'Write it as "{_plain(key)}".'
    return "The command line reads only text." if names_media(key) else _OTHER_INPUTS.get(_plain(key))


def fault_of(entry: Entry) -> str | None:
    prompt, messages, sampling = entry.get("prompt"), entry.get("messages"), entry.get("sampling")
    if prompt is None and messages is None:
        return f'it needs a "prompt" or "messages", as in {EXAMPLE}, and has the keys {reprlib.repr(list(entry))}.'
    if prompt is not None and messages is not None:
        return 'it has both "prompt" and "messages". Keep one.'
    if messages is not None and not is_conversation(messages):
        return '"messages" must be a list such as [{"role": "user", "content": "Hello"}].'
    if prompt is not None and not (isinstance(prompt, str) or is_token_ids(prompt)):
        return f'"prompt" must be a string or token ids, not {reprlib.repr(prompt)}. A conversation is "messages".'
    if sampling is not None and not isinstance(sampling, dict):
        return '"sampling" must be an object, such as {"max_new_tokens": 20}.'
    try:
        if sampling:
            per_prompt(None, sampling, 1)
    except RequestError as error:
        return str(error)
    return None
