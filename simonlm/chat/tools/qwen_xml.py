"""The XML of Qwen3-Coder and Qwen3.5. A string is raw text there, and anything else is JSON."""

import json
from typing import Any

from simonlm.chat.lark import Lark
from simonlm.chat.schemas.shapes import KIND_OF, Shape, shapes
from simonlm.chat.tools.format import Format, Schemas, dumps
from simonlm.chat.tools.reading import Reading, Steps
from simonlm.request import Json, ToolCall

FUNCTION, PARAMETER, VALUE_END = "\n<function=", "<parameter=", "\n</parameter>\n"
TAIL = "</function>\n</tool_call>"
# The templates print these with Python's `str`, so the models have learnt both spellings.
PYTHON = {"True": True, "False": False, "None": None}
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class QwenXml(Format):
    opener = "<tool_call>"
    markers = TAIL
    speaks_after = True

    def write(self, call: ToolCall) -> str:
        values = {k: v if isinstance(v, str) else dumps(v) for k, v in call.arguments.items()}
        body = "".join(f"{PARAMETER}{key}>\n{value}{VALUE_END}" for key, value in values.items())
        return f"{self.opener}{FUNCTION}{call.name}>\n{body}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        calls = (
            " ".join([lark.text(f"{name}>\n"), *_parameters(lark, shape, schema)])
            for name, schema in tools.items()
            for shape in shapes(schema, schema)
        )
        return f"{lark.text(FUNCTION)} {lark.either(calls)} {lark.marker(TAIL)}"

    def read(self, text: Reading, tools: Schemas) -> Steps[None]:
        yield from text.through(FUNCTION)
        text.name = name = yield from text.through(">\n")
        schema, comma = tools[name], ""
        cases = shapes(schema, schema)
        text.emit("{")
        while (yield from text.skips(PARAMETER)):
            key = yield from text.through(">\n")
            text.emit(f"{comma}{dumps(key)}: ")
            nodes = [case.fields.get(key, case.others) for case in cases]
            yield from _read_value(text, {s.kind for node in nodes for s in shapes(node, schema)})
            comma = ", "
        text.emit("}")


def _parameters(lark: Lark, shape: Shape, root: Json) -> list[str]:
    parts = []
    for key, node in shape.fields.items():
        if value := _value(lark, node, root):
            tag = lark.text(f"{PARAMETER}{key}>\n")
            parts.append(f"{tag} {value}" if key in shape.required else f"({tag} {value})?")
    if value := _value(lark, shape.others, root):
        parts.append(f"(/{PARAMETER}[^<>\\n]+>\\n/ {value})*")
    return parts


def _value(lark: Lark, node: Any, root: Json) -> str:
    cases, end = shapes(node, root), lark.text(VALUE_END)
    if any(case.kind == "string" and not case.values for case in cases):
        return lark.text_through(VALUE_END)
    options = []
    for case in cases:
        for value in case.values or WORDS.get(case.kind, []):
            spellings = [value] if isinstance(value, str) else [dumps(value)]
            spellings += [word for word, meant in PYTHON.items() if meant is value]
            options += [lark.text(spelling + VALUE_END) for spelling in spellings]
    rest = {case.kind for case in cases if not case.values} - WORDS.keys()
    if rest:
        narrowed = {"allOf": [node]} | ({"type": sorted(rest)} if len(cases) > 1 else {})
        options.append(f"{lark.json(narrowed | {'$defs': root.get('$defs', {})})} {end}")
    return lark.either(options) if options else ""


def _read_value(text: Reading, kinds: set[str]) -> Steps[None]:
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
