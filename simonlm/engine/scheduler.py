"""Who runs and who waits: admission, sharing a cold prefix, and pausing when the pool is full."""

import time

from simonlm.engine.generation import Generation
from simonlm.engine.keeper import Keeper
from simonlm.engine.pool import Pool, common_length
from simonlm.engine.sequence import Sequence

WORTH_WAITING_FOR = 16
"""A shared prefix of fewer tokens is quicker to evaluate twice than to wait for."""
HEADROOM = 32
"""Cells for each running reply to grow into, so that a newcomer isn't paused at once."""


class Scheduler:
    def __init__(
        self, pool: Pool, keeper: Keeper | None, parallel: int, rewinds_freely: bool
    ) -> None:
        self.waiting: list[Generation] = []
        self.running: list[Sequence] = []
        """Oldest first."""
        self._pool = pool
        self._keeper = keeper
        self._parallel = parallel
        self._rewinds_freely = rewinds_freely

    def admit(self) -> None:
        for generation in list(self.waiting):
            if len(self.running) >= self._parallel:
                return
            # The last token is always evaluated, for its logits.
            reusable, salt = generation.tokens[:-1], generation.job.salt
            source, cached = self._pool.match(reusable, salt)
            if self._is_being_read(reusable, salt, cached):
                continue
            wanted = len(generation.tokens) - cached
            wanted += sum(other.pending + HEADROOM for other in self.running)
            prefix = source.cells[:cached] if source else ()
            if self.running and not self._pool.could_hold(wanted, prefix):
                return  # No one overtakes, so a long prompt is never starved.
            tally = generation.tally
            tally.admitted_at = tally.admitted_at or time.monotonic()
            if self._keeper:
                self._keeper.restore(reusable, salt, cached)
            slot = self._pool.acquire(reusable, salt)
            self.waiting.remove(generation)
            slot.prompt = len(generation.job.prompt)
            if not tally.first_token_at and not tally.evaluated:
                tally.cached = min(len(slot.tokens), slot.prompt)
            self.running.append(Sequence(generation, slot, self._rewinds_freely))

    def make_room(self) -> bool:
        """Free the cells that the running sequences need. False if even one alone won't fit."""
        while not self._pool.make_room(sum(sequence.pending for sequence in self.running)):
            if not self.pause_youngest():
                return False
        return True

    def pause_youngest(self) -> bool:
        if len(self.running) < 2:
            return False
        youngest = self.running[-1]
        self.retire(youngest)
        self.waiting.insert(0, youngest.generation)
        return True

    def retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._pool.release(sequence.slot)

    def remove(self, job: int) -> None:
        self.waiting = [generation for generation in self.waiting if generation.job.id != job]
        for sequence in [s for s in self.running if s.generation.job.id == job]:
            self.retire(sequence)

    def _is_being_read(self, tokens: list[int], salt: str, cached: int) -> bool:
        """Whether a running sequence is about to evaluate much of `tokens`."""
        for leader in self.running:
            if leader.reading and leader.generation.job.salt == salt:
                shared = common_length(leader.generation.tokens, tokens)
                if shared >= cached + WORTH_WAITING_FOR and shared > len(leader.slot.tokens):
                    if not self._rewinds_freely:
                        leader.checkpoints.add(shared)
                    return True
        return False
