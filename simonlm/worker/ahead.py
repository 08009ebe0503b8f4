"""What an idle engine does: it evaluates prompts that are likely to come, then saves prefixes."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from simonlm.engine.engine import Engine
from simonlm.engine.job import Job
from simonlm.errors import SimonError
from simonlm.worker.executors import Executors

log = logging.getLogger(__name__)

REMEMBERED = 8
AHEAD = -1
"""The id of the job that no client waits for."""


@dataclass
class _Making:
    """A job that another thread is making. That thread sets `job`, if it can, and then `done`."""

    make_job: Callable[[], Job]
    job: Job | None = None
    done: bool = False


class Ahead:
    """For the engine's thread. `wake` is called from another when there is work again."""

    def __init__(
        self, engine: Engine, executors: Executors, wake: Callable[[], None], warm_prompts: int = 0
    ) -> None:
        self._engine, self._executors, self._wake = engine, executors, wake
        self._todo: deque[Callable[[], Job]] = deque(maxlen=REMEMBERED + warm_prompts)
        self._making: _Making | None = None
        self._job: Job | None = None

    @property
    def running(self) -> bool:
        return self._job is not None

    @property
    def pending(self) -> bool:
        """Whether `work` has something to do now."""
        if self._making:
            return self._making.done
        return bool(self._job or self._todo or self._engine.unsaved)

    def add(self, make_job: Callable[[], Job]) -> None:
        """The job is made only when its turn comes, which on a busy server is never."""
        self._todo.append(make_job)

    def interrupt(self) -> None:
        """What it has evaluated stays cached, so it goes on from there."""
        if making := self._making:
            self._executors.cancel(AHEAD)
            self._making = None
            self.add(making.make_job)
        if job := self._job:
            self._engine.cancel(job.id)
            self._job = None
            self.add(lambda: job)

    def work(self) -> None:
        """For about a quarter of a second. The newest conversation comes first."""
        if self._job:
            self._engine.step()
            self._job = self._job if self._engine.busy else None
        elif self._making:
            if self._making.done:
                job, self._making = self._making.job, None
                self._start(job)
        elif self._todo:
            self._making = making = _Making(self._todo.pop())
            make, fail = partial(self._make, making), partial(self._fail, making)
            self._executors.submit("idle", AHEAD, make, fail)
        else:
            self._engine.save_one()

    def _start(self, job: Job | None) -> None:
        try:
            if job:
                self._engine.submit(job)
                self._job = job
        except Exception as error:
            log.info("A prompt can't be evaluated ahead of time: %s", error)

    def _make(self, making: _Making) -> None:
        try:
            making.job = making.make_job()
        except (ValueError, RecursionError) as error:  # Python can't read a call's arguments.
            raise SimonError(str(error)) from None
        making.done = True
        self._wake()

    def _fail(self, making: _Making, error: SimonError) -> None:
        log.info("A prompt can't be evaluated ahead of time: %s", error)
        making.done = True
        self._wake()
