"""Detecting a model's tool-call format and tool support, by rendering probes with its template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from simonlm.chat.reasoning import HARMONY, detect_reasoning_format
from simonlm.chat.template import Template, TemplateRejected, Turn
from simonlm.chat.tools.definitions import tool_definition
from simonlm.chat.tools.format import ToolCallFormat
from simonlm.chat.tools.gemma4 import Gemma4
from simonlm.chat.tools.harmony import Harmony
from simonlm.chat.tools.hermes import HEAD, Hermes
from simonlm.chat.tools.llama3 import Llama3
from simonlm.chat.tools.mistral import Mistral, MistralList
from simonlm.chat.tools.qwen_xml import QwenXml
from simonlm.request import Schema, Tool, ToolCall

FORMATS = (Hermes(), QwenXml(), Gemma4(), Llama3(), MistralList(), Mistral(True), Mistral(False))
EXAMPLE = ToolCall("example01", "tool_name", {"key": "value"})
_PROPERTIES = {"key": {"type": "string", "description": "A key."}}
_TOOL = Tool(EXAMPLE.name, "A tool.", Schema({"type": "object", "properties": _PROPERTIES}))


@dataclass(frozen=True)
class ToolSupport:
    format: ToolCallFormat
    lists_tools: bool = False
    """Whether the template tells the model of the tools and the format. If not, we do."""
    writes_calls: bool = False
    """Whether the template renders earlier calls. If not, they go into their message's text."""

    @property
    def allows_text_after(self) -> bool:
        """Whether to keep text after a call. Models with no tool template invent a result there."""
        return self.format.allows_text_after and self.lists_tools

    def instruction(self, tools: Sequence[Tool]) -> str:
        listing = "\n".join(
            json.dumps(tool_definition(t)["function"], ensure_ascii=False) for t in tools
        )
        return (
            f"You can use these tools:\n{listing}\n\n"
            f"To use one, write this, and wait for its result:\n{self.format.write(EXAMPLE)}"
        )


def detect_tool_support(template: Template) -> ToolSupport:
    def render(*messages: Turn) -> str:
        try:
            return template.render(
                [Turn("user", "Hi"), *messages], {"tools": [tool_definition(_TOOL)]}
            )
        except TemplateRejected:
            return ""

    listed = render()
    lists_tools = _TOOL.name in listed and _TOOL.description in listed
    called = render(Turn("assistant", "", calls=(EXAMPLE,)), Turn("tool", "OK", call_id=EXAMPLE.id))
    # Harmony's templates order a call's header in different ways, so no one text identifies them.
    if detect_reasoning_format(template.source) == HARMONY:
        return ToolSupport(Harmony(), lists_tools, f"functions.{_TOOL.name}" in called)
    for candidate in FORMATS:
        if candidate.write(EXAMPLE) in called:
            return ToolSupport(candidate, lists_tools, writes_calls=True)
    # Fall back to Hermes. SmolLM3's template describes that format, but never renders past calls.
    return ToolSupport(Hermes(), lists_tools and Hermes.opener + HEAD[:-2] in listed)
