"""The state machine that a reply walks through, driven by the bytes that the model writes."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from simonlm.engine.grammar import Grammar

END = "end"
"""Where an exit leads if it ends the reply, as a stop string does."""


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
    """Most tokens in one visit. Past it, or if they repeat themselves, the phase is closed."""
    closing: tuple[int, ...] = ()
    """The tokens that close it, also when the model would end here. With none, the reply ends."""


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
        self._held = b""

    def feed(self, data: bytes) -> list[Piece]:
        self._held += data
        return self._scan(final=False)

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
        for length in range(1, len(data)):
            trial.feed(data[length - 1 : length])
            if trial.phase not in (self.phase, END) and self.phases[trial.phase].grammar:
                return data[:length]
        return data

    def _scan(self, final: bool) -> list[Piece]:
        pieces = []
        while self._held and self.phase != END:
            name, phase = self.phase, self.phases[self.phase]
            if phase.otherwise:
                self._fork(phase, phase.otherwise, final)
                if self.phase == name:
                    break
                continue
            at, marker = _first_exit(self._held, phase.exits, final)
            if at:
                pieces.append(Piece(name, self._held[:at]))
            self._held = self._held[at + len(marker) :]
            if not marker:
                break
            self.phase, self.marker = phase.exits[marker], marker
        return pieces

    def _fork(self, phase: Phase, otherwise: str, final: bool) -> None:
        text = self._held.lstrip()
        if marker := next((m for m in phase.exits if text.startswith(m)), None):
            self._held, self.phase = text[len(marker) :], phase.exits[marker]
        elif final or (text and not any(m.startswith(text) for m in phase.exits)):
            self._held, self.phase = text if phase.skips_space else self._held, otherwise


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
    end = len(data)
    for marker in () if final else markers:
        at = data.find(marker[0], max(0, len(data) - len(marker) + 1))
        while at >= 0 and not marker.startswith(data[at:]):
            at = data.find(marker[0], at + 1)
        if at >= 0:
            end = min(end, at)
    return end, b""
