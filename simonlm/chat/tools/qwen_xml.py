"""The XML of Qwen3-Coder and Qwen3.5. A string is raw text there, and anything else is JSON."""

import json
from typing import Any

from simonlm.chat.lark import Lark
from simonlm.chat.rules import Members
from simonlm.chat.schemas.json_grammar import JsonWriter
from simonlm.chat.schemas.shapes import ANYTHING, KIND_OF, Shape, Shapes, shapes_of
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps
from simonlm.request import ToolCall

FUNCTION, PARAMETER, VALUE_END = "\n<function=", "<parameter=", "\n</parameter>\n"
TAIL = "</function>\n</tool_call>"
ANY_TAG = rf"/{PARAMETER}[^<>\n]+>\n/"
# The templates print these with Python's `str`, so the models have learnt both spellings.
PYTHON = {"True": True, "False": False, "None": None}
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class QwenXml(ToolCallFormat):
    opener = "<tool_call>"
    markers = TAIL
    speaks_after = True

    def write(self, call: ToolCall) -> str:
        values = {k: v if isinstance(v, str) else dumps(v) for k, v in call.arguments.items()}
        body = "".join(f"{PARAMETER}{key}>\n{value}{VALUE_END}" for key, value in values.items())
        return f"{self.opener}{FUNCTION}{call.name}>\n{body}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = []
        for name, schema in tools.items():
            shapes, head = shapes_of(schema), lark.text(f"{name}>\n")
            calls += [f"{head} {_parameters(lark, shapes, shape)}" for shape in shapes[shapes.root]]
        return f"{lark.text(FUNCTION)} {lark.either(calls)}"

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        yield from text.through(FUNCTION)
        text.name = name = yield from text.through(">\n")
        shapes, comma = shapes_of(tools[name]), ""
        text.emit("{")
        while (yield from text.skips(PARAMETER)):
            key = yield from text.through(">\n")
            text.emit(f"{comma}{dumps(key)}: ")
            nodes = [shape.fields.get(key, _others(shape)) for shape in shapes[shapes.root]]
            yield from _read_value(text, {shape.kind for node in nodes for shape in shapes[node]})
            comma = ", "
        text.emit("}")


def _others(shape: Shape) -> int:
    return ANYTHING if shape.patterns else shape.others


def _parameters(lark: Lark, shapes: Shapes, shape: Shape) -> str:
    """The parameters and the call's tail."""
    tags = {key: f"{PARAMETER}{key}>\n" for key in shape.fields}
    named = [
        (f"{lark.text(tags[key])} {_value(lark, shapes, shape.fields[key])}", key in shape.required)
        for key in shape.keys
    ]
    unnamed = ""
    if value := _value(lark, shapes, _others(shape)):
        unnamed = f"{lark.other_than(ANY_TAG, tags.values())} {value}"
    members = Members(named, unnamed, "", lark.marker(TAIL), shape.least, shape.most)
    return lark.members(members, shape.any_order)


def _value(lark: Lark, shapes: Shapes, node: int) -> str:
    cases, end = shapes[node], lark.text(VALUE_END)
    if any(case.kind == "string" and not case.values for case in cases):
        return lark.text_through(VALUE_END)
    options = []
    for case in cases:
        for value in case.values or WORDS.get(case.kind, []):
            spellings = [value] if isinstance(value, str) else [dumps(value)]
            spellings += [word for word, meant in PYTHON.items() if meant is value]
            options += [lark.text(spelling + VALUE_END) for spelling in spellings]
        if not case.values and case.kind not in WORDS:
            options.append(f"{JsonWriter(lark, shapes).shape(case)} {end}")
    return lark.either(options) if options else ""


def _read_value(text: CallParser, kinds: set[str]) -> Steps[None]:
    if kinds <= {"string", "null"}:
        for word in ("None", "null") if "null" in kinds else ():
            if (yield from text.skips(word + VALUE_END)):
                return text.emit("null")
        return (yield from text.emit_string(VALUE_END))
    raw = yield from text.through(VALUE_END)
    try:
        value = PYTHON[raw] if raw in PYTHON else json.loads(raw)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = raw
    kind = KIND_OF[type(value)]
    fits = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    return text.emit_value(value if fits else raw)
