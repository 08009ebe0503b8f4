"""Turns the engine's tokens into events: reasoning, text, tool calls, and the final usage.

The engine has already labelled each token's bytes with a phase (see phase_builder.py). A request
has one `OutputParser`, with a `ChoiceParser` for each choice and a `ParsedToolCall` for each tool
call.
"""

import codecs
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from simonlm.chat import phase_builder as phases
from simonlm.chat.output_validation import schema_violations
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.tools.call_parser import CallParser
from simonlm.chat.tools.format import Schemas, ToolCallFormat
from simonlm.chat.tools.untagged import UntaggedCall, UntaggedCalls
from simonlm.engine.job import FinishOutput, GenerationStats, Job, PromptOutput, TokenOutput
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

ECHO_EVENT_TOKENS = 64
"""An echoed prompt is sent in parts, since one large event would block the server's loop."""
EMPTY_CONTINUATION_WARNING = (
    "the final assistant message was continued, and the model added nothing to it; for a new "
    "turn, end with a user message or set `continue_final_message` to false"
)
BANNED_WORD_WARNING = (
    "the reply has a banned word, since its schema or grammar left no other way on"
)


class Utf8Decoder:
    """Decodes whole characters only. `trimmed` strips whitespace from both ends of the stream."""

    def __init__(self, trimmed: bool) -> None:
        self._trimmed = trimmed
        self._begun = False
        # Only reasoning is trimmed. Its budget can cut a character in half, so drop invalid bytes.
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore" if trimmed else "replace")
        self._trailing_space = ""

    def add(self, data: bytes) -> str:
        text = self._trailing_space + self._decoder.decode(data)
        if not self._trimmed:
            return text
        text = text if self._begun else text.lstrip()
        kept = text.rstrip()
        self._trailing_space = text[len(kept) :]
        self._begun = self._begun or bool(kept)
        return kept


class ParsedToolCall:
    """A tool call that is parsed incrementally, as the model generates it."""

    def __init__(self, choice: int, index: int, syntax: ToolCallFormat, tools: Schemas) -> None:
        self.id = f"call_{secrets.token_hex(12)}"
        self.name = self.arguments = ""
        self.complete = False
        self._choice, self._index = choice, index
        self._decoder = Utf8Decoder(trimmed=False)
        self._parser = CallParser()
        self._parse_steps = syntax.parse(self._parser, tools)

    def add(self, data: bytes) -> Iterator[Event]:
        self.complete = not data  # An empty piece means that the grammar is complete.
        self._parser.buffer += self._decoder.add(data)
        next(self._parse_steps, None)
        if self._parser.name and not self.name:
            self.name = self._parser.name
            yield CallStarted(self._choice, self._index, self.id, self.name)
        if text := self._parser.take_arguments():
            self.arguments += text
            yield CallArguments(self._choice, self._index, text)


@dataclass(frozen=True)
class UntaggedCallPolicy:
    """What may follow a tool call that the model wrote as plain JSON, without the format's tags.

    The engine sees such a call as text and doesn't stop after it, so the parser drops the excess.
    """

    more_calls: bool
    more_text: bool


