"""Gemma 4's format: like JSON, but with sorted, unquoted keys and unescaped strings in `<|"|>`."""

from typing import Any

from simonlm.chat.lark import Lark, literal
from simonlm.chat.schemas.graph import Variant, graph_of
from simonlm.chat.schemas.json_grammar import JsonRules
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, constant_text, dumps
from simonlm.request import Json, ToolCall

QUOTE, TAIL = '<|"|>', "<tool_call|>"
SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
    "boolean": '"true" | "false"',
    "null": '"null" | "None"',  # The chat template prints Python's `None`.
}
ANY_KEY = r"/[^:,{}\[\]<>\s][^:,{}\[\]<>\n]*:/"


class Gemma4(ToolCallFormat):
    opener = "<|tool_call>"
    markers = QUOTE + TAIL
    before_name, after_name = ("call:",), ("{",)

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_write(call.arguments)}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = []
        for name, schema in tools.items():
            graph = graph_of(schema)
            calls.append(f"{literal(name)} {_GemmaRules(lark, graph).value(graph.root)}")
        return f'"call:" {lark.either(calls)} {lark.marker(TAIL)}'

    def parse_arguments(self, parser: CallParser, schema: Json) -> Steps[None]:
        yield from _parse_value(parser)


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_write(value[k])}" for k in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dumps(value)


class _GemmaRules(JsonRules):
    comma = '","'

    def _scalar(self, variant: Variant) -> str:
        if variant.enum and variant.type != "null":
            return " | ".join(map(self._constant, variant.enum))
        if variant.type == "string":
            return f"{self._lark.marker(QUOTE)} {self._lark.text_through(QUOTE)}"
        return SCALARS[variant.type]

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):  # A client's text must never match a control token.
            quote = self._lark.marker(QUOTE)
            return f"{quote} {literal(value)} {quote}"
        return literal(constant_text(value))

    def _named_keys(self, variant: Variant) -> dict[str, str]:
        return {key: literal(f"{key}:") for key in sorted(variant.keys, key=str.lower)}

    def _additional_member(self, variant: Variant) -> str:
        value = self.value(variant.additional_ignoring_patterns)
        named = [f"{key}:" for key in variant.properties]
        return f"{self._lark.other_than(ANY_KEY, named)} {value}" if value else ""


def _parse_value(parser: CallParser) -> Steps[None]:
    if (yield from parser.skip(QUOTE)):
        return (yield from parser.emit_string(QUOTE))
    for left, right in ("{}", "[]"):
        if (yield from parser.skip(left)):
            parser.emit(left)
            while not (yield from parser.skip(right)):
                if (yield from parser.skip(",")):
                    parser.emit(", ")
                if left == "{":
                    parser.emit(dumps((yield from parser.take_through(":"))) + ": ")
                yield from _parse_value(parser)
            return parser.emit(right)
    word = yield from parser.take_until(",", "}", "]")
    return parser.emit("null" if word == "None" else word)
