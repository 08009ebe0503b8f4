"""The KV cache manager: which slot holds which tokens, prefix caching, growth and eviction.

The contract: a slot's `tokens` are exactly what the context holds for it, and `used` is the
number of distinct cells, so a prefix that slots share counts once. `check` verifies this.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from simonlm.engine.backend import Context, KVCacheFull, State
from simonlm.engine.images import ImageToken, cut_point
from simonlm.engine.memory_plan import MAX_CHECKPOINTS
from simonlm.engine.ngram_lookup import CachedReply
from simonlm.request import Retention

BLOCK_CELLS = 256
"""The fewest cells that an eviction frees or a growth adds."""
GROWTH_RETRY_SECONDS = 30
"""A failed growth stalls every stream, so it isn't tried again at once."""

Value = TypeVar("Value")


@dataclass(eq=False)
class Slot:
    """One llama.cpp sequence id. An idle slot keeps its tokens as a cached prefix."""

    id: int
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)
    checkpoints: dict[int, State] = field(default_factory=dict)
    salt: str = ""
    retention: Retention = field(default_factory=Retention)
    """That of the last job in the slot, which sent or generated every one of its tokens."""
    busy: bool = False
    low_priority: bool = False
    """Such a prefix is evicted first, never takes the place of another, and stays off the disk."""
    last_used: int = 0
    prompt_length: int = 0
    skipped_positions: dict[int, int] = field(default_factory=dict)
    """For each length at which an M-RoPE image ends, its cells less its positions."""
    reply: CachedReply | None = None
    """The last reply that ended in the slot, for n-gram drafts."""

    def forget_reply(self) -> None:
        if self.reply:
            self.reply.text = ""  # Running sequences that recalled it lose it too.
        self.reply = None

    def position(self, length: int) -> int:
        """The position of the token that follows the first `length`."""
        if not self.skipped_positions:
            return length
        return length - sum(n for at, n in self.skipped_positions.items() if at <= length)


def common_length(a: list[int], b: list[int]) -> int:
    end, at = min(len(a), len(b)), 0
    for stride in (512, 16, 1):
        while at + stride <= end and a[at : at + stride] == b[at : at + stride]:
            at += stride
    return at


def _up_to(by_length: dict[int, Value], length: int) -> dict[int, Value]:
    return {at: value for at, value in by_length.items() if at <= length}


