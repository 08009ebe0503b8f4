"""The scheduler: admission, priority and preemption. `chunked_prefill` sizes each step.

Requests are admitted in order of arrival, but every request's first choice (of its `n`) goes before
any request's second. A step decodes at most `parallel` sequences. More than that can be running:
they keep their KV cells and take turns, so sharing the batch recomputes nothing.

A request with a short prompt may overtake: start before earlier ones that wait. If it doesn't fit
in the KV cache, it preempts a sequence that has much more left to do. The request at the head of
the queue in turn preempts those that overtook it, so it is never starved.

Idle jobs have the lowest priority. They run one at a time, newest first, while no request waits or
runs, and any request preempts them at once.
"""

import itertools
import time
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from simonlm.engine.disk_cache import DiskCache
from simonlm.engine.generation import Generation
from simonlm.engine.kv_cache_manager import KVCacheManager, common_length
from simonlm.engine.sequence import Sequence

MIN_SHARED_PREFIX_TOKENS = 16
"""A shared prefix of fewer tokens is quicker to evaluate twice than to wait for."""
HEADROOM_CELLS = 32
"""Cells for each running reply to grow into, so that a newcomer isn't preempted at once."""
SHORT_PROMPT_TOKENS = 512
"""A request with at most this many tokens to prefill may start before earlier ones that wait."""
SHORT_REPLY_TOKENS = 256
"""A reply is taken for a short one until it has this many tokens."""
MIN_RUN_STEPS = 32
"""To avoid thrashing, a resumed sequence runs this many steps before another may preempt it again.
`preempt_until_fits` ignores this, and short requests may preempt a job's extra choices sooner."""
MAX_OVERTAKERS = 8
"""How many more requests may jump the queue once its head is blocked only by others that did."""
MAX_PREEMPTORS = 2
"""While this many still-short replies run in cells taken by preemption, a request with a large
`max_tokens` may not preempt. Under overload, each would make another reply recompute its tokens."""
GROWTH_LEAD_CELLS = 512
"""Start growing the KV cache when fewer cells are free, so replies can go on while it allocates."""
RETRY_STEPS = 8
"""Steps between retries of a blocked queue, unless a job comes or goes. Counting cells is slow."""
MAX_IDLE_JOBS = 8


@dataclass(eq=False)
class Ticket:
    """The scheduling state of one of a request's `n` choices, whether waiting or running."""

    generation: Generation
    arrival: int
    never_overtakes: bool
    uncached: int | None = None
    """The number of tokens to prefill, as of the last look-up in the prefix cache."""
    short_prompt: bool = False
    preempted: bool = False
    preemptor: bool = False
    """Whether this choice started by preempting another, or ahead of a preempted one that waits."""
    not_before: int = 0
    """The earliest step for readmission after a preemption, unless another sequence ends."""
    overtakers: int = 0
    max_length: int = 0
    """The most tokens that this choice has had in the KV cache. Steps up to there recompute."""
    steps_run: int = 0
    """The steps since the last admission, except those that only recomputed evicted tokens."""
    last_step: int = -1

    @property
    def job(self) -> int:
        return self.generation.job.id

    @property
    def tokens_left(self) -> int:
        return self.generation.job.max_tokens - self.generation.n_generated

    @property
    def may_overtake(self) -> bool:
        if self.preempted or self.never_overtakes or self.uncached is None:
            return False
        return self.uncached <= SHORT_PROMPT_TOKENS

    @property
    def expected_tokens(self) -> int:
        """The work of a request that hasn't started, if its reply is short."""
        return (self.uncached or 0) + min(self.tokens_left, SHORT_REPLY_TOKENS)

    @property
    def still_short(self) -> bool:
        return self.short_prompt and self.generation.n_generated < SHORT_REPLY_TOKENS


