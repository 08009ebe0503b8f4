"""Continuous batching: `submit`, `cancel` and `step` from one thread, `prepare` from any."""

import collections.abc
import logging
import secrets
import time
from dataclasses import replace

from simonlm.engine.backend import Context, KVCacheFull, LogitsRow, SequenceInput, Vocabulary
from simonlm.engine.chunked_prefill import guess_lengths, plan
from simonlm.engine.disk_cache import DiskCache, PrefixFiles
from simonlm.engine.generation import Generation
from simonlm.engine.job import Job, JobFailure, Output
from simonlm.engine.kv_cache_manager import KVCacheManager
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.engine.scheduler import Scheduler
from simonlm.engine.sequence import Sequence
from simonlm.engine.step_costs import FULL_CHUNK, TILE, StepCosts
from simonlm.errors import SimonError, Unavailable

log = logging.getLogger(__name__)

SHARED_STEP_SECONDS = 0.25
"""The length of a step that reads a prompt while someone watches a reply."""
LONGEST_PAUSE_SECONDS = 0.4
"""The longest step beside another request's reply. It leaves a margin under half a second.

A prefill step grows to this to hold a full chunk, since a CPU takes smaller ones at half the speed.
"""
FULL_STEP_SECONDS = 3.0
"""And while no one does: long enough for full speed, short enough to notice a new job."""
WAIT_SECONDS = 0.02
"""How long a step with nothing to decode waits for a saved prefix, or for a larger KV cache."""
LONGEST_GUESS = 63
MARGINS = {"full": 1.05, "window": 1.05, "recurrent": 1.3}
"""What a guess must promise. A recurrent model evaluates again all that came with a wrong one."""
LIKELY = 0.75
"""The odds at which a token pays for its place in a prompt's last step."""
SLOW_TOKEN_SECONDS = 0.002
"""A quicker machine is a GPU, where a guess costs the reply its shortlist."""
DEFAULT_OPTIONS = EngineOptions()

Rows = collections.abc.Sequence[LogitsRow]


