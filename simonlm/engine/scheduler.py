"""Who runs and who waits: admission, preemption, and taking turns in the batch.

Requests are admitted in order of arrival, a choice of each before a second of any. A step decodes
at most `parallel` sequences. More than that can be running: they keep their KV cells and take
turns, so sharing the batch recomputes nothing.

A request with a short prompt doesn't wait for those ahead of it. Where the KV cache has no room for
it, it preempts a sequence that has much more left to do. The request at the head of the queue in
turn preempts those that overtook it, so it is never starved.
"""

import itertools
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from simonlm.engine.disk_cache import DiskCache
from simonlm.engine.generation import Generation
from simonlm.engine.kv_cache_manager import KVCacheManager, common_length
from simonlm.engine.sequence import Sequence

WORTH_WAITING_FOR = 16
"""A shared prefix of fewer tokens is quicker to evaluate twice than to wait for."""
HEADROOM = 32
"""Cells for each running reply to grow into, so that a newcomer isn't preempted at once."""
SHORT_PROMPT = 512
"""The most uncached tokens of a prompt that may overtake the queue."""
SHORT_REPLY = 256
"""A reply is taken for a short one until it has this many tokens."""
MIN_RUN = 32
"""Steps of new work between two preemptions of a sequence, which keeps it from thrashing."""
MAX_OVERTAKERS = 8
"""How many may pass the head of the queue while only earlier overtakers keep it out."""
MAX_PREEMPTORS = 2
"""How many short replies with no small limit run at a time in room that they took from others.

Under overload, each would otherwise make another reply recompute its tokens.
"""
GROWTH_LEAD = 512
"""The cells that replies may still take while a larger KV cache is allocated."""
RETRY_STEPS = 8
"""Counting shared cells is slow, so a blocked queue is looked at this seldom, or on a change."""


@dataclass(eq=False)
class Ticket:
    """The scheduler's record of one choice, from its arrival to its end."""

    generation: Generation
    arrival: int
    keeps_its_turn: bool
    """Whether it is queued like a long prompt, however short its own is."""
    uncached: int | None = None
    """The tokens that it had to prefill when it was last looked at."""
    short_prompt: bool = False
    preempted: bool = False
    preemptor: bool = False
    """Whether it started by preempting another, or ahead of one that was preempted."""
    not_before: int = 0
    """The step before which it isn't admitted again, unless another sequence ends."""
    overtakers: int = 0
    furthest: int = 0
    """The most tokens that its slot has held. Work below that is recomputation."""
    run: int = 0
    """Steps of new work since it was last admitted."""
    last_turn: int = -1

    @property
    def job(self) -> int:
        return self.generation.job.id

    @property
    def tokens_left(self) -> int:
        return self.generation.job.max_tokens - self.generation.written

    @property
    def may_overtake(self) -> bool:
        if self.preempted or self.keeps_its_turn or self.uncached is None:
            return False
        return self.uncached <= SHORT_PROMPT

    @property
    def expected_tokens(self) -> int:
        """The work of a request that hasn't started, if its reply is short."""
        return (self.uncached or 0) + min(self.tokens_left, SHORT_REPLY)

    @property
    def still_short(self) -> bool:
        return self.short_prompt and self.generation.written < SHORT_REPLY


