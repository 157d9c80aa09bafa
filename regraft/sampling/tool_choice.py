"""What a chat's `tools`, `tool_choice` and `parallel_tool_calls` mean for its prompt, its sampling and its parsing."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from regraft.errors import RequestError
from regraft.sampling.call_grammar import CallGrammar
from regraft.sampling.parameters import Sampling
from regraft.sampling.tool_schemas import functions_of, with_plain_types
from regraft.text.joins import encode
from regraft.text.messages import ReplyRules
from regraft.text.prompts import Prompt
from regraft.text.reply_formats import ReplyFormat


@dataclass(frozen=True)
class ToolUse:
    """What a call of `chat` says about tools.

    Attributes:
        shown: The tools for the chat template.
        grammar: What the reply is held to, if anything.
        ruled_out: The tokens that would begin a call, where there must be none.
    """

    shown: Sequence[Any] | None
    rules: ReplyRules
    grammar: CallGrammar | None = None
    ruled_out: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any, format: ReplyFormat, tools: Any, choice: Any, is_parallel: Any) -> "ToolUse":
        if not isinstance(is_parallel, bool | None):
            raise RequestError(f"parallel_tool_calls must be True or False, not {reprlib.repr(is_parallel)}.")
        if choice == "none":
            openers = (encode(tokenizer, opener) for opener in format.calls.openers) if format.calls else ()
            lone = tuple(tokens[0] for tokens in openers if len(tokens) == 1)
            return cls(None, ReplyRules(tokenizer, format, [], most_calls=0), ruled_out=lone)
        functions, is_parallel = functions_of(tools), is_parallel is not False
        grammar = None if choice is None else CallGrammar.of(format, functions, choice, is_parallel)
        rules = ReplyRules(tokenizer, format, list(map(with_plain_types, functions)), None if is_parallel else 1)
        if functions and format.calls and format.calls.needs_descriptions:
            tools = list(map(_with_description, tools))
        return cls(tools, rules, grammar)

    def after(self, prompt: Prompt) -> "ToolUse":
        """Another only if the prompt has opened the thinking, and that matters to the grammar."""
        if self.grammar and self.grammar.is_optional and self.rules.open_thinking(prompt):
            return replace(self, grammar=replace(self.grammar, starts_in_thinking=True))
        return self

    def applied_to(self, sampling: Sampling) -> Sampling:
        if not self.ruled_out:
            return sampling
        biases = dict(sampling.logit_bias or ()) | dict.fromkeys(self.ruled_out, -math.inf)
        return replace(sampling, logit_bias=biases)


def _with_description(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if isinstance(function, Mapping) and function.get("description") is None:
        return {**tool, "function": {**function, "description": ""}}
    return tool
