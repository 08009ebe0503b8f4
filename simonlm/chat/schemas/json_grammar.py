"""The grammar of a schema's JSON, with keys in any order where a fixed one could lose a key.

llguidance's `%json` knows only the schema's order. So objects and arrays are written here, with
the same lexemes as it uses, and strings and numbers are left to it.
"""

import json
import threading
from collections.abc import Iterator

from cachetools import LRUCache, cached

from simonlm.chat.rules import Members, Rules, compiles, json_expression, literal
from simonlm.chat.schemas.shapes import ANYTHING, NOTHING, Shape, Shapes
from simonlm.chat.schemas.strings import matches, search_regex
from simonlm.request import Json

IN_ORDER = "x-in-order"
"""This key marks a schema that only `%json` is to compile."""
CACHED_CHARACTERS = 2**23
COMMA, COLON, QUOTE = '", "', '": "', r'"\""'
KEY_TEXT = r'/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/'


def schema_expression(schema: Json) -> str:
    """An expression that needs no other rule, for an enforceable schema."""
    return _expression(json.dumps(schema))[0]


# An agent sends the same tools with every request.
@cached(LRUCache(CACHED_CHARACTERS, lambda entry: entry[1]), lock=threading.Lock())
def _expression(text: str) -> tuple[str, int]:
    """The expression, and what it takes of the cache together with its key."""
    schema = json.loads(text)
    shapes = None if IN_ORDER in schema else Shapes(schema)
    if shapes and (shapes.any_order or shapes.pruned):
        rules = Rules()
        expression = f"%lark {{\n{rules.grammar(JsonWriter(rules, shapes).value(shapes.root))}\n}}"
    else:
        expression = json_expression(schema)
    return expression, len(expression) + len(text)


class JsonWriter:
    def __init__(self, rules: Rules, shapes: Shapes) -> None:
        self._rules = rules
        self._shapes = shapes

    def value(self, node: int) -> str:
        """A rule for the values that fit; empty if there are none."""
        if node == NOTHING:
            return ""
        name, new = self._rules.name((None if node == ANYTHING else self._shapes, "json", node))
        if new:
            self._rules.define(name, " | ".join(map(self.shape, self._shapes[node])))
        return name

    def shape(self, shape: Shape) -> str:
        if shape.kind == "object":
            return self._object(shape)
        if shape.kind == "array":
            prefix, others = [self.value(node) for node in shape.prefix], self.value(shape.others)
            return self._rules.array(prefix, others, COMMA, shape.least, shape.most)
        return self._rules.rule(json_expression(shape.scalar_schema()))

    def _object(self, shape: Shape) -> str:
        named = [
            (f"{_key(key)} {COLON} {self.value(shape.fields[key])}", key in shape.required)
            for key in shape.keys
        ]
        unnamed = [f"{key} {COLON} {self.value(node)}" for key, node in self._unnamed_keys(shape)]
        other = self._rules.either(unnamed) if unnamed else ""
        members = Members(named, other, COMMA, '"}"', shape.least, shape.most)
        return f'"{{" {self._rules.members(members, shape.any_order)}'

    def _unnamed_keys(self, shape: Shape) -> Iterator[tuple[str, int]]:
        """Each lexeme for keys that `properties` doesn't name, with the node of their values."""
        regexes = []
        for pattern, node in shape.patterns.items():
            if compiles(regex := search_regex(pattern)):
                regexes.append(regex)
                taken = [_inside_quotes(key) for key in shape.fields if matches(pattern, key)]
                key = self._key_lexeme(f"{KEY_TEXT} & {regex}", taken)
            else:  # No key can be taken out of this lexeme, so that is left to the final check.
                key = self._rules.rule(json_expression({"type": "string", "pattern": pattern}))
            if node != NOTHING:
                yield key, node
        if shape.others != NOTHING:
            taken = [*map(_inside_quotes, shape.fields), *regexes]
            yield self._key_lexeme(KEY_TEXT, taken), shape.others

    def _key_lexeme(self, text: str, taken: list[str]) -> str:
        if taken:
            text += f" & ~({' | '.join(taken)})"
        return self._rules.terminal(f"{QUOTE} ({text}) {QUOTE}")


def _key(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False))


def _inside_quotes(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False)[1:-1])
