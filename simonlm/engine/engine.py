"""The continuous-batching engine. Each step schedules a batch, decodes it and updates sequences.

Call `prepare` from any thread, and all else from the thread that owns the context.
"""

import logging
import math
import secrets
import time
from concurrent.futures import wait
from dataclasses import replace

from simonlm.engine import speculative
from simonlm.engine.backend import (
    Context,
    KVCacheFull,
    LogitsRow,
    SequenceInput,
    TopCandidates,
    Vocabulary,
)
from simonlm.engine.chunked_prefill import PREFILL_STEP_SECONDS, schedule_tokens
from simonlm.engine.disk_cache import DiskCache, PrefixFiles
from simonlm.engine.erasure_log import ErasureLog
from simonlm.engine.fair_lock import FairLock
from simonlm.engine.generation import Generation
from simonlm.engine.image_encoder import ImageEncoder
from simonlm.engine.images import ImageToken
from simonlm.engine.job import Job, JobFailure, Output, ProgressOutput
from simonlm.engine.kv_cache_manager import KVCacheManager
from simonlm.engine.lookahead import LookaheadDrafter
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.model_drafter import ModelDrafter
from simonlm.engine.options import EngineOptions
from simonlm.engine.priority_scheduler import PriorityScheduler
from simonlm.engine.sequence import Sequence
from simonlm.engine.sequence_manager import SequenceManager
from simonlm.engine.steady_batches import SteadyBatches
from simonlm.engine.step_costs import StepCosts
from simonlm.errors import NOT_A_NUMBER, ModelError, SimonError, Unavailable
from simonlm.events import Prefilling
from simonlm.request import Retention

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.02
"""How long a step with nothing to decode waits for a disk read, an image or a larger KV cache."""
DEFAULT_OPTIONS = EngineOptions()

Batch = dict[Sequence, SequenceInput]


