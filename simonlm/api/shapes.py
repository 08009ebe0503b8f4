"""What each route returns, for the OpenAPI description. A test holds real replies against it."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from simonlm.events import FinishReason, Source, Timings
from simonlm.service.cards import State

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


class Remarks(TypedDict):
    id: str
    model: str
    timings: Timings
    warnings: NotRequired[list[str]]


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


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[FunctionCall]]
    annotations: NotRequired[list[Json]]


class Ending(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: FinishReason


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


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class OutputItem(TypedDict, total=False):
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    id: str
    status: Literal["completed", "incomplete"]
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


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class Block(TypedDict, total=False):
    type: Literal["thinking", "text", "tool_use"]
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
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]
    sources: NotRequired[list[Source]]


class TokenCount(TypedDict):
    input_tokens: int


class Tokens(TypedDict):
    model: str
    tokens: list[int]
    count: int


class Detokenized(TypedDict):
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
    state: State
    progress: dict[Literal["done", "total"], int] | None
    problem: str | None
    aliases: list[str]
    route: list[str]
    requests: int
    on_gpu: float | None
    embeddings: bool


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class TaskResult(TypedDict):
    generated_text: list[str]
    warnings: NotRequired[list[str]]


class SearchResults(TypedDict):
    query: str
    results: list[Source]


class Health(TypedDict):
    status: Literal["ok", "loading"]
    model: NotRequired[str]


class Presence(TypedDict):
    status: Literal["online"]
    role: str
