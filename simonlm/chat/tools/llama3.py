"""Llama 3's format: the whole reply is one JSON object, optionally after `<|python_tag|>`."""

from simonlm.chat.lark import Lark, literal
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, name_and_arguments
from simonlm.request import ToolCall

HEAD, MIDDLE = '{"name": "', '", "parameters": '


class Llama3(ToolCallFormat):
    opener = "<|python_tag|>"
    bare_opener = HEAD
    before_name, after_name = (HEAD,), (MIDDLE,)
    parallel = False

    def write(self, call: ToolCall) -> str:
        return f"{HEAD}{call.name}{MIDDLE}{dumps(call.arguments)}}}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        return f'{literal(HEAD)}? {name_and_arguments(lark, tools, literal(MIDDLE))} "}}"'
