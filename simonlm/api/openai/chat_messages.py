"""The `messages` of a chat request, in every form that clients send them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from simonlm.api.body import Wire
from simonlm.errors import BadRequest
from simonlm.request import Message, Role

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


class Part(Wire):
    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))


class WireMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = Field(
        [], validation_alias=AliasChoices("content", "refusal")
    )
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))


def to_messages(messages: list[WireMessage]) -> tuple[Message, ...]:
    return tuple(
        Message(ROLES[m.role], _text(m.content, f"messages[{i}].content"), m.reasoning)
        for i, m in enumerate(messages)
    )


def _text(parts: list[Part], where: str) -> str:
    for index, part in enumerate(parts):
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise BadRequest(
                f"`{where}[{index}]` is of type {part.type!r:.50}, and models here read only "
                "text, not images, audio or files; leave it out",
                f"{where}[{index}]",
            )
        if part.text is None:
            raise BadRequest(f"`{where}[{index}]` has no `text`; add it", f"{where}[{index}]")
    return "\n".join(part.text for part in parts if part.text)
