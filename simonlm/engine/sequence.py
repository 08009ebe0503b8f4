"""A running sequence: a generation together with its slot in the KV cache."""

from concurrent.futures import Future
from typing import NamedTuple

from simonlm.engine.backend import Alternative, ImageRows, Logits, SequenceInput, State
from simonlm.engine.generation import Generation
from simonlm.engine.image_encoder import Encoded
from simonlm.engine.images import ImageChunk, ImageToken
from simonlm.engine.kv_cache_manager import Slot

CHECKPOINT_INTERVAL_TOKENS = 512


class Demand(NamedTuple):
    """How many tokens a sequence could add in this step. A prefill can be cut anywhere."""

    tokens: int
    prefilling: bool


class Sequence:
    def __init__(self, generation: Generation, slot: Slot, needs_checkpoints: bool) -> None:
        self.generation = generation
        self.slot = slot
        self.prefilling = not generation.stats.first_token_at or self.pending > 1
        """True while the prompt is evaluated, or the reply is recomputed after a preemption."""
        self.draft: list[int] = []
        self.alternatives: tuple[Alternative, ...] = ()
        self.n_forced = 0
        """How many of the draft's first tokens are text that a grammar forces."""
        self.last_logits: Logits | None = None
        """What the latest token was sampled from, if that is kept for a draft model."""
        self.before_draft: dict[int, State] = {}
        """A recurrent model's checkpoint from before this step's draft, by its position."""
        self.checkpoints: set[int] = set()
        """The lengths at which the prefill stops to copy the SWA or recurrent state, for reuse."""
        if needs_checkpoints:
            every, length = CHECKPOINT_INTERVAL_TOKENS, len(generation.tokens)
            self.checkpoints = {*generation.job.checkpoints, *range(every, length, every)}
        self.encoding: Future[Encoded] | None = None
        """The embeddings of `next_chunk`, once the engine has asked for them."""
        self.encoded: Encoded | None = None
        """The result of `encoding`. Without it, a sequence at an image sits out each step."""

    @property
    def pending(self) -> int:
        """The number of tokens that are not in the KV cache yet."""
        return len(self.generation.tokens) - len(self.slot.tokens)

    @property
    def next_chunk(self) -> ImageChunk | None:
        """The image chunk that the next token to evaluate is part of, if any."""
        token = self.generation.tokens[len(self.slot.tokens)] if self.pending > 0 else 0
        return self.generation.job.image_chunks[ImageToken.of(token).chunk] if token < 0 else None

    def demand(self) -> Demand:
        done, count = len(self.slot.tokens), self.pending
        if count == 1 and not self.generation.job.image_chunks:
            return Demand(1, self.prefilling)
        if chunk := self.next_chunk:
            count = chunk.layout.rows - self._next_row if self.encoded else 0
            if not chunk.layout.causal:
                return Demand(count, self.prefilling)
        elif self.generation.job.image_chunks:
            tokens = self.generation.tokens
            count = next((n for n in range(count) if tokens[done + n] < 0), count)
        to_checkpoint = (at - done for at in self.checkpoints if at > done)
        return Demand(min([count, *to_checkpoint]), self.prefilling)

    def next_input(self, count: int) -> SequenceInput:
        done, generation = len(self.slot.tokens), self.generation
        tokens = generation.tokens[done : done + count] + self.draft
        outputs = 1 + len(self.draft) if count == self.pending and not generation.finished else 0
        if generation.unscored:
            outputs = count
        if self.draft:  # More drafts will follow, and toggling backend sampling is slow.
            generation.candidates_only = False
        position, image = self.slot.position(done), self._image_rows(count)
        candidates_only = generation.candidates_only
        return SequenceInput(
            self.slot.id, position, tokens, outputs, candidates_only, image, self.alternatives
        )

    @property
    def _next_row(self) -> int:
        return ImageToken.of(self.generation.tokens[len(self.slot.tokens)]).row

    def _image_rows(self, count: int) -> ImageRows | None:
        if not (self.encoded and (chunk := self.next_chunk)):
            return None
        first, layout = self._next_row, chunk.layout
        rows, start = slice(first, first + count), self.slot.position(len(self.slot.tokens) - first)
        positions = layout.offsets[rows] + start * layout.moves[rows]
        return ImageRows(self.encoded.embeddings[rows], positions, layout.causal)
