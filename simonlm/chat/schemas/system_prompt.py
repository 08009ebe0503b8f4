"""The system prompt that gives a model the schema, since a grammar can't say what keys mean."""

import json
import re
from collections.abc import Iterable
from typing import Any

from simonlm.chat.schemas.normalisation import respelled
from simonlm.request import Json, Message

HOLDS_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
HOLDS_VALUES = frozenset({"const", "enum", "default", "examples"})
OMITTED = frozenset({"title", "$schema", "$id", "$comment", "discriminator"})
JSON_WORD = re.compile("JSON|json|Json")


def instruction(schema: Json, messages: Iterable[Message]) -> str:
    """Empty if the messages say it all, so that JSON mode leaves their prompt as it is."""
    if schema == {"type": "object"}:
        asked = (m.content for m in messages if m.role in ("system", "user"))
        return "" if any(map(JSON_WORD.search, asked)) else "Answer with a JSON object."
    return f"Answer with JSON that follows this schema:\n{compact_text(respelled(schema))}"


def compact_text(schema: Json) -> str:
    # Keep `$id` if some `$ref` is not a JSON pointer, or the model couldn't find its target.
    omitted = OMITTED - {"$id"} if re.search(r'"\$ref": "[^#]', json.dumps(schema)) else OMITTED
    return json.dumps(_compact(schema, omitted), ensure_ascii=False, separators=(",", ":"))


def _compact(node: Any, omitted: frozenset[str]) -> Any:
    if isinstance(node, list):
        return [_compact(item, omitted) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _compact(item, omitted) for name, item in value.items()}
        elif key not in omitted and (key, value) != ("additionalProperties", False):
            kept[key] = value if key in HOLDS_VALUES else _compact(value, omitted)
    return kept
