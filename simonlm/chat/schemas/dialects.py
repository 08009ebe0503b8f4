"""Older drafts and other vendors' dialects of JSON Schema, rewritten as draft 2020-12.

`respelled` changes how things are written and moves no subschema, so every reference still holds.
A model is shown that form. `normalised` goes on from there, and is what both the grammar and the
check afterwards read. All the drafts' keywords count, whichever draft `$schema` names.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable

from simonlm.request import Json

HOLDS_SCHEMA = frozenset(
    {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames", "extends"}
)
HOLDS_LIST = frozenset(
    {"allOf", "anyOf", "oneOf", "prefixItems", "items", "extends", "type", "disallow"}
)
HOLDS_MAP = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies"}
    | {"$defs", "definitions"}
)
SIZES = frozenset(
    end + size for end in ("min", "max") for size in ("Length", "Items", "Properties", "Contains")
)
BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"dict": "object", "list": "array", "tuple": "array"}
ANY_TYPE = ("any", "type_unspecified")
KEYWORDS = {
    # Gemini's SDK writes its fields in snake case.
    **{re.sub("(?=[A-Z])", "_", key).lower(): key for key in SIZES},
    **{"any_of": "anyOf", "additional_properties": "additionalProperties"},
    **{"property_ordering": "propertyOrdering"},
    "x-nullable": "nullable",  # Swagger 2
    "divisibleBy": "multipleOf",  # Draft 3
}
FORMATS = {"ip-address": "ipv4", "host-name": "hostname"}
# These apply to a value of any type, so each could refuse the null that `nullable` allows.
TYPELESS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "const")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?")


def respelled(schema: Json, python_types: bool = True) -> Json:
    """A copy in standard spelling, at a cost in proportion to the schema's size.

    With `python_types`, names such as `int` and `dict`, which hand-written tools use, are types.
    """
    copy: Json = json.loads(json.dumps(schema))
    _respell_all(copy, python_types, {})
    return copy


def normalised(schema: Json, python_types: bool = True) -> Json:
    """A copy in draft 2020-12. The client decides the cost: guard it.

    Each `$ref` becomes a pointer from the root, and ids go, unless a `$dynamicRef` needs them.
    """
    root: Json = json.loads(json.dumps(schema))
    nodes: dict[int, Json] = {}
    _respell_all(root, python_types, nodes)
    plain_id = bool(re.search("draft-0[0-4]", str(root.get("$schema"))))
    for node in nodes.values():
        node.pop("$schema", None)
    recursive = any(node.get("$recursiveAnchor") is True for node in nodes.values())
    dynamic = recursive or any("$dynamicRef" in node for node in nodes.values())
    for node in nodes.values():
        _update_recursion(node, recursive)
    linked = not dynamic and any("$ref" in node for node in nodes.values())
    if linked:
        _link(root, _specification(plain_id), python_types, nodes)
    for node in nodes.values():
        if not dynamic:
            node.pop("$id", None)
        _update_old_drafts(node)
        _update_nullable(node)
    if linked:
        _write_pointers(root)
    return root


def subschemas(node: Any) -> Iterator[Json]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key == "components" and isinstance(value, dict):  # OpenAPI's `$defs`
            key, value = "$defs", value.get("schemas")
        if key in HOLDS_MAP and isinstance(value, dict):
            yield from (child for child in value.values() if isinstance(child, dict))
        elif key in HOLDS_LIST and isinstance(value, list):
            yield from (child for child in value if isinstance(child, dict))
        elif key in HOLDS_SCHEMA and isinstance(value, dict):
            yield value


def _respell_all(root: Json, python_types: bool, done: dict[int, Json]) -> None:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if id(node) not in done:
            done[id(node)] = node
            _respell_keywords(node)
            _respell_containers(node)
            _respell_types(node, python_types)
            _respell_numbers(node)
            _respell_properties(node)
            waiting += subschemas(node)


def _respell_keywords(node: Json) -> None:
    for key, value in list(node.items()):
        if value is None and key not in ("const", "default"):  # An SDK's unset field
            del node[key]
        elif key in KEYWORDS:
            node.setdefault(KEYWORDS[key], node.pop(key))
    # Vertex AI leaves the `$` off.
    if isinstance(node.get("defs"), dict) and isinstance(node.get("$defs", {}), dict):
        node["$defs"] = node.pop("defs") | node.get("$defs", {})
    for key in ("ref", "$ref"):
        if str(node.get(key)).startswith("#/defs/"):
            node["$ref"] = node.pop(key).replace("#/defs/", "#/$defs/", 1)
    if isinstance(node.get("format"), str):
        node["format"] = FORMATS.get(node["format"], node["format"])


def _respell_containers(node: Json) -> None:
    """PHP writes `{}` as `[]`, and a list with gaps as an object. Lua writes `[]` as `{}`."""
    for key, value in node.items():
        if key in ("required", "enum") and isinstance(value, dict):
            if all(index.isdigit() for index in value):
                node[key] = list(value.values())
        elif value == []:
            empty_tuple = key == "items" and "additionalItems" in node
            if (key in HOLDS_SCHEMA or key in HOLDS_MAP) and not empty_tuple:
                node[key] = {}
        elif key in HOLDS_MAP and isinstance(value, dict):
            node[key] = {name: {} if item == [] else item for name, item in value.items()}
        elif key in HOLDS_LIST and isinstance(value, list):
            node[key] = [{} if item == [] else item for item in value]


def _respell_types(node: Json, python_types: bool) -> None:
    if "type" not in node:
        return
    given = node["type"]
    names = []
    for name in given if isinstance(given, list) else [given]:
        lower = name.lower() if isinstance(name, str) else "null" if name is None else ""
        if lower in ANY_TYPE:
            del node["type"]
            return
        if python_types:
            lower = PYTHON_TYPES.get(lower, lower)
        names.append(lower if lower in TYPES else name)
    node["type"] = names if isinstance(given, list) else names[0]


def _respell_numbers(node: Json) -> None:
    """Gemini writes a size as a string, as it does the `enum` of a number."""
    for key in node.keys() & (SIZES | BOUNDS):
        value = _number(node[key])
        whole = key in SIZES and isinstance(value, float) and value.is_integer()
        node[key] = int(value) if whole else value
    if node.get("type") in ("integer", "number") and isinstance(node.get("enum"), list):
        node["enum"] = [_number(value) for value in node["enum"]]
    # In draft 4 and OpenAPI 3.0, a flag makes the bound beside it exclusive.
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _number(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _respell_properties(node: Json) -> None:
    if isinstance(node.get("required"), bool):  # Draft 3. The parent has read it already.
        del node["required"]
    fields, order = node.get("properties"), node.get("propertyOrdering")
    if not isinstance(fields, dict):
        return
    required = node.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        return
    flagged = [k for k, v in fields.items() if isinstance(v, dict) and v.get("required") is True]
    names = dict.fromkeys(required + flagged)
    if isinstance(order, list):  # Gemini
        first = {key: fields[key] for key in order if isinstance(key, str) and key in fields}
        node["properties"] = first | fields
        names = dict.fromkeys(key for key in node["properties"] if key in names) | names
    if names:
        node["required"] = list(names)


def _update_recursion(node: Json, anchored: bool) -> None:
    """Draft 2019-09's dynamic references have no names."""
    if node.pop("$recursiveAnchor", None) is True:
        node["$dynamicAnchor"] = "recursive"
    if node.pop("$recursiveRef", None):
        node |= {"$dynamicRef": "#recursive"} if anchored else {"$ref": "#"}


