"""Llama 3's format: the whole reply is one JSON object, with a tag before it or not."""

from simonlm.chat.lark import Lark
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, named_json
from simonlm.request import ToolCall

HEAD, MIDDLE = '{"name": "', '", "parameters": '


class Llama3(ToolCallFormat):
    opener = "<|python_tag|>"
    bare_opener = HEAD
    parallel = False

    def write(self, call: ToolCall) -> str:
        return f"{HEAD}{call.name}{MIDDLE}{dumps(call.arguments)}}}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        return f'{lark.text(HEAD)}? {named_json(lark, tools, lark.text(MIDDLE))} "}}"'

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        yield from text.skips(HEAD)
        text.name = yield from text.through(MIDDLE)
        yield from text.emit_object()
