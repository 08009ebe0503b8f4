"""One choice of a reply, local or from an upstream: its events, its content and its validation."""

import codecs
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from simonlm.chat.sandbox import Sandbox, SandboxLimitExceeded
from simonlm.chat.schemas.validation import violation
from simonlm.events import CallArguments, CallStarted, FinishReason, Logprob, Reasoning, Text
from simonlm.request import ChatRequest, Json

Utf8Decoder = codecs.getincrementaldecoder("utf-8")
"""It gives whole characters only."""


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class Call:
    id: str = field(default_factory=new_call_id)
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    complete: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class Choice:
    """Keeps what a subclass parses from a model's output, and makes the events that report it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.calls: list[Call] = []
        self.reason: FinishReason | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        # The reasoning's budget can cut a character in half, so invalid bytes are dropped.
        self._reasoning_decoder = Utf8Decoder("ignore")
        self._has_reasoned = False
        self._held_space = ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def _add_reasoning(self, data: bytes) -> Iterator[Reasoning]:
        """Whitespace is stripped from both ends of the whole reasoning."""
        text = self._held_space + self._reasoning_decoder.decode(data)
        text = text if self._has_reasoned else text.lstrip()
        kept = text.rstrip()
        self._held_space = text[len(kept) :]
        if kept:
            self._has_reasoned = True
            yield Reasoning(self.index, kept)

    def _add_text(self, text: str) -> Text:
        self._pieces.append(text)
        logprobs, self._logprobs = tuple(self._logprobs), []
        return Text(self.index, text, logprobs)

    def _last_call_started(self) -> CallStarted:
        call = self.calls[-1]
        return CallStarted(self.index, len(self.calls) - 1, call.id, call.name)

    def _add_arguments(self, call_index: int, text: str) -> CallArguments:
        self.calls[call_index].pieces.append(text)
        return CallArguments(self.index, call_index, text)


def schema_violations(
    request: ChatRequest, choices: Sequence[Choice], sandbox: Sandbox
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
