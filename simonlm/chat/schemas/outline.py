"""Writes a schema for a prompt in the shape of its answer, with its other keywords as comments.

    {
      "action": string, // enum: ["start", "stop"]
      "minutes": integer, // minimum: 0, maximum: 1440
    }

Given the schema itself, a small model tends to copy it, and fills in the values less well.
"""

import json
from typing import Any

from simonlm.request import Json

DEFINITIONS = ("$defs", "definitions")
MAX_INDENTS = 8
"""Deeper objects are indented no further, so the outline's size stays linear in the schema's."""


def outline(schema: Json) -> str:
    """The schema has not been validated. A keyword that has no shape here is kept as a comment."""
    root = dict(schema)
    definitions: Json = {}
    for keyword in DEFINITIONS:
        named = root.get(keyword)
        if isinstance(named, dict) and definitions.keys().isdisjoint(named):
            definitions |= root.pop(keyword)
    lines = [_line("", root, "", 0)]
    lines += [_line(f"{name} is ", node, "", 0) for name, node in definitions.items()]
    return "\n".join(lines)


def _line(start: str, node: Any, end: str, depth: int, optional: bool = False) -> str:
    shape, notes = _shape_and_notes(node, depth)
    if optional:
        # A model that reads "optional" may write that word as the value.
        notes.append("omit this key if unknown")
    comment = f" // {', '.join(notes)}" if notes else ""
    return f"{_indent(depth)}{start}{shape}{end}{comment}"


def _inline(node: Any, depth: int) -> str:
    shape, notes = _shape_and_notes(node, depth)
    return f"{shape} ({', '.join(notes)})" if notes else shape


def _shape_and_notes(node: Any, depth: int) -> tuple[str, list[str]]:
    if not isinstance(node, dict):
        return "never" if node is False else "any", []
    keywords = dict(node)
    shape = _take_shape(keywords, depth)
    notes = []
    if isinstance(keywords.get("description"), str):
        notes.append(" ".join(keywords.pop("description").split()))
    notes += [f"{keyword}: {_json(value)}" for keyword, value in keywords.items()]
    return shape, notes


def _take_shape(keywords: Json, depth: int) -> str:
    """Write the value's shape, and remove the keywords that it expresses."""
    types = keywords.pop("type", [])
    types = types if isinstance(types, list) else [types]
    if "const" in keywords:
        return _json(keywords.pop("const"))
    values = keywords.get("enum")
    if not types and isinstance(values, list) and all(isinstance(each, str) for each in values):
        return "string"

    shapes = {name: name for name in map(str, types)}
    if isinstance(keywords.get("properties"), dict):
        shapes["object"] = _take_object(keywords, depth)
    if isinstance(keywords.get("items"), dict) and "prefixItems" not in keywords:
        shapes["array"] = f"[{_inline(keywords.pop('items'), depth)}, ...]"
    if shapes:
        return " | ".join(shapes.values())

    for keyword in ("anyOf", "oneOf"):
        if isinstance(keywords.get(keyword), list):
            return " | ".join(_inline(branch, depth) for branch in keywords.pop(keyword))
    folder, _, name = str(keywords.get("$ref")).rpartition("/")
    if folder.removeprefix("#/") in DEFINITIONS:
        del keywords["$ref"]
        return name
    return "any"


def _take_object(keywords: Json, depth: int) -> str:
    properties = keywords.pop("properties")
    listed = keywords.get("required", [])
    required = set(map(str, listed)) if isinstance(listed, list) else set()
    if required <= properties.keys():
        keywords.pop("required", None)
    lines = [
        _line(f"{_json(key)}: ", node, ",", depth + 1, optional=key not in required)
        for key, node in properties.items()
    ]
    return "\n".join(["{", *lines, _indent(depth) + "}"])


def _indent(depth: int) -> str:
    return "  " * min(depth, MAX_INDENTS)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
