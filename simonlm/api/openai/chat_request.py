"""The body of `POST /v1/chat/completions`, and the ChatRequest that it means."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from simonlm.api.fields import OpenAISampling, Stops, refuse_unsupported
from simonlm.api.openai.chat_messages import Parts, WireMessage, to_messages, unread
from simonlm.api.openai.chat_tools import Choice, ResponseFormat, WireChoice, WireTool, to_tools
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Effort
from simonlm.wire import Wire

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "best_of": (1,),
    "echo": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "typical_p": (1,),
    "mirostat": (0,),
    "grammar": ("",),
    "json_schema": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "chat_template": (),
}

# Ours, vLLM's and llama-server's.
BUDGET_NAMES = (
    "thinking_budget",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
)


def _as_thinking(value: object) -> object:
    return {"enabled": value} if isinstance(value, bool) else value


class StreamOptions(Wire):
    include_usage: bool = False


class Prediction(Wire):
    content: Parts = Field([])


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


class ChatBody(OpenAISampling, extra="allow"):
    messages: list[WireMessage] = Field(min_length=1)
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    stop: Stops = Field([])
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Effort | None = None
    think: bool | None = None
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=AliasChoices(*BUDGET_NAMES))
    thinking: Annotated[
        Thinking, BeforeValidator(_as_thinking, json_schema_input_type=bool | Thinking)
    ] = Field(Thinking(), validation_alias=AliasChoices("thinking", "reasoning"))
    tools: list[WireTool] = Field([])
    tool_choice: Choice = WireChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    prediction: Prediction = Prediction()
    web_search_options: dict[str, Any] | None = None

    def to_request(self) -> ChatRequest:
        self._refuse_what_we_cant_honour()
        max_tokens = self.max_completion_tokens or self.max_tokens
        tools, warnings = to_tools(self.tools)
        budget = (
            self.thinking.budget if self.thinking_budget in (None, -1) else self.thinking_budget
        )
        effort = self.reasoning_effort or self.thinking.effort
        options = self.web_search_options
        searches = options is not None if self.web_search is None else self.web_search
        if searches and (unused := ", ".join(key for key, on in (options or {}).items() if on)):
            warnings += (f"the search takes no options, so {unused:.100} had no effect",)
        messages = to_messages(self.messages)
        return ChatRequest(
            messages=messages,
            model=self.model,
            sampling=self.sampling,
            max_tokens=None if max_tokens == -1 else max_tokens,  # llama.cpp's "no limit"
            n=self.n,
            stop=tuple(filter(None, self.stop)),
            logprobs=self.top_logprobs if self.logprobs else None,
            ignore_eos=self.ignore_eos,
            think=self._think(effort, budget),
            effort=effort,
            thinking_budget=budget,
            tools=tools,
            tool_choice=self.tool_choice.to_choice(self.parallel_tool_calls),
            schema=self.response_format.to_schema(),
            truncate=None if self.truncation is None else self.truncation == "auto",
            template_kwargs={k: v for k, v in self.chat_template_kwargs.items() if v is not None},
            prediction="".join(part.text or "" for part in self.prediction.content),
            cache_salt=self.cache_salt,
            web_search=searches,
            streamed=self.stream,
            warnings=warnings + unread(messages),
        )

    def _refuse_what_we_cant_honour(self) -> None:
        refuse_unsupported(self, UNSUPPORTED)
        if self.max_tokens == 0:
            raise BadRequest("`max_tokens` must be at least 1, or left out", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("`top_logprobs` needs `logprobs: true`; add it", "top_logprobs")

    def _think(self, effort: Effort | None, budget: int | None) -> bool | None:
        """Off if any of the switches says so."""
        switch = self.chat_template_kwargs.get("enable_thinking")
        if not isinstance(switch, bool | None):
            name = "chat_template_kwargs.enable_thinking"
            raise BadRequest(f"`{name}` must be true or false, without quotes", name)
        implied = effort and effort != "none", None if budget is None else budget > 0
        switches = self.think, switch, self.thinking.switch, *implied
        said = [value for value in switches if value is not None]
        return all(said) if said else None