class Scheduler:
    def __init__(
        self, pool: KVCacheManager, keeper: DiskCache | None, parallel: int, rewinds_freely: bool
    ) -> None:
        self.waiting: list[Ticket] = []
        """In order of arrival."""
        self.running: list[Sequence] = []
        """In order of arrival."""
        self._tickets: dict[Sequence, Ticket] = {}
        self._pool = pool
        self._keeper = keeper
        self._parallel = parallel
        # The spare slot lets a preempted sequence keep its cells while a newcomer runs.
        self._max_running = max(min(parallel, len(pool.slots)), len(pool.slots) - 1)
        self._rewinds_freely = rewinds_freely
        self._arrivals = itertools.count()
        self._step = self._retry_at = self._rotate_at = 0
        self._batch: list[Sequence] = []

    @property
    def queued(self) -> int:
        """The choices that the next step has no place for."""
        return len(self.waiting) + max(0, len(self.running) - self._parallel)

    @property
    def streaming(self) -> bool:
        """Whether a pause would show in a reply."""
        return not all(sequence.reading for sequence in self.running)

    def add(self, generations: list[Generation]) -> None:
        for generation in generations:
            # `parallel=1` asks for one reply at a time, so only one known to be short joins it.
            keeps_its_turn = self._parallel == 1 and generation.job.max_tokens > SHORT_REPLY
            self.waiting.append(Ticket(generation, next(self._arrivals), keeps_its_turn))
        self._retry_at = 0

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

    def make_room(self) -> bool:
        """Free the cells that the running sequences need. False if even one alone won't fit."""
        if self._step % MIN_RUN == 0 and self.streaming:
            self._pool.grow_in_background(GROWTH_LEAD)
        while not self._pool.make_room(sum(sequence.pending for sequence in self.running)):
            if len(self.running) < 2:
                return False
            self._preempt(max(self.running, key=self._preemption_order))
        return True

    def next_batch(self) -> list[Sequence]:
        """The sequences of this step, oldest first. Requests take turns, whatever their `n`."""
        if len(self.running) <= self._parallel:
            self._batch = self.running
        elif self._step >= self._rotate_at:
            self._batch = self._longest_without_a_turn()
            # A GPU, whose batch is wide, builds its graph again when the sequences change.
            self._rotate_at = self._step + self._parallel // 8
        for sequence in self._batch:
            ticket = self._tickets[sequence]
            ticket.last_turn = self._step
            if len(sequence.slot.tokens) > ticket.furthest:
                ticket.furthest = len(sequence.slot.tokens)
                ticket.run += 1
        return self._batch

    def retire(self, sequence: Sequence) -> None:
        """The sequence has ended, so whatever kept others out may have gone with it."""
        self._release(sequence)
        self._pool.uncounted = 0
        self._retry_at = 0
        for ticket in self.waiting:
            ticket.not_before = 0

    def remove(self, job: int) -> None:
        self.waiting = [ticket for ticket in self.waiting if ticket.job != job]
        self._retry_at = 0
        if self._keeper:
            self._keeper.forget(job)
        for sequence in [s for s in self.running if s.generation.job.id == job]:
            self.retire(sequence)

    def _all_tickets(self) -> list[Ticket]:
        return [*self._tickets.values(), *self.waiting]

    def _queue(self) -> list[tuple[int, Ticket]]:
        """The waiting, each with the number of its request's choices that are ahead of it."""
        ahead = Counter(ticket.job for ticket in self._tickets.values())
        queue = []
        for ticket in self.waiting:
            queue.append((ahead[ticket.job], ticket))
            ahead[ticket.job] += 1
        return sorted(queue, key=lambda entry: entry[0])

    def _cached_cells(self, ticket: Ticket) -> list[int] | None:
        """The cells of its longest cached prefix. None while another is prefilling a longer one."""
        # The last token is always evaluated, for its logits.
        reusable, salt = ticket.generation.tokens[:-1], ticket.generation.job.salt
        source, cached = self._pool.match(reusable, salt)
        if self._is_being_read(reusable, salt, cached):
            return None
        ticket.uncached = len(ticket.generation.tokens) - cached
        return source.cells[:cached] if source else []

    def _victims_for(self, ticket: Ticket, prefix: list[int], first: bool) -> list[Sequence] | None:
        """For the head of the queue: whom it may preempt if it must. None if it has to wait."""
        if not self._is_due(ticket):
            return None
        if self._fits(ticket, prefix):
            return []
        if not first:
            return None
        if ticket.may_overtake and (victims := self._victims_of_short(ticket, prefix)):
            return victims
        victims = [
            sequence
            for sequence, other in self._tickets.items()
            if other.arrival > ticket.arrival and not other.still_short and other.run >= MIN_RUN
        ]
        return victims if victims and self._fits(ticket, prefix, victims) else None

    def _is_due(self, ticket: Ticket) -> bool:
        """A long prompt waits while a whole batch of earlier requests may yet end soon."""
        if ticket.preempted:
            return not self.running or self._step >= ticket.not_before
        earlier = sum(
            other.arrival < ticket.arrival and other.generation.written < SHORT_REPLY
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
            later = [s for s, other in self._tickets.items() if other.arrival > head.arrival]
            delays_head = self._is_due(head) and self._fits(head, head_prefix, later)
            if delays_head and head.overtakers >= MAX_OVERTAKERS:
                return
            if head.preempted and not self._may_take_room(ticket):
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

    def _may_take_room(self, ticket: Ticket) -> bool:
        preemptors = sum(other.preemptor and other.still_short for other in self._tickets.values())
        return ticket.tokens_left <= SHORT_REPLY or preemptors < MAX_PREEMPTORS

    def _victims_of_short(self, ticket: Ticket, prefix: list[int]) -> list[Sequence] | None:
        """Among equal requests there are none, since preempting would only add work."""
        if not self._may_take_room(ticket):
            return None
        bounded = ticket.tokens_left <= SHORT_REPLY
        # A reply with no small limit may prove as long as its victim's, so that runs first for a
        # while: for longer if it loses its slot, and so all its cells, than if it loses a few.
        least_run = SHORT_REPLY if len(self.running) >= self._max_running else MIN_RUN
        victims = []
        for sequence, other in self._tickets.items():
            has_more_to_do = sequence.pending + other.tokens_left > ticket.expected_tokens + MIN_RUN
            known_longer = bounded or sequence.pending > SHORT_PROMPT
            if other.preempted:
                has_had_a_turn = other.run >= (MIN_RUN if known_longer else least_run)
            else:
                has_had_a_turn = known_longer or other.run >= least_run
            if has_more_to_do and (has_had_a_turn or self._has_running_sibling(other)):
                victims.append(sequence)
        return victims if victims and self._fits(ticket, prefix, victims) else None

    def _fits(self, ticket: Ticket, prefix: list[int], without: Collection[Sequence] = ()) -> bool:
        staying = [sequence for sequence in self.running if sequence not in without]
        if not staying:
            return True
        wanted = len(ticket.generation.tokens) - len(prefix)
        wanted += sum(sequence.pending + HEADROOM for sequence in staying)
        return len(staying) < self._max_running and self._pool.could_hold(
            wanted, prefix, [sequence.slot for sequence in without]
        )

    def _start(self, ticket: Ticket, prefix: list[int], victims: list[Sequence]) -> bool:
        """False while the KV cache is growing for it, or its prefix is being read from disk."""
        generation, stats = ticket.generation, ticket.generation.stats
        reusable, salt = generation.tokens[:-1], generation.job.salt
        stats.admitted_at = stats.admitted_at or time.monotonic()
        wanted = len(generation.tokens) - len(prefix) + sum(s.pending for s in self.running)
        if self.streaming and self._pool.grow_in_background(wanted):
            return False
        if self._keeper and not self._keeper.fetch(ticket.job, reusable, salt, len(prefix)):
            return False
        while victims and not self._fits(ticket, prefix):
            victims.remove(victim := max(victims, key=self._preemption_order))
            self._preempt(victim)
            ticket.preemptor = True
        if self._keeper:
            self._keeper.restore(ticket.job, salt)
        slot = self._pool.acquire(reusable, salt)
        slot.prompt = len(generation.job.prompt)
        if not stats.first_token_at and not stats.evaluated:
            stats.cached = min(len(slot.tokens), slot.prompt)
        if not ticket.preempted:
            ticket.short_prompt = ticket.may_overtake
        ticket.run = ticket.overtakers = 0
        self.waiting.remove(ticket)
        self._tickets[Sequence(generation, slot, self._rewinds_freely)] = ticket
        self.running = sorted(self._tickets, key=lambda sequence: self._tickets[sequence].arrival)
        self._rotate_at = 0
        return True

    def _preemption_order(self, sequence: Sequence) -> tuple[bool, bool, bool, int]:
        """The greatest is preempted first."""
        ticket = self._tickets[sequence]
        just_begun = ticket.short_prompt and ticket.generation.written < SHORT_REPLY // 2
        return (
            self._has_running_sibling(ticket),
            not just_begun,
            ticket.tokens_left > SHORT_REPLY,
            ticket.arrival,
        )

    def _has_running_sibling(self, ticket: Ticket) -> bool:
        """Whether an earlier choice of the same request is running."""
        return any(
            t.job == ticket.job and t.arrival < ticket.arrival for t in self._tickets.values()
        )

    def _preempt(self, sequence: Sequence) -> None:
        """Its cells stay as an idle prefix, so it recomputes only those that are evicted."""
        ticket = self._release(sequence)
        ticket.preempted, ticket.not_before = True, self._step + MIN_RUN
        self.waiting = sorted([*self.waiting, ticket], key=lambda ticket: ticket.arrival)

    def _release(self, sequence: Sequence) -> Ticket:
        self.running = [other for other in self.running if other is not sequence]
        self._pool.release(sequence.slot)
        self._rotate_at = 0
        return self._tickets.pop(sequence)

    def _longest_without_a_turn(self) -> list[Sequence]:
        job_turns: dict[int, int] = {}
        for ticket in self._tickets.values():
            job_turns[ticket.job] = max(ticket.last_turn, job_turns.get(ticket.job, -1))
        taken: Counter[int] = Counter()
        order = {}
        for sequence in sorted(self.running, key=lambda s: self._tickets[s].last_turn):
            ticket = self._tickets[sequence]
            order[sequence] = taken[ticket.job], job_turns[ticket.job], ticket.run
            taken[ticket.job] += 1
        chosen = set(sorted(order, key=order.__getitem__)[: self._parallel])
        return [sequence for sequence in self.running if sequence in chosen]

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
