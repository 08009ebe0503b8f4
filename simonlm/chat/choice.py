"""From one choice's tokens to its events."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from simonlm.chat.passage import Passage
from simonlm.chat.phases import ANSWER, CALL, CALL_IN_THOUGHT, CALLED, START, THOUGHT, THOUGHT_OVER
from simonlm.chat.tools.format import Format, Schemas
from simonlm.chat.tools.reading import Reading
from simonlm.chat.tools.untagged import UntaggedCall, UntaggedCalls
from simonlm.engine.job import End, Token
from simonlm.engine.phases import Piece
from simonlm.events import (
    CallArguments,
    CallStarted,
    Event,
    Finished,
    FinishReason,
    Logprob,
    Reasoning,
    Text,
)


class Call:
    """A tool call, while it is written."""

    def __init__(self, choice: int, index: int, written_as: Format, tools: Schemas) -> None:
        self.id = f"call_{secrets.token_hex(12)}"
        self.name = self.arguments = ""
        self.complete = False
        self._place = choice, index
        self._passage = Passage(trimmed=False)
        self._reading = Reading()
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
class Untagged:
    """What may follow a call that the model wrote as plain JSON.

    The engine doesn't see such a call, so what it would have prevented is dropped here.
    """

    more_calls: bool
    more_text: bool


class Choice:
    def __init__(
        self, index: int, written_as: Format, tools: Schemas, untagged: Untagged | None = None
    ) -> None:
        self.text = ""
        self.calls: list[Call] = []
        self.reason: FinishReason | None = None
        self.ended_empty = False
        """Whether the model itself ended the choice, with no text and no call."""
        self._index = index
        self._format, self._tools = written_as, tools
        self._thought = Passage(trimmed=True)
        self._answer = Passage(trimmed=False)
        self._logprobs: list[Logprob] = []
        self._untagged = untagged
        self._finder = UntaggedCalls(tools) if untagged else None
        self._takes_calls = self._takes_text = True

    def read(self, token: Token) -> list[Event]:
        if token.phase not in (START, THOUGHT_OVER, ANSWER, CALLED):
            self._logprobs.clear()  # They were the opening tag's.
        elif token.logprob and (token.phase in (START, ANSWER) or token.logprob.token.strip()):
            self._logprobs.append(token.logprob)
        return list(self._events(token.pieces))

    def end(self, end: End) -> list[Event]:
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

    def _new_call(self) -> Call:
        return Call(self._index, len(self.calls), self._format, self._tools)
