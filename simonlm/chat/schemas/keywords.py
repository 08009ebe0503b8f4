"""JSON Schema's keywords: which of them llguidance enforces, and plainer ways to say others."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

from simonlm.chat.rules import compiles, json_expression
from simonlm.chat.schemas.strings import EXACT_PATTERNS, FORMATS
from simonlm.request import Json

PLAIN = frozenset(
    {"type", "const", "enum", "required", "pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {end + size for end in ("min", "max") for size in ("Length", "Items", "Properties")}
)
UNENFORCEABLE = frozenset(
    {"not", "if", "uniqueItems", "contains", "propertyNames", "$dynamicRef"}
    | {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
)
COMBINERS = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
_ZOD_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_DOMAIN = r"@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$"
# Grammars have no lookahead. Pydantic's Decimal and Zod's email get patterns that match less.
PATTERNS = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^-?[0-9]+(\.[0-9]+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _ZOD_DOMAIN: (
        r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*" + _DOMAIN
    ),
}


def plainer(node: Json, follow: Callable[[Any], Json]) -> Json:
    """The same schema, or a narrower one. `follow` gives what a subschema refers to, or itself."""
    node = {key: value for key, value in node.items() if not _says_nothing(key, value)}
    node |= _safe_bounds(node)
    node |= _string_keywords(node, str(node.pop("format", "")))
    if "propertyNames" in node and not node.keys() & {"properties", "patternProperties"}:
        names = follow(node["propertyNames"])
        if keys := _keys_allowed(names, node.get("additionalProperties", True)):
            del node["propertyNames"]
            node |= keys | {"additionalProperties": False}
    if tags := [tag for tag in _tags(node) if tag not in listed(node.get("required"))]:
        required = dict.fromkeys(listed(node.get("required")) + tags)
        # In the order of `properties`, so that the keys can stay forced.
        node["required"] = list(
            {key: 0 for key in node["properties"] if key in required} | required
        )
    # llguidance can prove this too, but not through a `$ref`.
    branches = [follow(branch) for branch in listed(node.get("oneOf"))[:257]]
    if 0 < len(branches) < 257 and "anyOf" not in node:
        marks = [(branch.get("type"), _tags(branch)) for branch in branches]
        if all(_disjoint(*a, *b) for a, b in combinations(marks, 2)):
            node["anyOf"] = node.pop("oneOf")
    return node


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _says_nothing(key: str, value: Any) -> bool:
    if key == "propertyNames":
        return value in ({}, True, {"type": "string"})
    return key == "uniqueItems" and value is False


def _string_keywords(node: Json, form: str) -> Json:
    """The grammar's `pattern` and `format`. A format that is left out is checked afterwards."""
    pattern = node.get("pattern")
    if isinstance(pattern, str) and pattern in PATTERNS:
        return {"pattern": PATTERNS[pattern]}
    if form not in FORMATS:
        return {}
    if pattern is None:
        return {"pattern": EXACT_PATTERNS[form]} if form in EXACT_PATTERNS else {"format": form}
    together: Json = {key: node[key] for key in ("minLength", "maxLength") if key in node}
    together |= {"type": "string", "format": form}
    if compiles(json_expression({"pattern": pattern})):
        together["pattern"] = pattern
    return {"format": form} if compiles(json_expression(together)) else {}


def _safe_bounds(node: Json) -> Json:
    """llguidance lets a whole number through an exclusive bound if the other is under 1 away."""
    low = node.get("exclusiveMinimum", node.get("minimum"))
    high = node.get("exclusiveMaximum", node.get("maximum"))
    if not (
        isinstance(low, int | float) and isinstance(high, int | float) and low < high < low + 1
    ):
        return {}
    digits = 6 - math.floor(math.log10(high - low))
    inside = {"Minimum": low + 10**-digits, "Maximum": high - 10**-digits}
    exclusive = (end for end in inside if f"exclusive{end}" in node and end.lower() not in node)
    return {end.lower(): round(inside[end], digits) for end in exclusive}


def _keys_allowed(names: Json, values: Any) -> Json | None:
    """`propertyNames` as Pydantic and Zod write it for a map."""
    limits = (PLAIN | UNENFORCEABLE | COMBINERS).intersection(names) - {"type"}
    if limits == {"enum"}:
        return {"properties": {k: values for k in listed(names["enum"]) if isinstance(k, str)}}
    if limits == {"pattern"}:
        return {"patternProperties": {str(names["pattern"]): values}}
    return None


def _tags(node: Json) -> dict[str, list[Any]]:
    """The keys that tell a union's branches apart, and their values.

    Pydantic leaves a tag with a default out of `required`, but can't read the union without it.
    """
    fields, tags = node.get("properties"), {}
    for name, field in fields.items() if isinstance(fields, dict) else ():
        if isinstance(field, dict) and field.keys() & {"const", "enum"}:
            values = [field["const"]] if "const" in field else listed(field["enum"])
            if name in listed(node.get("required")) or values == [field.get("default", ...)]:
                tags[name] = values
    return tags


def _disjoint(kind: Any, tags: Json, other_kind: Any, other_tags: Json) -> bool:
    if not (isinstance(kind, str) and isinstance(other_kind, str)):
        return False
    if kind != other_kind:
        return {kind, other_kind} != {"integer", "number"}
    shared = tags.keys() & other_tags.keys() if kind == "object" else ()
    return any(all(value not in other_tags[name] for value in tags[name]) for name in shared)
