"""The schemas of tools' arguments, as the parser and the grammar of calls need them."""

import inspect
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils import get_json_schema

from regraft.errors import RequestError, describe
from regraft.sampling import schemas
from regraft.sampling.schemas import Schema

UNIONS = ("anyOf", "oneOf")
_COMBINING = {*UNIONS, "$ref"}  # beside these, `properties` are only some of an object's
_BEYOND_LLGUIDANCE = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # in a pattern: look-around and backreferences
_TYPE_NAMES = {int: "integer", float: "number", dict: "object", list: "array", bool: "boolean", type(None): "null"}


def functions_of(tools: Sequence[Any] | None) -> list[dict[str, Any]]:
    """Each tool's `function` object. What is no function is left to the chat template."""
    try:
        given = [get_json_schema(x) if inspect.isroutine(x) else x for x in (() if tools is None else tools)]
    except Exception as error:
        raise RequestError(f"tools has a function of which no schema can be made ({describe(error)}).") from None
    functions = (tool.get("function", tool) for tool in given if isinstance(tool, Mapping))
    return [dict(each) for each in functions if isinstance(each, Mapping) and isinstance(each.get("name"), str)]


def _parameters(function: dict[str, Any]) -> Any:
    """The other two names are Anthropic's and MCP's."""
    return next(filter(None, map(function.get, ("parameters", "input_schema", "inputSchema"))), {"properties": {}})


def with_plain_types(function: dict[str, Any]) -> dict[str, Any]:
    """For transformers' parser, which gives a parameter its type only if the schema states it in place."""
    root = _parameters(function)
    typed = {
        name: {"type": [kind for each in alternatives(root, schema) for kind in types_of(each)]}
        for name, schema in parameters_in(root)[0].items()
    }
    return function | {"parameters": {"properties": typed}}


def parameters_in(root: Any) -> tuple[dict[str, Any], list[str]]:
    """Each parameter's schema, also from the objects that `root` combines, and the names that are always required."""
    own = schemas.dereferenced(root, root)
    joined, chosen = (
        [schemas.dereferenced(root, each) for key in keys for each in as_list(own.get(key, []))]
        for keys in (("allOf",), UNIONS)
    )
    required = [name for each in (own, *joined) for name in as_list(each.get("required")) if isinstance(name, str)]
    found = {name: schema for each in (own, *joined, *chosen) for name, schema in _properties(each).items()}
    return found | {name: {} for name in required if name not in found}, required


def _properties(schema: Schema) -> dict[str, Any]:
    return dict(properties) if isinstance(properties := schema.get("properties"), Mapping) else {}


def alternatives(root: Schema, schema: Any) -> list[Schema]:
    """The members of a union, through references and inner unions. Any other schema is its own only one."""
    found, seen, waiting = [], set(), [schema]
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, dict) and node.get("nullable"):
            found.append({"type": "null"})
        if not isinstance(node, dict):
            found.append({})
        elif "$ref" in node:
            waiting.append(schemas.dereferenced(root, node))
        elif "type" not in node and (key := next((key for key in (*UNIONS, "allOf") if key in node), None)):
            waiting += reversed(as_list(node[key]))
        else:
            found.append(node)
    return found


def fixed_values(schema: Schema) -> list[Any] | None:
    values = schema.get("enum", [schema["const"]] if "const" in schema else None)
    return values if isinstance(values, list) else None


def types_of(schema: Schema) -> list[str]:
    if (values := fixed_values(schema)) is not None:
        return [_TYPE_NAMES.get(type(value), "string") for value in values]
    return as_list(schema.get("type", "object" if "properties" in schema else [*_TYPE_NAMES.values(), "string"]))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def arguments_schema(function: dict[str, Any]) -> str:
    """The schema that a call's arguments are held to, as JSON text."""
    if (text := schemas.schema_text(given := _parameters(function))) is None:
        raise RequestError(f"The parameters of {function['name']!r} must be a JSON schema, not {reprlib.repr(given)}.")
    is_strict = bool(function.get("strict"))
    schema: Schema = {"type": "object", **({} if is_strict else {"x-guidance": {"lenient": True}}), **json.loads(text)}
    for node in list(schemas.subschemas(schema)):
        if not is_strict and _BEYOND_LLGUIDANCE.search(str(node.get("pattern", ""))):
            del node["pattern"]
        if node.pop("nullable", False) and node is not schema:  # as transformers writes an optional parameter
            inner = node.copy()
            node.clear()
            node["anyOf"] = [inner, {"type": "null"}]
    nodes = list(schemas.subschemas(schema))
    # A small model that may add keys often adds them without end.
    if not any("allOf" in node or ("properties" in node and _COMBINING & node.keys()) for node in nodes):
        for node in (node for node in nodes if node.get("properties") or node is schema):
            names = [*_properties(node)]
            is_listed = "properties" in node and all(name in names for name in as_list(node.get("required", [])))
            node.setdefault("additionalProperties", not is_listed)
    return json.dumps(schema)


def standalone(root: Schema, parts: list[Any]) -> Schema:
    """A schema for any of these parts of `root`, in which their references still hold."""
    own = {"anyOf": parts} if len(parts) > 1 else {"allOf": parts}
    if '"$ref"' in json.dumps(parts):
        own = json.loads(json.dumps(own | {"$defs": {"root": {k: v for k, v in root.items() if k != "$id"}}}))
        for node in schemas.subschemas(own):
            if str(node.get("$ref")).partition("/")[0] == "#":
                node["$ref"] = f"#/$defs/root{node['$ref'][1:]}"
    return own | {key: root[key] for key in root.keys() & {"x-guidance"}}
