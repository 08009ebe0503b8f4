"""Converts a JSON schema to a grammar that allows keys in any order where that matters.

llguidance's `%json` allows only the schema's order, so a model that starts with a later key can't
go back to an earlier one. The rules for objects and arrays are therefore written here, with the
same lexemes as `%json` uses. Strings and numbers are left to `%json`.
"""

import json
import threading
from collections.abc import Iterator

from cachetools import LRUCache, cached

from simonlm.chat.lark import Lark, Members, compiles, json_expression, literal
from simonlm.chat.schemas.graph import ANYTHING, NOTHING, SchemaGraph, Variant
from simonlm.chat.schemas.string_keywords import matches, search_regex
from simonlm.request import Json

IN_ORDER = "x-in-order"
"""Marks a schema for which our any-order rules are too large or fail, so `%json` compiles it."""
MAX_CACHED_CHARACTERS = 2**23
COLON, QUOTE = '": "', r'"\""'
KEY_TEXT = r'/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/'


def schema_expression(schema: Json) -> str:
    """Return a self-contained Lark expression for a schema from `enforceable_schema`."""
    return _expression_and_size(json.dumps(schema))[0]


# The result is cached because an agent sends the same tools with every request.
@cached(LRUCache(MAX_CACHED_CHARACTERS, lambda result: result[1]), lock=threading.Lock())
def _expression_and_size(text: str) -> tuple[str, int]:
    schema = json.loads(text)
    graph = None if IN_ORDER in schema else SchemaGraph(schema)
    if graph and (graph.any_order or graph.pruned):
        lark = Lark({})
        expression = f"%lark {{\n{lark.grammar(JsonRules(lark, graph).value(graph.root))}\n}}"
    else:
        expression = json_expression(schema)
    return expression, len(expression) + len(text)


class JsonRules:
    """Writes the rules for a graph's values in JSON. A subclass can write a JSON-like syntax."""

    comma = '", "'

    def __init__(self, lark: Lark, graph: SchemaGraph) -> None:
        self._lark = lark
        self._graph = graph

    def value(self, node: int) -> str:
        """Return the rule for the node's values, or "" if the node allows none."""
        if node == NOTHING:
            return ""
        # `ANYTHING` means the same in every graph, so all the tools in a grammar share its rule.
        graph = None if node == ANYTHING else self._graph
        name, is_new = self._lark.name((type(self), graph, node))
        if is_new:
            self._lark.define(name, " | ".join(map(self.variant, self._graph[node])))
        return name

    def variant(self, variant: Variant) -> str:
        sizes = variant.min_size, variant.max_size
        if variant.type == "array":
            items = [self.value(node) for node in (*variant.prefix_items, variant.additional)]
            return self._lark.array(items, self.comma, *sizes)
        if variant.type == "object":
            named = [
                (f"{text} {self.value(variant.properties[key])}", key in variant.required)
                for key, text in self._named_keys(variant).items()
            ]
            members = Members(named, self._additional_member(variant), self.comma, '"}"', *sizes)
            return f'"{{" {self._lark.members(members, variant.any_order)}'
        return self._scalar(variant)

    def _scalar(self, variant: Variant) -> str:
        return self._lark.rule(json_expression(variant.scalar_schema()))

    def _named_keys(self, variant: Variant) -> dict[str, str]:
        """Map each key, in writing order, to an expression for the key and its colon."""
        quoted = {key: json.dumps(key, ensure_ascii=False) for key in variant.keys}
        return {key: f"{literal(text)} {COLON}" for key, text in quoted.items()}

    def _additional_member(self, variant: Variant) -> str:
        members = [f"{key} {COLON} {self.value(node)}" for key, node in self._other_keys(variant)]
        return self._lark.either(members) if members else ""

    def _other_keys(self, variant: Variant) -> Iterator[tuple[str, int]]:
        """Yield each lexeme for keys outside `properties`, with the node of those keys' values."""
        regexes = []
        for pattern, node in variant.pattern_properties.items():
            if compiles(regex := search_regex(pattern)):
                regexes.append(regex)
                named = [_escaped(key) for key in variant.properties if matches(pattern, key)]
                key = self._key_lexeme(f"{KEY_TEXT} & {regex}", named)
            else:  # This also matches keys in `properties`, whose values only validation checks.
                key = self._lark.rule(json_expression({"type": "string", "pattern": pattern}))
            if node != NOTHING:
                yield key, node
        if variant.additional != NOTHING:
            excluded = [*map(_escaped, variant.properties), *regexes]
            yield self._key_lexeme(KEY_TEXT, excluded), variant.additional

    def _key_lexeme(self, text: str, excluded: list[str]) -> str:
        if excluded:
            text += f" & ~({' | '.join(excluded)})"
        return self._lark.terminal(f"{QUOTE} ({text}) {QUOTE}")


def _escaped(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False)[1:-1])
