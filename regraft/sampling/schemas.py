"""Prepares a JSON schema for the compiler of constraints."""

import json
import typing
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from regraft.errors import RequestError, describe

# llguidance compiles by recursion, and overflows a stack of 8 MB at about 1,800 levels.
MAX_DEPTH = 512
_HUBS = 6  # each doubles the estimate for what is left, so more would seldom lower it

_HOLD_ONE_OR_A_LIST = """additionalItems additionalProperties allOf anyOf contains else if items not oneOf prefixItems
    propertyNames then unevaluatedItems unevaluatedProperties""".split()
_HOLD_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITIONS = ("$defs", "definitions")

Schema = dict[str, Any]


def schema_text(value: Any) -> str | None:
    """The JSON text of a schema that is given as a mapping, as text or as a Pydantic type; None for anything else."""
    try:
        schema = json.loads(value) if isinstance(value, str) else _of_pydantic(value) or value
        return json.dumps(dict(schema), allow_nan=False) if isinstance(schema, Mapping) else None
    except RecursionError:
        raise _too_deep() from None
    except RequestError:
        raise
    except (TypeError, ValueError):
        return None


def _of_pydantic(value: Any) -> Schema | None:
    try:
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            schema = value.model_json_schema()
        elif typing.get_origin(value) is not None:  # such as a union of models
            import pydantic

            schema = pydantic.TypeAdapter(value).json_schema()
        elif hasattr(value, "json_schema") and hasattr(value, "validate_json"):
            schema = value.json_schema()
        else:
            return None
    except RecursionError:
        raise
    except Exception as error:
        raise RequestError(f"json_schema is a type of which Pydantic makes no schema ({describe(error)}).") from error
    schema = json.loads(json.dumps(schema))  # Pydantic may share parts with the user's own dictionaries
    for node in subschemas(schema):
        # Pydantic allows other keys because it drops them, and a model that may invent keys often does.
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        if "oneOf" in node and "anyOf" not in node and "discriminator" not in node:
            # A function tells the members apart, most likely by a field with fixed values.
            for member in _members(schema, node) or ():
                _require(member, [name for name, field in member["properties"].items() if _is_tag(field)])
            node["anyOf"] = node.pop("oneOf")
    return schema


def _children(node: Schema, by_name: tuple[str, ...] = _HOLD_BY_NAME) -> Iterator[Schema]:
    for keyword, value in node.items():
        if keyword in by_name and isinstance(value, dict):
            yield from (each for each in value.values() if isinstance(each, dict))
        elif keyword in _HOLD_ONE_OR_A_LIST:
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict))


def subschemas(schema: Schema) -> Iterator[Schema]:
    """The schema and all that are written inside it."""
    waiting = [schema]
    while waiting:
        yield (node := waiting.pop())
        waiting += _children(node, _HOLD_BY_NAME + _DEFINITIONS)


def prepared(text: str) -> Schema:
    """The schema with its tagged unions in a form that compiles. Raises RequestError if it is too deep."""
    schema = json.loads(text)
    if not isinstance(schema.get("x-guidance", {}), dict):
        raise RequestError("In json_schema, x-guidance must be an object that holds llguidance's options.")
    if _depth(schema) > MAX_DEPTH:
        raise _too_deep()
    for node in subschemas(schema):
        _require_tags(schema, node)
    return schema


def _too_deep() -> RequestError:
    return RequestError(f"json_schema is too deep: the limit is {MAX_DEPTH} levels, counted through $ref. Flatten it.")


def _depth(schema: Schema) -> int:
    """The most levels that a compiler can be inside at once. It enters each target of a $ref at most once."""
    levels, links = _references(schema)
    if not links:
        return levels[id(schema)]
    import networkx

    graph = networkx.DiGraph(links)
    depth = _longest_path(graph, levels, hubs=0)
    return depth if depth <= MAX_DEPTH else _longest_path(graph, levels, _HUBS)


def _longest_path(graph: Any, levels: dict[int, int], hubs: int) -> int:
    """An upper bound on the levels along a path that visits no target twice."""
    import networkx

    groups = networkx.condensation(graph)
    depths: dict[int, int] = {}
    for group in reversed(list(networkx.topological_sort(groups))):
        # Targets that refer to one another can be entered in any order, so all their levels may count.
        members = groups.nodes[group]["members"]
        own = sum(levels[target] for target in members)
        if hubs and len(members) > 3:
            # But the cycles of a recursive union all pass through one, which cuts any path into at most two parts.
            hub = max((target for target in levels if target in members), key=graph.degree)
            rest = graph.subgraph(members - {hub}).copy()
            own = min(own, levels[hub] + 2 * _longest_path(rest, levels, hubs - 1))
        depths[group] = own + max((depths[each] for each in groups.successors(group)), default=0)
    return max(depths.values())


