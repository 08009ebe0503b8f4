"""Telling a model the schema. A grammar alone gives the right keys with guessed meanings."""

import json
from typing import Any

from simonlm.request import Json

NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions"})
LITERAL = frozenset({"const", "enum", "default", "examples"})
NOISE = frozenset({"title", "$schema", "$id", "$comment", "discriminator"})


def instruction(schema: Json) -> str:
    if schema == {"type": "object"}:
        return "Answer with a JSON object."
    text = json.dumps(_compact(schema), ensure_ascii=False, separators=(",", ":"))
    return f"Answer with JSON that follows this schema:\n{text}"


def _compact(node: Any) -> Any:
    if isinstance(node, list):
        return [_compact(item) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in NAMED and isinstance(value, dict):
            kept[key] = {name: _compact(item) for name, item in value.items()}
        elif key not in NOISE and (key, value) != ("additionalProperties", False):
            kept[key] = value if key in LITERAL else _compact(value)
    return kept