class Engine:
    def __init__(
        self,
        context: Context,
        vocabulary: Vocabulary,
        config: EngineConfig,
        options: EngineOptions = DEFAULT_OPTIONS,
        store: PrefixFiles | None = None,
    ) -> None:
        self.pool = pool = KVCacheManager(context, config.kv_tokens)
        self.costs = StepCosts()
        self.full_step_seconds = FULL_STEP_SECONDS
        self._context = context
        self._vocabulary = vocabulary
        self._config = config
        self._options = options
        self._keeper = keeper = DiskCache(store, pool, context, self.costs) if store else None
        if keeper:
            pool.before_eviction = keeper.save_evicted
        self._scheduler = Scheduler(pool, keeper, config.parallel, context.memory == "full")

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self.pool.growing)

    @property
    def load(self) -> tuple[int, int, int]:
        """The pool's tokens and its size, and the choices that wait for their turn."""
        return self.pool.used, self._context.cells, self._scheduler.queued

    @property
    def unsaved(self) -> bool:
        return bool(self._keeper and self._keeper.unweighed)

    def prepare(self, job: Job) -> list[Generation]:
        """The part of submitting whose cost grows with the request. For any thread."""
        if not job.prompt or len(job.prompt) + job.max_tokens > self._config.n_ctx:
            raise ValueError("a job needs a prompt, and must fit in n_ctx with its reply")
        if not self._options.reuse_prefixes:
            job = replace(job, salt=secrets.token_hex())
        if self._keeper:
            self._keeper.read_headers(job.salt)
        return [
            Generation(job, choice, self._vocabulary, self._options)
            for choice in range(job.choices)
        ]

    def submit(self, job: Job | list[Generation]) -> None:
        """Takes a job, or what `prepare` has made of one."""
        generations = self.prepare(job) if isinstance(job, Job) else job
        if not self.busy:
            self.pool.allow_growth()  # A second failure would stall no one.
        self._scheduler.add(generations)

    def cancel(self, job: int) -> None:
        """Stop the job. What it has evaluated stays cached."""
        self._scheduler.remove(job)

    def step(self) -> list[Output]:
        scheduler = self._scheduler
        if self._keeper:
            self._keeper.begin_step(scheduler.streaming)
        self.pool.finish_growth(0.0 if scheduler.running else WAIT_SECONDS)
        scheduler.admit()
        if not scheduler.running:
            if self._keeper:
                self._keeper.wait_for_read(WAIT_SECONDS)
            return []
        # Without room, one sequence is left and no idle prefix. The uncounted cells may have gone
        # with those, so it is tried unless even the counted ones leave no room.
        has_room = scheduler.make_room()
        if not has_room and scheduler.running[0].pending > self._context.cells - self.pool.used:
            return self._out_of_memory()
        runs = self._plan()
        try:
            rows = self._decode(runs)
        except KVCacheFull:
            self.pool.note_no_room(sum(len(run.tokens) for run in runs.values()))
            return [] if has_room else self._out_of_memory()
        return self._advance(runs, rows)

    def save_one(self) -> None:
        """Call it while idle, for as long as there is anything `unsaved`."""
        if self._keeper:
            self._keeper.save_next()

    def close(self) -> None:
        for sequence in list(self._scheduler.running):
            self._scheduler.retire(sequence)
        if self._keeper:
            self._keeper.save_all()

    def _plan(self) -> dict[Sequence, SequenceInput]:
        batch = self._scheduler.next_batch()
        demands = [sequence.demand() for sequence in batch]
        running, largest = self._scheduler.running, self._context.max_batch
        budget = self._budget(running)
        if len({sequence.generation.job.id for sequence in running}) > 1:
            # One request's forced tokens or draft must not pause another's stream for long.
            in_time = self.costs.tokens_beside_stream(LONGEST_PAUSE_SECONDS)
            largest = min(largest, max(budget, in_time, 2 * len(batch)))
        counts = plan(demands, budget, largest)
        self._add_guesses(batch, counts, largest)
        return {s: s.run(count) for s, count in zip(batch, counts, strict=True) if count}

    def _budget(self, running: list[Sequence]) -> int:
        """The tokens of a step that reads prompts."""
        streaming = not all(sequence.reading for sequence in running)
        tokens_in = self.costs.tokens_beside_stream if streaming else self.costs.tokens_in
        awaited = [s.reading and not s.generation.job.idle_priority for s in running]
        least = min(FULL_CHUNK, tokens_in(LONGEST_PAUSE_SECONDS)) if any(awaited) else 0
        shared = max(least, tokens_in(SHARED_STEP_SECONDS))
        if not all(awaited):
            return shared
        full = max(FULL_CHUNK, tokens_in(self.full_step_seconds))
        # A short prompt's first token shouldn't wait for a whole chunk of a long one.
        pending = [sequence.pending for sequence in running]
        return shared if min(pending) <= shared and max(pending) > full else full

    def _add_guesses(self, running: list[Sequence], counts: list[int], largest: int) -> None:
        context, size = self._context, sum(counts)
        free = min(largest, self.pool.free) - size
        most = min(LONGEST_GUESS, free, context.max_outputs - len(running))
        if reading := any(sequence.reading for sequence in running):
            most = min(most, self._room_behind_prompt(running))
        guesses = []
        for sequence, count in zip(running, counts, strict=True):
            # Or each wrong guess would add to what a recurrent model has to evaluate again.
            ready = count == sequence.pending and (count == 1 or context.memory != "recurrent")
            guesses.append(sequence.generation.guess(most if ready else 0))
            sequence.guess = []
        offered = min(most, sum(len(tokens) for tokens, _ in guesses))
        if offered > 0 and reading:
            ((tokens, odds),) = guesses
            running[0].guess = tokens[: sum(p > LIKELY for p in odds)]
        elif offered > 0 and (costs := self.costs.curve(size, offered + 1)):
            lengths = guess_lengths([odds for _, odds in guesses], costs, MARGINS[context.memory])
            for sequence, (tokens, _), length in zip(running, guesses, lengths, strict=True):
                sequence.guess = tokens[:length]

    def _room_behind_prompt(self, running: list[Sequence]) -> int:
        """A step that reads has no time to spare, unless all that waits is that prompt's reply."""
        slow = (self.costs.per_prompt_token or 0) > SLOW_TOKEN_SECONDS
        return TILE - 1 if slow and len(running) == 1 and self._context.memory == "full" else 0

    def _decode(self, runs: dict[Sequence, SequenceInput]) -> Rows:
        began = time.perf_counter()
        for sequence in runs:
            if sequence.guess and self._context.memory == "recurrent":
                sequence.before_guess = self._context.checkpoint(sequence.slot.id)
        rows = self._context.decode(list(runs.values()))
        size, reading = sum(len(r.tokens) for r in runs.values()), any(s.reading for s in runs)
        self.costs.record(size, time.perf_counter() - began, reading)
        return rows

    def _advance(self, runs: dict[Sequence, SequenceInput], rows: Rows) -> list[Output]:
        outputs: list[Output] = []
        failed: dict[int, SimonError] = {}
        row = 0
        for sequence, run in runs.items():
            generation = sequence.generation
            try:
                self._advance_one(sequence, run, rows[row : row + run.outputs])
            except SimonError as error:
                failed[generation.job.id] = error
            except Exception:
                log.exception("job %d failed", generation.job.id)
                failed[generation.job.id] = SimonError("sampling failed; the server's log says why")
            row += run.outputs
            if not sequence.reading:  # Forced tokens can be there before the prompt is read.
                outputs += generation.take_outputs()
                if generation.finished:
                    self._scheduler.retire(sequence)
        return outputs + [self._fail(job, error) for job, error in failed.items()]

    def _advance_one(self, sequence: Sequence, run: SequenceInput, rows: Rows) -> None:
        slot, stats, drafted = sequence.slot, sequence.generation.stats, len(sequence.guess)
        self.pool.record(slot, run.tokens)
        stats.evaluated += max(0, min(len(slot.tokens), slot.prompt) - run.position)
        if sequence.reading and len(slot.tokens) in sequence.checkpoints:
            self.pool.checkpoint(slot, keep=sequence.generation.job.checkpoints)
        if sequence.pending <= 0:
            sequence.reading = False
            stats.first_token_at = stats.first_token_at or time.monotonic()
        before, sequence.before_guess = sequence.before_guess, None
        if rows and (wrong := drafted - sequence.sample(rows)):
            self.pool.take_back(slot, wrong, {run.position: before} if before else {})

    def _out_of_memory(self) -> list[Output]:
        """The only running sequence doesn't fit: the pool grows after all, or its job fails."""
        (sequence,) = self._scheduler.running
        if self.pool.grow_just_enough(sequence.pending):
            return []
        error = Unavailable(
            f"memory ran out with {self._context.cells:,} tokens in the KV pool; "
            "shorten the conversation or free some memory"
        )
        return [self._fail(sequence.generation.job.id, error)]

    def _fail(self, job: int, error: SimonError) -> JobFailure:
        self.cancel(job)
        return JobFailure(job, error)
