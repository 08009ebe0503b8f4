"""The Hermes format, JSON in `<tool_call>`: Qwen2.5, Qwen3, SmolLM3 and models with no format."""

from simonlm.chat.lark import Lark, literal
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, name_and_arguments
from simonlm.request import ToolCall

HEAD, MIDDLE, TAIL = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class Hermes(ToolCallFormat):
    opener = "<tool_call>"
    markers = TAIL
    before_name, after_name = (HEAD,), (MIDDLE,)
    allows_text_after = True
    # Qwen3 and SmolLM3 draft a call in their reasoning, and make the real one afterwards.
    opens_in_reasoning = False
    often_untagged = True

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}{HEAD}{call.name}{MIDDLE}{dumps(call.arguments)}{TAIL}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        call = name_and_arguments(lark, tools, literal(MIDDLE))
        return f"{literal(HEAD)} {call} {lark.marker(TAIL)}"
