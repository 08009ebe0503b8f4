"""The bodies of Ollama's routes, and their conversion to a `ChatRequest` or an `Embed`."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from simonlm.api.content import media_warnings, ollama_images
from simonlm.api.field_table import EMBEDDING
from simonlm.api.fields import KeepAlive, TopLogprobs
from simonlm.api.generation import STRICT_NAMES, GenerationBody, thinking_enabled
from simonlm.api.messages import WireCall, WireMessage, to_messages
from simonlm.api.tools import WireTool, to_tools
from simonlm.api.vectors import INPUT_NAMES, EmbeddingFields, Inputs
from simonlm.attachments import joined
from simonlm.errors import BadRequest
from simonlm.queries import Embed
from simonlm.request import ChatRequest, Effort, Json, Message, Raw, Typed
from simonlm.wire import Many, Wire

MAX_MATCHED_CALLS = 128
"""Matching by name takes quadratic time. The results of later calls are paired in order."""


class ModelBody(Wire):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))

    @model_validator(mode="before")
    @classmethod
    def _without_empty_names(cls, given: Any) -> Any:
        """Ollama's own client sends both keys, and leaves one empty."""
        if isinstance(given, dict):
            return {k: v for k, v in given.items() if v != "" or k not in ("model", "name")}
        return given


class PullBody(ModelBody):
    model: str = Field(validation_alias=AliasChoices("model", "name"))
    stream: bool = True


def _without_num_ctx(options: Json) -> Json:
    """Nearly every client sends `num_ctx`. The model keeps its own, and any cut is reported."""
    return {key: value for key, value in options.items() if key != "num_ctx"}


class RunBody(ModelBody, GenerationBody):
    stream: bool = True
    keep_alive: KeepAlive = None
    truncate: bool = True
    options: Annotated[Json, AfterValidator(_without_num_ctx)] = Field({})
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    strict_names = STRICT_NAMES | {"format"}

    def _completed(self, request: ChatRequest) -> ChatRequest:
        own = replace(
            request,
            logprobs=self.top_logprobs if self.logprobs else None,
            think=thinking_enabled(self.think),
            effort=self.think if isinstance(self.think, str) else None,
            truncate=self.truncate,
            keep_alive=self.keep_alive,
        )
        return self.with_shared_fields(own)


class OllamaMessage(WireMessage):
    tool_name: str = ""
    images_are_optional = False

    @model_validator(mode="before")
    @classmethod
    def _accept_any_role(cls, given: Any) -> Any:
        """Continue sends a reply's reasoning back as its own message, in the role `thinking`."""
        if not (isinstance(given, dict) and isinstance(role := given.get("role"), str)):
            return given
        if role == "thinking":
            return {"role": "assistant", "thinking": given.get("content")}
        return given | {"role": role[:20].lower()}


class OllamaChatBody(RunBody):
    messages: Many[OllamaMessage] = Field([])
    tools: Many[WireTool] = Field([])

    def to_request(self) -> ChatRequest | None:
        """None if there is nothing to answer, which asks for a load or an unload."""
        if not self.messages:
            return None
        _identify_calls(self.messages)
        tools, hosted, warnings = to_tools(self.tools)
        messages = _with_reasoning_joined(to_messages(self.messages))
        warnings += media_warnings(messages)
        request = ChatRequest(messages, tools=tools, hosted_tools=hosted, warnings=warnings)
        return self._completed(request)


class GenerateBody(RunBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Any = None

    def to_request(self) -> ChatRequest | None:
        """None if there is nothing to answer, which asks for a load or an unload."""
        images = ollama_images(self.images, "images")
        if not (self.prompt or self.suffix or images):
            return None
        if self.template not in ("", "{{ .Prompt }}"):
            problem = "a Go `template` can't be run here; render it yourself, and set `raw`"
            raise BadRequest(problem, "template")
        if self.raw or self.suffix or self.template:
            if images:
                problem = (
                    "`images` need the chat template; leave out `raw`, `suffix` and `template`"
                )
                raise BadRequest(problem, "images")
            warnings: tuple[str, ...] = ()
            if self.system:
                warnings += ("a plain completion has no `system` prompt",)
            if self.web_search:
                warnings += ("a plain completion has no question, so `web_search` was ignored",)
                self.web_search = None
            return self._completed(ChatRequest(Raw(self.prompt, self.suffix), warnings=warnings))
        system = (Message("system", self.system),) if self.system else ()
        return self._completed(
            ChatRequest((*system, Message("user", joined([images, [Typed(self.prompt)]]))))
        )


class EmbedBody(ModelBody, EmbeddingFields):
    options: Json = Field({})

    def to_query_or_load(self) -> Embed | None:
        """None if there is nothing to embed, which asks for a load or an unload."""
        if not self.input:
            self.warnings(EMBEDDING)  # It refuses an input that we can't embed, such as `images`.
            return None
        # Unlike OpenAI, Ollama embeds an empty text in a list. A space makes no token either.
        self.input = [given or " " for given in self.input]
        return self.to_query(truncates_by_default=True)


class OneEmbeddingBody(EmbedBody):
    input: Inputs = Field([], validation_alias=AliasChoices("prompt", *INPUT_NAMES))

    def to_query_or_load(self) -> Embed | None:
        if len(self.input) > 1:
            raise BadRequest("`prompt` is one text; send several to /api/embed", "prompt")
        return super().to_query_or_load()


def _identify_calls(messages: list[OllamaMessage]) -> None:
    """Give each call an id, and each result that of the next call to its `tool_name`, if any."""
    unanswered: list[WireCall] = []
    for index, message in enumerate(messages):
        for number, call in enumerate(message.tool_calls):
            call.id = call.id or f"call_{index}_{number}"
        if message.role != "tool":
            unanswered = message.tool_calls[:MAX_MATCHED_CALLS]
            continue
        for at, call in enumerate(unanswered):
            matches_name = message.tool_name in ("", call.function.name)
            if call.id == message.tool_call_id or (matches_name and not message.tool_call_id):
                message.tool_call_id = unanswered.pop(at).id
                break


def _with_reasoning_joined(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A message of reasoning alone becomes the reasoning of the assistant's message after it."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        only_reasoning = last and last.reasoning and not (last.content or last.calls)
        if only_reasoning and message.role == "assistant" and not message.reasoning:
            message = replace(message, reasoning=joined.pop().reasoning)
        joined.append(message)
    return tuple(joined)
