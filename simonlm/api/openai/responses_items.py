"""The items of a Responses request, as messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from simonlm.api.openai.chat_messages import ROLES, Arguments, Parts, result_of, text_of
from simonlm.api.openai.chat_tools import WireTool
from simonlm.errors import BadRequest
from simonlm.request import Message, ToolCall
from simonlm.wire import Wire

CALLS = ("function_call", "custom_tool_call")


class ResponsesTool(WireTool):
    tools: list[WireTool] = Field([])
    """Those of a `namespace`."""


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
    output: Parts = Field([])
    tools: list[ResponsesTool] = Field([])
    """Those that join the request's own from here on."""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Items = Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])]


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def to_messages(items: Sequence[Item]) -> tuple[list[Message], set[str]]:
    """And the types of the items that were left out, which only OpenAI's cloud could have made."""
    messages: list[Message] = []
    left_out = set()
    for index, item in enumerate(items):
        where = f"input[{index}]"
        if item.type in ("", "message"):
            if not item.role:
                raise BadRequest(f"`{where}` has no `role`; add it", where)
            _add(messages, Message(ROLES[item.role], text_of(item.content, f"{where}.content")))
        elif item.type == "reasoning":
            thoughts = "\n".join(part.text or "" for part in item.content or item.summary)
            _add(messages, Message("assistant", "", thoughts))
        elif item.type in CALLS:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = ToolCall(item.call_id, flat_name(item.namespace, item.name), arguments)
            _add(messages, Message("assistant", "", calls=(call,)))
        elif item.type.removesuffix("_output") in CALLS:
            result = result_of(item.output, f"{where}.output")
            messages.append(Message("tool", result, call_id=item.call_id))
        elif not item.tools:
            left_out.add(item.type)
    return messages, left_out


def _add(messages: list[Message], new: Message) -> None:
    """A turn's thoughts, text and calls are an item each."""
    last = messages[-1] if messages else None
    if not (last and last.role == new.role == "assistant"):
        messages.append(new)
        return
    messages[-1] = replace(
        last,
        content="\n\n".join(filter(None, [last.content, new.content])),
        reasoning="\n".join(filter(None, [last.reasoning, new.reasoning])),
        calls=last.calls + new.calls,
    )
