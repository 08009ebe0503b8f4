"""An upstream's chunks, as the events that a local model would give."""

import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from simonlm.chat.output_parser import Utf8Decoder
from simonlm.chat.output_validation import schema_violations
from simonlm.chat.sandbox import Sandbox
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
from simonlm.service.upstream.ignored import ignored_fields
from simonlm.service.upstream.receiving import TooMuch
from simonlm.wire import Many, Wire

TAGS = {b"<think>": "thought", b"</think>": "over"}
PHASES = {
    "start": Phase(TAGS, otherwise="answer"),
    "thought": Phase(TAGS),
    "over": Phase(TAGS, otherwise="answer", skips_space=True),
    "answer": Phase(),
}
# The names that vLLM, llama-server, TGI, Mistral, DeepSeek and OpenRouter's providers use.
REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["tool_calls", "function_call", "tool_use"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length"], "length"),
    **dict.fromkeys(["content_filter", "safety", "recitation", "refusal"], "content_filter"),
}
FAILURES = ("abort", "aborted", "cancelled", "error", "insufficient_system_resource")

MAX_COUNT = 2**31 - 1
CHUNKS_PER_CHOICE, MAX_CHUNKS = 150_000, 500_000
"""A choice may have more chunks if `max_tokens` asks for them, up to the reply's bound."""
MAX_CHARACTERS = 8_000_000
MAX_LOGPROBS = 500_000
MAX_CALLS = 1024
MAX_WARNINGS, MAX_WARNING_CHARACTERS = 32, 1000
CHARACTERS_PER_TOKEN, SPARE_CHARACTERS = 128, 2**14
"""With these, an answer's length shows `max_tokens` to be ignored whatever the vocabulary."""
IMPOSSIBLE = -1


class Aborted(Exception):
    """The upstream gave a failure as its `finish_reason`, which is the message."""