class ChoiceParser:
    """Sorts one choice's pieces into reasoning, answer text and tool calls."""

    def __init__(
        self, index: int, syntax: ToolCallFormat, tools: Schemas, policy: UntaggedCallPolicy | None
    ) -> None:
        self.text = ""
        self.calls: list[ParsedToolCall] = []
        self.reason: FinishReason | None = None
        self.ended_empty = False
        """Whether the model itself ended the choice, with no text and no call."""
        self._index, self._syntax, self._tools = index, syntax, tools
        self._reasoning_decoder = Utf8Decoder(trimmed=True)
        self._answer_decoder = Utf8Decoder(trimmed=False)
        self._logprobs: list[Logprob] = []
        self._echoed = False
        self._untagged_policy = policy
        self._untagged_parser = UntaggedCalls(tools) if policy else None
        self._allows_calls = self._allows_text = True

    def echo(self, prompt: PromptOutput) -> list[Event]:
        self._echoed = True
        events: list[Event] = []
        decoder, text = Utf8Decoder(trimmed=False), prompt.text
        logprobs = prompt.logprobs
        for start in range(0, len(logprobs) - ECHO_EVENT_TOKENS, ECHO_EVENT_TOKENS):
            part = logprobs[start : start + ECHO_EVENT_TOKENS]
            spelled = decoder.add(b"".join(logprob.token for logprob in part))
            # The text lacks the space that SentencePiece puts before the first token.
            size = len(spelled) if text.startswith(spelled) else len(spelled) - 1
            events.append(Text(self._index, text[:size], part))
            text = text[size:]
        return [*events, Text(self._index, text, logprobs[len(events) * ECHO_EVENT_TOKENS :])]

    def add(self, token: TokenOutput) -> list[Event]:
        is_answer = token.phase in (phases.START, phases.ANSWER)
        if not is_answer and token.phase not in (phases.AFTER_REASONING, phases.AFTER_CALL):
            self._logprobs.clear()  # These were for a tag such as `<think>`, not for answer text.
        elif token.logprob and (is_answer or token.logprob.token.strip()):
            self._logprobs.append(token.logprob)
        return list(self._events(token.pieces))

    def finish(self, end: FinishOutput) -> list[Event]:
        events = [*self._events(end.pieces), *self._answer_events("", final=True)]
        if self._echoed and (left := (*self._logprobs, *filter(None, [end.logprob]))):
            events.append(Text(self._index, "", left))
        # One of the request's `stop_token_ids` can end the reply inside a call.
        stopped = end.reason == "stop" and all(call.complete for call in self.calls)
        calls_complete = stopped or not self._allows_calls
        self.reason = "tool_calls" if self.calls and calls_complete else end.reason
        self.ended_empty = self.reason == "stop" and not (self.text.strip() or end.marker)
        return [*events, Finished(self._index, self.reason, end.marker.decode())]

    def _events(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        for phase, data in pieces:
            if phase == phases.REASONING and (text := self._reasoning_decoder.add(data)):
                yield Reasoning(self._index, text)
            elif phase == phases.ANSWER and (text := self._answer_decoder.add(data)):
                yield from self._answer_events(text)
            elif phase in (phases.CALL, phases.REASONING_CALL):
                yield from self._answer_events("", final=True)
                if not self._allows_calls:
                    continue
                if not self.calls or self.calls[-1].complete:
                    self.calls.append(self._new_call())
                yield from self.calls[-1].add(data)

    def _answer_events(self, text: str, final: bool = False) -> Iterator[Event]:
        for part in self._untagged_parser.add(text, final) if self._untagged_parser else [text]:
            if isinstance(part, UntaggedCall):
                yield from self._untagged_call(part)
            elif part and self._allows_text:
                self.text += part
                yield Text(self._index, part, tuple(self._logprobs))
                self._logprobs.clear()
            elif part:
                self._allows_calls = False

    def _untagged_call(self, found: UntaggedCall) -> Iterator[Event]:
        policy = self._untagged_policy
        assert policy
        self._logprobs.clear()
        if not self._allows_calls:
            return
        call = self._new_call()
        call.name, call.arguments, call.complete = found.name, found.arguments, True
        self.calls.append(call)
        self._allows_calls = policy.more_calls
        self._allows_text = policy.more_calls and policy.more_text
        yield CallStarted(self._index, len(self.calls) - 1, call.id, call.name)
        yield CallArguments(self._index, len(self.calls) - 1, call.arguments)

    def _new_call(self) -> ParsedToolCall:
        return ParsedToolCall(self._index, len(self.calls), self._syntax, self._tools)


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
        self.job, self.request, self.choices = job, request, choices
        self.truncation = truncation
        self._sandbox = sandbox
        self.continues = continues
        """Whether the reply continues the request's final message."""
        self._stats: list[GenerationStats] = []
        self._completion_tokens = self._reasoning_tokens = 0

    @property
    def ended(self) -> bool:
        return len(self._stats) == len(self.choices)

    @property
    def needs_validation(self) -> bool:
        return bool(self.request.schema) or any(choice.calls for choice in self.choices)

    def parse(self, output: PromptOutput | TokenOutput | FinishOutput) -> list[Event]:
        choice = self.choices[output.choice]
        if isinstance(output, PromptOutput):
            return choice.echo(output)
        if isinstance(output, FinishOutput):
            self._stats.append(output.stats)
            # Report only the client's stop strings, not a marker of the model's own format.
            if output.marker and output.marker.decode() not in self.request.stop:
                output = replace(output, marker=b"")
            return choice.finish(output)
        self._completion_tokens += 1
        if output.phase in (phases.REASONING, phases.REOPENED_REASONING):
            self._reasoning_tokens += 1
        return choice.add(output)

    def done(self) -> Done:
        """Build the last event. This is slow when the reply must be validated against a schema."""
        cached = min(stats.cached for stats in self._stats)
        usage = Usage(len(self.job.prompt), cached, self._completion_tokens, self._reasoning_tokens)
        violations = schema_violations(self.request, self.choices, self._sandbox)
        warnings = (*self.request.warnings, *violations)
        if self.continues and all(choice.ended_empty for choice in self.choices):
            warnings += (EMPTY_CONTINUATION_WARNING,)
        if any(stats.wrote_banned_word for stats in self._stats):
            warnings += (BANNED_WORD_WARNING,)
        return Done(usage, self._timings(cached), warnings)

    def as_message(self) -> Message:
        """The first choice as most clients will send it back, which is without its reasoning."""
        choice = self.choices[0]
        complete = (call for call in choice.calls if call.complete)
        calls = tuple(ToolCall(c.id, c.name, json.loads(c.arguments)) for c in complete)
        return Message("assistant", choice.text, calls=calls)

    def _timings(self, cached: int) -> Timings:
        def elapsed_ms(moment: float) -> float:
            return round(1000 * (moment - self.request.received_at), 1)

        return Timings(
            cached_tokens=cached,
            evaluated_tokens=sum(stats.evaluated for stats in self._stats),
            guessed_tokens=sum(stats.drafted for stats in self._stats),
            accepted_tokens=sum(stats.accepted for stats in self._stats),
            forced_tokens=sum(stats.forced for stats in self._stats),
            queue_ms=elapsed_ms(min(stats.admitted_at for stats in self._stats)),
            first_token_ms=elapsed_ms(min(stats.first_token_at for stats in self._stats)),
            total_ms=elapsed_ms(time.monotonic()),
            encoded_tokens=sum(stats.encoded for stats in self._stats),
        )
