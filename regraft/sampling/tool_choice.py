"""A chat's tools and `tool_choice`, and the grammar that holds a reply to them."""

import inspect
import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils import get_json_schema

from regraft.errors import RequestError, describe
from regraft.sampling import schemas
from regraft.sampling.parameters import Sampling
from regraft.text.joins import encode
from regraft.text.messages import ReplyRules
from regraft.text.reply_formats import CallSyntax, ReplyFormat

_NAME = re.compile(r"[\w.:-]+")
_COMBINING = {"anyOf", "oneOf", "$ref"}  # beside these, `properties` are only some of an object's
_TEXT = "/(?s:.*)/"


def as_schemas(tools: Sequence[Any] | None) -> list[dict[str, Any]]:
    """Each tool's `function` object. What is no function is left to the chat template."""
    try:
        given = [get_json_schema(tool) if inspect.isroutine(tool) else tool for tool in tools or ()]
    except Exception as error:
        raise RequestError(f"tools has a function of which no schema can be made ({describe(error)}).") from None
    functions = (tool.get("function", tool) for tool in given if isinstance(tool, Mapping))
    return [dict(each) for each in functions if isinstance(each, Mapping) and isinstance(each.get("name"), str)]


def with_plain_types(function: dict[str, Any]) -> dict[str, Any]:
    """For transformers' parser, which gives a parameter its type only if the schema states it in place."""
    root: Any = function.get("parameters")
    properties = {name: {"anyOf": _alternatives(root, schema)} for name, schema in _properties(root).items()}
    return function | {"parameters": {"properties": properties}}


def _properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return dict(properties) if isinstance(properties, Mapping) else {}


def _alternatives(root: dict[str, Any], schema: Any) -> list[dict[str, Any]]:
    own = schemas.dereferenced(root, schema)
    return [own, *(schemas.dereferenced(root, each) for each in _listed(own.get("anyOf", [])))]


@dataclass(frozen=True)
class CallGrammar:
    """The calls that a reply may make.

    Attributes:
        functions: Each one's name, and the schema of its arguments as JSON text.
        is_optional: Whether the reply may be something else.
    """

    format: ReplyFormat
    functions: tuple[tuple[str, str], ...]
    is_optional: bool
    is_parallel: bool

    @classmethod
    def of(
        cls, format: ReplyFormat, functions: list[dict[str, Any]], choice: Any, is_parallel: bool
    ) -> "CallGrammar | None":
        """None if there is nothing to choose among."""
        named = choice.get("function", choice) if isinstance(choice, Mapping) else None
        name = named.get("name") if isinstance(named, Mapping) else None
        if not isinstance(name, str) and choice not in ("auto", "required"):
            raise RequestError(
                'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}, '
                f"not {reprlib.repr(choice)}."
            )
        if not functions and choice == "auto":
            return None
        if not (chosen := [each for each in functions if name in (None, each["name"])]):
            wanted = "a call" if name is None else reprlib.repr(name)
            raise RequestError(f"tool_choice asks for {wanted}, and tools has no such function. Add it there.")
        if format.calls is None:
            raise RequestError(
                "tool_choice cannot be enforced, as regraft does not know how this chat template's model writes a "
                "call. Leave it out."
            )
        if odd := [each["name"] for each in chosen if not _NAME.fullmatch(each["name"])]:
            raise RequestError(
                f"A function's name may have letters, digits and _.:-, and {reprlib.repr(odd[0])} has more."
            )
        pairs = tuple((each["name"], _arguments_schema(each)) for each in chosen)
        return cls(format, pairs, choice == "auto", is_parallel and name is None)

    def rules(
        self, json_rule: Callable[[dict[str, Any]], str], special_id: Callable[[str], int | None], answer: str | None
    ) -> str:
        """A rule `body` of a Lark grammar. `answer` is the rule that a reply with no call follows, if there is one."""
        syntax, markers = self.format.calls, self.format.markers(with_calls=True)
        assert syntax is not None
        special = {marker: f"<[{token}]>" for marker in markers if (token := special_id(marker)) is not None}
        # A brace stands alone, as in a JSON answer. The lexer takes the longest match, and never goes back.
        splitter = re.compile(f"({'|'.join(map(re.escape, [*special, '{']))})")

        def literal(text: str) -> str:
            return " ".join(special.get(part) or json.dumps(part) for part in splitter.split(text) if part)

        before, _, after = syntax.call.partition("ARGUMENTS")
        rules = [f"call: {' | '.join(f'call_{at}' for at in range(len(self.functions)))}"]
        for at, (name, text) in enumerate(self.functions):
            rules.append(f"call_{at}: {literal(before.replace('NAME', name))} arguments_{at} {literal(after)}")
            schema = schemas.prepared(text)
            if syntax.has_xml_arguments:
                rules += _xml_rules(at, schema, json_rule)
            else:
                rules.append(f"arguments_{at}: {json_rule(schema)}")
        more = f"({literal(syntax.between)} call)*" if self.is_parallel and syntax.between else ""
        start = f'" "? {literal(syntax.start)}' if syntax.start else ""
        rules.append(f"calls: {start} call {more} {literal(syntax.end)}")
        if self.is_optional and answer is None:
            return "\n".join([*_among_prose(syntax, special), *rules])
        forced = f"{literal(syntax.lead)} ({' | '.join(map(literal, syntax.openers))}) calls"
        otherwise = f" | {literal(self.format.content_opener)} answer\nanswer: {answer}" if self.is_optional else ""
        return "\n".join([f"body: {forced}{otherwise}", *rules])


