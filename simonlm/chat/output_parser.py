"""Bytes to text, for one stretch of a reply."""

import codecs
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from simonlm.chat.output_validation import schema_violations
from simonlm.chat.phase_builder import (
    AFTERTHOUGHT,
    ANSWER,
    CALL,
    CALL_IN_THOUGHT,
    CALLED,
    START,
    THOUGHT,
    THOUGHT_OVER,
)
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.tools.call_parser import CallParser
from simonlm.chat.tools.format import Schemas, ToolCallFormat
from simonlm.chat.tools.untagged import UntaggedCall, UntaggedCalls
from simonlm.engine.job import FinishOutput, GenerationStats, Job, TokenOutput
from simonlm.engine.phases import Piece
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
    Truncation,
    Usage,
)
from simonlm.request import ChatRequest, Message, ToolCall


class Utf8Decoder:
    """A character is given out whole or, if the reply ends inside it, not at all."""

    def __init__(self, trimmed: bool) -> None:
        self._trimmed = trimmed
        self._begun = False
        # A thought can be closed in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore" if trimmed else "replace")
        self._space = ""

    def add(self, data: bytes) -> str:
        text = self._space + self._decoder.decode(data)
        if not self._trimmed:
            return text
        text = text if self._begun else text.lstrip()
        kept = text.rstrip()
        self._space = text[len(kept) :]
        self._begun |= bool(kept)
        return kept


class ParsedCall:
    """A tool call, while it is written."""

    def __init__(self, choice: int, index: int, written_as: ToolCallFormat, tools: Schemas) -> None:
        self.id = f"call_{secrets.token_hex(12)}"
        self.name = self.arguments = ""
        self.complete = False
        self._place = choice, index
        self._passage = Utf8Decoder(trimmed=False)
        self._reading = CallParser()
        self._reader = written_as.read(self._reading, tools)

    def add(self, data: bytes) -> Iterator[Event]:
        self.complete = not data
        self._reading.unread += self._passage.add(data)
        next(self._reader, None)
        if self._reading.name and not self.name:
            self.name = self._reading.name
            yield CallStarted(*self._place, self.id, self.name)
        if text := self._reading.take_arguments():
            self.arguments += text
            yield CallArguments(*self._place, text)


@dataclass(frozen=True)
class UntaggedCallPolicy:
    """What may follow a call that the model wrote as plain JSON.

    The engine doesn't see such a call, so what it would have prevented is dropped here.
    """

    more_calls: bool
    more_text: bool