def _update_old_drafts(node: Json) -> None:
    if isinstance(node.get("items"), list):
        if items := node.pop("items"):
            node["prefixItems"] = items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(node.get("dependencies"), dict):
        for key, needs in node.pop("dependencies").items():
            needs = [needs] if isinstance(needs, str) else needs
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            if isinstance(node.setdefault(keyword, {}), dict):
                node[keyword][key] = needs
    # The rest are draft 3's.
    for base in _as_list(node.pop("extends", [])):
        if isinstance(base, dict):
            _require(node, base)
    if isinstance(node.get("type"), list) and any(isinstance(t, dict) for t in node["type"]):
        _require(node, _any_of_types(node.pop("type")))
    if isinstance(node.get("disallow"), str | list):
        _require(node, {"not": _any_of_types(_as_list(node.pop("disallow")))})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _any_of_types(types: list[Any]) -> Json:
    return {"anyOf": [t if isinstance(t, dict) else {"type": t} for t in types] or [False]}


def _require(node: Json, schema: Any) -> None:
    node["allOf"] = [*_as_list(node.get("allOf", [])), schema]


def _update_nullable(node: Json) -> None:
    if node.pop("nullable", None) is not True:
        return
    if "type" in node or "properties" in node:
        types = _as_list(node.get("type", "object"))
        node["type"] = types if "null" in types else [*types, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    if others := {key: node.pop(key) for key in TYPELESS if key in node}:
        node["anyOf"] = [others, {"type": "null"}]


@dataclass(frozen=True)
class _Link:
    """Stands in for the value of a `$ref` while subschemas move."""

    target: Json


def _specification(plain_id: bool) -> Specification[Any]:
    """Ids and anchors of all the drafts. The library's own raise on a malformed schema."""

    def id_of(node: Any) -> str | None:
        given = isinstance(node, dict) and node.get("$id", plain_id and node.get("id"))
        return (given.partition("#")[0] or None) if isinstance(given, str) else None

    def anchors_in(specification: Specification[Any], node: Json) -> Iterator[Anchor[Any]]:
        names = [node.get("$anchor"), node.get("$dynamicAnchor")]
        names += [str(node.get(key)).partition("#")[2] for key in ("$id", "id")]
        for name in names:
            if name and isinstance(name, str):
                yield Anchor(name=name, resource=specification.create_resource(node))  # type: ignore[call-arg]

    return Specification(  # type: ignore[call-arg]
        name="any draft",
        id_of=id_of,
        subresources_of=subschemas,
        anchors_in=anchors_in,
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(
            subresource
        ),
    )


def _link(
    root: Json, specification: Specification[Any], python_types: bool, nodes: dict[int, Json]
) -> None:
    """Put a `_Link` in each `$ref` that resolves, and add to `nodes` what only a `$ref` reaches."""
    resource = specification.create_resource(root)
    registry = Registry().with_resource("", resource)
    try:
        registry = registry.crawl()
        waiting = [(root, registry.resolver().in_subresource(resource))]
    except ValueError:  # An id is no URL.
        return
    seen = set()
    while waiting:
        node, resolver = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        for child in subschemas(node):
            waiting.append((child, resolver.in_subresource(specification.create_resource(child))))
        # Generators often give a subschema an id, and still mean its pointers from the root.
        target = look_up(node.get("$ref"), resolver) or look_up(
            node.get("$ref"), registry.resolver()
        )
        if target and isinstance(target.contents, dict):
            node["$ref"] = _Link(target.contents)
            _respell_all(target.contents, python_types, nodes)
            waiting.append((target.contents, target.resolver))
        elif target and isinstance(target.contents, bool):
            del node["$ref"]
            _require(node, target.contents)


def look_up(reference: Any, resolver: Any) -> Any:
    """What `referencing` resolves a reference to, or None."""
    try:
        return resolver.lookup(reference) if isinstance(reference, str) else None
    except (Unresolvable, ValueError, TypeError, AttributeError):
        return None


def _write_pointers(root: Json) -> None:
    pointers: dict[int, str] = {}
    referring: list[Json] = []
    waiting: list[tuple[Any, str]] = [(root, "#")]
    while waiting:
        value, pointer = waiting.pop()
        pointers[id(value)] = pointer
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, _Link):
                referring.append(value)
            elif isinstance(child, dict | list):
                step = quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$")
                waiting.append((child, f"{pointer}/{step}"))
    for node in referring:
        # A target is missing only if it was no schema, but a map of them.
        node["$ref"] = pointers.get(id(node["$ref"].target), "#/not-a-schema")
