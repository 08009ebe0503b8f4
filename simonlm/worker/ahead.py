"""What an idle engine does: it evaluates prompts that are likely to come, then saves prefixes."""

import logging
from collections import deque
from collections.abc import Callable

from simonlm.engine.engine import Engine
from simonlm.engine.job import Job
from simonlm.errors import SimonError

log = logging.getLogger(__name__)

REMEMBERED = 8


class Ahead:
    def __init__(self, engine: Engine, warm_prompts: int = 0) -> None:
        self._engine = engine
        self._todo: deque[Callable[[], Job]] = deque(maxlen=REMEMBERED + warm_prompts)
        self._job: Job | None = None

    @property
    def running(self) -> bool:
        return self._job is not None

    @property
    def pending(self) -> bool:
        return bool(self._job or self._todo or self._engine.unsaved)

    def add(self, make_job: Callable[[], Job]) -> None:
        """The job is made only when its turn comes, which on a busy server is never."""
        self._todo.append(make_job)

    def interrupt(self) -> None:
        """What it has evaluated stays cached, so it goes on from there."""
        if job := self._job:
            self._engine.cancel(job.id)
            self._job = None
            self.add(lambda: job)

    def work(self) -> None:
        """For about a quarter of a second. The newest conversation comes first."""
        if self._job:
            self._engine.step()
            self._job = self._job if self._engine.busy else None
        elif self._todo:
            try:
                self._engine.submit(job := self._todo.pop()())
                self._job = job
            # The last two are for a call's arguments that Python can't read.
            except (SimonError, ValueError, RecursionError) as error:
                log.info("A prompt can't be evaluated ahead of time: %s", error)
        else:
            self._engine.save_one()
