"""Mistral's formats, which all begin with `[TOOL_CALLS]`. A model's own call ids are ignored."""

from simonlm.chat.lark import Lark, literal
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, name_and_arguments
from simonlm.request import ToolCall

ID = "/[a-zA-Z0-9]{9}/"
HEAD, MIDDLE, BEFORE_ID = '"name": "', '", "arguments": ', ', "id": "'


class MistralList(ToolCallFormat):
    """Mistral Nemo writes all the calls as one JSON list.

    A call's grammar includes the `,` or `]` after it, which is often one token with the `}`.
    """

    opener = "[TOOL_CALLS]"
    separator = "{"
    before_name, after_name = ("[{", HEAD), (MIDDLE,)

    def write(self, call: ToolCall) -> str:
        arguments = dumps(call.arguments)
        return f'{self.opener}[{{{HEAD}{call.name}{MIDDLE}{arguments}{BEFORE_ID}{call.id}"}}]'

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        call = name_and_arguments(lark, tools, literal(MIDDLE))
        call_id = f'({literal(BEFORE_ID)} {ID} "\\"")?'
        return f'"[{{"? {literal(HEAD)} {call} {call_id} "}}" ("," | "]")'


class Mistral(ToolCallFormat):
    """Ministral and Devstral write `name[ARGS]{...}`. Small 3.2 adds a call id after the name."""

    opener = "[TOOL_CALLS]"
    after_name = ("[",)

    def __init__(self, with_id: bool) -> None:
        self._with_id = with_id
        self.markers = "[CALL_ID][ARGS]" if with_id else "[ARGS]"

    def write(self, call: ToolCall) -> str:
        call_id = f"[CALL_ID]{call.id}" if self._with_id else ""
        return f"{self.opener}{call.name}{call_id}[ARGS]{dumps(call.arguments)}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        call_id = f"({lark.marker('[CALL_ID]')} {ID})? " if self._with_id else ""
        return name_and_arguments(lark, tools, call_id + lark.marker("[ARGS]"))
