"""The interfaces that the engine needs from a model. `llama/` implements them on llama.cpp."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]
State = bytearray | memoryview
"""The bytes of a sequence's KV cells or recurrent state."""
TOP_CANDIDATES = 80


def new_state(size: int) -> memoryview:
    """Allocate without zeroing: `bytearray(size)` holds the GIL while it zeroes gigabytes."""
    return np.empty(size, np.uint8).data


class TopCandidates(NamedTuple):
    """The result of backend sampling: a row's `TOP_CANDIDATES` highest logits, in any order."""

    ids: NDArray[np.int32]
    scores: Logits


LogitsRow = Logits | TopCandidates


class KVCacheFull(Exception):
    """The KV cache has too few free cells for a batch. Nothing was evaluated."""


class ImageRows(NamedTuple):
    embeddings: NDArray[np.float32]
    positions: NDArray[np.int32]
    """Each row's four M-RoPE positions. A model without M-RoPE reads only the first."""
    causal: bool


class Alternative(NamedTuple):
    """One more candidate for a token of a draft. It is a leaf of the draft's token tree."""

    depth: int
    """How many of the draft's tokens come before it."""
    token: int


class SequenceInput(NamedTuple):
    """Tokens to add to one sequence in one step. They are all text, or all of one image chunk."""

    slot: int
    position: int
    tokens: list[int]
    n_outputs: int
    """How many of the last tokens need their logits."""
    candidates_only: bool = False
    """Whether `TopCandidates` may replace the full row of logits. Set only with one output."""
    image: ImageRows | None = None
    alternatives: tuple[Alternative, ...] = ()
    """Each gets a row of logits after the other outputs, and waits for `keep_alternative`.

    The draft is the last `n_outputs - 1` tokens. Only a batch's sole input may have alternatives.
    """

    @property
    def n_rows(self) -> int:
        return self.n_outputs + len(self.alternatives)


class Vocabulary(Protocol):
    size: int
    eog_tokens: frozenset[int]
    """The end-of-generation tokens, such as EOS and EOT."""
    control_tokens: dict[str, int]
    """The special tokens that structure a prompt, such as `<|im_start|>`, by their text."""
    user_defined_tokens: dict[str, int]
    """The special tokens that are matched wherever their text appears, such as `<think>`."""
    bos: str
    eos: str
    leading_tokens: list[int]
    """The tokens that go before every prompt: BOS, or none."""
    trailing_tokens: list[int]
    """The tokens that go after a text to embed: SEP, EOS or none."""
    fim_tokens: tuple[int, ...]
    """The fill-in-the-middle prefix, suffix and middle tokens, or () if any of them is missing."""
    fim_repository_tokens: tuple[int, ...]
    """The tokens that begin a repository and a file in it, or () if either is missing."""

    def encode(
        self, text: str, *, continuing: bool = False, parse_special: bool = True
    ) -> list[int]:
        """With `continuing`, omit the space that SentencePiece puts in front of a new text.

        Without `parse_special`, a control token's text is tokenised as ordinary text.
        """

    def piece(self, token: int) -> bytes: ...

    def all_pieces(self) -> list[bytes]:
        """Every token's piece, much sooner than from `piece`."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def check(self, tokens: Iterable[int], param: str) -> None:
        """Raise `BadRequest` for the request field `param` if a token id is out of range."""


class Context(Protocol):
    """A unified KV cache of `cells` tokens, shared by `slots` sequences. A slot is a `seq_id`.

    A `length` counts positions. Only images under M-RoPE make that differ from the tokens.
    """

    cells: int
    slots: int
    max_batch: int
    max_outputs: int
    max_alternatives: int
    memory_type: Literal["full", "swa", "recurrent"]
    """Full attention can rewind to any length. SWA and recurrent models may need a checkpoint."""
    snapshots: int
    """How many earlier recurrent states a slot keeps for `roll_back` (llama.cpp's `n_rs_seq`)."""

    def decode(self, inputs: Sequence[SequenceInput]) -> Sequence[LogitsRow]:
        """Evaluate one batch. Return a row for each output, in order, valid until the next call."""

    def grow(self, cells: int) -> bool:
        """Enlarge the KV cache and keep its contents. Return False if memory is too short."""

    def share_prefix(self, source: int, target: int, length: int) -> None:
        """Let the empty slot `target` share the first `length` cells of `source`, with no copy."""

    def can_rewind(self, slot: int, length: int) -> bool:
        """Whether the slot can continue from `length` tokens without a checkpoint."""

    def checkpoint(self, slot: int) -> State:
        """Copy the SWA or recurrent part of the slot's state, which later tokens overwrite."""

    def rewind(self, slot: int, length: int, checkpoint: State | None = None) -> None:
        """Keep only the first `length` tokens. A `checkpoint` must be from exactly that length."""

    def roll_back(self, slot: int, length: int) -> bool:
        """Rewind into the last batch, to a snapshot. False if there is none, and nothing changes.

        A batch leaves snapshots if all its inputs have the same length, up to `snapshots + 1`.
        """

    def keep_alternative(self, slot: int, index: int) -> None:
        """Append one of the last batch's alternatives to a slot that was rewound to its depth."""

    def state_size(self, slot: int) -> int: ...

    def save(self, slot: int) -> State:
        """Copy the slot's whole state."""

    def load(self, slot: int, state: State) -> bool:
        """Restore a saved state into an empty slot. On failure, return False and leave it empty."""


class MtpHead(Protocol):
    """A model's multi-token prediction head, which has seen what its `Context` holds."""

    last_draft_tokens: int
    """How many tokens the last `draft` evaluated, with those that the head had yet to see."""

    @property
    def can_draft(self) -> bool: ...

    def draft(self, inputs: Sequence[SequenceInput]) -> list[Logits]:
        """Guess the logits after one more token in each slot, or return none if it can't.

        The next call may continue those tokens. The context's next `decode` drops them.
        """