class ChoiceParser:
    def __init__(
        self,
        index: int,
        written_as: ToolCallFormat,
        tools: Schemas,
        untagged: UntaggedCallPolicy | None = None,
    ) -> None:
        self.text = ""
        self.calls: list[ParsedCall] = []
        self.reason: FinishReason | None = None
        self.ended_empty = False
        """Whether the model itself ended the choice, with no text and no call."""
        self._index = index
        self._format, self._tools = written_as, tools
        self._thought = Utf8Decoder(trimmed=True)
        self._answer = Utf8Decoder(trimmed=False)
        self._logprobs: list[Logprob] = []
        self._untagged = untagged
        self._finder = UntaggedCalls(tools) if untagged else None
        self._takes_calls = self._takes_text = True

    def read(self, token: TokenOutput) -> list[Event]:
        if token.phase not in (START, THOUGHT_OVER, ANSWER, CALLED):
            self._logprobs.clear()  # They were the opening tag's.
        elif token.logprob and (token.phase in (START, ANSWER) or token.logprob.token.strip()):
            self._logprobs.append(token.logprob)
        return list(self._events(token.pieces))

    def end(self, end: FinishOutput) -> list[Event]:
        events = [*self._events(end.pieces), *self._answer_events("", final=True)]
        over = end.reason == "stop" or not self._takes_calls
        self.reason = "tool_calls" if self.calls and over else end.reason
        self.ended_empty = self.reason == "stop" and not (self.text.strip() or end.marker)
        return [*events, Finished(self._index, self.reason, end.marker.decode())]

    def _events(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        for phase, data in pieces:
            if phase == THOUGHT and (text := self._thought.add(data)):
                yield Reasoning(self._index, text)
            elif phase == ANSWER and (text := self._answer.add(data)):
                yield from self._answer_events(text)
            elif phase in (CALL, CALL_IN_THOUGHT):
                yield from self._answer_events("", final=True)
                if not self._takes_calls:
                    continue
                if not self.calls or self.calls[-1].complete:
                    self.calls.append(self._new_call())
                yield from self.calls[-1].add(data)

    def _answer_events(self, text: str, final: bool = False) -> Iterator[Event]:
        for part in self._finder.add(text, final) if self._finder else [text]:
            if isinstance(part, UntaggedCall):
                yield from self._untagged_call(part)
            elif part and self._takes_text:
                self.text += part
                yield Text(self._index, part, tuple(self._logprobs))
                self._logprobs.clear()
            elif part:
                self._takes_calls = False

    def _untagged_call(self, found: UntaggedCall) -> Iterator[Event]:
        assert self._untagged
        self._logprobs.clear()
        if not self._takes_calls:
            return
        call = self._new_call()
        call.name, call.arguments, call.complete = found.name, found.arguments, True
        self.calls.append(call)
        self._takes_calls = self._untagged.more_calls
        self._takes_text = self._untagged.more_calls and self._untagged.more_text
        yield CallStarted(self._index, len(self.calls) - 1, call.id, call.name)
        yield CallArguments(self._index, len(self.calls) - 1, call.arguments)

    def _new_call(self) -> ParsedCall:
        return ParsedCall(self._index, len(self.calls), self._format, self._tools)


NOTHING_ADDED = (
    "the final assistant message was continued, and the model added nothing to it; for a new "
    "turn, end with a user message or set `continue_final_message` to false"
)
BANNED_WORD = "the reply has a banned word, since its schema or grammar left no other way on"


class OutputParser:
    def __init__(
        self,
        job: Job,
        request: ChatRequest,
        choices: list[ChoiceParser],
        truncation: Truncation | None,
        sandbox: Sandbox,
        continues: bool,
    ) -> None:
        self._sandbox = sandbox
        self.job = job
        self.request = request
        self.truncation = truncation
        self.choices = choices
        self.continues = continues
        """Whether the reply continues the request's final message."""
        self._stats: list[GenerationStats] = []
        self._written = self._thought = 0

    @property
    def ended(self) -> bool:
        return len(self._stats) == len(self.choices)

    @property
    def needs_checking(self) -> bool:
        return bool(self.request.schema) or any(choice.calls for choice in self.choices)

    def read(self, output: TokenOutput | FinishOutput) -> list[Event]:
        choice = self.choices[output.choice]
        if isinstance(output, FinishOutput):
            self._stats.append(output.stats)
            # A format's own marker can end a reply too, and that is not the client's stop string.
            if output.marker and output.marker.decode() not in self.request.stop:
                output = replace(output, marker=b"")
            return choice.end(output)
        self._written += 1
        self._thought += output.phase in (THOUGHT, AFTERTHOUGHT)
        return choice.read(output)

    def done(self) -> Done:
        """The last event. It can take a while if the reply needs checking."""
        cached = min(stats.cached for stats in self._stats)
        usage = Usage(len(self.job.prompt), cached, self._written, self._thought)
        warnings = (
            *self.request.warnings,
            *schema_violations(self.request, self.choices, self._sandbox),
        )
        if self.continues and all(choice.ended_empty for choice in self.choices):
            warnings += (NOTHING_ADDED,)
        if any(stats.wrote_banned_word for stats in self._stats):
            warnings += (BANNED_WORD,)
        return Done(usage, self._timings(cached), warnings)

    def as_message(self) -> Message:
        """The first choice as most clients will send it back: without its thoughts."""
        choice = self.choices[0]
        made = (call for call in choice.calls if call.complete)
        calls = tuple(ToolCall(c.id, c.name, json.loads(c.arguments)) for c in made)
        return Message("assistant", choice.text, calls=calls)

    def _timings(self, cached: int) -> Timings:
        def milliseconds(moment: float) -> float:
            return round(1000 * (moment - self.request.received_at), 1)

        all_stats = self._stats
        return Timings(
            cached_tokens=cached,
            evaluated_tokens=sum(stats.evaluated for stats in all_stats),
            guessed_tokens=sum(stats.drafted for stats in all_stats),
            accepted_tokens=sum(stats.accepted for stats in all_stats),
            forced_tokens=sum(stats.forced for stats in all_stats),
            queue_ms=milliseconds(min(stats.admitted_at for stats in all_stats)),
            first_token_ms=milliseconds(min(stats.first_token_at for stats in all_stats)),
            total_ms=milliseconds(time.monotonic()),
        )
