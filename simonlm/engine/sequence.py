"""A running sequence: a generation together with its slot in the KV cache."""

from typing import NamedTuple

from simonlm.engine.backend import SequenceInput, State
from simonlm.engine.generation import Generation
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
        self.before_draft: dict[int, State] = {}
        """A recurrent model's checkpoint from before this step's draft, by its position."""
        self.checkpoints: set[int] = set()
        """The lengths at which the prefill stops to copy the SWA or recurrent state, for reuse."""
        if needs_checkpoints:
            every, length = CHECKPOINT_INTERVAL_TOKENS, len(generation.tokens)
            self.checkpoints = {*generation.job.checkpoints, *range(every, length, every)}

    @property
    def pending(self) -> int:
        """The number of tokens that are not in the KV cache yet."""
        return len(self.generation.tokens) - len(self.slot.tokens)

    def demand(self) -> Demand:
        done = len(self.slot.tokens)
        to_checkpoint = (at - done for at in self.checkpoints if at > done)
        return Demand(min([self.pending, *to_checkpoint]), self.prefilling)

    def next_input(self, count: int) -> SequenceInput:
        done, generation = len(self.slot.tokens), self.generation
        tokens = generation.tokens[done : done + count] + self.draft
        outputs = 1 + len(self.draft) if count == self.pending and not generation.finished else 0
        if generation.unscored:
            outputs = count
        if self.draft:  # More drafts will follow, and toggling backend sampling is slow.
            generation.candidates_only = False
        return SequenceInput(self.slot.id, done, tokens, outputs, generation.candidates_only)