def _references(schema: Schema) -> tuple[dict[int, int], list[tuple[int, int]]]:
    """For the schema and each target of a $ref, by identity: its own levels, and the targets that it refers to."""
    import referencing

    dialect = _dialect(schema)
    levels, links = {id(schema): 0}, []
    try:
        root = dialect.create_resource(schema)
        base = root.id() or ""
        registry = referencing.Registry().with_resource(base, root).crawl()
        waiting = [(schema, id(schema), 1, 0, registry.resolver(base))]
        while waiting:
            node, target, level, outside, resolver = waiting.pop()
            if outside + level > MAX_DEPTH:  # one path is enough
                raise _too_deep()
            levels[target] = max(levels[target], level)
            for child in _children(node):
                inner = resolver.in_subresource(dialect.create_resource(child))
                waiting.append((child, target, level + 1, outside, inner))
            if isinstance(reference := node.get("$ref"), str):
                found = resolver.lookup(reference)
                links.append((target, id(found.contents)))
                if id(found.contents) not in levels:
                    levels[id(found.contents)] = 0
                    if isinstance(found.contents, dict):
                        waiting.append((found.contents, id(found.contents), 1, outside + level, found.resolver))
    except RequestError:
        raise
    except referencing.exceptions.Unresolvable as error:
        raise RequestError(f"json_schema has a $ref to {error.ref!r}, which is not in it. Correct it.") from None
    except (AttributeError, TypeError, ValueError) as error:  # a keyword holds the wrong type of value
        raise RequestError(f"json_schema is not valid ({describe(error)}). Correct it.") from None
    return levels, links


def _dialect(schema: Schema) -> Any:
    """The schema's draft of the standard, with subschemas wherever any draft has them, as llguidance allows."""
    import referencing.jsonschema

    draft = referencing.jsonschema.DRAFT202012
    if isinstance(name := schema.get("$schema"), str):
        draft = referencing.jsonschema.specification_with(name, default=draft)
    specification: Any = referencing.Specification  # mypy does not see the fields that attrs gives it
    return specification(
        name=draft.name,
        id_of=lambda node: draft.id_of(node) if isinstance(node, dict) else None,
        subresources_of=lambda node: _children(node, _HOLD_BY_NAME + _DEFINITIONS),
        anchors_in=lambda _, node: draft.anchors_in(node),
        maybe_in_subresource=draft.maybe_in_subresource,
    )


def _require_tags(schema: Schema, union: Schema) -> None:
    """Makes each member of a tagged union write its tag, even one that has a default: a reader needs it to choose."""
    discriminator = union.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if not isinstance(tag, str) or not isinstance(union.get("oneOf"), list) or "anyOf" in union:
        return
    if not (members := _members(schema, union)) or any(tag not in member["properties"] for member in members):
        return
    for member in members:
        _require(member, [tag])
    union["anyOf"] = union.pop("oneOf")
    del union["discriminator"]  # beside another keyword, a union cannot refer to itself


def _is_tag(field: Any) -> bool:
    return isinstance(field, dict) and ("const" in field or "enum" in field)


def _require(node: Schema, names: list[str]) -> None:
    if isinstance(required := node.setdefault("required", []), list):
        required += [name for name in names if name not in required]


def _members(schema: Schema, union: Schema) -> list[Schema] | None:
    """The objects that a union and any unions in it choose from, or None if it has another kind of member."""
    members, seen, waiting = [], set(), list(union["oneOf"])
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict):
            return None
        if id(node) in seen:
            continue
        seen.add(id(node))
        if "$ref" in node:
            waiting.append(_local_target(schema, node["$ref"]))
        elif isinstance(inner := node.get("oneOf", node.get("anyOf")), list):
            waiting += inner
        elif isinstance(node.get("properties"), dict):
            members.append(node)
        else:
            return None
    return members


def dereferenced(schema: Schema, node: Any) -> Schema:
    """A subschema, or the one that it refers to."""
    found = _local_target(schema, node["$ref"]) if isinstance(node, dict) and "$ref" in node else node
    return found if isinstance(found, dict) else {}


def _local_target(schema: Schema, reference: Any) -> Any:
    start, *path = str(reference).split("/")
    node: Any = schema if start == "#" else None
    for name in path:
        node = node.get(unquote(name).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def fixed_texts(schema: Schema) -> Iterator[str]:
    """The names and values that the schema spells out, as JSON."""
    for node in subschemas(schema):
        for keyword in ("properties", "enum", "const"):
            if keyword in node:
                value = node[keyword]
                values = list(value) if keyword != "const" and isinstance(value, dict | list) else [value]
                yield from (json.dumps(each, ensure_ascii=False) for each in values)
