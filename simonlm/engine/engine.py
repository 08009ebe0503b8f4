"""Continuous batching: `submit`, `cancel` and `step`, all from one thread."""

import logging
import time

from simonlm.engine.backend import Context, Logits, NoRoom, Run, Vocabulary
from simonlm.engine.costs import FULL_CHUNK, Costs
from simonlm.engine.generation import Generation
from simonlm.engine.job import Failure, Job, Output
from simonlm.engine.plan import plan
from simonlm.engine.pool import Pool
from simonlm.engine.scheduler import Scheduler
from simonlm.engine.sequence import Sequence
from simonlm.engine.sizing import Sizes
from simonlm.errors import SimonError, Unavailable

log = logging.getLogger(__name__)

SHARED_STEP_SECONDS = 0.25
"""The length of a step that reads a prompt while someone watches a reply."""
FULL_STEP_SECONDS = 2.0
"""And while no one does: long enough for full speed, short enough to notice a new job."""


class Engine:
    def __init__(self, context: Context, vocabulary: Vocabulary, sizes: Sizes) -> None:
        self.pool = Pool(context, sizes.kv_tokens)
        self._context = context
        self._vocabulary = vocabulary
        self._sizes = sizes
        self._scheduler = Scheduler(self.pool, sizes.parallel, context.memory == "full")
        self._costs = Costs()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def submit(self, job: Job) -> None:
        if not job.prompt or len(job.prompt) + job.max_tokens > self._sizes.n_ctx:
            raise ValueError("a job needs a prompt, and must fit in n_ctx with its reply")
        choices = (Generation(job, choice, self._vocabulary) for choice in range(job.choices))
        self._scheduler.waiting += choices

    def cancel(self, job: int) -> None:
        """Stop the job. What it has evaluated stays cached."""
        self._scheduler.remove(job)

    def step(self) -> list[Output]:
        try:
            runs = self._plan()
            logits = self._decode(list(runs.values()))
        except NoRoom:
            return self._relieve()
        return self._advance(runs, logits)

    def _plan(self) -> dict[Sequence, Run]:
        self._scheduler.admit()
        if not self._scheduler.make_room():
            raise NoRoom
        running = self._scheduler.running
        watched = not all(sequence.reading for sequence in running)
        budget = self._costs.tokens_in(SHARED_STEP_SECONDS)
        if not watched:
            budget = max(FULL_CHUNK, self._costs.tokens_in(FULL_STEP_SECONDS))
        counts = plan([sequence.demand() for sequence in running], budget, self._context.max_batch)
        return {s: s.run(count) for s, count in zip(running, counts, strict=True) if count}

    def _decode(self, runs: list[Run]) -> Logits:
        began = time.perf_counter()
        logits = self._context.decode(runs)
        self._costs.record(sum(len(run.tokens) for run in runs), time.perf_counter() - began)
        return logits

    def _advance(self, runs: dict[Sequence, Run], logits: Logits) -> list[Output]:
        outputs: list[Output] = []
        failed: dict[int, SimonError] = {}
        row = 0
        for sequence, run in runs.items():
            generation = sequence.generation
            try:
                self._advance_one(sequence, run, logits[row : row + run.outputs])
            except SimonError as error:
                failed[generation.job.id] = error
            except Exception:
                log.exception("job %d failed", generation.job.id)
                failed[generation.job.id] = SimonError("sampling failed; the server's log says why")
            row += run.outputs
            outputs += generation.take_outputs()
            if generation.finished:
                self._scheduler.retire(sequence)
        return outputs + [self._fail(job, error) for job, error in failed.items()]

    def _advance_one(self, sequence: Sequence, run: Run, rows: Logits) -> None:
        generation = sequence.generation
        self.pool.record(sequence.slot, run.tokens)
        if sequence.reading:
            generation.tally.evaluated += len(run.tokens)
        if len(sequence.slot.tokens) in sequence.checkpoints:
            self.pool.checkpoint(sequence.slot)
        if run.outputs:
            sequence.reading = False
            generation.sample(rows[0])
        elif not sequence.pending:
            generation.finish("stop")

    def _relieve(self) -> list[Output]:
        """Give way when the books promised room that isn't there.

        A window's checkpoint takes cells that they don't count, and growing can fail.
        """
        if self.pool.evict(self.pool.limit) or self._scheduler.pause_youngest():
            return []
        error = Unavailable(
            f"memory ran out with {self._context.cells:,} tokens in the KV pool; "
            "shorten the conversation or free some memory"
        )
        return [self._fail(self._scheduler.running[0].generation.job.id, error)]

    def _fail(self, job: int, error: SimonError) -> Failure:
        self.cancel(job)
        return Failure(job, error)