def _arguments_schema(function: dict[str, Any]) -> str:
    """A small model that may add keys often adds them without end."""
    given = function.get("parameters") or {"properties": {}}
    if (text := schemas.schema_text(given)) is None:
        raise RequestError(f"The parameters of {function['name']!r} must be a JSON schema, not {reprlib.repr(given)}.")
    schema = {"type": "object", **({} if function.get("strict") else {"x-guidance": {"lenient": True}})}
    nodes = list(schemas.subschemas(schema := schema | json.loads(text)))
    if not any("allOf" in node or ("properties" in node and _COMBINING & node.keys()) for node in nodes):
        for node in (node for node in nodes if node.get("properties") or node is schema):
            node.setdefault("additionalProperties", "properties" not in node)
    return json.dumps(schema)


def _among_prose(syntax: CallSyntax, special: dict[str, str]) -> list[str]:
    """Anything may be written, but whatever follows an opener is calls. A lazy rule ends at its first match."""
    rules, heads = [f"PROSE: {_TEXT}"], []
    for at, opener in enumerate(syntax.openers):
        heads.append(f"PROSE? {special[opener]}" if opener in special else f"head_{at}")
        if opener not in special:
            before = r"/\s*/" if syntax.only_at_start else _TEXT
            rules.append(f"head_{at}[lazy]: {before} {json.dumps(opener)}")
    others = " | ".join(token for marker, token in special.items() if marker not in syntax.openers)
    return [f"body: {f'(PROSE? ({others}))*' if others else ''} (PROSE? | ({' | '.join(heads)}) calls)", *rules]


def _xml_rules(at: int, schema: dict[str, Any], json_rule: Callable[[dict[str, Any]], str]) -> list[str]:
    """Each parameter stands between tags: a string as it is, and any other value as JSON."""
    shared = {key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema}
    closer, required = json.dumps("\n</parameter>\n"), schema.get("required")
    parts, rules = [], []
    for number, (name, own) in enumerate(_properties(schema).items()):
        value, own = f"value_{at}_{number}", schemas.dereferenced(schema, own)
        strings = [each for each in _alternatives(schema, own) if "string" in _listed(each.get("type"))]
        options = own.get("enum", [own["const"]] if "const" in own else None)
        if isinstance(options, list) and options:
            texts = (each if isinstance(each, str) else json.dumps(each) for each in options)
            rules.append(f"{value}: ({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)}) {closer}")
        elif strings:
            rules.append(f"{value}[lazy]: {_TEXT} {closer}")
        else:
            rules += [f"{value}: {value}_json {closer}", f"{value}_json: {json_rule(shared | own)}"]
        opener = json.dumps(f"<parameter={name}>\n", ensure_ascii=False)
        parts.append(f"({opener} {value}){'' if name in _listed(required) else '?'}")
    return [f"""arguments_{at}: {" ".join(parts) or '""'}""", *rules]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
        functions, is_parallel = as_schemas(tools), is_parallel is not False
        grammar = None if choice is None else CallGrammar.of(format, functions, choice, is_parallel)
        rules = ReplyRules(tokenizer, format, list(map(with_plain_types, functions)), None if is_parallel else 1)
        return cls(tools, rules, grammar)

    def applied_to(self, sampling: Sampling) -> Sampling:
        if not self.ruled_out:
            return sampling
        biases = dict(sampling.logit_bias or ()) | dict.fromkeys(self.ruled_out, -math.inf)
        return replace(sampling, logit_bias=biases)
