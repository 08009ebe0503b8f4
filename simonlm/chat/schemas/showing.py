"""Telling a model the schema. A grammar alone gives the right keys with guessed meanings."""

import json
import re
from typing import Any

from simonlm.chat.schemas.dialects import respelled
from simonlm.request import Json

NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions"})
LITERAL = frozenset({"const", "enum", "default", "examples"})
NOISE = frozenset({"title", "$schema", "$id", "$comment", "discriminator"})


def instruction(schema: Json) -> str:
    if schema == {"type": "object"}:
        return "Answer with a JSON object."
    # A reference that is not a pointer from the root can't be read without the ids.
    noise = NOISE - {"$id"} if re.search(r'"\$ref": "[^#]', json.dumps(schema)) else NOISE
    shown = _compact(respelled(schema), noise)
    text = json.dumps(shown, ensure_ascii=False, separators=(",", ":"))
    return f"Answer with JSON that follows this schema:\n{text}"


def _compact(node: Any, noise: frozenset[str]) -> Any:
    if isinstance(node, list):
        return [_compact(item, noise) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in NAMED and isinstance(value, dict):
            kept[key] = {name: _compact(item, noise) for name, item in value.items()}
        elif key not in noise and (key, value) != ("additionalProperties", False):
            kept[key] = value if key in LITERAL else _compact(value, noise)
    return kept
