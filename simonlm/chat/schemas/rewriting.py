"""A schema in only the keywords that llguidance enforces, with its references in one `$defs`."""

from collections.abc import Callable
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7, DRAFT202012

from simonlm.chat.schemas.keywords import COMBINERS, PLAIN, UNENFORCEABLE, listed, plainer
from simonlm.request import Json

STRUCTURE = frozenset({"properties", "required", "additionalProperties", "items"})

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
        self._draft = DRAFT7 if "draft-0" in str(schema.get("$schema")) else DRAFT202012
        resolver = Registry().resolver_with_root(self._draft.create_resource(schema))
        root = self._node(schema, resolver, close)
        self.schema: Json = {"enum": []} if root is False else root
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def _node(self, node: Any, resolver: Any, close: bool) -> Any:
        if not isinstance(node, dict):
            return node is not False
        if node.get("not") in ({}, True):  # Zod's `never`
            return False
        if isinstance(node.get("$id"), str):
            resolver = resolver.in_subresource(self._draft.create_resource(node))
        node = plainer(node, lambda child: self._follow(child, resolver))
        # An object that is merged with another must stay open to the other's keys.
        merged = len(COMBINERS & node.keys()) + bool(STRUCTURE & node.keys()) > 1
        close = close and not merged and len(listed(node.get("allOf"))) < 2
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
        if close and _names_all_its_keys(out):
            out.setdefault("additionalProperties", False)
            out.setdefault("type", "object")
        return out

    def _children(self, key: str, value: Any, resolver: Any, close: bool) -> Any:
        match key, value:
            case "$ref", str():
                return self._reference(value, resolver, close)
            case "items" | "additionalProperties", _:
                return self._node(value, resolver, close)
            case "properties" | "patternProperties", dict():
                return {name: self._node(item, resolver, close) for name, item in value.items()}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", list():
                return [self._node(item, resolver, close) for item in value]
        return None

    def _reference(self, reference: str, resolver: Any, close: bool) -> str | None:
        if (target := self._lookup(reference, resolver)) is None:
            self.unresolved.append(reference)
            return None
        key = id(target.contents), close
        if key not in self._names:
            self._names[key] = name = f"d{len(self._names)}"
            # By recursion, so that Python stops at a chain that would overflow llguidance's stack.
            self._definitions[name] = self._node(target.contents, target.resolver, close)
        return f"#/$defs/{self._names[key]}"

    def _lookup(self, reference: Any, resolver: Any) -> Any:
        try:
            return resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            return None

    def _follow(self, node: Any, resolver: Any) -> Json:
        if isinstance(node, dict) and "$ref" in node:
            target = self._lookup(node["$ref"], resolver)
            node = target and target.contents
        return node if isinstance(node, dict) else {}


def _names_all_its_keys(node: Json) -> bool:
    named = node.get("properties")
    if not named or node.keys() & {"patternProperties", "minProperties"}:
        return False
    return all(isinstance(key, str) and key in named for key in listed(node.get("required")))
