"""Validates a finished reply, from a local model or an upstream, against the request's schemas."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from simonlm.chat.sandbox import Sandbox, SandboxLimitExceeded
from simonlm.chat.schemas.validation import violation
from simonlm.events import FinishReason
from simonlm.request import ChatRequest, Json


class FinishedToolCall(Protocol):
    name: str
    arguments: str
    complete: bool


class FinishedChoice(Protocol):
    text: str
    reason: FinishReason | None

    @property
    def calls(self) -> Sequence[FinishedToolCall]: ...


def schema_violations(
    request: ChatRequest, choices: Sequence[FinishedChoice], sandbox: Sandbox
) -> Iterator[str]:
    """Yield warnings. Even under a grammar, a stop string or rounding can violate a schema."""

    def check(text: str, schema: Json) -> str | None:
        try:
            return sandbox(violation, text, schema)
        except SandboxLimitExceeded as error:
            return f"could not be checked against its schema, which {error}"

    schemas = {tool.name: tool.parameters.body for tool in request.tools}
    one_of = request.constraint if request.constraint and request.constraint.choices else None
    for index, choice in enumerate(choices):
        whose = f" of choice {index}" if len(choices) > 1 else ""
        schema = request.schema if choice.reason == "stop" else None
        if schema and (problem := check(choice.text, schema.body)):
            yield f"the answer{whose} {problem}"
        if one_of and choice.reason == "stop" and choice.text not in one_of.choices:
            yield f"the answer{whose} is none of `{one_of.param}`"
        for call in choice.calls:
            if not call.name and not call.complete:
                yield f"a call{whose} was cut off before its name; raise `max_tokens`"
            elif call.name not in schemas:
                yield f"the call to {call.name:.100}{whose} names no tool of the request"
            elif call.complete and (problem := check(call.arguments, schemas[call.name])):
                yield f"the call to {call.name}{whose} {problem}"
