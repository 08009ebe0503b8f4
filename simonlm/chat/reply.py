"""From the engine's tokens to events."""

import codecs
from collections.abc import Iterable

from simonlm.chat.phases import ANSWER, THOUGHT, THOUGHT_OVER
from simonlm.engine.job import End, Job, Tally, Token
from simonlm.engine.phases import Piece
from simonlm.events import Done, Event, Finished, Logprob, Reasoning, Text, Usage


class Reply:
    """All the choices of one job."""

    def __init__(self, job: Job, warnings: Iterable[str]) -> None:
        self.job = job
        self.warnings = list(warnings)
        self._choices = [Choice(index) for index in range(job.choices)]
        self._tallies: dict[int, Tally] = {}
        self._written = self._thought = 0

    @property
    def done(self) -> bool:
        return len(self._tallies) == len(self._choices)

    def read(self, output: Token | End) -> list[Event]:
        choice = self._choices[output.choice]
        if isinstance(output, Token):
            self._written += 1
            self._thought += output.phase == THOUGHT
            return choice.read(output)
        self._tallies[output.choice] = output.tally
        events = choice.end(output)
        if self.done:
            cached = min(tally.cached for tally in self._tallies.values())
            usage = Usage(len(self.job.prompt), cached, self._written, self._thought)
            events.append(Done(usage, tuple(self.warnings)))
        return events


class Choice:
    def __init__(self, index: int) -> None:
        self._index = index
        self._thought = _Passage(trimmed=True)
        self._answer = _Passage(trimmed=False)
        self._logprobs: list[Logprob] = []

    def read(self, token: Token) -> list[Event]:
        if token.phase == THOUGHT:
            self._logprobs.clear()  # They were the opening tag's.
        elif token.logprob and (token.phase != THOUGHT_OVER or token.logprob.token.strip()):
            self._logprobs.append(token.logprob)
        return self._events(token.pieces)

    def end(self, end: End) -> list[Event]:
        events = self._events(end.pieces)
        return [*events, Finished(self._index, end.reason)]

    def _events(self, pieces: Iterable[Piece]) -> list[Event]:
        events: list[Event] = []
        for phase, data in pieces:
            if phase == THOUGHT and (text := self._thought.add(data)):
                events.append(Reasoning(self._index, text))
            elif phase == ANSWER and (text := self._answer.add(data)):
                events.append(Text(self._index, text, tuple(self._logprobs)))
                self._logprobs.clear()
        return events


class _Passage:
    """Bytes to text. A character is given out whole or, if the reply ends inside it, not at all."""

    def __init__(self, trimmed: bool) -> None:
        self._trimmed = trimmed
        self._begun = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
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
