"""The OpenAPI description: the schema of each reply, and how a route declares its schemas.

The schemas only document. A test checks real replies against them. Class names are published as
component names, which generated clients use, so don't rename them.
"""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from typing_extensions import TypedDict

from simonlm.catalogue.progress import Part
from simonlm.events import FinishReason, Source, Timings
from simonlm.request import Json
from simonlm.service.model_status import ModelState

REF = "#/components/schemas/{model}"
"""The template of a `$ref` to a component."""
_request_bodies: set[type[BaseModel]] = set()


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


class OllamaError(TypedDict):
    error: str


@dataclass(frozen=True, kw_only=True)
class ReplyTimings(Timings):
    """Ours, and the same figures under llama-server's names."""

    cache_n: int
    draft_n: int
    draft_n_accepted: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class WithWarnings(TypedDict):
    warnings: NotRequired[list[str]]


class GeneratedReply(WithWarnings):
    id: str
    model: str
    timings: ReplyTimings
    branch: NotRequired[str]


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: NotRequired[int]
    prompt_tokens_details: NotRequired[dict[Literal["cached_tokens"], int]]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class FunctionCall(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class CustomCall(TypedDict):
    id: str
    type: Literal["custom"]
    custom: dict[Literal["name", "input"], str]


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[FunctionCall | CustomCall]]
    function_call: NotRequired[dict[Literal["name", "arguments"], str]]
    annotations: NotRequired[list[Json]]


class ChoiceFields(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: FinishReason | Literal["function_call"]


class ChatChoice(ChoiceFields):
    message: ChatMessage


class ChatCompletion(GeneratedReply):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class TextChoice(ChoiceFields):
    text: str


class Completion(GeneratedReply):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(WithWarnings):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class OutputItem(TypedDict, total=False):
    type: Literal["reasoning", "message", "function_call", "custom_tool_call", "web_search_call"]
    id: str
    status: Literal["completed", "incomplete", "failed"]
    action: Json
    role: Literal["assistant"]
    content: list[Json]
    summary: list[Json]
    call_id: str
    name: str
    namespace: str
    arguments: str
    input: str


class Response(GeneratedReply):
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: dict[str, int | dict[str, int]]
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    store: bool
    metadata: Json
    text: Json
    tools: list[Json]
    tool_choice: str
    parallel_tool_calls: bool


class InputTokens(WithWarnings):
    object: Literal["response.input_tokens"]
    input_tokens: int


class InputItems(TypedDict):
    object: Literal["list"]
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Erased(TypedDict):
    files: int


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class Block(TypedDict, total=False):
    type: Literal["thinking", "text", "tool_use", "server_tool_use", "web_search_tool_result"]
    tool_use_id: str
    content: list[Json] | Json
    thinking: str
    signature: str
    text: str
    id: str
    name: str
    input: Json


class Message(GeneratedReply):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[Block]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
    stop_sequence: str | None
    usage: dict[str, int]
    sources: NotRequired[list[Source]]


class TokenCount(WithWarnings):
    input_tokens: int


class Tokens(WithWarnings):
    model: str
    tokens: list[int]
    count: int


class Detokenized(WithWarnings):
    model: str
    content: str
    prompt: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[Literal["text"], str]]


class Ranking(WithWarnings):
    object: Literal["list"]
    model: str
    results: list[RankedDocument]
    usage: dict[str, int]


class DownloadProgress(TypedDict):
    done: int
    total: int
    part: Part


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: int | None
    max_input_tokens: int | None
    max_output_tokens: int | None
    state: ModelState
    needs: dict[Part, int | None]
    progress: DownloadProgress | None
    problem: str | None
    aliases: list[str]
    route: list[str]
    answering: str | None
    requests: int
    on_gpu: float | None
    embeddings: bool
    reranks: bool
    vision: bool
    branches: list[str]
    meta: dict[str, int]
    memory_bytes: int | None
    seconds_to_unload: float | None
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_tokens: int | None


class ModelChange(TypedDict):
    success: Literal[True]
    model: str
    state: ModelState
    requests: int


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    first_id: str
    last_id: str


class TaskResult(WithWarnings):
    generated_text: list[str]


class SearchResults(TypedDict):
    query: str
    results: list[Source]


class Health(TypedDict):
    status: Literal["ok", "loading"]
    model: NotRequired[str]


class Presence(TypedDict):  # The reply of `GET /` to a client that is not a browser.
    status: Literal["online"]
    role: str


def describe(
    reply: Any, body: type[BaseModel] | None = None, stream_type: str = "", error: Any = Error
) -> dict[str, Any]:
    """Arguments for a route's decorator. A route that can stream gives its `stream_type`."""
    failure = {"model": error, "description": "The cause and the next step"}
    responses: dict[int | str, Any] = {200: {"model": reply}, "4XX": failure, "5XX": failure}
    if not body:
        return {"responses": responses}
    if stream_type:
        # A stream gets no schema: some OpenAPI tools would apply it to the whole body, and others
        # to each event.
        responses[200]["content"] = {stream_type: {}}
        responses[200]["description"] = "The reply; with `stream`, the dialect's stream of events"
    _request_bodies.add(body)
    content = {"application/json": {"schema": {"$ref": REF.format(model=body.__name__)}}}
    extra = {"requestBody": {"required": True, "content": content}}
    return {"responses": responses, "openapi_extra": extra}


def add_request_bodies(app: FastAPI) -> None:
    """Add request schemas to /openapi.json. FastAPI misses them, since our routes parse bodies."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        description = generate()
        if "security" not in description:
            bodies = sorted(_request_bodies, key=lambda body: body.__name__)
            _, found = models_json_schema([(b, "validation") for b in bodies], ref_template=REF)
            description["components"]["schemas"] |= found["$defs"]
            key = {"type": "http", "scheme": "bearer", "description": "If SIMONLM_API_KEY is set"}
            description["components"]["securitySchemes"] = {"key": key}
            description["security"] = [{}, {"key": []}]
        return description

    app.openapi = openapi  # type: ignore[method-assign]
