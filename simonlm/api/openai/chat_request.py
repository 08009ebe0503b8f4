"""The body of `POST /v1/chat/completions`, and its conversion to a `ChatRequest`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from simonlm.api.content import Blocks, media_warnings
from simonlm.api.fields import VERBOSITY, Choices, MaxTokens, TopLogprobs, Verbosity
from simonlm.api.generation import STRICT_NAMES, GenerationBody, thinking_enabled
from simonlm.api.hosted_tools.search import with_search_options
from simonlm.api.messages import WireMessage, to_messages
from simonlm.api.tools import AnyToolChoice, WireChoice, WireTool, to_tools
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Effort, Message
from simonlm.wire import Many, Wire


def _as_thinking(value: object) -> object:
    return {"enabled": value} if isinstance(value, bool) else value


class StreamOptions(Wire):
    include_usage: bool = False


class Prediction(Wire):
    content: Blocks = Field([])


class Thinking(Wire):
    """OpenRouter's `reasoning` object, or Anthropic's `thinking`."""

    type: str = ""
    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("budget_tokens", "max_tokens")
    )

    @property
    def switch(self) -> bool | None:
        return {"enabled": True, "disabled": False}.get(self.type, self.enabled)


class ChatBody(GenerationBody):
    messages: Many[WireMessage] = Field(min_length=1)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    thinking: Annotated[
        Thinking, BeforeValidator(_as_thinking, json_schema_input_type=bool | Thinking)
    ] = Field(Thinking(), validation_alias=AliasChoices("thinking", "reasoning"))
    tools: Many[WireTool] = Field([])
    tool_choice: AnyToolChoice = WireChoice(type="auto")
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] | None = None
    prediction: Prediction = Prediction()
    web_search_options: dict[str, Any] | None = None
    return_progress: Any = Field(False, description="True adds progress chunks to a stream.")
    verbosity: Verbosity = "medium"
    functions: Many[WireTool] = Field([], description="OpenAI's older form of `tools`.")
    function_call: AnyToolChoice | None = None
    strict_names = STRICT_NAMES | {"think"}

    @property
    def wants_function_call(self) -> bool:
        """A client that sends `functions` reads one call from the reply's `function_call`."""
        return bool(self.functions and not self.tools)

    @property
    def custom_tools(self) -> frozenset[str]:
        return frozenset(tool.name for tool in self.tools if tool.type == "custom")

    def to_request(self) -> ChatRequest:
        self._check_supported()
        tools, hosted, warnings = to_tools([*self.tools, *self.functions])
        choice = self.tool_choice.to_choice(self.parallel_tool_calls)
        if self.wants_function_call:
            choice = (self.function_call or self.tool_choice).to_choice(parallel=False)
        elif self.function_call and "tool_choice" not in self.model_fields_set:
            choice = self.function_call.to_choice(self.parallel_tool_calls)
        shared = self.shared
        budget = self.thinking.budget if shared.thinking_budget < 0 else shared.thinking_budget
        effort = shared.reasoning_effort or self.thinking.effort
        messages = self._messages()
        request = ChatRequest(
            prompt=messages,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            think=thinking_enabled(self.thinking.switch, effort, budget),
            effort=effort,
            thinking_budget=budget,
            tools=tools,
            hosted_tools=hosted,
            tool_choice=choice,
            schema=shared.response_format.to_schema(),
            truncate=None if self.truncation is None else self.truncation == "auto",
            prediction="".join(part.text or "" for part in self.prediction.content),
            reports_progress=self.stream and self.return_progress is True,
            warnings=warnings + media_warnings(messages),
        )
        if self.web_search_options is not None and self.web_search is not False:
            request = with_search_options(request, self.web_search_options)
        return self.with_shared_fields(request)

    def _messages(self) -> tuple[Message, ...]:
        messages = to_messages(self.messages)
        if not (instruction := VERBOSITY[self.verbosity]):
            return messages
        # The `verbosity` instruction goes after the system prompt, which then stays cached.
        index = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        return (*messages[:index], Message("system", instruction), *messages[index:])

    def _check_supported(self) -> None:
        for name in ("max_tokens", "max_completion_tokens"):
            if getattr(self, name) == 0:
                raise BadRequest(f"`{name}` must be at least 1, or left out", name)
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("`top_logprobs` needs `logprobs: true`; add it", "top_logprobs")