class KVCacheManager:
    def __init__(self, context: Context, max_size: int) -> None:
        self.max_size = max_size
        self.needs_checkpoints = context.memory_type != "full"
        self.uncounted = 0
        """A lower bound on the cells taken beyond `used`, learnt from batches that didn't fit."""
        self.slots = [Slot(number) for number in range(context.slots)]
        self.before_eviction: Callable[[Slot], None] = lambda slot: None
        self.prepare_growth: Callable[[int], Future[Any] | None] = lambda cells: None
        """A hook that starts to allocate a KV cache of that size in the background, if it can."""
        self._growth: tuple[int, Future[Any]] | None = None
        self._context = context
        self._refcounts: Counter[int] = Counter()
        self._serial = itertools.count(1)
        self._grow_after = 0.0

    @property
    def used(self) -> int:
        return len(self._refcounts)

    @property
    def free(self) -> int:
        return self._context.cells - self.used - self.uncounted

    @property
    def usage(self) -> float:
        """The fraction of the largest KV cache that busy slots hold. Idle prefixes are free."""
        # Slots share only prefixes, so in sorted order each shares the most with the one before.
        busy = sorted(slot.cells for slot in self.slots if slot.busy)
        shared = sum(common_length(a, b) for a, b in itertools.pairwise(busy))
        return min(1.0, (sum(map(len, busy)) - shared) / self._max_cells())

    def record_refused_batch(self, tokens: int) -> None:
        """The context refused a batch of this size, although our accounting shows enough cells.

        A sliding window's checkpoint takes cells that we don't count. `uncounted` rises each time,
        so the next `ensure_free` grows, evicts or fails, and the same batch isn't tried for ever.
        """
        self.uncounted += max(0, self.free - tokens) + 1

    def allow_growth(self) -> None:
        """Lift the delay that follows a failed attempt to enlarge the KV cache."""
        self._grow_after = 0.0

    @property
    def growing(self) -> bool:
        return self._growth is not None

    def grow_in_background(self, needed: int) -> bool:
        """Allocate a larger KV cache if `needed` cells require one. True while it is coming."""
        if needed <= self.free or (cells := self._target_size(needed)) <= self._context.cells:
            return False
        if not self._growth and (allocation := self.prepare_growth(cells)):
            self._growth = cells, allocation
        return self.growing

    def finish_growth(self, timeout: float = 0.0) -> None:
        """Move into the KV cache that `grow_in_background` asked for, if it is allocated."""
        if self._growth and wait([self._growth[1]], timeout).done:
            self._grow(self._growth[0])

    def grow_just_enough(self, needed: int) -> bool:
        """The last resort before a job fails: ask for the least memory that lets it go on."""
        missing = max(1, needed - self.free)
        cells = min(self._context.cells + missing + -missing % BLOCK_CELLS, self.max_size)
        return cells > self._context.cells and self._grow(cells)

    def match(self, tokens: list[int], salt: str) -> tuple[Slot | None, int]:
        """Return the slot with the longest reusable prefix of `tokens`, and that length."""
        best, longest, following = None, 0, tokens[:1]
        for slot in self.slots:
            # A longer match has the token after the longest so far, which rules most slots out.
            if slot.salt == salt and slot.tokens[longest : longest + 1] == following:
                length = self._resumable_length(slot, common_length(slot.tokens, tokens))
                if length > longest:
                    best, longest, following = slot, length, tokens[length : length + 1]
        return best, longest

    def acquire(self, tokens: list[int], salt: str, low_priority: bool = False) -> Slot:
        """Return a slot, now busy, that holds the longest cached prefix of `tokens`."""
        source, length = self.match(tokens, salt)
        continues = source and not source.busy and length == len(source.tokens)
        if source and continues and (source.low_priority or not low_priority):
            slot = source
        else:
            slot = self._take_slot()
            if slot is source:
                self.rewind(slot, length)
            else:
                self.rewind(slot, 0)
                if source:
                    self._share(source, slot, length)
        slot.salt, slot.busy, slot.low_priority = salt, True, low_priority
        return slot

    def adopt(
        self,
        tokens: list[int],
        salt: str,
        retention: Retention,
        state: State,
        checkpoints: dict[int, State],
        length: int,
    ) -> None:
        """Cache the first `length` tokens of a state from disk in an idle slot, if it fits."""
        slot = self._take_slot()
        self.rewind(slot, 0)
        if self.ensure_free(len(tokens)) and self._context.load(slot.id, state):
            self.append(slot, tokens)
            slot.salt, slot.checkpoints, slot.prompt_length = salt, checkpoints, length
            slot.retention, slot.last_used = retention, next(self._serial)
            slot.low_priority = False
            self.rewind(slot, length)

    def release(self, slot: Slot) -> None:
        """Keep the slot's tokens as a cached prefix, and drop those that it makes redundant."""
        for other in self.idle_slots():
            if slot.low_priority and not other.low_priority:
                continue
            size = len(other.tokens)
            repeated = other.salt == slot.salt and other.tokens == slot.tokens[:size]
            if repeated and self._resumable_length(slot, size) == size:
                self.rewind(other, 0)
        slot.busy, slot.last_used = False, next(self._serial)

    def append(self, slot: Slot, tokens: list[int]) -> None:
        """Record tokens that the context has just evaluated."""
        for token in tokens:
            slot.tokens.append(token)
            slot.cells.append(cell := next(self._serial))
            self._refcounts[cell] = 1
            if token < 0 and (skipped := ImageToken.of(token).skipped_positions):
                slot.skipped_positions[len(slot.tokens)] = skipped

    def append_alternative(self, slot: Slot, index: int, token: int) -> None:
        self._context.keep_alternative(slot.id, index)
        self.append(slot, [token])

    def checkpoint(self, slot: Slot, keep: Collection[int]) -> None:
        """Checkpoint the slot. The few checkpoints at the lengths in `keep` are never dropped."""
        if cut_point(slot.tokens, len(slot.tokens)) < len(slot.tokens):
            return
        slot.checkpoints[len(slot.tokens)] = self._context.checkpoint(slot.id)
        if len(slot.checkpoints) > MAX_CHECKPOINTS:
            # Drop the checkpoint whose loss leaves the smallest gap, so the rest stay spread out.
            at = [0, *sorted(slot.checkpoints)]
            spare = (i for i in range(1, len(at) - 1) if at[i] not in keep)
            crowded = min(spare, key=lambda i: at[i + 1] - at[i - 1])
            del slot.checkpoints[at[crowded]]

    def rewind(self, slot: Slot, length: int) -> None:
        """Cut the slot to `length` tokens, or to the last earlier point that it can resume from."""
        length = self._resumable_length(slot, length)
        if length == len(slot.tokens):
            return
        position = slot.position(length)
        if not length or self._context.can_rewind(slot.id, position):
            self._context.rewind(slot.id, position)
        elif not self._restore(slot, position, slot.checkpoints[length]):
            length = 0
        self._truncate(slot, length)

    def roll_back(self, slot: Slot, count: int, temporary: dict[int, State]) -> None:
        """Drop rejected draft tokens. The `temporary` checkpoints displace none of the slot's."""
        length, own = len(slot.tokens) - count, slot.checkpoints
        if self._context.roll_back(slot.id, slot.position(length)):
            self._truncate(slot, length)
            return
        slot.checkpoints = temporary | own
        self.rewind(slot, length)
        slot.checkpoints = _up_to(own, len(slot.tokens))

    def could_hold(
        self, needed: int, prefix: Iterable[int] = (), leaving: Collection[Slot] = ()
    ) -> bool:
        """Whether `needed` cells fit beside `prefix` and the busy slots that aren't `leaving`."""
        capacity = self._max_cells() - self.uncounted
        if self.used + needed <= capacity:
            return True
        staying = (slot for slot in self.slots if slot.busy and slot not in leaving)
        return self._count_cells(staying, prefix) + needed <= capacity

    def ensure_free(self, needed: int) -> bool:
        """Grow or evict until `needed` cells are free. False if only busy slots are left."""
        if needed <= self.free:
            return True
        if (cells := self._target_size(needed)) > self._context.cells:
            self._grow(cells)
        while (missing := needed - self.free) > 0:
            if not self.evict(missing):
                return False
        return True

    def evict(self, cells: int) -> bool:
        """Take `cells` or more off the end of the least valuable idle prefix, if there is one."""
        if not (idle := self.idle_slots()):
            return False
        self.before_eviction(slot := idle[0])
        self.rewind(slot, max(0, len(slot.tokens) - max(cells, BLOCK_CELLS)))
        return True

    def drop_erased(self, is_erased: Callable[[Retention], bool]) -> None:
        for slot in self.idle_slots():
            if is_erased(slot.retention):
                self.rewind(slot, 0)

    def check(self) -> None:
        assert self._refcounts == Counter(cell for slot in self.slots for cell in slot.cells)
        assert self.used <= self._context.cells
        held = self._count_cells(slot for slot in self.slots if slot.busy)
        assert self.usage == min(1.0, held / self._max_cells())
        for slot in self.slots:
            assert len(slot.tokens) == len(slot.cells) >= max(slot.checkpoints, default=0)

    def idle_slots(self) -> list[Slot]:
        """The idle prefixes in eviction order: low priority, least recently used, the longest."""
        idle = [slot for slot in self.slots if slot.tokens and not slot.busy]
        ordinary = (slot for slot in idle if not slot.low_priority)
        longest = max(ordinary, key=lambda slot: (len(slot.tokens), slot.last_used), default=None)
        return sorted(idle, key=lambda s: (not s.low_priority, s is longest, s.last_used))

    def kept_from_low_priority(self) -> tuple[int, int]:
        """The slots and cells of ordinary prefixes that a batch leaves alone: up to half of all."""
        lengths = [len(s.tokens) for s in self.slots if s.tokens and not s.low_priority]
        return min(len(lengths), len(self.slots) // 2), min(sum(lengths), self._max_cells() // 2)

    def _truncate(self, slot: Slot, length: int) -> None:
        """Record that the context has dropped the tokens after `length`."""
        for cell in slot.cells[length:]:
            if (others := self._refcounts.pop(cell) - 1) > 0:
                self._refcounts[cell] = others
        del slot.tokens[length:], slot.cells[length:]
        if slot.reply and length < slot.reply.start + len(slot.reply.text):
            slot.forget_reply()
        slot.checkpoints = _up_to(slot.checkpoints, length)
        slot.skipped_positions = _up_to(slot.skipped_positions, length)

    def _take_slot(self) -> Slot:
        if empty := next((slot for slot in self.slots if not slot.busy and not slot.tokens), None):
            return empty
        self.before_eviction(slot := self.idle_slots()[0])
        return slot

    def _resumable_length(self, slot: Slot, length: int) -> int:
        length = cut_point(slot.tokens, length)
        if not length or self._continues_at(slot, length):
            return length
        return max((at for at in slot.checkpoints if at <= length), default=0)

    def _continues_at(self, slot: Slot, length: int) -> bool:
        """Whether the slot can go on from `length` tokens without a checkpoint."""
        is_end = length == len(slot.tokens)
        return is_end or self._context.can_rewind(slot.id, slot.position(length))

    def _share(self, source: Slot, target: Slot, length: int) -> None:
        position = source.position(length)
        # Ask first, since a copy of the window can overwrite the source's oldest cells.
        direct = self._continues_at(source, length)
        self._context.share_prefix(source.id, target.id, position)
        if not (direct or self._restore(target, position, source.checkpoints[length])):
            return
        target.tokens, target.cells = source.tokens[:length], source.cells[:length]
        target.checkpoints = _up_to(source.checkpoints, length)
        target.skipped_positions = _up_to(source.skipped_positions, length)
        self._refcounts.update(target.cells)

    def _restore(self, slot: Slot, position: int, checkpoint: State) -> bool:
        """A sliding window's checkpoint needs its own cells. Without them, empty the slot."""
        try:
            self._context.rewind(slot.id, position, checkpoint)
        except KVCacheFull:
            self._context.rewind(slot.id, 0)
            return False
        return True

    def _target_size(self, needed: int) -> int:
        # Growing for every idle prefix would fill a laptop's memory. Grow only for the longest,
        # and for the latest: its chat may only be paused by another request, such as for a title.
        cells, max_cells = self._context.cells, self._max_cells()
        if cells >= max_cells:
            return cells
        idle = [slot for slot in self.idle_slots() if not slot.low_priority]
        kept = [slot for slot in self.slots if slot.busy]
        if any(slot.low_priority for slot in kept):  # A batch must not evict conversations.
            kept += idle
        else:
            kept += idle[-1:] + sorted(idle, key=lambda slot: slot.last_used)[-1:]
        if sum(len(slot.cells) for slot in kept) + self.uncounted + needed <= cells:
            return cells  # They fit even if they share nothing, so skip the slow, exact count.
        total = self._count_cells(kept) + self.uncounted + needed
        while cells < total:
            cells *= 2
        return min(cells, max_cells)

    def _grow(self, cells: int) -> bool:
        self._growth = None
        if not (grown := self._context.grow(cells)):
            self._grow_after = time.monotonic() + GROWTH_RETRY_SECONDS
        return grown

    def _max_cells(self) -> int:
        """The size that the KV cache can be expected to grow to now."""
        return self.max_size if time.monotonic() >= self._grow_after else self._context.cells

    @staticmethod
    def _count_cells(slots: Iterable[Slot], cells: Iterable[int] = ()) -> int:
        return len(set(cells).union(*(slot.cells for slot in slots)))
