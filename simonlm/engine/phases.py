"""The state machine that splits generated text into phases: reasoning, answer, tool call.

A marker is a string that ends a phase, such as `</think>` or a stop string. A hidden token is a
control token whose text is omitted from the output.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from simonlm.engine.grammar import Grammar

END = "end"
"""The pseudo-phase that ends the reply. Stop strings lead to it."""
MAX_HIDDEN_TOKENS = 64
"""The most hidden tokens that one stop string can span."""


@dataclass(frozen=True)
class Phase:
    exits: Mapping[bytes, str] = field(default_factory=dict)
    """The strings that end this phase, such as `</think>`, and the phase that each leads to."""
    otherwise: str | None = None
    """If set, this phase only chooses the next: text other than whitespace or one of `exits` starts
    the named phase. A reply starts so: `<think>` leads to reasoning, other text to the answer."""
    skips_space: bool = False
    """Whether to drop the whitespace before the text that starts the `otherwise` phase."""
    banned: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    """The constraint on the phase's text. It restarts each time the phase is entered."""
    inherits: bool = False
    """Whether the previous phase's grammar stays in force, from the state that it has reached."""
    then: str = END
    """The phase that follows once the grammar is complete."""
    budget: int | None = None
    """The maximum tokens in one visit to the phase, or in all visits if the phase has `closing`.

    A phase with a budget is closed when the budget is spent or the model repeats itself.
    """
    closing: tuple[int, ...] = ()
    """Tokens forced to close the phase, also in place of EOG. If empty, closing ends the reply."""

    @cached_property
    def first_bytes(self) -> frozenset[int]:
        """The bytes that one of `exits` begins with."""
        return frozenset(byte for marker in self.exits for byte in marker[:1])

    @property
    def stops(self) -> list[bytes]:
        """The stop strings: those of `exits` that end the reply."""
        return [marker for marker, target in self.exits.items() if target == END]


class Piece(NamedTuple):
    phase: str
    data: bytes
    """Generated text. An empty value signals that the phase's grammar is complete."""


class PhaseScanner:
    """Splits streamed bytes by phase. It holds back a tail like `</thi` that may end a phase."""

    def __init__(self, phases: Mapping[str, Phase], start: str) -> None:
        self.phases = phases
        self.phase = start
        self.marker = b""
        """The last tag or stop string that ended a phase. Phases with `otherwise` don't set it."""
        self.opener = b""
        """The last marker that led to a phase, from any kind of phase."""
        self.n_released = 0
        """How many of the bytes fed so far are no longer held back."""
        self.omitted: set[int] = set()
        """The offsets of bytes left out of the output: tags, stop strings and skipped spaces."""
        self._held = b""
        self._hidden: list[tuple[int, bytes]] = []
        """The offset and text of each omitted control token that may yet be in a stop string."""

    def feed(self, data: bytes) -> list[Piece]:
        phase = self.phases.get(self.phase)
        is_next = data and not (self._held or self._hidden)
        if is_next and phase and not phase.otherwise and phase.first_bytes.isdisjoint(data):
            self.n_released += len(data)  # No marker can begin here, as with most tokens.
            return [Piece(self.phase, data)]
        self._held += data
        return self._scan(final=False)

    def feed_hidden(self, text: bytes) -> list[Piece]:
        """Feed a control token's text, which isn't output but may match inside a stop string."""
        if not text or not any(text in stop for stop in self.text_phase.stops):
            return []
        self._hidden = [*self._hidden, (self.n_released + len(self._held), text)][
            -MAX_HIDDEN_TOKENS:
        ]
        return self._scan(final=False)

    @property
    def text_phase(self) -> Phase:
        """The phase that plain text would belong to now."""
        phase = self.phases[self.phase]
        return self.phases.get(phase.otherwise or self.phase, phase)

    def flush(self) -> list[Piece]:
        """Release the bytes that were held back, because no more will come."""
        return self._scan(final=True)

    def complete(self) -> list[Piece]:
        """Leave the phase, since its grammar has ended."""
        name = self.phase
        pieces = [*self.flush(), Piece(name, b"")]
        self.phase = self.phases[name].then
        return pieces

    def grammar_within(self, data: bytes) -> tuple[int, Grammar, bytes] | None:
        """If a grammar's phase would begin inside `data`: the offset, the grammar, the opener."""
        trial = copy.copy(self)
        trial.omitted = set()
        for length in range(1, len(data)):
            trial.feed(data[length - 1 : length])
            if trial.phase not in (self.phase, END) and (
                grammar := self.phases[trial.phase].grammar
            ):
                return length, grammar, trial.opener
        return None

    def _scan(self, final: bool) -> list[Piece]:
        pieces = []
        while (self._held or self._hidden) and self.phase != END:
            name, phase = self.phase, self.phases[self.phase]
            if phase.otherwise:
                stopped = bool(self._hidden and self._first_hidden_stop(final)[1])
                if self._held or stopped:
                    self._fork(phase, phase.otherwise, final or stopped)
                if self.phase == name:
                    break
                continue
            at, marker = _first_exit(self._held, phase.exits, final)
            if self._hidden:
                stop_at, stop = self._first_hidden_stop(final)
                if stop and (not marker or stop_at < at):
                    at, marker = stop_at, stop
                elif not marker:
                    at = min(at, stop_at)
            if at:
                pieces.append(Piece(name, self._release(at)))
            if not marker:
                break
            self._omit(len(marker))
            self.phase = phase.exits[marker]
            self.marker = self.opener = marker
        return pieces

    def _fork(self, phase: Phase, otherwise: str, final: bool) -> None:
        text = self._held.lstrip()
        space = len(self._held) - len(text)
        if marker := next((m for m in phase.exits if text.startswith(m)), None):
            self._omit(space + len(marker))
            self.phase, self.opener = phase.exits[marker], marker
        elif final or (text and not any(m.startswith(text) for m in phase.exits)):
            self._omit(space if phase.skips_space else 0)
            self.phase = otherwise

    def _release(self, count: int) -> bytes:
        data, self._held = self._held[:count], self._held[count:]
        self.n_released += len(data)
        if self._hidden:
            self._hidden = [(at, text) for at, text in self._hidden if at >= self.n_released]
        return data

    def _omit(self, count: int) -> None:
        start = self.n_released
        self._release(count)
        self.omitted.update(range(start, self.n_released))

    def _first_hidden_stop(self, final: bool) -> tuple[int, bytes]:
        """Find a stop string in the held bytes, with the omitted control tokens' text put back."""
        whole, starts = bytearray(self._held), []
        inserted = 0
        for offset, text in self._hidden:
            start = offset - self.n_released + inserted
            starts.append(start)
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
    if exits.get(marker) == END:  # Ignore a stop string inside a marker such as `</think>`.
        tag = _first_marker(data, [m for m in exits if exits[m] != END], final)
        if tag[0] <= at:
            return tag
    return at, marker


def _first_marker(data: bytes, markers: Collection[bytes], final: bool) -> tuple[int, bytes]:
    """Return where the plain text ends, and the marker there (empty if partial or absent)."""
    # The marker that is complete first wins, so the result doesn't depend on the chunking.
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
