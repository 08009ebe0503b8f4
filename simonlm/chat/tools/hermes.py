"""JSON inside `<tool_call>`: Hermes, Qwen2.5, Qwen3, SmolLM3, and any model with no format."""

from simonlm.chat.lark import Lark
from simonlm.chat.tools.call_parser import CallParser, Steps
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, named_json
from simonlm.request import ToolCall

HEAD, MIDDLE, TAIL = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class Hermes(ToolCallFormat):
    opener = "<tool_call>"
    markers = TAIL
    speaks_after = True
    ends_thought = False  # Qwen3 and SmolLM3 draft calls in their thoughts, and then make them.
    often_untagged = True

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}{HEAD}{call.name}{MIDDLE}{dumps(call.arguments)}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        return f"{lark.text(HEAD)} {named_json(lark, tools, lark.text(MIDDLE))} {lark.marker(TAIL)}"

    def read(self, text: CallParser, tools: Schemas) -> Steps[None]:
        yield from text.through(HEAD)
        text.name = yield from text.through(MIDDLE)
        yield from text.emit_object()
