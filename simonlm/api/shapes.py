"""What each route returns, for the OpenAPI description. A test holds real replies against it."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from simonlm.events import FinishReason, Source, Timings
from simonlm.service.model_status import ModelState

Json = dict[str, Any]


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


class Warnings(TypedDict):
    warnings: NotRequired[list[str]]


class Remarks(Warnings):
    id: str
    model: str
    timings: Timings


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


class Ending(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: FinishReason | Literal["function_call"]


class ChatChoice(Ending):
    message: ChatMessage


class ChatCompletion(Remarks):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class TextChoice(Ending):
    text: str


class Completion(Remarks):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Warnings):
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


class Response(Remarks):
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


class InputTokens(Warnings):
    object: Literal["response.input_tokens"]
    input_tokens: int


class InputItems(TypedDict):
    object: Literal["list"]
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool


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


class Message(Remarks):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[Block]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
    stop_sequence: str | None
    usage: dict[str, int]
    sources: NotRequired[list[Source]]


class TokenCount(Warnings):
    input_tokens: int


class Tokens(Warnings):
    model: str
    tokens: list[int]
    count: int


class Detokenized(Warnings):
    model: str
    content: str
    prompt: str


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: int | None
    max_input_tokens: int | None
    max_output_tokens: int | None
    state: ModelState
    progress: dict[Literal["done", "total"], int] | None
    problem: str | None
    aliases: list[str]
    route: list[str]
    requests: int
    on_gpu: float | None
    embeddings: bool
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_tokens: int | None


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    first_id: str
    last_id: str


class TaskResult(Warnings):
    generated_text: list[str]


class SearchResults(TypedDict):
    query: str
    results: list[Source]


class Health(TypedDict):
    status: Literal["ok", "loading"]
    model: NotRequired[str]


class Presence(TypedDict):
    status: Literal["online"]
    role: str
