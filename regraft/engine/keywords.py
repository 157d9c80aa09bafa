"""The types of the arguments that the engine's methods take. `docs/prompts.md` and `Sampling` describe them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from torch import Tensor

from regraft.sampling.parameters import Processor, Sampling

OnePrompt = str | Sequence[int]
Arrays = Tensor | np.ndarray | Mapping[str, Any]  # one prompt or many, as their shapes say
Prompts = OnePrompt | Arrays | Iterable[OnePrompt | Arrays]
Conversation = Sequence[Mapping[str, Any]]
Conversations = Conversation | Sequence[Conversation]
Streamed = OnePrompt | Arrays | Conversation
Truncation = bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None
Samplings = Sampling | Sequence[Sampling] | None


class SamplingArgs(TypedDict, total=False):
    """The fields of `Sampling`, but for `num_return_sequences`, which changes the type of a result."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    no_repeat_ngram_size: int | None
    eos_token_id: int | Sequence[int] | None
    stop_strings: str | Sequence[str] | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    logits_processor: Processor | Sequence[Processor] | None
    skip_special_tokens: bool | None
    ignore_eos: bool | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None
    adapter: str | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None


class PromptArgs(TypedDict, total=False):
    progress: bool | None
    add_special_tokens: bool


class TemplateArgs(TypedDict, total=False):
    tools: Sequence[Any] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class GenerateArgs(SamplingArgs, PromptArgs, total=False):
    """Of `generate`, with one result for each prompt."""


class SamplesArgs(GenerateArgs, total=False):
    num_return_sequences: int | None


class CutArgs(PromptArgs, total=False):
    truncation: Truncation


class ScoreArgs(CutArgs, total=False):
    adapter: str | None
    top_logprobs: int | None


class EmbedArgs(CutArgs, total=False):
    normalize: bool | None


class SentenceArgs(EmbedArgs, total=False):
    prompt_name: str | None


class ChatArgs(SamplingArgs, TemplateArgs, total=False):
    progress: bool | None


class ChatSamplesArgs(ChatArgs, total=False):
    num_return_sequences: int | None


class StreamArgs(SamplingArgs, TemplateArgs, total=False):
    add_special_tokens: bool
