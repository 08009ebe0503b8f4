"""The `messages` of a chat request, in every form that clients send them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from simonlm.errors import BadRequest
from simonlm.request import Json, Message, Role, ToolCall
from simonlm.wire import Wire, parse_json

ARGUMENT_DEPTH = 200
TEXTS = ("text", "input_text", "output_text", "refusal")
UNREAD = "(an image or a file, which this model can't read)"
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    return [{"text": part} if isinstance(part, str) else part for part in parts if part is not None]


def _as_arguments(given: Any) -> Any:
    """Arguments that a model once got wrong are still part of the story."""
    try:
        value = parse_json(given or "{}", ARGUMENT_DEPTH) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given
    return value if isinstance(value, dict) else {"invalid_arguments": given}


Arguments = Annotated[Json, BeforeValidator(_as_arguments, json_schema_input_type=str | Json)]


class Part(Wire):
    """Text, or one of the blocks of Anthropic's API that some agents send here too."""

    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal", "thinking"))
    id: str = Field("", validation_alias=AliasChoices("tool_use_id", "id"))
    name: str = Field("", validation_alias=AliasChoices("name", "tool_name"))
    input: Arguments = Field({})
    content: "Parts" = Field([])
    is_error: bool = False
    tool: Json = Field({})


Parts = Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


class Function(Wire):
    name: str = ""
    arguments: Arguments = Field({})


class WireCall(Wire, coerce_numbers_to_str=True):
    id: str = ""
    function: Function


class WireMessage(Wire, coerce_numbers_to_str=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field([], validation_alias=AliasChoices("content", "refusal"))
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[WireCall] = Field([])
    function_call: Function | None = None
    tool_call_id: str = ""
    clear_at: str = ""
    """Anthropic's: a system message that lasts only until the next user message."""


def to_messages(messages: list[WireMessage]) -> tuple[Message, ...]:
    return tuple(
        m for i, wire in enumerate(messages) for m in _read(wire, f"messages[{i}].content")
    )


def text_of(parts: list[Part], where: str) -> str:
    return _lines(_text(part, f"{where}[{index}]") for index, part in enumerate(parts))


def result_of(parts: list[Part], where: str) -> str:
    """A tool's image is no 400: it stays in an agent's history, and no one there can remove it."""
    return text_of([Part(text=UNREAD) if p.type not in TEXTS else p for p in parts], where)


def unread(messages: Iterable[Message]) -> tuple[str, ...]:
    found = any(message.role == "tool" and UNREAD in message.content for message in messages)
    return ("what isn't text in a tool's result was left out",) if found else ()


def _read(wire: WireMessage, where: str) -> Iterator[Message]:
    calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in wire.tool_calls]
    if old := wire.function_call:
        calls.append(ToolCall("", old.name, old.arguments))
    texts, thoughts = [], [wire.reasoning]
    for index, part in enumerate(wire.content):
        if part.type == "tool_use":
            calls.append(ToolCall(part.id, part.name, part.input))
        elif part.type == "tool_result":
            result = result_of(part.content, f"{where}[{index}].content")
            yield Message("tool", "Error: " * part.is_error + result, call_id=part.id)
        elif part.type in ("thinking", "redacted_thinking"):
            thoughts.append(part.text or "")
        elif wire.role == "tool":
            texts.append(result_of([part], where))
        else:
            texts.append(_text(part, f"{where}[{index}]"))
    if calls and wire.role != "assistant":
        name = where.removesuffix(".content")
        raise BadRequest(f"`{name}` has tool calls, so its role must be `assistant`", name)
    if texts or calls or not any(part.type == "tool_result" for part in wire.content):
        role = ROLES[wire.role]
        yield Message(role, _lines(texts), _lines(thoughts), tuple(calls), wire.tool_call_id)


def _text(part: Part, where: str) -> str:
    if part.type not in TEXTS:
        raise BadRequest(
            f"`{where}` is of type {part.type!r:.50}, and models here read only "
            "text, not images, audio or files; leave it out",
            where,
        )
    if part.text is None:
        raise BadRequest(f"`{where}` has no `text`; add it", where)
    return part.text


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
