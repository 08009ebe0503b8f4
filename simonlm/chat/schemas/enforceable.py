"""Reduces a client's JSON schema to the subset that llguidance can enforce during decoding.

Keywords are dropped until llguidance compiles the schema. With `strict`, having to drop one is an
error. Otherwise `validation.py` checks the finished reply against the full schema.
"""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from simonlm.chat.lark import compile_error, compiles, json_expression
from simonlm.chat.schemas.graph import STRING_KEYWORDS, GraphTooLarge, SchemaGraph
from simonlm.chat.schemas.json_grammar import IN_ORDER, schema_expression
from simonlm.chat.schemas.normalisation import NUMBER_KEYWORDS, normalised, resolve_ref
from simonlm.chat.schemas.string_keywords import (
    ENFORCED_FORMATS,
    FORMAT_PATTERNS,
    WITHOUT_LOOKAHEAD,
)
from simonlm.chat.schemas.validation import InvalidSchema, check_schema
from simonlm.errors import BadRequest
from simonlm.request import Json, Schema

ASSERTIONS = frozenset(
    {"type", "const", "enum", "required", *NUMBER_KEYWORDS, *STRING_KEYWORDS}
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
)
COMBINATORS = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
STRUCTURE_KEYWORDS = frozenset(
    {"properties", "patternProperties", "required", "additionalProperties", "minProperties"}
    | {"items", "prefixItems"}
)
# The grammar ignores these keywords, but each can demand keys that `properties` doesn't name.
MAY_ADD_KEYS = {"if", "not", "dependentRequired", "dependentSchemas", "contains", "$dynamicRef"}
UNENFORCEABLE = frozenset(
    MAY_ADD_KEYS | {"uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
)
# These keywords can fail to compile in combination with others, and are dropped in this order.
DROP_ORDER = (
    *("oneOf", "minProperties", "maxProperties", "patternProperties", "multipleOf"),
    *("pattern", "format", "maxLength", "maxItems", "allOf", "$ref"),
)
MAX_COMPARED_BRANCHES = 256

KeywordFilter = Callable[[str, Any], bool]
"""Takes a keyword and its value, and returns whether to keep them."""


def enforceable_schema(schema: Schema, param: str) -> Json:
    """Return the schema to build a grammar from. The result is cached, so don't modify it."""
    try:
        return _enforceable(json.dumps(schema.body), strict=schema.strict, lenient=False)
    except InvalidSchema as error:
        raise BadRequest(f"`{param}`: {error}", param) from None


def enforceable_arguments(schema: Schema, param: str) -> Json:
    """Like `enforceable_schema`, for a tool's parameters. Only a strict tool can fail a request."""
    # A tool's arguments are always an object and never null, whatever the schema's root says.
    body = {key: value for key, value in schema.body.items() if key != "nullable"}
    body["type"] = "object"
    is_simple = body.keys() <= {"type", "properties", "required", "title", "$schema"}
    if is_simple and body.get("properties") in ({}, []) and not body.get("required"):
        body["additionalProperties"] = False  # The tool takes no arguments.
    if schema.strict:
        return enforceable_schema(Schema(body, strict=True), param)
    try:
        return _enforceable(json.dumps(body), strict=False, lenient=True)
    except InvalidSchema:
        return {"type": "object"}


@functools.lru_cache(1024)
def _enforceable(text: str, strict: bool, lenient: bool) -> Json:
    original = json.loads(text)
    try:
        schema = normalised(original, python_types=lenient)
        if not lenient:
            check_schema(schema, original)
        subset, keep = _largest_compilable_subset(schema)
        if subset.unresolved and not lenient:
            raise InvalidSchema(
                f"the `$ref` {subset.unresolved[0]!r:.200} is not in the schema, and none is "
                "ever fetched; put it under `$defs`"
            )
        if subset.dropped and strict:
            raise InvalidSchema(
                f"`{'`, `'.join(subset.dropped)}` can't be enforced here while the model writes; "
                "remove that, or turn `strict` off to have it checked afterwards"
            )
        # Forbid unnamed keys only now: earlier, it could hide an overlap between `oneOf` branches.
        closed = _Subset(schema, keep, close=True).schema
        for candidate in (closed, subset.schema):
            if (usable := _usable(candidate)) is not None:
                return usable
        raise InvalidSchema(
            "the schema can't be enforced, since it requires a value to contain itself for ever; "
            "make the `$ref` optional, or let it be null"
        )
    except RecursionError:
        raise InvalidSchema("the schema is nested too deeply; flatten it") from None
    except (AttributeError, TypeError, ValueError) as error:
        # The `referencing` library raises these errors on a malformed schema.
        raise InvalidSchema(f"the schema can't be read ({error}); correct it") from None


def _usable(schema: Json) -> Json | None:
    """Return the schema, with the key `IN_ORDER` if `%json` compiles it but our own rules don't.

    Return None if neither compiles it, or if it allows no finite value.
    """
    try:
        graph = SchemaGraph(schema)
        if not graph[graph.root]:
            return None
        if not compile_error(schema_expression(schema)):
            return schema
    except (GraphTooLarge, RecursionError):
        pass
    return None if compile_error(json_expression(schema)) else schema | {IN_ORDER: True}


def _largest_compilable_subset(schema: Json) -> tuple["_Subset", KeywordFilter]:
    for keep in _keyword_filters(json.dumps(schema)):
        subset = _Subset(schema, keep, close=False)
        if not (reason := compile_error(json_expression(subset.schema))):
            return subset, keep
    raise InvalidSchema(f"no reply can be made to fit the schema ({reason:.200}); correct it")


def _keyword_filters(schema_text: str) -> Iterator[KeywordFilter]:
    """Yield filters that drop more and more keywords, starting with one that drops none."""

    def without(keywords: Collection[str]) -> KeywordFilter:
        return lambda key, value: key not in keywords and _compiles_alone(key, value)

    yield lambda key, value: True
    yield without(())
    present = [keyword for keyword in DROP_ORDER if f'"{keyword}":' in schema_text]
    yield from (without([keyword]) for keyword in present)
    yield from (without(present[:count]) for count in range(2, len(present) + 1))


def _compiles_alone(key: str, value: Any) -> bool:
    return key not in ASSERTIONS or compiles(json_expression({key: value}))


class _Subset:
    """A normalised schema, copied with only the keywords that `keep` accepts and a single `$defs`.

    With `close`, an object allows only the keys that it names. That is narrower than the schema
    asks, but stops a small model from inventing keys for ever.
    """

    def __init__(self, schema: Json, keep: KeywordFilter, close: bool) -> None:
        self.dropped: dict[str, None] = {}
        self.unresolved: list[str] = []
        self._keep = keep
        self._names: dict[tuple[int, bool], str] = {}
        self._definitions: Json = {}
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        root = self._node(schema, resolver, close)
        self.schema: Json = {"enum": []} if root is False else root
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def _child(self, node: Any, resolver: Any, close: bool) -> Any:
        if isinstance(node, dict) and isinstance(node.get("$id"), str):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(node))
        return self._node(node, resolver, close)

    def _node(self, node: Any, resolver: Any, close: bool) -> Any:
        """Copy one subschema. The base URI of `resolver` must already reflect the node's `$id`."""
        if not isinstance(node, dict):
            return node is not False
        if node.get("not") in ({}, True):  # Zod writes `never` this way.
            return False
        node = _simplified(node, resolver)
        close = close and not _must_stay_open(node)
        out: Json = {}
        for key, value in node.items():
            if key in UNENFORCEABLE or not self._keep(key, value):
                self.dropped[key] = None
                if key == "oneOf" and _list_or_empty(value):
                    out.setdefault("anyOf", self._children(key, value, resolver, close))
            elif key in ASSERTIONS:
                out[key] = value
            elif (children := self._children(key, value, resolver, close)) is not None:
                out[key] = children
        if "patternProperties" in node.keys() - out.keys():
            out.pop("additionalProperties", None)
        needs_other_keys = node.keys() & {"patternProperties", "minProperties"}
        if close and not needs_other_keys and _names_all_its_keys(out):
            out.setdefault("additionalProperties", False)
            out.setdefault("type", "object")
        return out

    def _children(self, key: str, value: Any, resolver: Any, close: bool) -> Any:
        match key, value:
            case "$ref", str():
                return self._reference(value, resolver, close)
            case "items" | "additionalProperties", _:
                return self._child(value, resolver, close)
            case "properties" | "patternProperties", dict():
                return {name: self._child(item, resolver, close) for name, item in value.items()}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", list():
                return [self._child(item, resolver, close) for item in value]
        return None

    def _reference(self, reference: str, resolver: Any, close: bool) -> str | None:
        if (target := resolve_ref(reference, resolver)) is None:
            self.unresolved.append(reference)
            return None
        key = id(target.contents), close
        if key not in self._names:
            self._names[key] = name = f"d{len(self._names)}"
            # Recurse, so that a chain that would overflow llguidance's stack is a RecursionError.
            self._definitions[name] = self._node(target.contents, target.resolver, close)
        return f"#/$defs/{self._names[key]}"


