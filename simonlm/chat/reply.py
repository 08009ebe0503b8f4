"""From the engine's outputs for one job to events."""

import json
import time
from dataclasses import replace

from simonlm.chat.checking import violations
from simonlm.chat.choice import Choice
from simonlm.chat.guard import Guard
from simonlm.chat.phases import AFTERTHOUGHT, THOUGHT
from simonlm.engine.job import End, Job, Tally, Token
from simonlm.events import Done, Event, Timings, Truncation, Usage
from simonlm.request import ChatRequest, Message, ToolCall

NOTHING_ADDED = (
    "the final assistant message was continued, and the model added nothing to it; for a new "
    "turn, end with a user message or set `continue_final_message` to false"
)
BANNED_WORD = "the reply has a banned word, since its schema or grammar left no other way on"


class Reply:
    def __init__(
        self,
        job: Job,
        request: ChatRequest,
        choices: list[Choice],
        truncation: Truncation | None,
        guard: Guard,
        continues: bool,
    ) -> None:
        self._guard = guard
        self.job = job
        self.request = request
        self.truncation = truncation
        self.choices = choices
        self.continues = continues
        """Whether the reply continues the request's final message."""
        self._tallies: list[Tally] = []
        self._written = self._thought = 0

    @property
    def ended(self) -> bool:
        return len(self._tallies) == len(self.choices)

    @property
    def needs_checking(self) -> bool:
        return bool(self.request.schema) or any(choice.calls for choice in self.choices)

    def read(self, output: Token | End) -> list[Event]:
        choice = self.choices[output.choice]
        if isinstance(output, End):
            self._tallies.append(output.tally)
            # A format's own marker can end a reply too, and that is not the client's stop string.
            if output.marker and output.marker.decode() not in self.request.stop:
                output = replace(output, marker=b"")
            return choice.end(output)
        self._written += 1
        self._thought += output.phase in (THOUGHT, AFTERTHOUGHT)
        return choice.read(output)

    def done(self) -> Done:
        """The last event. It can take a while if the reply needs checking."""
        cached = min(tally.cached for tally in self._tallies)
        usage = Usage(len(self.job.prompt), cached, self._written, self._thought)
        warnings = (*self.request.warnings, *violations(self.request, self.choices, self._guard))
        if self.continues and all(choice.ended_empty for choice in self.choices):
            warnings += (NOTHING_ADDED,)
        if any(tally.wrote_banned_word for tally in self._tallies):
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

        tallies = self._tallies
        return Timings(
            cached_tokens=cached,
            evaluated_tokens=sum(tally.evaluated for tally in tallies),
            guessed_tokens=sum(tally.guessed for tally in tallies),
            accepted_tokens=sum(tally.accepted for tally in tallies),
            forced_tokens=sum(tally.forced for tally in tallies),
            queue_ms=milliseconds(min(tally.admitted_at for tally in tallies)),
            first_token_ms=milliseconds(min(tally.first_token_at for tally in tallies)),
            total_ms=milliseconds(time.monotonic()),
        )
