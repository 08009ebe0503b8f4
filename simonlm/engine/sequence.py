"""A generation that is running: it has a slot, and tokens that the slot still lacks."""

from simonlm.engine.backend import Run
from simonlm.engine.generation import Generation
from simonlm.engine.plan import Demand
from simonlm.engine.pool import Slot

CHECKPOINT_INTERVAL = 512


class Sequence:
    def __init__(self, generation: Generation, slot: Slot, rewinds_freely: bool) -> None:
        self.generation = generation
        self.slot = slot
        self.reading = True
        """True until the prompt is evaluated, and after a pause the reply so far."""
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

    def run(self, count: int) -> Run:
        done = len(self.slot.tokens)
        samples = count == self.pending and bool(self.generation.job.phases)
        return Run(self.slot.id, done, self.generation.tokens[done : done + count], int(samples))