def _must_stay_open(node: Json) -> bool:
    """Return whether a second subschema describes the same value, or a part of the value.

    Objects at and below the node must then allow the keys that the second subschema names.
    """
    if node.keys() & MAY_ADD_KEYS or node.get("unevaluatedProperties", False) is not False:
        return True
    if node.get("patternProperties") and node.get("properties"):
        return True
    sources = len(COMBINATORS & node.keys()) + (1 if STRUCTURE_KEYWORDS & node.keys() else 0)
    return sources > 1 or len(_list_or_empty(node.get("allOf"))) > 1


def _names_all_its_keys(node: Json) -> bool:
    named, required = node.get("properties", {}), _list_or_empty(node.get("required"))
    if all(subschema is False for subschema in named.values()):
        return False
    return all(isinstance(key, str) and key in named for key in required)


def _simplified(node: Json, resolver: Any) -> Json:
    """Return an equivalent or narrower subschema, in keywords that llguidance handles better."""
    node = {key: value for key, value in node.items() if not _has_no_effect(key, value)}
    node |= _inclusive_bounds(node)
    node |= _pattern_and_format(node, str(node.pop("format", "")))
    if "propertyNames" in node and not node.keys() & {"properties", "patternProperties"}:
        names = _dereferenced(node["propertyNames"], resolver)
        if keys := _names_as_properties(names, node.get("additionalProperties", True)):
            del node["propertyNames"]
            node |= keys | {"additionalProperties": False}
    required = _list_or_empty(node.get("required"))
    if missing := [name for name in _discriminators(node) if name not in required]:
        # List `required` in the order of `properties`, so that the faster fixed order applies.
        unordered = dict.fromkeys(required + missing)
        ordered = dict.fromkeys(key for key in node["properties"] if key in unordered)
        node["required"] = list(ordered | unordered)
    # Disjoint branches make `oneOf` an `anyOf`. llguidance can't prove that through a `$ref`.
    branches = _list_or_empty(node.get("oneOf"))
    if 0 < len(branches) <= MAX_COMPARED_BRANCHES and "anyOf" not in node:
        targets = [_dereferenced(branch, resolver) for branch in branches]
        signatures = [(target.get("type"), _discriminators(target)) for target in targets]
        if all(_disjoint(*a, *b) for a, b in combinations(signatures, 2)):
            node["anyOf"] = node.pop("oneOf")
    return node


