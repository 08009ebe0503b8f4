"""The body of `POST /v1/messages`, and the ChatRequest that it means."""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from simonlm.api.fields import Extras, Stops, refuse_unsupported
from simonlm.api.openai.chat_messages import Part, Parts, WireMessage, to_messages
from simonlm.api.openai.chat_tools import ResponseFormat, WireTool, to_tools
from simonlm.errors import HistoryNotHeld
from simonlm.request import ChatRequest, Effort, Sampling, Tool, ToolChoice
from simonlm.wire import Wire

UNSUPPORTED: dict[str, tuple[object, ...]] = {"compaction": (), "container": ()}


class AnthropicTool(WireTool):
    defer_loading: bool = False


class AnthropicChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, (), parallel)
        if self.type == "any":
            return ToolChoice("required", (), parallel)
        return ToolChoice("required", (self.name,), parallel=False)


class AnthropicThinking(Wire):
    type: Literal["disabled", "enabled", "adaptive"] = "disabled"
    budget_tokens: int | None = Field(None, ge=1)
    display: str = ""


class OutputConfig(Wire):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class Edit(Wire):
    type: str = ""


class ContextManagement(Wire):
    edits: list[Edit] = Field([])


class MessagesBody(Extras, extra="allow"):
    messages: list[WireMessage] = Field(min_length=1)
    model: str | None = None
    system: Parts = Field([])
    stream: bool = False
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = Field([])
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    tools: list[AnthropicTool] = Field([])
    tool_choice: AnthropicChoice = AnthropicChoice()
    thinking: AnthropicThinking = AnthropicThinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: ContextManagement = ContextManagement()
    mcp_servers: list[Any] = Field([])
    thread: Any = None

    def to_request(self) -> ChatRequest:
        if self.thread is not None:
            raise HistoryNotHeld("this server keeps no `thread`; send the whole history", "thread")
        refuse_unsupported(self, UNSUPPORTED)
        tools, warnings = self._tools()
        system = [WireMessage(role="system", content=self.system)] if self.system else []
        wanted = self.output_config.format or self.output_format
        return ChatRequest(
            messages=to_messages(system) + to_messages(self.messages),
            model=self.model,
            sampling=Sampling(self.temperature, self.top_p, self.top_k, seed=self.seed),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            think={"disabled": False, "enabled": True}.get(self.thinking.type),
            effort=self.output_config.effort,
            thinking_budget=self.thinking.budget_tokens,
            tools=tools,
            tool_choice=self.tool_choice.to_choice(),
            schema=wanted.to_schema() if wanted else None,
            cache_salt=self.cache_salt,
            web_search=bool(self.web_search),
            streamed=self.stream,
            warnings=warnings + self._left_out(),
        )

    def _tools(self) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
        """A deferred tool is described where a result refers to it, so the prefix stays cached."""
        own = [t.model_copy(update={"type": "function"}) if t.type == "custom" else t for t in self.tools]
        tools, warnings = to_tools(own)
        # Only Anthropic's cloud could run its own tool search, so then all are shown at once.
        hosted_search = any(tool.type.startswith("tool_search") for tool in self.tools)
        deferred = {t.name for t in self.tools if t.defer_loading and not hosted_search}
        by_name, referenced = {tool.name: tool for tool in tools}, set()
        for part in self._references():
            part.type, part.text = "text", _describe(part.name, by_name.get(part.name))
            referenced.add(part.name)
        deferred -= {self.tool_choice.name} - referenced
        known = (tool for tool in tools if tool.name not in deferred - referenced)
        return tuple(replace(tool, listed=tool.name not in deferred) for tool in known), warnings

    def _references(self) -> list[Part]:
        blocks = [block for message in self.messages for block in message.content]
        parts = [*blocks, *(part for block in blocks for part in block.content)]
        return [part for part in parts if part.type == "tool_reference"]

    def _left_out(self) -> tuple[str, ...]:
        # Templates drop earlier thoughts by themselves.
        edits = [e.type for e in self.context_management.edits if "clear_thinking" not in e.type]
        notes = [f"the edit {edit!r:.50} of `context_management` was not made" for edit in edits]
        return (*notes, *["`mcp_servers` can't run here and were left out"] * bool(self.mcp_servers))


def _describe(name: str, tool: Tool | None) -> str:
    if not tool:
        return f"The tool {name} is not available."
    described = {"name": name, "description": tool.description, "parameters": tool.parameters.body}
    return f"You may now call this tool: {json.dumps(described, ensure_ascii=False)}"
