"""The items of a Responses request, as messages."""

import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from simonlm.api.content import Arguments, Parts, Result, result_of, text_of
from simonlm.api.openai.chat_messages import ROLES
from simonlm.api.openai.chat_tools import WireTool
from simonlm.errors import BadRequest
from simonlm.request import Message, ToolCall
from simonlm.wire import Many, Wire

CALLS = ("function_call", "custom_tool_call")


class ResponsesTool(WireTool):
    tools: Many[WireTool] = Field([])
    """Those of a `namespace`."""
    name: str = Field("", max_length=1000)
    """A namespace's name is repeated in that of each of its tools."""


class Item(Wire):
    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field([])
    summary: Parts = Field([])
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = Field({})
    input: str = ""
    output: Result = Field([])
    tools: Many[ResponsesTool] = Field([])
    """Those that join the request's own from here on."""
    status: Any = None
    as_sent: SkipJsonSchema[Any] = Field(None, exclude=True)
    """The item's JSON, for the store."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_json(cls, given: Any) -> Any:
        return given | {"as_sent": given} if isinstance(given, dict) else given

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Items = Annotated[Many[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])]


class History(Wire):
    input: Items


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def to_messages(items: Sequence[Item]) -> tuple[list[Message], set[str]]:
    """And the types of the items that were left out, which only OpenAI's cloud could have made."""
    messages: list[Message] = []
    left_out = set()
    for index, item in enumerate(items):
        where = f"input[{index}]"
        if item.type in ("", "message"):
            if not item.role:
                raise BadRequest(f"`{where}` has no `role`; add it", where)
            text = text_of(item.content, f"{where}.content")
            messages.append(Message(ROLES[item.role], text, name=item.name))
        elif item.type == "reasoning":
            thoughts = "\n".join(part.text or "" for part in item.content or item.summary)
            messages.append(Message("assistant", "", thoughts))
        elif item.type in CALLS:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = ToolCall(item.call_id, flat_name(item.namespace, item.name), arguments)
            messages.append(Message("assistant", "", calls=(call,)))
        elif item.type.removesuffix("_output") in CALLS:
            result = result_of(item.output, f"{where}.output")
            messages.append(Message("tool", result, call_id=item.call_id))
        elif not item.tools and item.type != "web_search_call":
            left_out.add(item.type)
    return _as_turns(messages), left_out


def _as_turns(messages: list[Message]) -> list[Message]:
    """An assistant's thoughts, text and calls are an item each, and together one message."""
    turns: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        if role != "assistant":
            turns += group
            continue
        pieces = list(group)
        name = next((piece.name for piece in pieces if piece.content), "")
        content = "\n\n".join(
            piece.content if piece.name in ("", name) else f"{piece.name}: {piece.content}"
            for piece in pieces
            if piece.content
        )
        reasoning = "\n".join(piece.reasoning for piece in pieces if piece.reasoning)
        calls = tuple(call for piece in pieces for call in piece.calls)
        turns.append(Message("assistant", content, reasoning, calls, name=name))
    return turns
