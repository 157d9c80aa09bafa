"""The bodies of requests, as OpenAI publishes them. A parameter that is not here is refused by name."""

import itertools
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, model_validator

from regraft.server.settings import MAX_OUTPUTS

_MAX_PARTS = 4096  # messages, or parts or calls of one
_MAX_KEYS = 256  # more than any object has
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256

Stop = Annotated[str, Field(min_length=1, max_length=_MAX_STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Tokens = Annotated[list[Count], Field(min_length=1, fail_fast=True)]
Parts = Field(min_length=1, max_length=_MAX_PARTS, fail_fast=True)
Many = Field(min_length=1, max_length=MAX_OUTPUTS, fail_fast=True)
Prompts = Annotated[
    str | Annotated[list[str], Many] | Tokens | Annotated[list[Tokens], Many], Field(union_mode="left_to_right")
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _with_few_keys(cls, given: Any) -> Any:
        """Each unknown key makes an error, and the first is enough."""
        if isinstance(given, dict) and len(given) > _MAX_KEYS:
            return dict(itertools.islice(given.items(), _MAX_KEYS))
        return given


class TextPart(Strict):
    type: Literal["text"]
    text: str


class RefusalPart(Strict):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Audio(Strict):
    data: str
    format: Literal["wav", "mp3", "flac", "ogg", "opus", "aac", "m4a", "webm"] | None = None


class AudioPart(Strict):
    type: Literal["input_audio"]
    input_audio: Audio


Part = Annotated[TextPart | RefusalPart | ImagePart | AudioPart, Field(discriminator="type")]


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = Field(None, exclude=True)  # the `openai` client's copy


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)


class Message(Strict):
    """Clients send an earlier reply back with all the keys that their own type for it has."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Parts] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=_MAX_PARTS, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = Field(None, exclude=True)
    annotations: list[Any] | None = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    audio: None = None
    function_call: None = None


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedChoice(Strict):
    type: Literal["function"]
    function: FunctionName


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(Strict):
    model: str | None = None
    user: str | None = None  # a label


class GenerationBody(Body):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=_MAX_STOPS, fail_fast=True)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Not OpenAI's.
    top_k: Count | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Parts]
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    # Labels, and parameters at the value which asks for nothing.
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] | None = None
    service_tier: Literal["auto", "default"] | None = None
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    # Not OpenAI's.
    chat_template_kwargs: (
        Annotated[dict[str, bool | int | float | str], Field(max_length=32, fail_fast=True)] | None
    ) = None
    continue_final_message: bool | None = None


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: Count | None = None
    suffix: Literal[""] | None = None


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Count, Field(ge=1)] | None = None


class Document(Strict):
    text: str


class RerankBody(Body):
    """Cohere's and Jina's, since OpenAI has none."""

    query: str
    documents: Annotated[list[str | Document], Many]
    top_n: Annotated[Count, Field(ge=1)] | None = None
    return_documents: bool | None = None
    truncation: bool | None = None


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # a form has only text

    file: UploadFile
    language: Annotated[str, Field(max_length=32)] | None = None
    prompt: Annotated[str, Field(max_length=4096)] | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: Fraction = 0
    stream: bool = False


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def as_list(prompts: Any) -> list[Any]:
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts
