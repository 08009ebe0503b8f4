"""Llama 3's format: the whole reply is one JSON object, optionally after `<|python_tag|>`."""

from simonlm.chat.lark import Lark, literal
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, name_and_arguments
from simonlm.request import ToolCall

HEAD, MIDDLE = '{"name": "', '", "parameters": '


class Llama3(ToolCallFormat):
    opener = "<|python_tag|>"
    bare_opener = HEAD
    parallel = False

    def write(self, call: ToolCall) -> str:
        return f"{HEAD}{call.name}{MIDDLE}{dumps(call.arguments)}}}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        return f'{literal(HEAD)}? {name_and_arguments(lark, tools, literal(MIDDLE))} "}}"'

    def parse(self, parser: CallParser, tools: Schemas) -> Steps[None]:
        yield from parser.skip(HEAD)
        parser.name = yield from parser.take_through(MIDDLE)
        yield from parser.emit_object()
