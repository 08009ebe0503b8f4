"""From the engine's outputs for one job to events."""

from collections.abc import Iterator

from simonlm.chat.choice import Choice
from simonlm.chat.phases import AFTERTHOUGHT, THOUGHT
from simonlm.chat.schemas.validation import violation
from simonlm.chat.tools.format import Format, Schemas
from simonlm.engine.job import End, Job, Tally, Token
from simonlm.events import Done, Event, Truncation, Usage
from simonlm.request import ChatRequest


class Reply:
    def __init__(
        self,
        job: Job,
        request: ChatRequest,
        written_as: Format,
        tools: Schemas,
        truncation: Truncation | None,
    ) -> None:
        self.job = job
        self.request = request
        self.truncation = truncation
        self.choices = [Choice(index, written_as, tools) for index in range(job.choices)]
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
            return choice.end(output)
        self._written += 1
        self._thought += output.phase in (THOUGHT, AFTERTHOUGHT)
        return choice.read(output)

    def done(self) -> Done:
        """The last event. It can take a while if the reply needs checking."""
        cached = min(tally.cached for tally in self._tallies)
        usage = Usage(len(self.job.prompt), cached, self._written, self._thought)
        return Done(usage, (*self.request.warnings, *self._violations()))

    def _violations(self) -> Iterator[str]:
        """Checked even where the grammar claims it all: a stop string or rounding can break it."""
        schemas = {tool.name: tool.parameters.body for tool in self.request.tools}
        for index, choice in enumerate(self.choices):
            whose = f" of choice {index}" if len(self.choices) > 1 else ""
            schema = self.request.schema if choice.reason == "stop" else None
            if schema and (how := violation(choice.text, schema.body)):
                yield f"the answer{whose} {how}"
            for call in choice.calls:
                if call.complete and (how := violation(call.arguments, schemas[call.name])):
                    yield f"the call to {call.name}{whose} {how}"
