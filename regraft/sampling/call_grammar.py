"""The grammar that holds a reply to its `tool_choice`, in llguidance's dialect of Lark."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from regraft.errors import RequestError
from regraft.sampling import schemas, tool_schemas
from regraft.sampling.schemas import Schema
from regraft.sampling.tool_schemas import fixed_values, types_of
from regraft.text.reply_formats import CallSyntax, ReplyFormat

JsonRule = Callable[[Schema], str]

_NAME = re.compile(r"[\w.:-]+")
_TEXT = "/(?s:.*)/"
# The lexer takes the longest match and never goes back. So a call's JSON is cut as a JSON answer's is.
_JSON_LEXEME = r'"[^"]*"|[{]|[:,] '
_ON_STRINGS = ("format", "maxLength", "minLength", "pattern")


@dataclass(frozen=True)
class CallGrammar:
    """The calls that a reply may make.

    Attributes:
        functions: Each one's name, and the schema of its arguments as JSON text.
        is_optional: Whether the reply may be something else.
        starts_in_thinking: Whether the prompt has opened the reply's thinking.
    """

    format: ReplyFormat
    functions: tuple[tuple[str, str], ...]
    is_optional: bool
    is_parallel: bool
    starts_in_thinking: bool = False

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
        pairs = tuple((each["name"], tool_schemas.arguments_schema(each)) for each in chosen)
        return cls(format, pairs, choice == "auto", is_parallel and name is None)

    def rules(self, json_rule: JsonRule, special_id: Callable[[str], int | None], answer: str | None) -> str:
        """A rule `body`. `answer` is the rule that a reply with no call follows, if there is one."""
        syntax, markers = self.format.calls, self.format.markers(with_calls=True)
        assert syntax is not None
        special = {marker: f"<[{token}]>" for marker in markers if (token := special_id(marker)) is not None}
        splitter = re.compile(f"({'|'.join([*map(re.escape, special), _JSON_LEXEME])})")
        is_among_prose = self.is_optional and answer is None

        def literal(text: str) -> str:
            return " ".join(special.get(part) or json.dumps(part) for part in splitter.split(text) if part)

        before, _, after = syntax.call.partition("ARGUMENTS")
        rules = [f"call: {' | '.join(f'call_{at}' for at in range(len(self.functions)))}"]
        for at, (name, text) in enumerate(self.functions):
            head, schema = literal(before.replace("NAME", name)), schemas.prepared(text)
            if is_among_prose and syntax.unmarked_head:  # one lexeme, which ends where prose must
                head = f'/{syntax.unmarked_head.replace("NAME", name.replace(".", "[.]"))}/ " "?'
            rules.append(f"call_{at}: {head} arguments_{at} {literal(after)}")
            if syntax.has_xml_arguments:
                rules += _xml_rules(at, name, schema, json_rule)
            else:
                rules.append(f"arguments_{at}: {json_rule(schema)}")
        more = f"({literal(syntax.between)} call)*" if self.is_parallel and syntax.between else ""
        start = f'" "? {literal(syntax.start)}' if syntax.start else ""
        rules.append(f"calls: {start} call {more} {literal(syntax.end)}")
        if is_among_prose:
            return "\n".join([*self._among_prose(syntax, special), *rules])
        opener = f"({' | '.join(map(literal, syntax.openers))})" if syntax.openers else ""
        otherwise = f" | {literal(self.format.content_opener)} answer\nanswer: {answer}" if self.is_optional else ""
        return "\n".join([f"body: {literal(syntax.lead)} {opener} calls{otherwise}", *rules])

    def _among_prose(self, syntax: CallSyntax, special: dict[str, str]) -> list[str]:
        """Anything may be written, but whatever follows an opener is calls. Within an aside, an opener is just text."""
        prose = f"{_TEXT} & ~/{syntax.unmarked_head}(?s:.*)/" if syntax.unmarked_head else _TEXT
        rules = ["PROSE: " + prose.replace("NAME", '[^"]+')]

        def through(marker: str, before: str = _TEXT) -> str:
            """Text that ends with the marker. A lazy rule ends at its first match."""
            if marker in special:
                return f"PROSE? {special[marker]}"
            rules.append(f"through_{len(rules)}[lazy]: {before} {json.dumps(marker)}")
            return f"through_{len(rules) - 1}"

        aside, body = self.format.aside, "outside"
        recurring = aside[:1] if aside and not self.format.thinking else ()  # thinking comes only at the start
        passed = [through(marker) for marker in special if marker not in (*syntax.openers, *recurring)]
        endings = ["PROSE?", *(f'{head} calls "\\n"?' for head in [*map(through, syntax.openers)] or [""])]
        if aside:
            opened, closed = through(aside[0], before=r"/\s*/"), through(aside[1])
            rules.append(f"inside: PROSE? | {closed} outside")
            endings += [f"{opened} inside"] if recurring else []
            body = "inside" if self.starts_in_thinking else "outside" if recurring else f"outside | {opened} inside"
        repeated = f"({' | '.join(passed)})*" if passed else ""
        return [f"body: {body}", f"outside: {repeated} ({' | '.join(endings)})", *rules]


def _xml_rules(at: int, function: str, root: Schema, json_rule: JsonRule) -> list[str]:
    """Each parameter stands between tags: a string as it is, and any other value as JSON."""
    schema, closer = schemas.dereferenced(root, root), json.dumps("\n</parameter>\n")
    free, is_strict = f"text_{at}", not root.get("x-guidance", {}).get("lenient")
    parts, rules = [], [f"{free}[lazy]: {_TEXT} {closer}"]
    parameters, required = tool_schemas.parameters_in(root)
    if is_strict and (union := next((key for key in tool_schemas.UNIONS if key in schema), None)):
        raise RequestError(f"In this model's calls, {union} cannot be enforced. Do not make {function!r} strict.")
    for number, (name, own) in enumerate(parameters.items()):
        members = tool_schemas.alternatives(root, own)
        strings = [each for each in members if "string" in types_of(each)]
        if is_strict and (keyword := next((key for each in strings for key in _ON_STRINGS if key in each), None)):
            raise RequestError(
                f"In this model's calls, the {keyword} of {name!r} cannot be enforced. Do not make {function!r} strict."
            )
        if all(map(fixed_values, strings)):
            values = [value for each in strings for value in fixed_values(each) or ()]
            choices = [_quoted(value if isinstance(value, str) else json.dumps(value)) for value in values]
            if others := [each for each in members if each not in strings] if strings else [own]:
                choices.append(f"json_{at}_{number}")
                rules.append(f"{choices[-1]}: {json_rule(tool_schemas.standalone(root, others))}")
            value = f"({' | '.join(choices)}) {closer}"
        else:
            value = free
        opener = _quoted(f"<parameter={name}>\n")
        parts.append(f"({opener} {value}){'' if name in required else '?'}")
    if not parts and schema.get("additionalProperties", True):
        parts.append(rf"(/<parameter=[^>\n]+>\n/ {free})*")
    return [f"arguments_{at}: {' '.join(parts) or _quoted('')}", *rules]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
