"""The idle queue: likely next prompts, which are prefilled newest first between requests.

The engine holds at most one of them. One that is interrupted resumes from its cached cells.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from simonlm.engine.engine import Engine
from simonlm.engine.generation import Generation
from simonlm.engine.job import FinishOutput, Job, JobFailure
from simonlm.errors import SimonError
from simonlm.request import Retention
from simonlm.worker.executors import Executors

log = logging.getLogger(__name__)

MAX_IDLE_JOBS = 8
Call = Callable[[], None]


@dataclass(eq=False)
class _Entry:
    id: int
    build: Callable[[int], Job]
    """Renders and tokenises the prompt for a job id, which waits until the entry's turn."""
    retention: Retention
    generations: list[Generation] | None = None


class IdleQueue:
    def __init__(
        self, engine: Engine, executors: Executors, call_soon: Callable[[Call], None], size: int
    ) -> None:
        """Use the queue on the engine's thread, which is where `call_soon` must make its calls."""
        self._engine, self._executors, self._call_soon = engine, executors, call_soon
        self._entries: deque[_Entry] = deque(maxlen=size)
        self._active: _Entry | None = None
        """The newest entry, while an executor prepares it or the engine prefills it."""
        self._ids = itertools.count(-1, -1)  # Clients' jobs count up from 0.

    @property
    def has_work(self) -> bool:
        if self._active:
            return self._active.generations is not None
        return bool(self._entries) or self._engine.has_unsaved_prefixes

    def add(self, build: Callable[[int], Job], retention: Retention) -> None:
        self.interrupt()
        self._entries.append(_Entry(next(self._ids), build, retention))
        self.drop_erased()

    def interrupt(self) -> None:
        """Call this before an ordinary request is submitted to the engine."""
        if self._active:
            self._executors.cancel(self._active.id)
            self._engine.withdraw(self._active.id)
            self._active = None

    def drop_erased(self) -> None:
        for entry in [each for each in self._entries if self._engine.is_erased(each.retention)]:
            self._drop(entry)

    def step(self) -> None:
        """Advance the newest entry or, when none is left, save one prefix to disk."""
        if not self._entries:
            self._engine.save_next_prefix()
            return
        entry = self._entries[-1]
        if entry.generations is None:
            self._active = entry
            self._executors.submit(
                "idle",
                entry.id,
                partial(self._prepare, entry),
                lambda error: self._call_soon(partial(self._fail, entry, error)),
            )
            return
        if not self._active:
            self._active = entry
            self._engine.submit(entry.generations)
        for output in self._engine.step():
            if isinstance(output, JobFailure):
                self._fail(entry, output.error)
            elif isinstance(output, FinishOutput):
                self._drop(entry)

    def _prepare(self, entry: _Entry) -> None:
        try:
            generations = self._engine.prepare(entry.build(entry.id))
        except (ValueError, RecursionError) as error:  # A tool call's arguments may not parse.
            raise SimonError(str(error)) from None
        self._call_soon(partial(self._prepared, entry, generations))

    def _prepared(self, entry: _Entry, generations: list[Generation]) -> None:
        self.interrupt()
        entry.generations = generations

    def _fail(self, entry: _Entry, error: SimonError) -> None:
        log.info("An idle prefill failed: %s", error)
        self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        self.interrupt()
        if entry in self._entries:
            self._entries.remove(entry)
