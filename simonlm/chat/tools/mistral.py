"""Mistral's formats, which all begin with `[TOOL_CALLS]`. A model's own ids go unused."""

from simonlm.chat.lark import Lark
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, named_json
from simonlm.request import ToolCall

ID = "/[a-zA-Z0-9]{9}/"
HEAD, MIDDLE, BEFORE_ID = '{"name": "', '", "arguments": ', ', "id": "'


class MistralList(ToolCallFormat):
    """Nemo's: one JSON list of all the calls."""

    opener = "[TOOL_CALLS]"
    separator = ","

    def write(self, call: ToolCall) -> str:
        arguments = dumps(call.arguments)
        return f'{self.opener}[{HEAD}{call.name}{MIDDLE}{arguments}{BEFORE_ID}{call.id}"}}]'

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        call = named_json(lark, tools, lark.text(MIDDLE))
        return f'("[" | " ") {lark.text(HEAD)} {call} ({lark.text(BEFORE_ID)} {ID} "\\"")? "}}"'

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        yield from text.through(HEAD)
        text.name = yield from text.through(MIDDLE)
        yield from text.emit_object()


class Mistral(ToolCallFormat):
    """`name[ARGS]{...}`, as Ministral and Devstral write it. Small 3.2 has an id in between."""

    opener = "[TOOL_CALLS]"

    def __init__(self, with_id: bool) -> None:
        self._with_id = with_id
        self.markers = "[CALL_ID][ARGS]" if with_id else "[ARGS]"

    def write(self, call: ToolCall) -> str:
        number = f"[CALL_ID]{call.id}" if self._with_id else ""
        return f"{self.opener}{call.name}{number}[ARGS]{dumps(call.arguments)}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        number = f"({lark.marker('[CALL_ID]')} {ID})? " if self._with_id else ""
        return named_json(lark, tools, number + lark.marker("[ARGS]"))

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        text.name = yield from text.before("[")
        yield from text.through("[ARGS]")
        yield from text.emit_object()
