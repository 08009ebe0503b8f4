"""A generation that is running: it has a slot, and tokens that the slot still lacks."""

import collections.abc

from simonlm.engine.backend import LogitsRow, SequenceInput, State
from simonlm.engine.chunked_prefill import Demand
from simonlm.engine.generation import Generation
from simonlm.engine.kv_cache_manager import Slot, common_length

CHECKPOINT_INTERVAL = 512


class Sequence:
    def __init__(self, generation: Generation, slot: Slot, rewinds_freely: bool) -> None:
        self.generation = generation
        self.slot = slot
        self.reading = not generation.stats.first_token_at or self.pending > 1
        """True until the prompt is evaluated, and after a pause the reply so far."""
        self.guess: list[int] = []
        """For this step to check."""
        self.before_guess: State | None = None
        """A recurrent model's state, to go back to if the guess is wrong."""
        self.checkpoints: set[int] = set()
        if not rewinds_freely:
            inside = range(CHECKPOINT_INTERVAL, len(generation.tokens), CHECKPOINT_INTERVAL)
            self.checkpoints = {*generation.job.checkpoints, *inside}

    @property
    def pending(self) -> int:
        return len(self.generation.tokens) - len(self.slot.tokens)

    def demand(self) -> Demand:
        done = len(self.slot.tokens)
        to_checkpoint = (at - done for at in self.checkpoints if at > done)
        return Demand(min([self.pending, *to_checkpoint]), self.reading)

    def run(self, count: int) -> SequenceInput:
        done, generation = len(self.slot.tokens), self.generation
        tokens = generation.tokens[done : done + count] + self.guess
        outputs = 1 + len(self.guess) if count == self.pending and not generation.finished else 0
        # A reply that has guessed will guess again, and changing back and forth is dear.
        generation.candidates_only &= not self.guess
        return SequenceInput(self.slot.id, done, tokens, outputs, generation.candidates_only)

    def sample(self, rows: collections.abc.Sequence[LogitsRow]) -> int:
        """Go on for as long as the guess holds. Returns how many of its tokens were right."""
        generation, guess, self.guess = self.generation, self.guess, []
        start, stats = len(generation.tokens), generation.stats
        drawn: list[int] = []
        while not generation.finished:
            new = generation.tokens[start:]
            if new != guess[: len(new)]:
                break
            forced = stats.forced
            generation.sample(rows[len(new)])
            drawn += range(len(new), len(generation.tokens) - start - (stats.forced - forced))
        right = common_length(generation.tokens[start:], guess)
        accepted = sum(at < right for at in drawn)  # A forced token counts only as that.
        stats.drafted += accepted + len(guess) - right
        stats.accepted += accepted
        return right
