"""Writes a schema for a prompt in the shape of its answer, with its other keywords as comments.

    {
      "action": string, // enum: ["start", "stop"]
      "minutes": integer, // minimum: 0, maximum: 1440
    }

Given the schema itself, a small model tends to copy it, and fills in the values less well.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from simonlm.request import Json

ROOT_NAME = "(this whole form)"
MAX_INDENTS = 8
"""Deeper objects are indented no further, so the outline's size stays linear in the schema's."""
MAX_DEPTH = 64
"""A deeper subschema is written as JSON, which keeps the recursion within Python's limit."""


@dataclass(frozen=True)
class _Place:
    """Where a subschema is being written."""

    names: dict[str, str]
    """What the outline calls the target of each `$ref`."""
    indents: int = 0
    depth: int = 0
    required: tuple[set[str], ...] = ()
    """The keys that this value must have, from each of the schemas that describe it."""

    @property
    def indent(self) -> str:
        return "  " * min(self.indents, MAX_INDENTS)


def outline(schema: Json) -> str:
    """The schema has not been validated. A keyword that has no shape here is kept as a comment."""
    root = dict(schema)
    names = {"#": ROOT_NAME}
    definitions: Json = {}
    for keyword, pointer, named in _definitions(root):
        if isinstance(named, dict) and definitions.keys().isdisjoint(named):
            del root[keyword]
            definitions |= named
            names |= {f"{pointer}/{name}": name for name in named}
    place = _Place(names)
    lines = [_line("", root, "", place)]
    lines += [_line(f"{name} is ", node, "", place) for name, node in definitions.items()]
    return "\n".join(lines)


def _definitions(root: Json) -> list[tuple[str, str, Any]]:
    """Each keyword that may hold named schemas, with the pointer to those and their value."""
    found = [(keyword, f"#/{keyword}", root.get(keyword)) for keyword in ("$defs", "definitions")]
    if isinstance(components := root.get("components"), dict):
        found.append(("components", "#/components/schemas", components.get("schemas")))
    return found


def _line(start: str, node: Any, end: str, place: _Place, optional: bool = False) -> str:
    shape, notes = _shape_and_notes(node, place)
    if optional:
        # A model that reads "optional" may write that word as the value.
        notes.append("omit this key if unknown")
    comment = f" // {', '.join(notes)}" if notes else ""
    return f"{place.indent}{start}{shape}{end}{comment}"


def _inline(node: Any, place: _Place) -> str:
    shape, notes = _shape_and_notes(node, place)
    return f"{shape} ({', '.join(notes)})" if notes else shape


def _shape_and_notes(node: Any, place: _Place) -> tuple[str, list[str]]:
    if not isinstance(node, dict):
        return "never" if node is False else "any", []
    if place.depth == MAX_DEPTH:
        return f"a match for the schema {_json(node)}", []
    keywords = dict(node)
    branches = node["allOf"] if isinstance(node.get("allOf"), list) else []
    required = {key for each in (node, *branches) for key in _required_keys(each)}
    inner = replace(place, depth=place.depth + 1, required=(*place.required, required))
    shape = _take_shape(keywords, inner)
    notes = []
    if isinstance(keywords.get("description"), str):
        notes.append(" ".join(keywords.pop("description").split()))
    notes += [f"{keyword}: {_json(value)}" for keyword, value in keywords.items()]
    return shape, notes


def _take_shape(keywords: Json, place: _Place) -> str:
    """Write the value's shape, and remove the keywords that it expresses."""
    types = keywords.pop("type", [])
    types = types if isinstance(types, list) else [types]
    if "const" in keywords:
        return _json(keywords.pop("const"))
    values = keywords.get("enum")
    if not types and isinstance(values, list) and all(isinstance(each, str) for each in values):
        return "string"

    shapes = {name: name for name in map(str, types)}
    if isinstance(keywords.get("properties"), dict) and (not types or "object" in types):
        shapes["object"] = _take_object(keywords, place)
    has_items = isinstance(keywords.get("items"), dict) and "prefixItems" not in keywords
    if has_items and (not types or "array" in types):
        shapes["array"] = f"[{_inline(keywords.pop('items'), replace(place, required=()))}, ...]"
    own = " | ".join(shapes.values())
    # A bare `object` says less than the schemas that it is combined with.
    if own in ("", "object"):
        return _take_combination(keywords, place) or own or "any"
    return own


def _take_combination(keywords: Json, place: _Place) -> str:
    """Write a reference or a list of subschemas. The result is empty if there is neither."""
    for keyword, operator in (("anyOf", " | "), ("oneOf", " | "), ("allOf", " & ")):
        if isinstance(keywords.get(keyword), list):
            return operator.join(_inline(branch, place) for branch in keywords.pop(keyword))
    if str(keywords.get("$ref")) in place.names:
        return place.names[keywords.pop("$ref")]
    return ""


def _take_object(keywords: Json, place: _Place) -> str:
    properties = keywords.pop("properties")
    if _required_keys(keywords) <= properties.keys():
        keywords.pop("required", None)
    inside = replace(place, indents=place.indents + 1, required=())
    lines = []
    for key, node in properties.items():
        optional = not any(key in keys for keys in place.required)
        lines.append(_line(f"{_json(key)}: ", node, ",", inside, optional))
    return "\n".join(["{", *lines, place.indent + "}"])


def _required_keys(node: Any) -> set[str]:
    listed = node.get("required") if isinstance(node, dict) else None
    return set(map(str, listed)) if isinstance(listed, list) else set()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
