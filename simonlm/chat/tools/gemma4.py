"""Gemma 4's format: like JSON, but keys are bare and sorted, and strings lie raw in `<|"|>`."""

from typing import Any

from simonlm.chat.lark import Lark
from simonlm.chat.rules import Members
from simonlm.chat.schemas.shapes import ANYTHING, NOTHING, Shape, Shapes, shapes_of
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps
from simonlm.request import ToolCall

QUOTE, TAIL = '<|"|>', "<tool_call|>"
SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
    "boolean": '"true" | "false"',
    "null": '"null" | "None"',  # The template prints Python's.
}
ANY_KEY = r"/[^:,{}\[\]<>\n]+:/"


class Gemma4(ToolCallFormat):
    opener = "<|tool_call>"
    markers = QUOTE + TAIL

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_write(call.arguments)}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = []
        for name, schema in tools.items():
            shapes = shapes_of(schema)
            calls.append(f"{lark.text(name)} {_value(lark, shapes, shapes.root)}")
        return f'"call:" {lark.either(calls)} {lark.marker(TAIL)}'

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        yield from text.through("call:")
        text.name = yield from text.before("{")
        yield from _read(text)


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_write(value[k])}" for k in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dumps(value)


def _value(lark: Lark, shapes: Shapes, node: int) -> str:
    """A rule for the values that fit; empty if there are none."""
    if node == NOTHING:
        return ""
    name, new = lark.name(("gemma", node) if node == ANYTHING else (shapes, node))
    if new:
        lark.define(name, " | ".join(_case(lark, shapes, shape) for shape in shapes[node]))
    return name


def _case(lark: Lark, shapes: Shapes, shape: Shape) -> str:
    if shape.values and shape.kind != "null":
        return " | ".join(_constant(lark, value) for value in shape.values)
    if shape.kind == "string":
        return f"{lark.marker(QUOTE)} {lark.text_through(QUOTE)}"
    if shape.kind == "array":
        return _array(lark, shapes, shape)
    return _object(lark, shapes, shape) if shape.kind == "object" else SCALARS[shape.kind]


def _constant(lark: Lark, value: Any) -> str:
    """A string is the client's text, so only the quotes around it may be control tokens."""
    if isinstance(value, str):
        return f"{lark.marker(QUOTE)} {lark.text(value)} {lark.marker(QUOTE)}"
    return lark.text(dumps(value))


def _array(lark: Lark, shapes: Shapes, shape: Shape) -> str:
    return lark.array(
        [_value(lark, shapes, node) for node in shape.prefix],
        _value(lark, shapes, shape.others),
        '","',
        shape.least,
        shape.most,
    )


def _object(lark: Lark, shapes: Shapes, shape: Shape) -> str:
    named = [
        (f"{lark.text(f'{key}:')} {_value(lark, shapes, shape.fields[key])}", key in shape.required)
        for key in sorted(shape.keys, key=str.lower)
    ]
    unnamed = ""
    if value := _value(lark, shapes, ANYTHING if shape.patterns else shape.others):
        unnamed = f"{lark.other_than(ANY_KEY, [f'{key}:' for key in shape.fields])} {value}"
    members = Members(named, unnamed, '","', '"}"', shape.least, shape.most)
    return f'"{{" {lark.members(members, shape.any_order)}'


def _read(text: CallParser) -> Steps[None]:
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
