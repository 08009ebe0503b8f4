"""gpt-oss's format: a Harmony message whose recipient is a function, with JSON as its body.

The recipient may come before or after the channel. `chat/phase_builder.py` handles both orders.
"""

from simonlm.chat.lark import Lark
from simonlm.chat.tools.format import Schemas, ToolCallFormat, dumps, name_and_arguments
from simonlm.request import ToolCall

START, END = "<|start|>", "<|end|>"
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
CHANNELS = ("", f"{CHANNEL}commentary", f"{CHANNEL}analysis")
CONTENT_TYPES = ("", " json", " code", f" {CONSTRAIN}json", f"{CONSTRAIN}json")


class Harmony(ToolCallFormat):
    # The opener omits the dot of `functions.get_time`, since `.get` is usually a single token.
    opener = "to=functions"
    markers = CHANNEL + CONSTRAIN + MESSAGE
    before_name, after_name = (".",), (" ", "<")
    parallel = False

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}.{call.name}{CHANNEL}commentary json{MESSAGE}{dumps(call.arguments)}"

    def grammar(self, lark: Lark, tools: Schemas) -> str:
        header = lark.either(
            lark.marker(channel + content_type + MESSAGE)
            for channel in CHANNELS
            for content_type in CONTENT_TYPES
        )
        return f'"." {name_and_arguments(lark, tools, header)}'
