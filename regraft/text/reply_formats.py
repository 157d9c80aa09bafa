"""How the common families of chat templates write reasoning and tool calls.

Few tokenizers ship a response template. For the others, one is put together from the markers in the chat template.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

from regraft.adapter.checkpoint.tokenizer import has_template_text, template_text

_SPACE = r"\s{0,8}"  # bounded, or the search of a long run of spaces would be quadratic
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}  # `Reply` mends what is nearly JSON
_TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
_AFTER_JSON = r"(?<=[]}]\s{0,8})"  # elsewhere, a marker is a part of a string
_BEFORE_NO_WORDS = r"(?:\s{1,8}(?=\Z|<))?"  # space after a call is content only if text follows
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True, eq=False)
class CallSyntax:
    """One way to write tool calls: `lead`, an opener, `start`, each call with `between` two of them, and `end`.

    Attributes:
        sign: What a chat template of this family holds.
        field: The `tool_calls` field of a response template.
        call: One call, around NAME and ARGUMENTS.
        between: None if a reply can have only one call.
        tokens: The markers besides the openers, any of which may be a special token.
        unmarked_head: Where there is no opener, a pattern for a call up to its arguments, around NAME.
    """

    sign: str
    field: dict[str, Any]
    openers: tuple[str, ...]
    call: str
    between: str | None = None
    lead: str = ""
    start: str = ""
    end: str = ""
    tokens: tuple[str, ...] = ()
    unmarked_head: str = ""
    has_xml_arguments: bool = False
    has_short_ids: bool = False  # its templates refuse an id that is not nine letters or digits
    needs_descriptions: bool = False  # and these, a function that has none


_HERMES = CallSyntax(
    "<tool_call>",
    {"open_pattern": f"{_SPACE}<tool_call>", "close_pattern": f"{_AFTER_JSON}</tool_call>{_BEFORE_NO_WORDS}", **_JSON},
    ("<tool_call>",),
    f"\n{_OBJECT}\n</tool_call>",
    between="\n<tool_call>",
    tokens=("</tool_call>",),
)
_QWEN_XML = CallSyntax(
    "<function=",
    {
        "open_pattern": rf"{_SPACE}<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        # The type comes from the closer, so that a call which is cut off does not parse.
        "close_pattern": rf"</(?P<type>function)>\s*</tool_call>{_BEFORE_NO_WORDS}",
        "content": "xml-inline",
        # Whatever is no parameter comes out under an empty key.
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
            r"|(?P<key>)(?P<value>\S.*)"
        },
        "transform": {"type": "{type}", "function": _NAMED["transform"]},
    },
    ("<tool_call>",),
    "\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    between="\n<tool_call>",
    tokens=("</tool_call>",),
    has_xml_arguments=True,
)
# Its template asks for the second opener, and the small models write the first.
_GRANITE = CallSyntax(
    "<|tool_call|>",
    {
        "open_pattern": rf"{_SPACE}<\|?tool_call\|?>",
        "close_pattern": rf"{_AFTER_JSON}(?:</tool_call>|(?=<\|?tool_call\|?>))",
        **_JSON,
    },
    ("<tool_call>", "<|tool_call|>"),
    _OBJECT,
    between=", ",
    start="[",
    end="]",
)
_MISTRAL_LIST = CallSyntax(
    "[TOOL_CALLS]",
    {"open": "[TOOL_CALLS]", "close_pattern": r"(?=\[TOOL_CALLS\])", **_JSON},
    ("[TOOL_CALLS]",),
    _OBJECT,
    between=", ",
    start="[",
    end="]",
    has_short_ids=True,
)
_MISTRAL = CallSyntax(
    "[ARGS]",
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        **_JSON,
        **_NAMED,
    },
    ("[TOOL_CALLS]",),
    "NAME[ARGS]ARGUMENTS",
    between="[TOOL_CALLS]",
    tokens=("[ARGS]", "[CALL_ID]"),
    has_short_ids=True,
)
_LLAMA_HEAD = r'\s*\{\s*("type":\s*"function",\s*)?"name":\s*"NAME",\s*"(parameters|arguments)":'
_LLAMA = CallSyntax(
    '{"name": function name, "parameters"',
    {"open_pattern": rf"(?:\A|<\|python_tag\|>)(?={_LLAMA_HEAD})".replace("NAME", '[^"]+'), **_JSON},
    (),
    '{"name": "NAME", "parameters": ARGUMENTS}',
    tokens=("<|python_tag|>",),
    unmarked_head=_LLAMA_HEAD,
)
# The recipient may come before the channel or after it.
_HARMONY = CallSyntax(
    "<|channel|>analysis<|message|>",
    {
        "open_pattern": r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)[^{]{0,64}?<\|message\|>",
        "close": "<|end|>",
        **_JSON,
        **_NAMED,
    },
    ("to=functions.",),
    "NAME <|constrain|>json<|message|>ARGUMENTS",
    lead="<|channel|>commentary ",
    tokens=("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
    needs_descriptions=True,
)
_SYNTAXES = (_HARMONY, _QWEN_XML, _GRANITE, _MISTRAL, _MISTRAL_LIST, _LLAMA, _HERMES)  # the first whose sign is there
THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_HARMONY_HEADERS = r"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary)[^{=]{0,32}?<\|message\|>"


@dataclass(frozen=True, eq=False)
class ReplyFormat:
    """The parts that a chat template's replies may have beside their content.

    Attributes:
        thinking: The markers around reasoning.
        reads_calls: Whether the template renders a message's `tool_calls`.
        reasoning_key: The key of a message from which the template reads earlier reasoning.
        has_response_tags: Whether the content may stand in tags of its own.
    """

    calls: CallSyntax | None = None
    thinking: tuple[str, str] | None = None
    reads_calls: bool = True
    reasoning_key: str = "reasoning_content"
    has_response_tags: bool = False

    @property
    def content_opener(self) -> str:
        return "<|channel|>final<|message|>" if self.calls is _HARMONY else ""

    @property
    def aside(self) -> tuple[str, str] | None:
        """The markers around text in which no call begins."""
        return ("<|message|>", "<|end|>") if self.calls is _HARMONY else self.thinking

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        """Those of `response_template`."""
        calls = self.calls if with_calls or self.calls is _HARMONY else None
        return (*(self.thinking or ()), *((*calls.openers, *calls.tokens) if calls else ()))

    def response_template(self, with_calls: bool) -> dict[str, Any] | None:
        """For a reply alone, with no EOS. None if all of it is content."""
        fields: dict[str, Any] = {"content": dict(_TEXT)}
        if self.calls is _HARMONY:
            fields["reasoning_content"] = {"open": _HARMONY.sign, "close": "<|end|>", **_TEXT, "join": "\n"}
            fields["content"]["close_pattern"] = _HARMONY_HEADERS
        elif self.thinking:  # a marker that comes later is only mentioned
            opener, closer = (rf"{_SPACE}{re.escape(marker)}(?:\n{{1,8}}| ?)" for marker in self.thinking)
            fields["reasoning_content"] = {"open_pattern": rf"\A{opener}", "close_pattern": closer, **_TEXT}
        if self.has_response_tags:
            fields["content"]["close_pattern"] = "</?response>"
        if with_calls and self.calls:
            fields["tool_calls"] = {**self.calls.field, "repeats": True}
        return {"start_anchor_pattern": r"\A", "fields": fields} if len(fields) > 1 else None

    def open_thinking(self, reply: str) -> str:
        """The marker of the thinking in which the start of a reply ends, if it does."""
        opener, closer = (_HARMONY.sign, "<|end|>") if self.calls is _HARMONY else self.thinking or ("", "")
        return opener if reply.rfind(opener) > reply.rfind(closer) else ""


def format_of(tokenizer: Any, chosen_template: str | None, tools: Any) -> ReplyFormat:
    if has_template_text(tokenizer):
        return _format_in(template_text(tokenizer, chosen_template, tools))
    return _format_in(" ".join(["tool_calls", *tokenizer.all_special_tokens]))


@functools.lru_cache(16)
def _format_in(source: str) -> ReplyFormat:
    calls = next((each for each in _SYNTAXES if each.sign in source), None)
    if calls is _HERMES and "<arg_key>" in source:  # GLM has other things between the same tags
        calls = None
    thinking = next((markers for markers in THINKING if any(marker in source for marker in markers)), None)
    reads_thinking = "reasoning_content" not in source and re.search(r"""[.'"]thinking\b""", source)
    return ReplyFormat(
        calls,
        thinking,
        reads_calls="tool_calls" in source,
        reasoning_key="thinking" if reads_thinking else "reasoning_content",
        has_response_tags=bool(thinking) and "<response>" in source,
    )
