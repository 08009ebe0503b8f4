"""A normalised schema in only the keywords that llguidance enforces, with one `$defs`."""

from collections.abc import Callable
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from simonlm.chat.schemas.dialects import look_up
from simonlm.chat.schemas.keywords import COMBINERS, PLAIN, UNENFORCEABLE, listed, plainer
from simonlm.request import Json

STRUCTURE = frozenset(
    {"properties", "patternProperties", "required", "additionalProperties", "minProperties"}
    | {"items", "prefixItems"}
)
# The grammar leaves these out, though each can ask for keys that `properties` doesn't name.
MAY_ADD_KEYS = frozenset(
    {"if", "not", "dependentRequired", "dependentSchemas", "contains", "$dynamicRef"}
)

Keeps = Callable[[str, Any], bool]


class Rewrite:
    """`keeps` says which keywords stay. With `close`, objects take only the keys they name,
    which is narrower than the schema asks but stops a small model from inventing keys for ever.
    """

    def __init__(self, schema: Json, keeps: Keeps, close: bool) -> None:
        self.dropped: dict[str, None] = {}
        self.unresolved: list[str] = []
        self._keeps = keeps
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
        """`resolver` has already taken in the node's own `$id`."""
        if not isinstance(node, dict):
            return node is not False
        if node.get("not") in ({}, True):  # Zod's `never`
            return False
        node = plainer(node, lambda child: self._follow(child, resolver))
        close = close and not _has_other_sources(node)
        out: Json = {}
        for key, value in node.items():
            if key in UNENFORCEABLE or not self._keeps(key, value):
                self.dropped[key] = None
                if key == "oneOf" and listed(value):
                    out.setdefault("anyOf", self._children(key, value, resolver, close))
            elif key in PLAIN:
                out[key] = value
            elif (children := self._children(key, value, resolver, close)) is not None:
                out[key] = children
        if "patternProperties" in node.keys() - out.keys():
            out.pop("additionalProperties", None)
        takes_others = node.keys() & {"patternProperties", "minProperties"}
        if close and not takes_others and _names_all_its_keys(out):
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
        if (target := look_up(reference, resolver)) is None:
            self.unresolved.append(reference)
            return None
        key = id(target.contents), close
        if key not in self._names:
            self._names[key] = name = f"d{len(self._names)}"
            # By recursion, so that Python stops at a chain that would overflow llguidance's stack.
            self._definitions[name] = self._node(target.contents, target.resolver, close)
        return f"#/$defs/{self._names[key]}"

    def _follow(self, node: Any, resolver: Any) -> Json:
        if isinstance(node, dict) and "$ref" in node:
            target = look_up(node["$ref"], resolver)
            node = target and target.contents
        return node if isinstance(node, dict) else {}


def _has_other_sources(node: Json) -> bool:
    """Whether a second subschema describes the same value, or a part of it.

    Objects must then stay open, here and below, to the keys that the other one names.
    """
    if node.keys() & MAY_ADD_KEYS or node.get("unevaluatedProperties", False) is not False:
        return True
    if node.get("patternProperties") and node.get("properties"):
        return True
    sources = len(COMBINERS & node.keys()) + bool(STRUCTURE & node.keys())
    return sources > 1 or len(listed(node.get("allOf"))) > 1


def _names_all_its_keys(node: Json) -> bool:
    named = node.get("properties", {})
    if all(field is False for field in named.values()):
        return False
    return all(isinstance(key, str) and key in named for key in listed(node.get("required")))