class Scheduler:
    def __init__(
        self, kv_cache: KVCacheManager, disk_cache: DiskCache | None, parallel: int, max_idle: int
    ) -> None:
        self.waiting: list[Ticket] = []
        self.running: list[Sequence] = []
        """Both `waiting` and `running` are in order of arrival."""
        self.idle_jobs: deque[Generation] = deque(maxlen=max_idle)
        self._tickets: dict[Sequence, Ticket] = {}
        self._kv_cache = kv_cache
        self._disk_cache = disk_cache
        self._parallel = parallel
        # The spare slot lets a preempted sequence keep its cells while a newcomer runs.
        self._max_running = max(min(parallel, len(kv_cache.slots)), len(kv_cache.slots) - 1)
        self._arrivals = itertools.count()
        self._step = self._retry_at = self._rotate_at = 0
        self._batch: list[Sequence] = []

    @property
    def idle_ticket(self) -> Ticket | None:
        """The idle-priority job now in `waiting` or `running`, if any. It is always alone there."""
        return next((t for t in self._all_tickets() if t.generation.job.idle_priority), None)

    @property
    def queue_depth(self) -> int:
        """How many choices wait for admission or a place in the batch. Idle jobs don't count."""
        waiting = 0 if self.idle_ticket else len(self.waiting)
        return waiting + max(0, len(self.running) - self._parallel)

    @property
    def streaming(self) -> bool:
        """Whether any sequence is decoding, so that its client would notice a long step."""
        return not all(sequence.prefilling for sequence in self.running)

    def add(self, generations: list[Generation]) -> None:
        if generations[0].job.idle_priority:
            self.idle_jobs += generations
            return
        if idle := self.idle_ticket:
            self.remove(idle.job)  # Its cells stay cached, so it resumes where it was preempted.
            self.idle_jobs.append(idle.generation)
        for generation in generations:
            # `parallel=1` asks for one reply at a time, so only a low `max_tokens` jumps the queue.
            never_overtakes = self._parallel == 1 and generation.job.max_tokens > SHORT_REPLY_TOKENS
            self.waiting.append(Ticket(generation, next(self._arrivals), never_overtakes))
        self._retry_at = 0

    def select_idle_job(self) -> bool:
        """Queue the newest idle job if nothing waits or runs. True if one is queued or running."""
        if self.idle_jobs and not self._all_tickets():
            self.waiting.append(Ticket(self.idle_jobs.pop(), next(self._arrivals), False))
        return self.idle_ticket is not None

    def admit(self) -> None:
        self._step += 1
        if not self.waiting or (self.running and self._step < self._retry_at):
            return
        queue = self._queue()
        share = self._parallel // len({ticket.job for ticket in self._all_tickets()})
        left_waiting: set[int] = set()
        for index, (siblings, ticket) in enumerate(queue):
            if ticket.job in left_waiting:
                continue
            if siblings >= max(1, share) and len(self.running) >= self._parallel:
                return
            if (prefix := self._cached_cells(ticket)) is None:
                left_waiting.add(ticket.job)
                continue
            victims = self._victims_for(ticket, prefix, first=not siblings)
            if victims is None:
                self._overtake(ticket, prefix, [t for n, t in queue[index + 1 :] if not n])
                self._retry_at = self._step + RETRY_STEPS
                return
            if not self._start(ticket, prefix, victims):
                left_waiting.add(ticket.job)

    def preempt_until_fits(self) -> bool:
        """Free the cells that the running sequences need. False if even one alone won't fit."""
        if self._step % MIN_RUN_STEPS == 0 and self.streaming:
            self._kv_cache.grow_in_background(GROWTH_LEAD_CELLS)
        while not self._kv_cache.ensure_free(sum(sequence.pending for sequence in self.running)):
            if len(self.running) < 2:
                return False
            self._preempt(max(self.running, key=self._preemption_order))
        return True

    def next_batch(self) -> list[Sequence]:
        """The sequences of this step, oldest first. Requests take turns, whatever their `n`."""
        if len(self.running) <= self._parallel:
            self._batch = self.running
        elif self._step >= self._rotate_at:
            self._batch = self._round_robin()
            # Rotate a wide batch less often: a GPU rebuilds its graph when the sequences change.
            self._rotate_at = self._step + self._parallel // 8
        for sequence in self._batch:
            ticket = self._tickets[sequence]
            ticket.last_step = self._step
            if len(sequence.slot.tokens) > ticket.max_length:
                ticket.max_length = len(sequence.slot.tokens)
                ticket.steps_run += 1
        return self._batch

    def retire(self, sequence: Sequence) -> None:
        """End the sequence. That may unblock the queue, so reset every retry delay."""
        self._release(sequence)
        self._kv_cache.uncounted = 0
        self._retry_at = 0
        for ticket in self.waiting:
            ticket.not_before = 0

    def remove(self, job: int) -> None:
        self.waiting = [ticket for ticket in self.waiting if ticket.job != job]
        self._retry_at = 0
        if self._disk_cache:
            self._disk_cache.forget(job)
        for sequence in [s for s in self.running if s.generation.job.id == job]:
            self.retire(sequence)

    def _all_tickets(self) -> list[Ticket]:
        return [*self._tickets.values(), *self.waiting]

    def _queue(self) -> list[tuple[int, Ticket]]:
        """Waiting choices in admission order, each with how many of its request's are ahead."""
        siblings = Counter(ticket.job for ticket in self._tickets.values())
        queue = []
        for ticket in self.waiting:
            queue.append((siblings[ticket.job], ticket))
            siblings[ticket.job] += 1
        return sorted(queue, key=lambda pair: pair[0])

    def _cached_cells(self, ticket: Ticket) -> list[int] | None:
        """The longest cached prefix's cells. None while another sequence prefills a longer one."""
        reusable, salt = ticket.generation.reusable, ticket.generation.job.salt
        source, cached = self._kv_cache.match(reusable, salt)
        if self._wait_for_shared_prefix(reusable, salt, cached):
            return None
        ticket.uncached = len(ticket.generation.tokens) - cached
        return source.cells[:cached] if source else []

    def _victims_for(self, ticket: Ticket, prefix: list[int], first: bool) -> list[Sequence] | None:
        """The sequences that the head of the queue may preempt to start. None if it must wait."""
        if not self._is_due(ticket):
            return None
        if self._fits(ticket, prefix):
            return []
        if not first:
            return None
        if ticket.may_overtake and (victims := self._victims_of_short(ticket, prefix)):
            return victims
        overtakers = self._overtakers_of(ticket).items()
        victims = [s for s, t in overtakers if not t.still_short and t.steps_run >= MIN_RUN_STEPS]
        return victims if victims and self._fits(ticket, prefix, victims) else None

    def _is_due(self, ticket: Ticket) -> bool:
        """Whether the choice may start now, if it fits. A preempted one waits for `not_before`.

        A long prompt waits while `parallel` earlier replies are still short, as they may end soon.
        """
        if ticket.preempted:
            return not self.running or self._step >= ticket.not_before
        earlier = sum(
            other.arrival < ticket.arrival and other.generation.n_generated < SHORT_REPLY_TOKENS
            for other in self._tickets.values()
        )
        return ticket.may_overtake or earlier < self._parallel

    def _overtake(self, head: Ticket, head_prefix: list[int], behind: list[Ticket]) -> None:
        """Start the short requests behind the blocked `head`, the shortest first."""
        for ticket in behind:
            if ticket.uncached is None:
                self._cached_cells(ticket)
        short = [ticket for ticket in behind if ticket.may_overtake]
        for ticket in sorted(short, key=lambda ticket: ticket.expected_tokens):
            overtakers = self._overtakers_of(head)
            delays_head = self._is_due(head) and self._fits(head, head_prefix, overtakers)
            if delays_head and head.overtakers >= MAX_OVERTAKERS:
                return
            if head.preempted and not self._may_preempt(ticket):
                return
            if (prefix := self._cached_cells(ticket)) is None or not ticket.may_overtake:
                continue
            victims = [] if self._fits(ticket, prefix) else self._victims_of_short(ticket, prefix)
            if victims is None:
                return
            if self._start(ticket, prefix, victims):
                ticket.preemptor |= head.preempted
                if delays_head:
                    head.overtakers += 1

    def _overtakers_of(self, ticket: Ticket) -> dict[Sequence, Ticket]:
        return {s: other for s, other in self._tickets.items() if other.arrival > ticket.arrival}

    def _may_preempt(self, ticket: Ticket) -> bool:
        preemptors = sum(other.preemptor and other.still_short for other in self._tickets.values())
        return ticket.tokens_left <= SHORT_REPLY_TOKENS or preemptors < MAX_PREEMPTORS

    def _victims_of_short(self, ticket: Ticket, prefix: list[int]) -> list[Sequence] | None:
        """The sequences that a short request may preempt: only those with more work left."""
        if not self._may_preempt(ticket):
            return None
        bounded = ticket.tokens_left <= SHORT_REPLY_TOKENS
        # A reply with a large `max_tokens` may prove as long as its victim's, so the victim first
        # runs for a while: longer if no slot is spare, as it would then lose all its cached cells.
        min_steps = SHORT_REPLY_TOKENS if len(self.running) >= self._max_running else MIN_RUN_STEPS
        min_work = ticket.expected_tokens + MIN_RUN_STEPS
        victims = []
        for sequence, other in self._tickets.items():
            has_more_work = sequence.pending + other.tokens_left > min_work
            known_longer = bounded or sequence.pending > SHORT_PROMPT_TOKENS
            if other.preempted:
                ran_enough = other.steps_run >= (MIN_RUN_STEPS if known_longer else min_steps)
            else:
                ran_enough = known_longer or other.steps_run >= min_steps
            if has_more_work and (ran_enough or self._has_running_sibling(other)):
                victims.append(sequence)
        return victims if victims and self._fits(ticket, prefix, victims) else None

    def _fits(self, ticket: Ticket, prefix: list[int], without: Collection[Sequence] = ()) -> bool:
        staying = [sequence for sequence in self.running if sequence not in without]
        if not staying:
            return True
        needed = len(ticket.generation.tokens) - len(prefix)
        needed += sum(sequence.pending + HEADROOM_CELLS for sequence in staying)
        freed = [sequence.slot for sequence in without]
        return len(staying) < self._max_running and self._kv_cache.could_hold(needed, prefix, freed)

    def _start(self, ticket: Ticket, prefix: list[int], victims: list[Sequence]) -> bool:
        """Admit the choice, or return False while it waits for KV cache growth or a disk read."""
        generation, stats = ticket.generation, ticket.generation.stats
        reusable, salt = generation.reusable, generation.job.salt
        stats.admitted_at = stats.admitted_at or time.monotonic()
        needed = len(generation.tokens) - len(prefix) + sum(s.pending for s in self.running)
        if self.streaming and self._kv_cache.grow_in_background(needed):
            return False
        if self._disk_cache and not self._disk_cache.fetch(ticket.job, reusable, salt, len(prefix)):
            return False
        while victims and not self._fits(ticket, prefix):
            victims.remove(victim := max(victims, key=self._preemption_order))
            self._preempt(victim)
            ticket.preemptor = True
        if self._disk_cache:
            self._disk_cache.restore(ticket.job, salt, generation.job.retention)
        slot = self._kv_cache.acquire(reusable, salt)
        slot.prompt_length, slot.retention = len(generation.job.prompt), generation.job.retention
        if not stats.first_token_at and not stats.evaluated:
            stats.cached = min(len(slot.tokens), slot.prompt_length)
        if not ticket.preempted:
            ticket.short_prompt = ticket.may_overtake
        ticket.steps_run = ticket.overtakers = 0
        self.waiting.remove(ticket)
        self._tickets[Sequence(generation, slot, self._kv_cache.needs_checkpoints)] = ticket
        self.running = sorted(self._tickets, key=lambda sequence: self._tickets[sequence].arrival)
        self._rotate_at = 0
        return True

    def _preemption_order(self, sequence: Sequence) -> tuple[bool, bool, bool, int]:
        """A sort key: the sequence with the greatest key is preempted first."""
        ticket = self._tickets[sequence]
        just_begun = ticket.short_prompt and ticket.generation.n_generated < SHORT_REPLY_TOKENS // 2
        return (
            self._has_running_sibling(ticket),
            not just_begun,
            ticket.tokens_left > SHORT_REPLY_TOKENS,
            ticket.arrival,
        )

    def _has_running_sibling(self, ticket: Ticket) -> bool:
        """Whether an earlier choice of the same request is running."""
        running = self._tickets.values()
        return any(other.job == ticket.job and other.arrival < ticket.arrival for other in running)

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence's cells stay cached, so it recomputes only those that get evicted."""
        ticket = self._release(sequence)
        ticket.preempted, ticket.not_before = True, self._step + MIN_RUN_STEPS
        self.waiting = sorted([*self.waiting, ticket], key=lambda ticket: ticket.arrival)

    def _release(self, sequence: Sequence) -> Ticket:
        self.running = [other for other in self.running if other is not sequence]
        self._kv_cache.release(sequence.slot)
        self._rotate_at = 0
        return self._tickets.pop(sequence)

    def _round_robin(self) -> list[Sequence]:
        job_steps: dict[int, int] = {}
        for ticket in self._tickets.values():
            job_steps[ticket.job] = max(ticket.last_step, job_steps.get(ticket.job, -1))
        taken: Counter[int] = Counter()
        order = {}
        for sequence in sorted(self.running, key=lambda s: self._tickets[s].last_step):
            ticket = self._tickets[sequence]
            order[sequence] = taken[ticket.job], job_steps[ticket.job], ticket.steps_run
            taken[ticket.job] += 1
        chosen = set(sorted(order, key=order.__getitem__)[: self._parallel])
        return [sequence for sequence in self.running if sequence in chosen]

    def _wait_for_shared_prefix(self, tokens: list[int], salt: str, cached: int) -> bool:
        """Whether a running sequence is about to prefill much of `tokens`, to be shared then."""
        for leader in self.running:
            if leader.prefilling and leader.generation.job.salt == salt:
                shared = common_length(leader.generation.tokens, tokens)
                if shared >= cached + MIN_SHARED_PREFIX_TOKENS and shared > len(leader.slot.tokens):
                    if self._kv_cache.needs_checkpoints:
                        leader.checkpoints.add(shared)
                    return True
        return False
