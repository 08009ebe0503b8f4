"""The XML format of Qwen3-Coder and Qwen3.5. Strings are unescaped text, other values are JSON."""

import json
from typing import Any

from simonlm.chat.lark import Lark, Members, literal
from simonlm.chat.schemas.graph import JSON_TYPE_OF, SchemaGraph, Variant, graph_of
from simonlm.chat.schemas.json_grammar import JsonRules
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, constant_text, dumps
from simonlm.request import Json, ToolCall

FUNCTION, PARAMETER, VALUE_END = "\n<function=", "<parameter=", "\n</parameter>\n"
CLOSER = VALUE_END.removeprefix("\n")
"""After an empty value, a model may leave out the second newline."""
TAIL = "</function>\n</tool_call>"
ANY_TAG = rf"/{PARAMETER}[^<>\n]+>\n/"
# The chat templates print values with Python's `str`, so the models have learnt both spellings.
PYTHON_LITERALS = {"True": True, "False": False, "None": None}
FINITE_TYPES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class QwenXml(ToolCallFormat):
    opener = "<tool_call>"
    markers = TAIL
    before_name, after_name = (FUNCTION,), (">\n",)
    allows_text_after = True

    def write(self, call: ToolCall) -> str:
        values = {k: v if isinstance(v, str) else dumps(v) for k, v in call.arguments.items()}
        body = "".join(f"{PARAMETER}{key}>\n{value}{VALUE_END}" for key, value in values.items())
        return f"{self.opener}{FUNCTION}{call.name}>\n{body}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = []
        for name, schema in tools.items():
            graph, head = graph_of(schema), literal(f"{name}>\n")
            calls += [f"{head} {_parameters(lark, graph, root)}" for root in graph[graph.root]]
        return f"{literal(FUNCTION)} {lark.either(calls)}"

    def parse_arguments(self, parser: CallParser, schema: Json) -> Steps[None]:
        yield from parser.take_through(">\n")
        graph, comma = graph_of(schema), ""
        parser.emit("{")
        while (yield from parser.skip(PARAMETER)):
            key = yield from parser.take_through(">\n")
            parser.emit(f"{comma}{dumps(key)}: ")
            roots = graph[graph.root]
            nodes = [root.properties.get(key, root.additional_ignoring_patterns) for root in roots]
            yield from _parse_value(parser, {v.type for node in nodes for v in graph[node]})
            comma = ", "
        parser.emit("}")


def _parameters(lark: Lark, graph: SchemaGraph, variant: Variant) -> str:
    """Return a Lark expression for the parameters and the closing tags of the call."""
    tags = {key: f"{PARAMETER}{key}>\n" for key in variant.properties}
    values = {key: _value(lark, graph, variant.properties[key]) for key in variant.keys}
    named = [(f"{literal(tags[key])} {values[key]}", key in variant.required) for key in values]
    additional = ""
    if value := _value(lark, graph, variant.additional_ignoring_patterns):
        additional = f"{lark.other_than(ANY_TAG, tags.values())} {value}"
    members = Members(named, additional, "", lark.marker(TAIL), variant.min_size, variant.max_size)
    return lark.members(members, variant.any_order)


def _value(lark: Lark, graph: SchemaGraph, node: int) -> str:
    if any(variant.type == "string" and not variant.enum for variant in graph[node]):
        return lark.rule(rf"/((?s:.*)\n)?/ {literal(CLOSER)}", "[lazy]")
    options = []
    for variant in graph[node]:
        values = variant.enum or FINITE_TYPES.get(variant.type, [])
        for value in values:
            spellings = [value] if isinstance(value, str) else [constant_text(value)]
            spellings += [word for word, meant in PYTHON_LITERALS.items() if meant is value]
            options += [literal(spelling + VALUE_END) for spelling in spellings]
        if not values:
            options.append(f"{JsonRules(lark, graph).variant(variant)} {literal(VALUE_END)}")
    return lark.either(options) if options else ""


def _parse_value(parser: CallParser, types: set[str]) -> Steps[None]:
    """The text of a value doesn't show whether it is a string, so the schema's types decide."""
    if (yield from parser.skip(CLOSER)):
        return parser.emit('""')
    if types <= {"string", "null"}:
        for word in ("None", "null") if "null" in types else ():
            if (yield from parser.skip(word + VALUE_END)):
                return parser.emit("null")
        return (yield from parser.emit_string(VALUE_END))
    raw = yield from parser.take_through(VALUE_END)
    try:
        value = PYTHON_LITERALS[raw] if raw in PYTHON_LITERALS else json.loads(raw)
        json.dumps(value, allow_nan=False)  # This raises on NaN and Infinity, which JSON lacks.
    except (ValueError, RecursionError):
        value = raw
    found = JSON_TYPE_OF[type(value)]
    is_allowed = found in types or (found == "integer" and "number" in types)
    return parser.emit(dumps(value if is_allowed and found != "string" else raw))
