"""Normalises older drafts and vendors' variants of JSON Schema to draft 2020-12.

`respelled` fixes spelling but moves no subschema, so every `$ref` stays valid. Prompts show that
form. `normalised` also restructures the schema, and both the grammar and validation use its result.
The keywords of every draft are honoured, whichever draft `$schema` names.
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
SIZE_KEYWORDS = frozenset(
    end + size for end in ("min", "max") for size in ("Length", "Items", "Properties", "Contains")
)
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"dict": "object", "list": "array", "tuple": "array"}
WILDCARD_TYPES = ("any", "type_unspecified")
KEYWORD_ALIASES = {
    # Gemini's SDK writes its fields in snake case.
    **{re.sub("(?=[A-Z])", "_", key).lower(): key for key in SIZE_KEYWORDS},
    **{"any_of": "anyOf", "additional_properties": "additionalProperties"},
    **{"property_ordering": "propertyOrdering"},
    "x-nullable": "nullable",  # Swagger 2
    "divisibleBy": "multipleOf",  # Draft 3
}
FORMAT_ALIASES = {"ip-address": "ipv4", "host-name": "hostname"}
# These keywords apply to a value of any type, so each could reject the null that `nullable` allows.
ANY_TYPE_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "const")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?")


def respelled(schema: Json) -> Json:
    """Return a copy with standard keywords and type names, in time linear in the schema's size."""
    copy: Json = json.loads(json.dumps(schema))
    _respell_all(copy, python_types=True, done={})
    return copy


def normalised(schema: Json, python_types: bool = True) -> Json:
    """Return a copy in draft 2020-12. A client can make this slow, so call it in the sandbox.

    Each `$ref` becomes a JSON pointer and each `$id` is removed, unless there is a `$dynamicRef`.
    With `python_types`, names such as `int` and `dict`, which hand-written tools use, are types.
    """
    root: Json = json.loads(json.dumps(schema))
    nodes: dict[int, Json] = {}
    _respell_all(root, python_types, nodes)
    uses_legacy_id = bool(re.search("draft-0[0-4]", str(root.get("$schema"))))
    recursive = any(node.get("$recursiveAnchor") is True for node in nodes.values())
    dynamic = recursive or any("$dynamicRef" in node for node in nodes.values())
    for node in nodes.values():
        node.pop("$schema", None)
        _upgrade_recursive_refs(node, recursive)
    linked = not dynamic and any("$ref" in node for node in nodes.values())
    if linked:
        _link(root, _specification(uses_legacy_id), python_types, nodes)
    for node in nodes.values():
        if not dynamic:
            node.pop("$id", None)
        _upgrade_old_keywords(node)
        _upgrade_nullable(node)
    if linked:
        _write_pointers(root)
    return root


def _subschemas(node: Any) -> Iterator[Json]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key == "components" and isinstance(value, dict):  # OpenAPI keeps its `$defs` here.
            key, value = "$defs", value.get("schemas")
        if key in HOLDS_MAP and isinstance(value, dict):
            yield from (child for child in value.values() if isinstance(child, dict))
        elif key in HOLDS_LIST and isinstance(value, list):
            yield from (child for child in value if isinstance(child, dict))
        elif key in HOLDS_SCHEMA and isinstance(value, dict):
            yield value


def _respell_all(root: Json, python_types: bool, done: dict[int, Json]) -> None:
    pending = [root]
    while pending:
        node = pending.pop()
        if id(node) not in done:
            done[id(node)] = node
            _respell_keywords(node)
            _respell_containers(node)
            _respell_types(node, python_types)
            _respell_numbers(node)
            _respell_properties(node)
            pending += _subschemas(node)


def _respell_keywords(node: Json) -> None:
    for key, value in list(node.items()):
        if value is None and key not in ("const", "default"):  # SDKs send unset fields as null.
            del node[key]
        elif key in KEYWORD_ALIASES:
            node.setdefault(KEYWORD_ALIASES[key], node.pop(key))
    # Vertex AI writes `$defs` and `$ref` without the `$`.
    if isinstance(node.get("defs"), dict) and isinstance(node.get("$defs", {}), dict):
        node["$defs"] = node.pop("defs") | node.get("$defs", {})
    for key in ("ref", "$ref"):
        if str(node.get(key)).startswith("#/defs/"):
            node["$ref"] = node.pop(key).replace("#/defs/", "#/$defs/", 1)
    if isinstance(node.get("format"), str):
        node["format"] = FORMAT_ALIASES.get(node["format"], node["format"])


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
    for name in _as_list(given):
        name = "null" if name is None else name
        lower = name.lower() if isinstance(name, str) else ""
        if lower in WILDCARD_TYPES:
            del node["type"]
            return
        if python_types:
            lower = PYTHON_TYPES.get(lower, lower)
        names.append(lower if lower in TYPES else name)
    node["type"] = names if isinstance(given, list) else names[0]