class Engine:
    def __init__(
        self,
        context: Context,
        vocabulary: Vocabulary,
        config: EngineConfig,
        options: EngineOptions = DEFAULT_OPTIONS,
        prefix_files: PrefixFiles | None = None,
        cores: FairLock | None = None,
        drafter: ModelDrafter | None = None,
        erasures: ErasureLog | None = None,
    ) -> None:
        """`cores` is held during each decode. A vision encoder on the same cores takes it too.

        `drafter` is asked after the n-gram drafter.
        """
        self.kv_cache = kv_cache = KVCacheManager(context, config.kv_tokens)
        self.costs = costs = StepCosts(on_gpu=config.gpu_layers > 0)
        self.prefill_step_seconds = PREFILL_STEP_SECONDS
        self._context = context
        self._vocabulary = vocabulary
        self._config = config
        self._options = options
        self._erasures = erasures
        self._disk_cache = None
        if prefix_files:
            self._disk_cache = DiskCache(prefix_files, kv_cache, context, costs)
            kv_cache.before_eviction = self._disk_cache.save_evicted
        self._sequences = SequenceManager(kv_cache, self._disk_cache, config.parallel)
        self._scheduler = PriorityScheduler(self._sequences, config.parallel)
        steady = config.on_gpu == 1 if options.steady_batches is None else options.steady_batches
        self._steady = SteadyBatches(kv_cache, context, steady)
        self._image_encoder = ImageEncoder(prefix_files.for_images() if prefix_files else None)
        self._cores = cores or FairLock()
        self._image_ran_alone = False
        self._model_drafter = drafter
        self._drafters: list[speculative.Drafter] = []
        if options.speculative:
            self._drafters.append(speculative.NgramDrafter())
        if options.force_tokens:
            self._drafters.append(speculative.GrammarDrafter())
        if options.speculative and drafter:
            self._drafters.append(drafter)
        self._lookahead = LookaheadDrafter()
        if options.speculative and context.max_alternatives:
            self._drafters.append(self._lookahead)

    @property
    def busy(self) -> bool:
        """Whether `step` has work. Idle jobs don't count."""
        has_requests = self.has_ordinary_requests or self._scheduler.low.has_requests
        return has_requests or self.kv_cache.growing

    @property
    def has_ordinary_requests(self) -> bool:
        return self._scheduler.ordinary.has_requests

    @property
    def has_unsaved_prefixes(self) -> bool:
        return bool(self._disk_cache and self._disk_cache.changed)

    @property
    def gauges(self) -> tuple[int, int, int]:
        """The used KV cells, the KV cache's size, and the queue depth in choices."""
        return self.kv_cache.used, self._context.cells, self._scheduler.ordinary.queue_depth

    @property
    def running_jobs(self) -> int:
        """How many requests a step serves. Any more that hold cells are waiting for their turn."""
        jobs = {sequence.generation.job for sequence in self._sequences.running}
        return min(self._config.parallel, sum(not job.idle_priority for job in jobs))

    def prepare(self, job: Job) -> list[Generation]:
        """Build a job's generations for `submit`. This can be slow, so any thread may do it."""
        if not job.prompt or len(job.prompt) + job.max_tokens > self._config.n_ctx:
            raise ValueError("a job needs a prompt, and must fit in n_ctx with its reply")
        if not self._options.prefix_caching or job.retention.cache == "none":
            job = replace(job, salt=secrets.token_hex())
        if self._disk_cache:  # Headers are cached, so the engine's thread won't have to parse them.
            self._disk_cache.files.headers(job.salt)
        return [Generation(job, i, self._vocabulary, self._options) for i in range(job.choices)]

    def submit(self, job: Job | list[Generation]) -> None:
        """Queue a job, or the result of `prepare`."""
        generations = self.prepare(job) if isinstance(job, Job) else job
        if not self.busy:
            self.kv_cache.allow_growth()  # Another failed growth would stall no stream now.
        for suspended in self._scheduler.add(generations):
            self._image_encoder.cancel(suspended)  # The encoder would take turns on the cores.
        self.drop_erased()

    def is_erased(self, retention: Retention) -> bool:
        """Whether a request's text has expired, or had been erased by the last `drop_erased`."""
        return self._erasures is not None and self._erasures.forbids(retention)

    def drop_erased(self) -> None:
        """Drop what has been erased or has expired. A running reply is dropped after its end."""
        if self._erasures:
            self._erasures.refresh()
        self.kv_cache.drop_erased(self.is_erased)
        if self._model_drafter:
            running = [sequence.generation for sequence in self._sequences.running]
            self._model_drafter.drop_erased(self.is_erased, running)
        self._image_encoder.drop(self.is_erased)

    def withdraw(self, job: int) -> None:
        """Stop the job. Its tokens stay cached, and its images are still encoded for later."""
        if self._disk_cache:
            self._disk_cache.forget(job)
        self._scheduler.remove(job)

    def cancel(self, job: int) -> None:
        self.withdraw(job)
        self._image_encoder.cancel(job)

    def step(self) -> list[Output]:
        if failures := self._collect_images():
            return failures
        batch, fits = self._schedule()
        rows = self._decode(batch) if batch else None
        if rows is None:
            return [] if fits else self._out_of_memory()
        return self._update(batch, rows)

    def save_next_prefix(self) -> None:
        if self._disk_cache:
            self._disk_cache.save_next()

    def close(self) -> None:
        self._image_encoder.close()
        for sequence in list(self._sequences.running):
            self._scheduler.active.retire(sequence)
        self.drop_erased()
        if self._disk_cache:
            self._disk_cache.save_all()

    def _collect_images(self) -> list[Output]:
        """Ask for the chunks that sequences have reached, and take those that are encoded."""
        errors: dict[int, BaseException] = {}
        for sequence in self._sequences.running:
            job = sequence.generation.job
            if not job.image_chunks or sequence.encoded or not (chunk := sequence.next_chunk):
                continue
            encoding = sequence.encoding or self._image_encoder.submit(job, chunk)
            sequence.encoding = encoding
            if not encoding.done():
                continue
            if error := encoding.exception():
                errors[job.id] = error
            else:
                sequence.encoded = encoding.result()
                sequence.generation.stats.encoded += (
                    0 if sequence.encoded.cached else chunk.layout.rows
                )
        return [
            self._fail(job, _job_error(error, "encoding an image")) for job, error in errors.items()
        ]

    def _schedule(self) -> tuple[Batch, bool]:
        """Return the next batch, and whether the running sequences fit in the KV cache."""
        scheduler, kv_cache, context = self._scheduler.active, self.kv_cache, self._context
        running = self._sequences.running
        if self._disk_cache:
            self._disk_cache.begin_step(self._sequences.streaming)
        kv_cache.finish_growth(0.0 if running else WAIT_SECONDS)
        scheduler.begin_step(self._steady.may_change(scheduler.batch_size))
        if not running:
            if self._disk_cache:
                self._disk_cache.wait_for_read(WAIT_SECONDS)
            return {}, True
        # If this fails, only one sequence is left. Evictions may have made `kv_cache.uncounted` an
        # overestimate, so try to decode anyway unless `kv_cache.used` alone rules that out.
        fits = scheduler.preempt_until_fits()
        if not fits and running[0].pending > context.cells - kv_cache.used:
            return {}, False
        sequences = scheduler.next_batch()
        if alone := self._image_to_run_alone(sequences):
            return {alone: alone.next_input(min(alone.demand().tokens, context.max_batch))}, fits
        if not (sequences := [sequence for sequence in sequences if _shares_batch(sequence)]):
            encodings = [sequence.encoding for sequence in running if sequence.encoding]
            wait(encodings, WAIT_SECONDS, "FIRST_COMPLETED")
            return {}, True
        counts, max_tokens = schedule_tokens(
            sequences, running, self.costs, context.max_batch, self.prefill_step_seconds
        )
        if scoring := [i for i, sequence in enumerate(sequences) if sequence.generation.unscored]:
            # Each scored token needs a row of logits, of which a batch has few. Drafts get none.
            share = 1 + (context.max_outputs - len(sequences)) // len(scoring)
            for i in scoring:
                counts[i] = min(counts[i], share)
            max_tokens = sum(counts)
        max_tokens = min(max_tokens, kv_cache.free)
        drafters = [] if self._steady.is_crowd(len(sequences)) else self._drafters
        speculative.propose(drafters, sequences, counts, max_tokens, context, self.costs)
        return {s: s.next_input(n) for s, n in zip(sequences, counts, strict=True) if n}, fits

    def _image_to_run_alone(self, sequences: list[Sequence]) -> Sequence | None:
        """An encoded chunk that needs a step of its own. Such steps alternate with the others."""
        ready = (s for s in sequences if s.encoded and not _shares_batch(s))
        alone = None if self._image_ran_alone else next(ready, None)
        self._image_ran_alone = alone is not None
        return alone

    def _decode(self, batch: Batch) -> list[LogitsRow] | None:
        """Return the logits, or None if the context has too few free cells for the batch."""
        size = sum(len(each.tokens) + len(each.alternatives) for each in batch.values())
        prefill = any(sequence.prefilling for sequence in batch)
        try:
            with self._cores:
                began = time.perf_counter()
                speculative.checkpoint_before_drafts(batch, self._context)
                rows = self._steady.decode(list(batch.values()), prefill)
        except KVCacheFull:
            self.kv_cache.record_refused_batch(size)
            return None
        self.costs.record(size, time.perf_counter() - began, prefill)
        return rows

    def _update(self, batch: Batch, rows: list[LogitsRow]) -> list[Output]:
        outputs: list[Output] = []
        failed: dict[int, SimonError] = {}
        row = 0
        for sequence, decoded in batch.items():
            generation = sequence.generation
            try:
                self._update_sequence(sequence, decoded, rows[row : row + decoded.n_rows])
            except Exception as error:
                failed[generation.job.id] = _job_error(error, "sampling")
            row += decoded.n_rows
            if not sequence.prefilling:  # Forced tokens can exist before the prefill has ended.
                outputs += generation.take_outputs()
                if generation.finished:
                    self._scheduler.active.retire(sequence)
            elif generation.job.reports_progress and not generation.stats.first_token_at:
                total, done = len(generation.job.prompt), len(sequence.slot.tokens)
                progress = Prefilling(total, generation.stats.cached, min(done, total))
                outputs.append(ProgressOutput(generation.job.id, progress))
        return outputs + [self._fail(job, error) for job, error in failed.items()]

    def _update_sequence(
        self, sequence: Sequence, decoded: SequenceInput, rows: list[LogitsRow]
    ) -> None:
        slot, stats = sequence.slot, sequence.generation.stats
        start = len(slot.tokens)
        self.kv_cache.append(slot, decoded.tokens)
        stats.evaluated += max(0, min(len(slot.tokens), slot.prompt_length) - start)
        if sequence.encoded and ImageToken.of(slot.tokens[-1]).row + 1 == len(
            sequence.encoded.embeddings
        ):
            sequence.encoding = sequence.encoded = None
        if sequence.prefilling and len(slot.tokens) in sequence.checkpoints:
            self.kv_cache.checkpoint(slot, keep=sequence.generation.job.checkpoints)
        if sequence.pending <= 0:
            sequence.prefilling = False
            stats.first_token_at = stats.first_token_at or time.monotonic()
        if any(map(_is_nan, rows)):
            raise ModelError(NOT_A_NUMBER)
        if (scorer := sequence.generation.prompt_scorer) and scorer.unscored:
            scorer.add(start, rows)
            rows = [] if sequence.prefilling else rows[-1:]
        sequence.last_logits = None
        if rows:
            row = speculative.sample_and_verify(sequence, rows, self.kv_cache)
            is_alone = len(self._sequences.running) == 1
            # A correction widens the draft model's steps, whose cost is known only on the CPU.
            corrects = self._model_drafter and is_alone and not self._config.gpu_layers
            if corrects and not isinstance(row, TopCandidates):
                sequence.last_logits = row.copy()
        if decoded.alternatives:
            self._lookahead.observe(sequence, decoded, rows)

    def _out_of_memory(self) -> list[Output]:
        """The only running sequence doesn't fit: try a minimal growth, or else fail its job."""
        (sequence,) = self._sequences.running
        if self.kv_cache.grow_just_enough(sequence.pending):
            return []
        error = Unavailable(
            f"memory ran out with {self._context.cells:,} tokens in the KV cache; "
            "shorten the conversation or free some memory"
        )
        return [self._fail(sequence.generation.job.id, error)]

    def _fail(self, job: int, error: SimonError) -> JobFailure:
        self.cancel(job)
        return JobFailure(job, error)


def _shares_batch(sequence: Sequence) -> bool:
    """Whether the sequence's next tokens can be decoded now, beside other sequences'."""
    if not sequence.generation.job.image_chunks or not (chunk := sequence.next_chunk):
        return True
    return bool(sequence.encoded) and chunk.layout.shares_batch


def _is_nan(row: LogitsRow) -> bool:
    """A NaN in any layer spreads to every logit, so the first one shows it."""
    return math.isnan(row.scores[0] if isinstance(row, TopCandidates) else row[0])


def _job_error(error: BaseException, activity: str) -> SimonError:
    if isinstance(error, SimonError):
        return error
    log.error("%s failed", activity, exc_info=error)
    return SimonError(f"{activity} failed; the server's log says why")
