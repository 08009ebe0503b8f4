"""The system prompt that gives a model the schema, since a grammar can't say what keys mean."""

import json
import re
from collections.abc import Sequence
from typing import Any

from simonlm.chat.schemas.normalisation import respelled
from simonlm.chat.schemas.outline import outline
from simonlm.request import Json, Message

HOLDS_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
HOLDS_VALUES = frozenset({"const", "enum", "default", "examples"})
OMITTED = frozenset({"title", "$schema", "$id", "$comment", "discriminator"})
SEARCHED_CHARACTERS = 4096
"""An instruction is near the start or the end of a long message."""


def instruction(schema: Json, messages: Sequence[Message] = ()) -> str:
    """Empty if the conversation says it all, since a small model then does better with less."""
    if _is_described(schema, messages):
        return ""
    if schema == {"type": "object"}:
        return "Answer with a JSON object."
    return f"Answer with JSON of this form:\n{outline(_without_noise(respelled(schema)))}"


def _is_described(schema: Json, messages: Sequence[Message]) -> bool:
    """Whether the schema is only a list of keys, and the opening messages ask for those as JSON.

    Later messages don't count, so that a conversation's system prompt stays a cached prefix.
    """
    properties = schema.get("properties", {})
    others = {key: schema[key] for key in schema.keys() - OMITTED - {"properties", "required"}}
    if others not in ({"type": "object"}, {"type": "object", "additionalProperties": False}):
        return False
    if not isinstance(properties, dict) or not all(map(_is_plain, properties.values())):
        return False
    opening = [message.text for message in messages[:2] if message.role != "assistant"]
    text = " ".join(
        f"{each[:SEARCHED_CHARACTERS]} {each[-SEARCHED_CHARACTERS:]}" for each in opening
    )
    words = set(re.findall(r"\w+", text.casefold()))
    return all(word.casefold() in words for word in ("json", *properties))


def _is_plain(node: Any) -> bool:
    """Whether the subschema gives only a scalar's type, or a list of such."""
    if not isinstance(node, dict) or node.keys() - OMITTED - {"type", "items"}:
        return False
    return _is_plain(node["items"]) if "items" in node else node.get("type") != "object"


def compact_text(schema: Json) -> str:
    return json.dumps(_without_noise(schema), ensure_ascii=False, separators=(",", ":"))


def _without_noise(schema: Json) -> Json:
    # Keep `$id` if some `$ref` is not a JSON pointer, or the model couldn't find its target.
    omitted = OMITTED - {"$id"} if re.search(r'"\$ref": "[^#]', json.dumps(schema)) else OMITTED
    kept: Json = _compact(schema, omitted)
    return kept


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
