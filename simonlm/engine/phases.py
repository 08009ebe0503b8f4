"""The state machine that a reply walks through, driven by the bytes that the model writes."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from simonlm.engine.grammar import Grammar

END = "end"
"""Where an exit leads if it ends the reply, as a stop string does."""
MAX_HIDDEN_TOKENS = 64
"""The most hidden tokens that one stop string can span."""


@dataclass(frozen=True)
class Phase:
    exits: Mapping[bytes, str] = field(default_factory=dict)
    """Markers, and the phase that each leads to."""
    otherwise: str | None = None
    """Makes this a fork: text that is neither whitespace nor a marker belongs to that phase."""
    skips_space: bool = False
    """Whether a fork drops the whitespace before that text."""
    banned: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    """It starts afresh each time the phase is entered."""
    inherits: bool = False
    """Whether the grammar of the fork that led here goes on."""
    then: str = END
    """Where a complete grammar leads."""
    budget: int | None = None
    """Most tokens in one visit, or in all visits of a phase that has `closing`.

    Past it, or if they repeat themselves, the phase is closed.
    """
    closing: tuple[int, ...] = ()
    """The tokens that close it, also when the model would end here. With none, the reply ends."""

    @property
    def stops(self) -> list[bytes]:
        """The markers that end the reply."""
        return [marker for marker, target in self.exits.items() if target == END]


class Piece(NamedTuple):
    phase: str
    data: bytes
    """Empty only to say that the phase's grammar is complete."""


class Scanner:
    """Sorts bytes into phases, however they are cut. It holds back what may become a marker."""

    def __init__(self, phases: Mapping[str, Phase], start: str) -> None:
        self.phases = phases
        self.phase = start
        self.marker = b""
        """The last that it passed."""
        self.settled = 0
        """How many of the bytes fed so far are no longer held back."""
        self.left_out: set[int] = set()
        """The offsets of the settled bytes that are in no piece."""
        self._held = b""
        self._hidden: list[tuple[int, bytes]] = []
        """The offset and text of each hidden token that may yet be part of a stop string."""

    def feed(self, data: bytes) -> list[Piece]:
        self._held += data
        return self._scan(final=False)

    def feed_hidden(self, text: bytes) -> list[Piece]:
        """Feed a token that is left out of the output. Only a stop that contains it matches it."""
        if not text or not any(text in stop for stop in self.text_phase.stops):
            return []
        self._hidden = [*self._hidden, (self.settled + len(self._held), text)][-MAX_HIDDEN_TOKENS:]
        return self._scan(final=False)

    @property
    def text_phase(self) -> Phase:
        """The phase that plain text would belong to now."""
        phase = self.phases[self.phase]
        return self.phases.get(phase.otherwise or self.phase, phase)

    def flush(self) -> list[Piece]:
        """What was held back, now that nothing more will come."""
        return self._scan(final=True)

    def complete(self) -> list[Piece]:
        """Leave the phase, since its grammar has ended."""
        name = self.phase
        pieces = [*self.flush(), Piece(name, b"")]
        self.phase = self.phases[name].then
        return pieces

    def before_grammar(self, data: bytes) -> bytes:
        """As much of `data` as can be fed before another grammar has a say."""
        trial = copy.copy(self)
        trial.left_out = set()
        for length in range(1, len(data)):
            trial.feed(data[length - 1 : length])
            if trial.phase not in (self.phase, END) and self.phases[trial.phase].grammar:
                return data[:length]
        return data

    def _scan(self, final: bool) -> list[Piece]:
        pieces = []
        while (self._held or self._hidden) and self.phase != END:
            name, phase = self.phase, self.phases[self.phase]
            if phase.otherwise:
                stopped = bool(self._hidden and self._hidden_stop(final)[1])
                if self._held or stopped:
                    self._fork(phase, phase.otherwise, final or stopped)
                if self.phase == name:
                    break
                continue
            at, marker = _first_exit(self._held, phase.exits, final)
            if self._hidden:
                stop_at, stop = self._hidden_stop(final)
                if stop and (not marker or stop_at < at):
                    at, marker = stop_at, stop
                elif not marker:
                    at = min(at, stop_at)
            if at:
                pieces.append(Piece(name, self._settle(at)))
            if not marker:
                break
            self._leave_out(len(marker))
            self.phase, self.marker = phase.exits[marker], marker
        return pieces

    def _fork(self, phase: Phase, otherwise: str, final: bool) -> None:
        text = self._held.lstrip()
        space = len(self._held) - len(text)
        if marker := next((m for m in phase.exits if text.startswith(m)), None):
            self._leave_out(space + len(marker))
            self.phase = phase.exits[marker]
        elif final or (text and not any(m.startswith(text) for m in phase.exits)):
            self._leave_out(space if phase.skips_space else 0)
            self.phase = otherwise

    def _settle(self, count: int) -> bytes:
        data, self._held = self._held[:count], self._held[count:]
        self.settled += len(data)
        if self._hidden:
            self._hidden = [each for each in self._hidden if each[0] >= self.settled]
        return data

    def _leave_out(self, count: int) -> None:
        start = self.settled
        self._settle(count)
        self.left_out.update(range(start, self.settled))

    def _hidden_stop(self, final: bool) -> tuple[int, bytes]:
        """As `_first_marker`, on the held bytes with the hidden tokens' text put back."""
        whole, starts = bytearray(self._held), []
        inserted = 0
        for offset, text in self._hidden:
            starts.append(start := offset - self.settled + inserted)
            whole[start:start] = text
            inserted += len(text)
        texts = {text for _, text in self._hidden}
        stops = [stop for stop in self.text_phase.stops if any(text in stop for text in texts)]
        at, stop = _first_marker(bytes(whole), stops, final)
        hidden_before = sum(
            min(len(text), max(0, at - start))
            for start, (_, text) in zip(starts, self._hidden, strict=True)
        )
        return at - hidden_before, stop


def _first_exit(data: bytes, exits: Mapping[bytes, str], final: bool) -> tuple[int, bytes]:
    at, marker = _first_marker(data, exits, final)
    if exits.get(marker) == END:  # A stop string inside a tag doesn't count.
        tag = _first_marker(data, [m for m in exits if exits[m] != END], final)
        if tag[0] <= at:
            return tag
    return at, marker


def _first_marker(data: bytes, markers: Collection[bytes], final: bool) -> tuple[int, bytes]:
    """Where the text ends, and the marker there: empty if it is unfinished, or there is none."""
    # The marker that is complete first wins, so the result doesn't depend on the cuts.
    found = [(at + len(m), at, m) for m in markers if (at := data.find(m)) >= 0]
    if found:
        return min(found)[1:]
    if markers and not final:
        for at in range(len(data)):
            tail = data[at:]
            for marker in markers:
                if marker.startswith(tail):
                    return at, b""
    return len(data), b""
