"""One entry of a prompt file, and what may be wrong with it."""

import dataclasses
import reprlib
from typing import Any

from regraft.engine.chat import is_conversation
from regraft.engine.sampling import Sampling, per_prompt
from regraft.errors import RequestError

Entry = dict[str, Any]

EXAMPLE = '{"prompt": "Hello"}'
# Other keys are the user's own data, but these are surely meant to have an effect: our sampling fields, and the
# options of transformers, vLLM and OpenAI's API.
OPTIONS = frozenset({
    *(field.name for field in dataclasses.fields(Sampling)),
    "max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "typical_p", "bad_words_ids",
    "suppress_tokens", "sequence_bias", "generation_config", "generation_kwargs", "chat_template_kwargs",
    "sampling_params", "min_tokens", "best_of", "stop_token_ids", "bad_words", "prompt_logprobs",
    "guided_json", "guided_regex", "guided_choice", "structured_outputs",
    "n", "stop", "stop_sequences", "max_tokens", "max_completion_tokens", "max_output_tokens", "presence_penalty",
    "frequency_penalty", "logit_bias", "response_format", "tool_choice",
})  # fmt: skip


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def entry_of(value: Any) -> Entry:
    """A bare text, token ids or conversation, as the object that it stands for."""
    return value if isinstance(value, dict) else {"messages" if is_conversation(value) else "prompt": value}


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
    if misplaced := [key for key, value in entry.items() if key in OPTIONS and value is not None]:
        return (
            f'"{misplaced[0]}" would be ignored. Options go in an object: "sampling": {{"max_new_tokens": 20}}. '
            "If it is your own data, rename it."
        )
    if sampling is not None and not isinstance(sampling, dict):
        return '"sampling" must be an object, such as {"max_new_tokens": 20}.'
    try:
        if sampling:
            per_prompt(None, sampling, 1)
    except RequestError as error:
        return str(error)
    return None
