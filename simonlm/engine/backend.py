"""What the engine needs of a model. `llama/` provides it; tests of pure logic script it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]
State = bytearray | memoryview
"""The bytes of a sequence's KV cells or recurrent state."""
TOP_CANDIDATES = 80


def new_state(size: int) -> memoryview:
    """Unlike `bytearray(size)`, this doesn't hold the GIL while it zeroes gigabytes."""
    return np.empty(size, np.uint8).data


class TopCandidates(NamedTuple):
    """The SHORTLIST best tokens of a row of logits, in any order."""

    ids: NDArray[np.int32]
    scores: Logits


LogitsRow = Logits | TopCandidates


class KVCacheFull(Exception):
    """The KV pool can't hold a batch. Nothing was evaluated."""


@dataclass(frozen=True)
class SequenceInput:
    """Tokens to add to one sequence in one step."""

    slot: int
    position: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need their logits."""
    candidates_only: bool = False
    """Whether a shortlist will do. Only for a single output."""


class Vocabulary(Protocol):
    size: int
    eog_tokens: frozenset[int]
    """The tokens that end a generation."""
    control_tokens: dict[str, int]
    """Tokens that structure a prompt, by their text."""
    user_defined_tokens: dict[str, int]
    """Other tokens that are matched whole wherever their text appears, such as `<think>`."""
    bos: str
    eos: str
    leading_tokens: list[int]
    """What the model wants before any prompt: its BOS token, or nothing."""
    trailing_tokens: list[int]
    """And after a text to embed."""
    fim_tokens: tuple[int, ...]
    """The tokens that open a prefix, a suffix and the middle, if it has them."""

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        """With `continuing`, no space is put in front, as SentencePiece does to a new text.

        Without `parse_special`, a control token's text is just text.
        """

    def piece(self, token: int) -> bytes: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def check(self, tokens: Iterable[int], param: str) -> None:
        """Refuse ids that a client gave, unless all are this vocabulary's."""


class Context(Protocol):
    """A KV pool of `cells` tokens that `slots` sequences share."""

    cells: int
    slots: int
    max_batch: int
    max_outputs: int
    memory: Literal["full", "window", "recurrent"]
    """What a slot remembers of its past, and so how freely it rewinds."""

    def decode(self, runs: Sequence[SequenceInput]) -> Sequence[LogitsRow]:
        """One row for each output, in order, valid until the next call."""

    def grow(self, cells: int) -> bool:
        """Make the pool larger, keeping its contents. False if memory doesn't allow it."""

    def share(self, source: int, target: int, length: int) -> None:
        """Give the empty `target` the first tokens of `source`, without copying them."""

    def can_rewind(self, slot: int, length: int) -> bool:
        """Whether the slot can go on from `length` tokens without a checkpoint."""

    def checkpoint(self, slot: int) -> State:
        """The part of the slot's state that later tokens overwrite."""

    def rewind(self, slot: int, length: int, checkpoint: State | None = None) -> None:
        """Drop all after `length` tokens. A checkpoint must have been taken at that length."""

    def state_size(self, slot: int) -> int: ...

    def save(self, slot: int) -> State:
        """The slot's whole state."""

    def load(self, slot: int, state: State) -> bool:
        """Into an empty slot, which stays empty if that fails."""