def _respell_numbers(node: Json) -> None:
    """Gemini writes sizes, and the values of a numeric `enum`, as strings."""
    for key in node.keys() & SIZE_KEYWORDS.union(NUMBER_KEYWORDS):
        value = _number(node[key])
        whole = key in SIZE_KEYWORDS and isinstance(value, float) and value.is_integer()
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
    # Draft 3 puts `required: true` on the property. The parent's list already has its name.
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, order = node.get("properties"), node.get("propertyOrdering")
    if not isinstance(properties, dict):
        return
    required = node.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        return
    children = {key: child for key, child in properties.items() if isinstance(child, dict)}
    flagged = [key for key, child in children.items() if child.get("required") is True]
    names = dict.fromkeys(required + flagged)
    if isinstance(order, list):  # Gemini's `propertyOrdering` sets the order of the keys.
        first = {k: properties[k] for k in order if isinstance(k, str) and k in properties}
        node["properties"] = first | properties
        names = dict.fromkeys(key for key in node["properties"] if key in names) | names
    if names:
        node["required"] = list(names)


def _upgrade_recursive_refs(node: Json, anchored: bool) -> None:
    """Convert draft 2019-09's unnamed `$recursiveRef` and `$recursiveAnchor` to named ones."""
    if node.pop("$recursiveAnchor", None) is True:
        node["$dynamicAnchor"] = "recursive"
    if node.pop("$recursiveRef", None):
        node |= {"$dynamicRef": "#recursive"} if anchored else {"$ref": "#"}


def _upgrade_old_keywords(node: Json) -> None:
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
    # `extends`, `disallow` and subschemas inside `type` belong to draft 3.
    for base in _as_list(node.pop("extends", [])):
        if isinstance(base, dict):
            _add_to_all_of(node, base)
    if isinstance(node.get("type"), list) and any(isinstance(t, dict) for t in node["type"]):
        _add_to_all_of(node, _any_of_types(node.pop("type")))
    if isinstance(node.get("disallow"), str | list):
        _add_to_all_of(node, {"not": _any_of_types(_as_list(node.pop("disallow")))})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _any_of_types(types: list[Any]) -> Json:
    return {"anyOf": [t if isinstance(t, dict) else {"type": t} for t in types] or [False]}


def _add_to_all_of(node: Json, schema: Any) -> None:
    node["allOf"] = [*_as_list(node.get("allOf", [])), schema]


def _upgrade_nullable(node: Json) -> None:
    if node.pop("nullable", None) is not True:
        return
    if "type" in node or "properties" in node:
        types = _as_list(node.get("type", "object"))
        node["type"] = types if "null" in types else [*types, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    if others := {key: node.pop(key) for key in ANY_TYPE_KEYWORDS if key in node}:
        node["anyOf"] = [others, {"type": "null"}]


@dataclass(frozen=True)
class _Link:
    """Replaces the value of a `$ref` while subschemas move, until `_write_pointers` runs."""

    target: Json


def _specification(uses_legacy_id: bool) -> Specification[Any]:
    """Recognise every draft's ids and anchors. The built-in specifications raise on bad schemas."""

    def id_of(node: Any) -> str | None:
        given = isinstance(node, dict) and node.get("$id", uses_legacy_id and node.get("id"))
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
        subresources_of=_subschemas,
        anchors_in=anchors_in,
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(
            subresource
        ),
    )


def _link(
    root: Json, specification: Specification[Any], python_types: bool, nodes: dict[int, Json]
) -> None:
    """Put a `_Link` in place of each `$ref` that has a target, and add the targets to `nodes`."""
    resource = specification.create_resource(root)
    registry = Registry().with_resource("", resource)
    try:
        registry = registry.crawl()
        pending = [(root, registry.resolver().in_subresource(resource))]
    except ValueError:  # Some `$id` is not a valid URI.
        return
    seen = set()
    while pending:
        node, resolver = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        for child in _subschemas(node):
            pending.append((child, resolver.in_subresource(specification.create_resource(child))))
        # Schema generators often give a subschema an `$id`, yet write pointers from the root.
        reference = node.get("$ref")
        target = resolve_ref(reference, resolver) or resolve_ref(reference, registry.resolver())
        if target and isinstance(target.contents, dict):
            node["$ref"] = _Link(target.contents)
            _respell_all(target.contents, python_types, nodes)
            pending.append((target.contents, target.resolver))
        elif target and isinstance(target.contents, bool):
            del node["$ref"]
            _add_to_all_of(node, target.contents)


def resolve_ref(reference: Any, resolver: Any) -> Any:
    """Return the `Resolved` target of a `$ref`, or None if the reference is broken or malformed."""
    try:
        return resolver.lookup(reference) if isinstance(reference, str) else None
    except (Unresolvable, ValueError, TypeError, AttributeError):
        return None


def _write_pointers(root: Json) -> None:
    pointers: dict[int, str] = {}
    referring: list[Json] = []
    pending: list[tuple[Any, str]] = [(root, "#")]
    while pending:
        value, pointer = pending.pop()
        pointers[id(value)] = pointer
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, _Link):
                referring.append(value)
            elif isinstance(child, dict | list):
                step = quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$")
                pending.append((child, f"{pointer}/{step}"))
    for node in referring:
        # A target is missing only if the `$ref` pointed at a map of schemas, such as `properties`.
        node["$ref"] = pointers.get(id(node["$ref"].target), "#/not-a-schema")
