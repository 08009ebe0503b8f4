"""Gemma 4's format: like JSON, but keys are bare and sorted, and strings lie raw in `<|"|>`."""

from typing import Any

from simonlm.chat.lark import Lark
from simonlm.chat.schemas.shapes import Shape, shapes
from simonlm.chat.tools.format import Format, Schemas, dumps
from simonlm.chat.tools.reading import Reading, Steps
from simonlm.request import Json, ToolCall

QUOTE, TAIL = '<|"|>', "<tool_call|>"
SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
    "boolean": '"true" | "false"',
    "null": '"null" | "None"',  # The template prints Python's.
}
ANY_KEY = r"/[^:,{}\[\]<>\n]+:/"


class Gemma4(Format):
    opener = "<|tool_call>"
    markers = QUOTE + TAIL

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_write(call.arguments)}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = (
            f"{lark.text(name)} {_value(lark, schema, schema)}" for name, schema in tools.items()
        )
        return f'"call:" {lark.either(calls)} {lark.marker(TAIL)}'

    def read(self, text: Reading, tools: Schemas) -> Steps[None]:
        yield from text.through("call:")
        text.name = yield from text.before("{")
        yield from _read(text)


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_write(value[k])}" for k in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dumps(value)


def _value(lark: Lark, node: Any, root: Json) -> str:
    """A rule for the values that fit; empty if there are none."""
    if not (cases := shapes(node, root)):
        return ""
    name, new = lark.name((id(root), dumps(node)))
    if new:
        lark.define(name, " | ".join(_case(lark, case, root) for case in cases))
    return name


def _case(lark: Lark, shape: Shape, root: Json) -> str:
    if shape.values and shape.kind != "null":
        return " | ".join(lark.marker(_write(value)) for value in shape.values)
    if shape.kind == "string":
        return f"{lark.marker(QUOTE)} {lark.text_through(QUOTE)}"
    if shape.kind == "array":
        item = _value(lark, shape.others, root)
        return f'"[" ({item} ("," {item})*)? "]"' if item else '"[" "]"'
    return _object(lark, shape, root) if shape.kind == "object" else SCALARS[shape.kind]


def _object(lark: Lark, shape: Shape, root: Json) -> str:
    """Built from the last key back: `first` may follow the "{", and `rest` a value."""
    first = rest = '"}"'
    if other := _value(lark, shape.others, root):
        rest = lark.rule(f'("," {ANY_KEY} {other})* "}}"')
        first = lark.rule(f'{ANY_KEY} {other} {rest} | "}}"')
    for key in sorted(shape.fields, key=str.lower, reverse=True):
        if value := _value(lark, shape.fields[key], root):
            pair, optional = f"{lark.text(f'{key}:')} {value} {rest}", key not in shape.required
            first = lark.rule(pair + f" | {first}" * optional)
            rest = lark.rule(f'"," {pair}' + f" | {rest}" * optional)
    return f'"{{" {first}'


def _read(text: Reading) -> Steps[None]:
    if (yield from text.skips(QUOTE)):
        return (yield from text.emit_string(QUOTE))
    for opening, closing in ("{}", "[]"):
        if (yield from text.skips(opening)):
            text.emit(opening)
            while not (yield from text.skips(closing)):
                if (yield from text.skips(",")):
                    text.emit(", ")
                if opening == "{":
                    text.emit(dumps((yield from text.through(":"))) + ": ")
                yield from _read(text)
            return text.emit(closing)
    word = yield from text.before(",", "}", "]")
    return text.emit("null" if word == "None" else word)
