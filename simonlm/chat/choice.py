"""From one choice's tokens to its events."""

import secrets
from collections.abc import Iterable, Iterator

from simonlm.chat.passage import Passage
from simonlm.chat.phases import ANSWER, CALL, START, THOUGHT
from simonlm.chat.tools.format import Format, Schemas
from simonlm.chat.tools.reading import Reading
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


class Choice:
    def __init__(self, index: int, written_as: Format, tools: Schemas) -> None:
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

    def read(self, token: Token) -> list[Event]:
        if token.phase in (THOUGHT, CALL):
            self._logprobs.clear()  # They were the opening tag's.
        elif token.logprob and (token.phase in (START, ANSWER) or token.logprob.token.strip()):
            self._logprobs.append(token.logprob)
        return list(self._events(token.pieces))

    def end(self, end: End) -> list[Event]:
        events = list(self._events(end.pieces))
        self.reason = "tool_calls" if self.calls and end.reason == "stop" else end.reason
        self.ended_empty = self.reason == "stop" and not (self.text.strip() or end.marker)
        return [*events, Finished(self._index, self.reason, end.marker.decode())]

    def _events(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        for phase, data in pieces:
            if phase == THOUGHT and (text := self._thought.add(data)):
                yield Reasoning(self._index, text)
            elif phase == ANSWER and (text := self._answer.add(data)):
                self.text += text
                yield Text(self._index, text, tuple(self._logprobs))
                self._logprobs.clear()
            elif phase == CALL:
                if not self.calls or self.calls[-1].complete:
                    self.calls.append(Call(self._index, len(self.calls), self._format, self._tools))
                yield from self.calls[-1].add(data)
