"""An upstream's chunks, as the events that a local model would give."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import AliasChoices, AliasPath, Field

from simonlm.chat.checking import violations
from simonlm.chat.guard import Guard
from simonlm.chat.passage import Passage
from simonlm.engine.phases import Phase, Piece, Scanner
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    FinishReason,
    Logprob,
    Reasoning,
    Text,
    Timings,
    Usage,
)
from simonlm.request import ChatRequest
from simonlm.wire import Wire

TAGS = {b"<think>": "thought", b"</think>": "over"}
PHASES = {
    "start": Phase(TAGS, otherwise="answer"),
    "thought": Phase(TAGS),
    "over": Phase(TAGS, otherwise="answer", skips_space=True),
    "answer": Phase(),
}


class WireLogprob(Wire):
    token: str = ""
    logprob: float = -9999.0
    data: list[int] | None = Field(None, alias="bytes")
    top_logprobs: list["WireLogprob"] = Field([])

    def to_logprob(self) -> Logprob:
        token = bytes(self.data) if self.data else self.token.encode()
        return Logprob(token, self.logprob, tuple(o.to_logprob() for o in self.top_logprobs))


class Function(Wire):
    name: str = ""
    arguments: str = ""


class WireCall(Wire):
    index: int | None = None
    id: str = ""
    function: Function = Function()


class Delta(Wire):
    content: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[WireCall] = Field([])


class WireChoice(Wire):
    index: int = Field(0, ge=0)
    delta: Delta = Delta()
    text: str = ""
    """A plain completion's."""
    logprobs: list[WireLogprob] | None = Field(
        None, validation_alias=AliasPath("logprobs", "content")
    )
    finish_reason: str = ""


class WireUsage(Wire):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached: int | None = Field(
        None, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens")
    )
    reasoning: int | None = Field(
        None, validation_alias=AliasPath("completion_tokens_details", "reasoning_tokens")
    )


class WireTimings(Wire):
    """Another SimonLM's."""

    guessed_tokens: int = 0
    accepted_tokens: int = 0
    forced_tokens: int = 0


class Chunk(Wire):
    choices: list[WireChoice] = Field([])
    usage: WireUsage | None = None
    timings: WireTimings | None = None
    warnings: list[object] = Field([])
    error: object = None


@dataclass
class Call:
    name: str
    arguments: str = ""
    complete: bool = False


@dataclass
class Choice:
    index: int
    text: str = ""
    reason: FinishReason | None = None
    calls: list[Call] = field(default_factory=list)
    _numbers: dict[object, int] = field(default_factory=dict)
    _logprobs: list[Logprob] = field(default_factory=list)
    _scanner: Scanner = field(default_factory=lambda: Scanner(PHASES, "start"))
    _thought: Passage = field(default_factory=lambda: Passage(trimmed=True))

    def read(self, wire: WireChoice) -> Iterator[Event]:
        self._logprobs += [entry.to_logprob() for entry in wire.logprobs or ()]
        yield from self._events([Piece("thought", wire.delta.reasoning.encode())])
        yield from self._events(self._scanner.feed(wire.delta.content.encode()))
        yield from self._events([Piece("answer", wire.text.encode())] if wire.text else [])
        for call in wire.delta.tool_calls:
            yield from self._call(call)
        if wire.finish_reason:
            yield from self._events(self._scanner.flush())
            cut = wire.finish_reason == "length"
            self.reason = "length" if cut else "tool_calls" if self.calls else "stop"
            for made in self.calls[: -1 if cut else None]:
                made.complete = True
            yield Finished(self.index, self.reason)

    def _events(self, pieces: list[Piece]) -> Iterator[Event]:
        for phase, data in pieces:
            if phase == "answer":
                self.text += (text := data.decode())
                yield Text(self.index, text, tuple(self._logprobs))
            elif text := self._thought.add(data):
                yield Reasoning(self.index, text)
            if data:
                self._logprobs.clear()

    def _call(self, wire: WireCall) -> Iterator[Event]:
        """Some servers give no index, and some the same one to every call."""
        if wire.function.name and (wire.id or wire.index) not in self._numbers:
            self._numbers |= dict.fromkeys([wire.index, wire.id or wire.index], len(self.calls))
            call_id = wire.id or f"call_{secrets.token_hex(12)}"
            yield CallStarted(self.index, len(self.calls), call_id, wire.function.name)
            self.calls.append(Call(wire.function.name))
        if text := wire.function.arguments:
            number = self._numbers[wire.index]
            self.calls[number].arguments += text
            yield CallArguments(self.index, number, text)


class Reading:
    """Raises ValueError or LookupError on what no OpenAI-compatible server would send."""

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._choices = [Choice(index) for index in range(request.n)]
        self._usage, self._timings = WireUsage(), WireTimings()
        self._warnings = list(request.warnings)
        self._accepted_ms = self._first_ms = self._milliseconds()
        self._silent = True

    @property
    def finished(self) -> bool:
        return all(choice.reason for choice in self._choices)

    def read(self, chunk: Chunk) -> Iterator[Event]:
        self._usage, self._timings = chunk.usage or self._usage, chunk.timings or self._timings
        self._warnings += [warning for warning in chunk.warnings if isinstance(warning, str)]
        for wire in chunk.choices:
            choice = self._choices[wire.index]
            for event in () if choice.reason else choice.read(wire):
                if self._silent:
                    self._silent, self._first_ms = False, self._milliseconds()
                yield event

    def done(self, guard: Guard) -> Done:
        """It can take a while, since the reply is checked against its schemas."""
        given, cached = self._usage, self._usage.cached or 0
        usage = Usage(given.prompt_tokens, cached, given.completion_tokens, given.reasoning or 0)
        timings = Timings(
            cached_tokens=cached,
            evaluated_tokens=given.prompt_tokens - cached,
            **self._timings.model_dump(),
            queue_ms=self._accepted_ms,
            first_token_ms=self._first_ms,
            total_ms=self._milliseconds(),
        )
        warnings = [*self._warnings, *violations(self._request, self._choices, guard)]
        if self._request.tool_choice.mode == "required" and not all(c.calls for c in self._choices):
            warnings.append("`tool_choice` asks for a call, but the upstream made none")
        return Done(usage, timings, tuple(dict.fromkeys(warnings)))

    def _milliseconds(self) -> float:
        return round(1000 * (time.monotonic() - self._request.received_at), 1)