def is_count(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 <= value <= MAX_COUNT and value % 1 == 0


def _count(value: Any) -> object:
    """A wrong number is no reason to lose a good answer."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        return int(value)
    return value if is_count(value) else 0 if value is None else IMPOSSIBLE


Count = Annotated[int, BeforeValidator(_count)]


class WireAlternative(Wire):
    token: str = Field("", max_length=1000)
    logprob: float = -9999.0
    data: Many[int] | None = Field(None, alias="bytes", max_length=4000)

    def to_logprob(self) -> Logprob:
        return Logprob(bytes(self.data) if self.data else self.token.encode(), self.logprob)


class WireLogprob(WireAlternative):
    top_logprobs: Many[WireAlternative] = Field([])

    def to_logprob(self) -> Logprob:
        alternatives = tuple(other.to_logprob() for other in self.top_logprobs)
        return replace(super().to_logprob(), alternatives=alternatives)


class Function(Wire):
    name: str = Field("", max_length=1000)
    arguments: str = ""


class WireCall(Wire):
    index: int | None = None
    id: str = Field("", max_length=2**16)
    """A gateway may pack a model's signed thoughts into it."""
    function: Function = Function()


class Delta(Wire):
    content: str = ""
    refusal: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[WireCall] = Field([], max_length=MAX_CALLS)


class WireChoice(Wire):
    index: int = Field(0, ge=0)
    delta: Delta = Delta()
    text: str = ""
    """A plain completion's."""
    logprobs: Many[WireLogprob] | None = Field(
        None, validation_alias=AliasPath("logprobs", "content")
    )
    finish_reason: str = ""
    stop: object = Field(None, validation_alias=AliasChoices("stop_reason", "matched_stop"))
    """The stop string or token that ended it, as vLLM and SGLang tell."""


class WireUsage(Wire):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    cached: Count = Field(0, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens"))
    reasoning: Count = Field(
        0, validation_alias=AliasPath("completion_tokens_details", "reasoning_tokens")
    )


class WireTimings(Wire):
    """Another SimonLM's."""

    guessed_tokens: Count = 0
    accepted_tokens: Count = 0
    forced_tokens: Count = 0


class Chunk(Wire):
    choices: Many[WireChoice] = Field([], max_length=1024)
    usage: WireUsage | None = None
    timings: WireTimings | None = None
    warnings: list[object] = Field([])
    error: object = None


@dataclass
class Call:
    name: str
    arguments: str = ""
    """It is set when the choice finishes. Until then the text is in `pieces`."""
    complete: bool = False
    pieces: list[str] = field(default_factory=list)


@dataclass
class Choice:
    index: int
    text: str = ""
    """It is set when the choice finishes."""
    reason: FinishReason | None = None
    calls: list[Call] = field(default_factory=list)
    begun: bool = False
    answer_characters: int = 0
    _pieces: list[str] = field(default_factory=list)
    _numbers: dict[object, int] = field(default_factory=dict)
    _logprobs: list[Logprob] = field(default_factory=list)
    _scanner: Scanner = field(default_factory=lambda: Scanner(PHASES, "start"))
    _thought: Utf8Decoder = field(default_factory=lambda: Utf8Decoder(trimmed=True))

    def read(self, wire: WireChoice) -> Iterator[Event]:
        self._logprobs += [entry.to_logprob() for entry in wire.logprobs or ()]
        yield from self._events([Piece("thought", wire.delta.reasoning.encode())])
        yield from self._events(
            self._scanner.feed((wire.delta.content + wire.delta.refusal).encode())
        )
        yield from self._events([Piece("answer", wire.text.encode())] if wire.text else [])
        for call in wire.delta.tool_calls:
            yield from self._call(call)

    def finish(self, reason: FinishReason, stop: str) -> Iterator[Event]:
        yield from self._events(self._scanner.flush())
        cut = reason != "stop"
        self.text = "".join(self._pieces)
        self.reason = "tool_calls" if self.calls and not cut else reason
        for made in self.calls:
            made.arguments = "".join(made.pieces)
            made.complete = not (cut and made is self.calls[-1])
        yield Finished(self.index, self.reason, stop)

    def _events(self, pieces: list[Piece]) -> Iterator[Event]:
        for phase, data in pieces:
            if phase == "answer":
                self._pieces.append(text := data.decode())
                self.answer_characters += len(text)
                yield Text(self.index, text, tuple(self._logprobs))
            elif text := self._thought.add(data):
                yield Reasoning(self.index, text)
            if data:
                self._logprobs.clear()

    def _call(self, wire: WireCall) -> Iterator[Event]:
        """Some servers give no index, and some the same one to every call."""
        if wire.function.name and (wire.id or wire.index) not in self._numbers:
            if len(self.calls) == MAX_CALLS:
                raise TooMuch(f"it made over {MAX_CALLS:,} calls")
            self._numbers |= dict.fromkeys([wire.index, wire.id or wire.index], len(self.calls))
            call_id = wire.id or f"call_{secrets.token_hex(12)}"
            yield CallStarted(self.index, len(self.calls), call_id, wire.function.name)
            self.calls.append(Call(wire.function.name))
        if text := wire.function.arguments:
            number = self._numbers[wire.index]
            self.calls[number].pieces.append(text)
            self.answer_characters += len(text)
            yield CallArguments(self.index, number, text)


class Reading:
    """One reply, which takes several responses from an upstream that ignores `n`.

    It raises ValueError or LookupError on what no OpenAI-compatible server would send.
    """

    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._choices = [Choice(index) for index in range(request.n)]
        self._asked = self._choices
        """The choices that the current response is for."""
        self._usages, self._timings = [WireUsage()], WireTimings()
        self.warnings = list(request.warnings)
        self._passed_on: set[str] = set()
        self._chunks = self._characters = self._logprobs = 0
        each = max(CHUNKS_PER_CHOICE, 2 * (request.max_tokens or 0))
        self._max_chunks = min(each * request.n, MAX_CHUNKS)
        self._accepted_ms = self._first_ms = self._milliseconds()
        self._silent = True

    @property
    def finished(self) -> bool:
        """Whether the current response has given all that was asked of it."""
        return all(choice.reason for choice in self._asked)

    @property
    def halfway(self) -> bool:
        """Whether the current response has finished no choice, or has left one unfinished."""
        begun = [choice for choice in self._asked if choice.begun]
        return not (begun and all(choice.reason for choice in begun))

    def next_missing(self) -> int | None:
        """Expect a response for one choice that the upstream left out, and return its index."""
        self._asked = [choice for choice in self._choices if not choice.reason][:1]
        self._usages.append(WireUsage())
        return self._asked[0].index if self._asked else None

    def read(self, chunk: Chunk) -> Iterator[Event]:
        self._count(chunk)
        self._usages[-1] = chunk.usage or self._usages[-1]
        self._timings = chunk.timings or self._timings
        for warning in chunk.warnings[:MAX_WARNINGS]:
            if isinstance(warning, str) and len(self._passed_on) < MAX_WARNINGS:
                self._warn(warning[:MAX_WARNING_CHARACTERS])
        for wire in chunk.choices:
            choice = self._asked[wire.index]
            for event in () if choice.reason else self._read_choice(choice, wire):
                choice.begun = True
                if self._silent:
                    self._silent, self._first_ms = False, self._milliseconds()
                yield event

    def done(self, sandbox: Sandbox) -> Done:
        """It can take a while, since the reply is checked against its schemas."""
        usage = self._usage()
        timings = Timings(
            cached_tokens=usage.cached_tokens,
            evaluated_tokens=usage.prompt_tokens - usage.cached_tokens,
            **{name: max(count, 0) for name, count in self._timings},
            queue_ms=self._accepted_ms,
            first_token_ms=self._first_ms,
            total_ms=self._milliseconds(),
        )
        warnings = [*self.warnings, *schema_violations(self._request, self._choices, sandbox)]
        if self._request.max_tokens != 0:
            warnings += ignored_fields(self._request, self._choices, usage, sandbox)
        has_text = any(choice.text for choice in self._choices)
        if self._request.logprobs is not None and has_text and not self._logprobs:
            warnings.append("the upstream sent no `logprobs`")
        return Done(usage, timings, tuple(dict.fromkeys(warnings)))

    def _read_choice(self, choice: Choice, wire: WireChoice) -> Iterator[Event]:
        max_tokens = self._request.max_tokens
        if max_tokens != 0:
            yield from choice.read(wire)
        if max_tokens and (
            choice.answer_characters > max_tokens * CHARACTERS_PER_TOKEN + SPARE_CHARACTERS
        ):
            raise TooMuch("it went on far past `max_tokens`")
        if wire.delta.refusal:
            self._warn("the upstream's model refused the request, and the answer is its refusal")
        if not (given := wire.finish_reason.lower()):
            return
        if given in FAILURES:
            raise Aborted(given)
        if given not in REASONS:
            name = given if re.fullmatch(r"[\w -]{1,40}", given) else "unreadable"
            self._warn(f"the reply may be incomplete: the upstream's `finish_reason` is `{name}`")
        stop = wire.stop if isinstance(wire.stop, str) and wire.stop in self._request.stop else ""
        yield from choice.finish("length" if max_tokens == 0 else REASONS.get(given, "stop"), stop)

    def _count(self, chunk: Chunk) -> None:
        """Count what the reply makes us keep, and raise past a bound."""
        self._chunks += max(1, sum(1 + len(wire.delta.tool_calls) for wire in chunk.choices))
        for wire in chunk.choices:
            delta = wire.delta
            texts = [wire.text, delta.content, delta.refusal, delta.reasoning]
            for call in delta.tool_calls:
                texts += [call.id, call.function.name, call.function.arguments]
            for entry in wire.logprobs or ():
                self._logprobs += 1 + len(entry.top_logprobs)
                for token in (entry, *entry.top_logprobs):
                    self._characters += len(token.data or token.token)
            self._characters += sum(map(len, texts))
        for count, most, what in (
            (self._chunks, self._max_chunks, "chunks"),
            (self._characters, MAX_CHARACTERS, "characters"),
            (self._logprobs, MAX_LOGPROBS, "log probabilities"),
        ):
            if count > most:
                raise TooMuch(f"it sent over {most:,} {what}")

    def _usage(self) -> Usage:
        """The prompt counts once, however many responses the reply took."""
        if any(count == IMPOSSIBLE for usage in self._usages for _, count in usage):
            self._warn("the upstream's `usage` has an impossible count, which is given as 0")
        prompt = max(self._usages[0].prompt_tokens, 0)
        cached = min(max(self._usages[0].cached, 0), prompt)
        if self._request.max_tokens == 0:
            return Usage(prompt, cached, 0, 0)
        completion = sum(max(usage.completion_tokens, 0) for usage in self._usages)
        reasoning = sum(max(usage.reasoning, 0) for usage in self._usages)
        return Usage(prompt, cached, completion, reasoning)

    def _warn(self, warning: str) -> None:
        if warning not in self._passed_on:
            self._passed_on.add(warning)
            self.warnings.append(warning)

    def _milliseconds(self) -> float:
        return round(1000 * (time.monotonic() - self._request.received_at), 1)
