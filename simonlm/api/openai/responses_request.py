"""The body of `POST /v1/responses`, and the ChatRequest that it means."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from simonlm.api.content import typed_question, unread
from simonlm.api.fields import VERBOSITY, OpenAISampling, refuse_unsupported
from simonlm.api.foreign import with_foreign_fields
from simonlm.api.openai.chat_tools import Choice, ResponseFormat, WireChoice, WireTool, to_tools
from simonlm.api.openai.responses_items import Item, Items, ResponsesTool, flat_name, to_messages
from simonlm.api.search_tool import with_search_tool
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Effort, Message, Tool
from simonlm.wire import Many, Wire

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "conversation": (),
    "context_management": ([],),
    "prompt": (),
}
UNFINISHED = ("in_progress", "incomplete")


class ReasoningOptions(Wire):
    effort: Effort | None = None
    summary: str = "none"


class TextOptions(Wire):
    format: ResponseFormat = ResponseFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"


class ResponsesBody(OpenAISampling, extra="allow"):
    input: Items = Field([])
    model: str | None = None
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=-1)
    top_logprobs: int = Field(0, ge=0, le=20)
    include: Many[str] = Field([])
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    tools: Many[ResponsesTool] = Field([])
    tool_choice: Choice = WireChoice(type="auto")
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, Any] = Field({})

    def to_request(self, history: Sequence[Item], may_search: bool = True) -> ChatRequest:
        """`history` is the previous response's items, and then this one's."""
        refuse_unsupported(self, UNSUPPORTED)
        messages, left_out = to_messages(history)
        rules = [text for text in (self.instructions, VERBOSITY[self.text.verbosity]) if text]
        if not (messages or self.instructions):
            raise BadRequest("`input` is empty; send a text or a list of items", "input")
        tools, warnings = self._tools(history)
        effort = self.reasoning.effort
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = ChatRequest(
            messages=(*(Message("system", text) for text in rules), *messages),
            model=self.model,
            sampling=self.sampling,
            banned_words=self.banned_words,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if wants_logprobs else None,
            think=effort and effort != "none",
            effort=effort,
            tools=tools,
            tool_choice=self.tool_choice.to_choice(self.parallel_tool_calls),
            schema=self.text.format.to_schema(),
            truncate=None if self.truncation is None else self.truncation == "auto",
            cache_salt=self.cache_salt,
            web_search=bool(self.web_search),
            search_query=typed_question([item.content for item in history if item.role == "user"]),
            streamed=self.stream,
            # As in vLLM, only a message that is marked as unfinished is continued.
            continue_final_message=bool(self.input) and history[-1].status in UNFINISHED,
            warnings=(
                *warnings,
                *unread(messages),
                *(f"items of type {t!r:.50} were left out" for t in sorted(left_out)[:16]),
            ),
        )
        request = with_search_tool(request, self.tools, may_search)
        return with_foreign_fields(request, self.model_extra)

    def flat_tools(self, history: Sequence[Item]) -> Iterator[tuple[str, WireTool]]:
        """Each with its namespace."""
        known = {tool.name for tool in self.tools}
        added = {t.name: t for item in history for t in item.tools if t.name not in known}
        for tool in (*self.tools, *added.values()):
            if tool.type == "namespace":
                for at, inner in enumerate(tool.tools):
                    introduction = tool.description if at == 0 else ""
                    about = f"{introduction}\n{inner.description}".strip()
                    yield tool.name, inner.model_copy(update={"description": about})
            else:
                yield "", tool

    def _tools(self, history: Sequence[Item]) -> tuple[tuple[Tool, ...], tuple[str, ...]]:
        return to_tools(
            [
                tool.model_copy(update={"name": flat_name(namespace, tool.name)})
                for namespace, tool in self.flat_tools(history)
            ]
        )
