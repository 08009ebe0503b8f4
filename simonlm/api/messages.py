"""A request's `messages`. One class parses OpenAI's and Anthropic's forms, as clients mix them."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from simonlm.api.content import (
    Arguments,
    Part,
    Parts,
    as_result,
    attachments_of,
    has_documents,
    ollama_images,
    part_text,
    result_text,
)
from simonlm.attachments import join_text
from simonlm.errors import BadRequest
from simonlm.request import Message, Role, ToolCall
from simonlm.wire import Many, Wire

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def _as_name(given: Any) -> str:
    """Clients put values of any type in `name`. Only a string or an integer names a speaker."""
    return str(given) if type(given) in (str, int) else ""


class Function(Wire):
    name: str = ""
    arguments: Arguments = Field({})


class WireCall(Wire, coerce_numbers_to_str=True):
    id: str = ""
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, given: Any) -> Any:
        """Treat a call of OpenAI's free-text `custom` tool as a function call with one `input`."""
        if isinstance(given, dict) and isinstance(custom := given.get("custom"), dict):
            arguments = {"input": custom.get("input", "")}
            return given | {"function": {"name": custom.get("name"), "arguments": arguments}}
        return given


class WireMessage(Wire, coerce_numbers_to_str=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field([], validation_alias=AliasChoices("content", "refusal"))
    name: Annotated[str, BeforeValidator(_as_name)] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    thinking: Any = Field(None, description="Ollama's name for `reasoning_content`.")
    images: Any = Field(None, description="Ollama's images, as a list of base64 texts.")
    tool_calls: Many[WireCall] = Field([])
    function_call: Function | None = None
    tool_call_id: str = ""
    clear_at: str = ""
    """Anthropic's mark for a system message that lasts only until the next user message."""
    images_are_optional: ClassVar[bool] = True
    """Outside Ollama's API, `images` is a stray field, for which no request is refused."""

    @model_validator(mode="before")
    @classmethod
    def _parse_tool_result(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("role") in ("tool", "function"):
            return given | {"content": as_result(given.get("content"))}
        return given


def to_messages(messages: Sequence[WireMessage]) -> tuple[Message, ...]:
    converted = (_convert_message(m, f"messages[{i}].content") for i, m in enumerate(messages))
    return tuple(chain.from_iterable(converted))


def user_turns(messages: Sequence[WireMessage]) -> list[list[Part]]:
    """The content of each user message that holds more than tools' results."""
    turns = (message.content for message in messages if message.role == "user")
    return [parts for parts in turns if any(part.type != "tool_result" for part in parts)]


def _convert_message(wire: WireMessage, where: str) -> Iterator[Message]:
    """Each `tool_result` block becomes a message of its own, before the rest of the content."""
    calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in wire.tool_calls]
    if legacy_call := wire.function_call:
        calls.append(ToolCall("", legacy_call.name, legacy_call.arguments))
    role, reasoning, name = ROLES[wire.role], [wire.reasoning], where.removesuffix(".content")
    images = ollama_images(wire.images, f"{name}.images", wire.images_are_optional)
    attachments = images + attachments_of(wire.content, where, in_result=role == "tool")
    texts = []
    if isinstance(wire.thinking, str) and not wire.reasoning:
        reasoning.append(wire.thinking)
    for index, part in enumerate(wire.content):
        if part.type == "tool_use":
            calls.append(ToolCall(part.id, part.name, part.input))
        elif part.type == "tool_result":
            yield _tool_result(part, f"{where}[{index}].content")
        elif part.type in ("thinking", "redacted_thinking"):
            reasoning.append(part.text or "")
        elif role == "tool":
            texts.append(result_text([part], where))
        else:
            texts.append(part_text(part, f"{where}[{index}]"))
    if calls and role != "assistant":
        raise BadRequest(f"`{name}` has tool calls, so its role must be `assistant`", name)
    if texts or calls or images or not any(part.type == "tool_result" for part in wire.content):
        speaker = "" if role == "tool" else wire.name  # A result's `name` is that of its tool.
        text, reasoning_text = join_text(texts), join_text(reasoning)
        yield Message(
            role,
            text,
            reasoning_text,
            tuple(calls),
            wire.tool_call_id,
            name=speaker,
            attachments=attachments,
            has_documents=has_documents(wire.content),
        )


def _tool_result(part: Part, where: str) -> Message:
    text = result_text(part.content, where)
    return Message(
        "tool",
        f"Error: {text}" if part.is_error else text,
        call_id=part.id,
        attachments=attachments_of(part.content, where, in_result=True),
    )
