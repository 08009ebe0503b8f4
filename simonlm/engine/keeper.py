"""Which prefixes go to disk, and when one comes back: whenever that beats evaluating it."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from simonlm.engine.backend import Context, State
from simonlm.engine.costs import Costs
from simonlm.engine.pool import Pool, Slot, common_length
from simonlm.engine.store import Saved, Store

WORTH_SAVING = 128
WORTH_RESTORING = 16
GROWTH = 1 / 8
"""A growing conversation is written again each time it has gained this much, not every turn."""
OPENING = 8
"""The tokens that open a reply, which the next turn's prompt may not have."""
PATIENCE_SECONDS = 1.0
"""How long an eviction waits for the disk to finish with another prefix."""
STREAM_PATIENCE_SECONDS = 0.2
"""How long all of one step's evictions may take to save prefixes while a reply streams."""


@dataclass(frozen=True)
class _Read:
    job: int
    saved: Saved
    length: int
    """How many of the saved tokens the job can use."""
    result: Future[tuple[list[State] | None, float]]
    """The states, or None for a damaged file, and the seconds that reading them took."""


class Keeper:
    def __init__(self, store: Store, pool: Pool, context: Context, costs: Costs) -> None:
        self._store, self._pool, self._context, self._costs = store, pool, context, costs
        self._bytes_per_second = 1e9
        self._weighed: dict[Slot, int] = {}
        self._evicted: dict[Slot, int] = {}
        self._writer = ThreadPoolExecutor(1, "store")
        self._writing: Future[None] = Future()
        self._writing.set_result(None)
        self._reader = ThreadPoolExecutor(1, "restore")
        self._read: _Read | None = None
        self._copy_bytes_per_second = 1e9
        self._deadline = math.inf

    @property
    def unweighed(self) -> list[Slot]:
        """Idle prefixes that have changed since we last asked whether to save them."""
        return [s for s in self._pool.idle() if self._weighed.get(s) != s.last_used]

    def read_headers(self, salt: str) -> None:
        """For any thread. The store remembers them, so the engine's thread needn't parse them."""
        self._store.saved(salt)

    def begin_step(self, streaming: bool) -> None:
        self._deadline = time.monotonic() + STREAM_PATIENCE_SECONDS if streaming else math.inf

    def fetch(self, job: int, tokens: list[int], salt: str, cached: int) -> bool:
        """Read a longer prefix than the `cached` one, if that pays. False until it is read."""
        if self._read and self._read.job == job:
            return self._read.result.done()
        if len(tokens) - cached < WORTH_RESTORING:
            return True
        options = [
            (self._seconds_saved(length - cached, sum(saved.sizes)), length, path, saved)
            for path, saved in self._store.saved(salt).items()
            if (length := self._resumable(saved, tokens)) >= cached + WORTH_RESTORING
            and self._pool.could_hold(len(saved.tokens))
        ]
        if not options or (best := max(options))[0] <= 0:
            return True
        # One state at a time is in memory. One whose job couldn't start after all gives way.
        if not self._read or self._read.result.done():
            _, length, path, saved = best
            self._read = _Read(job, saved, length, self._reader.submit(self._load, path, saved))
        return False

    def wait_for_read(self, seconds: float) -> None:
        if self._read:
            wait([self._read.result], timeout=seconds)

    def restore(self, job: int, salt: str) -> None:
        """Bring what `fetch` has read for the job into the pool."""
        if not (read := self._read) or read.job != job:
            return
        self._read = None
        states, seconds = read.result.result()
        if states:
            began, saved = time.perf_counter(), read.saved
            checkpoints = dict(zip(saved.checkpoints, states[1:], strict=True))
            self._pool.adopt(saved.tokens, salt, states[0], checkpoints, read.length)
            rate = sum(saved.sizes) / (seconds + time.perf_counter() - began)
            self._bytes_per_second = (self._bytes_per_second + rate) / 2

    def forget(self, job: int) -> None:
        if self._read and self._read.job == job:
            self._read.result.cancel()
            self._read = None

    def save(self, slot: Slot, last_chance: bool = False) -> None:
        """Copy the slot's state, if it is worth it, and write it while the engine goes on."""
        if not self._writing.done():
            return  # One copy at a time, or a slow disk would fill the memory.
        if self._weighed.get(slot) == slot.last_used and not last_chance:
            return
        self._weighed[slot] = slot.last_used
        prompt = slot.tokens[: slot.prompt]
        if len(prompt) < WORTH_SAVING:
            return
        files = self._store.saved(slot.salt)
        shared = {path: common_length(saved.tokens, prompt) for path, saved in files.items()}
        if (new := len(prompt) - max(shared.values(), default=0)) < len(prompt) / 2:
            self._store.touch(max(shared, key=shared.__getitem__))
        if new < max(WORTH_SAVING, 0 if last_chance else len(prompt) * GROWTH):
            return
        size = self._context.state_size(slot.id)
        in_time = time.monotonic() + size / self._copy_bytes_per_second < self._deadline
        if in_time and size <= self._store.limit and self._seconds_saved(new, size) > 0:
            outdated = [p for p, saved in files.items() if shared[p] >= saved.prompt - OPENING]
            copy = Slot(slot.id, list(slot.tokens), [], dict(slot.checkpoints), slot.salt)
            began = time.perf_counter()
            state = self._context.save(slot.id)
            rate = size / max(time.perf_counter() - began, 1e-6)
            self._copy_bytes_per_second = (self._copy_bytes_per_second + rate) / 2
            self._writing = self._writer.submit(self._write, copy, len(prompt), state, outdated)

    def save_evicted(self, slot: Slot) -> None:
        """Only before its first cut: a prefix is evicted a little at a time."""
        if slot.prompt >= WORTH_SAVING and self._evicted.get(slot) != slot.last_used:
            self._evicted[slot] = slot.last_used
            wait([self._writing], timeout=min(PATIENCE_SECONDS, self._deadline - time.monotonic()))
            self.save(slot, last_chance=True)

    def save_next(self) -> None:
        self._deadline = math.inf
        if not wait([self._writing], timeout=0.01).not_done:
            for slot in self.unweighed[-1:]:
                self.save(slot)

    def save_all(self) -> None:
        """The most valuable first, since a stopping process gets only a few seconds."""
        self._deadline = math.inf
        for slot in reversed(self._pool.idle()):
            wait([self._writing])
            self.save(slot, last_chance=True)
        wait([self._writing])

    def _load(self, path: Path, saved: Saved) -> tuple[list[State] | None, float]:
        began = time.perf_counter()
        try:
            states = self._store.read(path, saved)
        except MemoryError:
            states = None
        if states:
            self._store.touch(path)
        return states, time.perf_counter() - began

    def _write(self, slot: Slot, prompt: int, state: State, outdated: list[Path]) -> None:
        if self._store.write(slot.salt, slot.tokens, prompt, state, slot.checkpoints):
            for path in outdated:
                self._store.remove(path)

    def _seconds_saved(self, tokens: int, size: int) -> float:
        # Until a prompt has been timed, take the machine for a laptop.
        return tokens * (self._costs.per_prompt_token or 0.01) - size / self._bytes_per_second

    def _resumable(self, saved: Saved, tokens: list[int]) -> int:
        length = common_length(saved.tokens, tokens)
        if self._context.memory == "full" or length == len(saved.tokens):
            return length
        return max((at for at in saved.checkpoints if at <= length), default=0)