def _dereferenced(node: Any, resolver: Any) -> Json:
    if isinstance(node, dict) and "$ref" in node:
        target = resolve_ref(node["$ref"], resolver)
        node = target and target.contents
    return node if isinstance(node, dict) else {}


def _list_or_empty(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _has_no_effect(key: str, value: Any) -> bool:
    if key == "propertyNames":
        return value in ({}, True, {"type": "string"})
    return key == "uniqueItems" and value is False


def _pattern_and_format(node: Json, name: str) -> Json:
    """Return the keywords that enforce the format `name`. If none do, only validation checks it."""
    pattern = node.get("pattern")
    if isinstance(pattern, str) and pattern in WITHOUT_LOOKAHEAD:
        return {"pattern": WITHOUT_LOOKAHEAD[pattern]}
    if name not in ENFORCED_FORMATS:
        return {}
    if pattern is None:
        return {"pattern": FORMAT_PATTERNS[name]} if name in FORMAT_PATTERNS else {"format": name}
    together: Json = {key: node[key] for key in ("minLength", "maxLength") if key in node}
    together |= {"type": "string", "format": name}
    if compiles(json_expression({"pattern": pattern})):
        together["pattern"] = pattern
    return {"format": name} if compiles(json_expression(together)) else {}


def _inclusive_bounds(node: Json) -> Json:
    """Work around llguidance allowing an integer on an exclusive bound if the range is under 1."""
    low: Any = node.get("exclusiveMinimum", node.get("minimum"))
    high: Any = node.get("exclusiveMaximum", node.get("maximum"))
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    if not (are_numbers and low < high < low + 1):
        return {}
    digits = 6 - math.floor(math.log10(high - low))
    inside = {"Minimum": low + 10**-digits, "Maximum": high - 10**-digits}
    exclusive = (end for end in inside if f"exclusive{end}" in node and end.lower() not in node)
    return {end.lower(): round(inside[end], digits) for end in exclusive}


def _names_as_properties(names: Json, values: Any) -> Json | None:
    """Translate the two forms of `propertyNames` that Pydantic and Zod write for a map."""
    keywords = (ASSERTIONS | UNENFORCEABLE | COMBINATORS).intersection(names) - {"type"}
    if keywords == {"enum"}:
        keys = [key for key in _list_or_empty(names["enum"]) if isinstance(key, str)]
        return {"properties": dict.fromkeys(keys, values)}
    if keywords == {"pattern"}:
        return {"patternProperties": {str(names["pattern"]): values}}
    return None


def _discriminators(node: Json) -> dict[str, list[Any]]:
    """Return the keys that can tell a union's branches apart, with their allowed values.

    Pydantic omits a discriminator with a default from `required`, but needs it to parse a union.
    """
    properties, found = node.get("properties"), {}
    for name, child in properties.items() if isinstance(properties, dict) else ():
        if isinstance(child, dict) and child.keys() & {"const", "enum"}:
            values = [child["const"]] if "const" in child else _list_or_empty(child["enum"])
            is_default = "default" in child and values == [child["default"]]
            if is_default or name in _list_or_empty(node.get("required")):
                found[name] = values
    return found


def _disjoint(type_a: Any, tags_a: Json, type_b: Any, tags_b: Json) -> bool:
    if not (isinstance(type_a, str) and isinstance(type_b, str)):
        return False
    if type_a != type_b:
        return {type_a, type_b} != {"integer", "number"}
    shared = tags_a.keys() & tags_b.keys() if type_a == "object" else ()
    return any(all(value not in tags_b[name] for value in tags_a[name]) for name in shared)
