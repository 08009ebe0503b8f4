"""The KV pool's books: which slot holds which tokens, and what goes when room is short.

The contract: a slot's `tokens` are exactly what the context holds for it, and `used` is the
number of distinct cells, so a prefix that slots share counts once. `check` verifies the books.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from simonlm.engine.backend import Context, KVCacheFull, State

MAX_CHECKPOINTS = 8
TRIM_STEP = 256
GROWTH_RETRY_SECONDS = 30
"""A failed growth stalls every stream, so it isn't tried again at once."""


@dataclass(eq=False)
class Slot:
    id: int
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)
    checkpoints: dict[int, State] = field(default_factory=dict)
    salt: str = ""
    busy: bool = False
    last_used: int = 0
    prompt: int = 0
    """How long the prompt of its last job was."""


def common_length(a: list[int], b: list[int]) -> int:
    limit, at = min(len(a), len(b)), 0
    for stride in (512, 16, 1):
        while at + stride <= limit and a[at : at + stride] == b[at : at + stride]:
            at += stride
    return at


class KVCacheManager:
    def __init__(self, context: Context, limit: int) -> None:
        self.limit = limit
        self.uncounted = 0
        """The context has shown that at least this many cells are taken beyond `used`."""
        self.slots = [Slot(number) for number in range(context.slots)]
        self.before_eviction: Callable[[Slot], None] = lambda slot: None
        self.prepare_growth: Callable[[int], Future[Any] | None] = lambda cells: None
        """Allocates a pool of that size in the background, if it can."""
        self._growth: tuple[int, Future[Any]] | None = None
        self._context = context
        self._holders: Counter[int] = Counter()
        self._serial = itertools.count(1)
        self._grow_after = 0.0

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self._context.cells - self.used - self.uncounted

    def note_no_room(self, tokens: int) -> None:
        """The context refused a batch of this size, although our accounting shows room for it.

        A sliding window's checkpoint takes cells that we don't count. `uncounted` rises each time,
        so the next `make_room` grows, evicts or gives up, and the same batch isn't tried for ever.
        """
        self.uncounted += max(0, self.free - tokens) + 1

    def allow_growth(self) -> None:
        """Forget that a growth has failed."""
        self._grow_after = 0.0

    @property
    def growing(self) -> bool:
        return self._growth is not None

    def grow_in_background(self, more: int) -> bool:
        """Whether `more` cells need a larger pool, and that is being allocated."""
        if more <= self.free or (cells := self._size_for(more)) <= self._context.cells:
            return False
        if not self._growth and (allocation := self.prepare_growth(cells)):
            self._growth = cells, allocation
        return self.growing

    def finish_growth(self, patience: float = 0.0) -> None:
        """Move into the pool that `grow_in_background` asked for, if it is there."""
        if self._growth and wait([self._growth[1]], patience).done:
            self._grow(self._growth[0])

    def grow_just_enough(self, more: int) -> bool:
        """The last resort before a job fails: ask for the least memory that lets it go on."""
        missing = max(1, more - self.free)
        cells = min(self._context.cells + missing + -missing % TRIM_STEP, self.limit)
        return cells > self._context.cells and self._grow(cells)

    def match(self, tokens: list[int], salt: str) -> tuple[Slot | None, int]:
        """The slot from which the longest prefix of `tokens` can be had, and that length."""
        best, longest = None, 0
        for slot in self.slots:
            if slot.salt == salt and len(slot.tokens) > longest:
                length = self._resumable(slot, common_length(slot.tokens, tokens))
                if length > longest:
                    best, longest = slot, length
        return best, longest

    def acquire(self, tokens: list[int], salt: str) -> Slot:
        """A busy slot that holds as long a prefix of `tokens` as memory has."""
        source, length = self.match(tokens, salt)
        if source and not source.busy and length == len(source.tokens):
            slot = source
        else:
            slot = self._spare()
            if slot is source:
                self.rewind(slot, length)
            else:
                self.rewind(slot, 0)
                if source:
                    self._share(source, slot, length)
        slot.salt, slot.busy = salt, True
        return slot

    def adopt(
        self,
        tokens: list[int],
        salt: str,
        state: State,
        checkpoints: dict[int, State],
        length: int,
    ) -> None:
        """Hold the first `length` tokens of a saved state as an idle prefix, if there is room."""
        slot = self._spare()
        self.rewind(slot, 0)
        if self.make_room(len(tokens)) and self._context.load(slot.id, state):
            self.record(slot, tokens)
            slot.salt, slot.checkpoints, slot.prompt = salt, checkpoints, length
            slot.last_used = next(self._serial)
            self.rewind(slot, length)

    def release(self, slot: Slot) -> None:
        """The slot's tokens stay, for any job that starts with them."""
        for other in self.idle():
            size = len(other.tokens)
            repeated = other.salt == slot.salt and other.tokens == slot.tokens[:size]
            if repeated and self._resumable(slot, size) == size:
                self.rewind(other, 0)
        slot.busy, slot.last_used = False, next(self._serial)

    def record(self, slot: Slot, tokens: list[int]) -> None:
        """Note tokens that the context has just evaluated."""
        cells = list(itertools.islice(self._serial, len(tokens)))
        slot.tokens += tokens
        slot.cells += cells
        self._holders.update(cells)

    def checkpoint(self, slot: Slot, keep: Collection[int]) -> None:
        """Make one here. Those at the lengths in `keep`, which are few, never give way to it."""
        slot.checkpoints[len(slot.tokens)] = self._context.checkpoint(slot.id)
        if len(slot.checkpoints) > MAX_CHECKPOINTS:
            # The one whose loss leaves the smallest gap goes, so that the rest stay spread out.
            at = [0, *sorted(slot.checkpoints)]
            spare = (i for i in range(1, len(at) - 1) if at[i] not in keep)
            crowded = min(spare, key=lambda i: at[i + 1] - at[i - 1])
            del slot.checkpoints[at[crowded]]

    def rewind(self, slot: Slot, length: int) -> None:
        """Cut the slot to `length` tokens, or to the last point before that it can go on from."""
        length = self._resumable(slot, length)
        if length == len(slot.tokens):
            return
        if not length or self._context.can_rewind(slot.id, length):
            self._context.rewind(slot.id, length)
        elif not self._restore(slot, length, slot.checkpoints[length]):
            length = 0
        for cell in slot.cells[length:]:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                del self._holders[cell]
        del slot.tokens[length:], slot.cells[length:]
        slot.checkpoints = {at: state for at, state in slot.checkpoints.items() if at <= length}

    def take_back(self, slot: Slot, count: int, lent: dict[int, State]) -> None:
        """Drop a wrong guess. `lent` checkpoints serve this once, and crowd out no others."""
        own = slot.checkpoints
        slot.checkpoints = lent | own
        self.rewind(slot, len(slot.tokens) - count)
        slot.checkpoints = {at: state for at, state in own.items() if at <= len(slot.tokens)}

    def could_hold(
        self, more: int, prefix: Iterable[int] = (), leaving: Collection[Slot] = ()
    ) -> bool:
        """Whether `more` new cells fit beside `prefix` and the busy slots that aren't `leaving`."""
        room = self._reachable() - self.uncounted
        if self.used + more <= room:
            return True
        staying = (slot for slot in self.slots if slot.busy and slot not in leaving)
        return self._distinct(staying, prefix) + more <= room

    def make_room(self, more: int) -> bool:
        """Grow or evict until `more` cells are free. False if only a busy slot is left to go."""
        if more <= self.free:
            return True
        if (cells := self._size_for(more)) > self._context.cells:
            self._grow(cells)
        while (short := more - self.free) > 0:
            if not self.evict(short):
                return False
        return True

    def evict(self, cells: int) -> bool:
        """Take `cells` or more off the end of the least valuable idle prefix, if there is one."""
        for slot in self.idle()[:1]:
            self.before_eviction(slot)
            self.rewind(slot, max(0, len(slot.tokens) - max(cells, TRIM_STEP)))
            return True
        return False

    def check(self) -> None:
        assert self._holders == Counter(cell for slot in self.slots for cell in slot.cells)
        assert self.used <= self._context.cells
        for slot in self.slots:
            assert len(slot.tokens) == len(slot.cells) >= max(slot.checkpoints, default=0)

    def idle(self) -> list[Slot]:
        """Idle prefixes in the order they go: the least recently used first, the longest last."""
        idle = [slot for slot in self.slots if slot.tokens and not slot.busy]
        longest = max(idle, key=lambda slot: (len(slot.tokens), slot.last_used), default=None)
        return sorted(idle, key=lambda slot: (slot is longest, slot.last_used))

    def _spare(self) -> Slot:
        if empty := next((slot for slot in self.slots if not slot.busy and not slot.tokens), None):
            return empty
        self.before_eviction(slot := self.idle()[0])
        return slot

    def _resumable(self, slot: Slot, length: int) -> int:
        if length in (0, len(slot.tokens)) or self._context.can_rewind(slot.id, length):
            return length
        return max((at for at in slot.checkpoints if at <= length), default=0)

    def _share(self, source: Slot, target: Slot, length: int) -> None:
        self._context.share(source.id, target.id, length)
        direct = length == len(source.tokens) or self._context.can_rewind(source.id, length)
        if not (direct or self._restore(target, length, source.checkpoints[length])):
            return
        target.tokens, target.cells = source.tokens[:length], source.cells[:length]
        target.checkpoints = {at: s for at, s in source.checkpoints.items() if at <= length}
        self._holders.update(target.cells)

    def _restore(self, slot: Slot, length: int, checkpoint: State) -> bool:
        """A window's checkpoint needs cells of its own. Without them the slot ends up empty."""
        try:
            self._context.rewind(slot.id, length, checkpoint)
        except KVCacheFull:
            self._context.rewind(slot.id, 0)
            return False
        return True

    def _size_for(self, more: int) -> int:
        # Growing for every idle prefix would fill a laptop's memory. The longest is worth it, and
        # the latest, which a side request has just interrupted.
        cells, most = self._context.cells, self._reachable()
        if cells >= most:
            return cells
        idle = self.idle()
        latest = sorted(idle, key=lambda slot: slot.last_used)[-1:]
        kept = [slot for slot in self.slots if slot.busy] + idle[-1:] + latest
        wanted = self._distinct(kept) + self.uncounted + more
        while cells < wanted:
            cells *= 2
        return min(cells, most)

    def _grow(self, cells: int) -> bool:
        self._growth = None
        if not (grown := self._context.grow(cells)):
            self._grow_after = time.monotonic() + GROWTH_RETRY_SECONDS
        return grown

    def _reachable(self) -> int:
        """The size that the pool can be expected to grow to now."""
        return self.limit if time.monotonic() >= self._grow_after else self._context.cells

    @staticmethod
    def _distinct(slots: Iterable[Slot], cells: Iterable[int] = ()) -> int:
        return len(set(cells).union(*(slot.cells for slot in slots)))
