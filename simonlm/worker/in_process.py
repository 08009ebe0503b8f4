"""A model in this very process, for a host that allows no children and makes one call at a time."""

import itertools
import queue
import threading
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace

from simonlm.chat.sandbox import run_inline
from simonlm.errors import SimonError
from simonlm.events import Done, Event
from simonlm.queries import Answer, Query
from simonlm.request import ChatRequest
from simonlm.worker.messages import Heartbeat, LoadRequest, StepOutputs
from simonlm.worker.opening import load_runner

Item = Event | Answer | SimonError


class InProcess:
    def __init__(self, load: LoadRequest) -> None:
        self.name = load.name
        self._steps: queue.SimpleQueue[StepOutputs] = queue.SimpleQueue()
        self._numbers = itertools.count()
        # Between calls there is no GPU to work on.
        settings = load.settings.model_copy(update={"work_ahead": False, "disk_cache_bytes": 0})
        self._runner, _ = load_runner(replace(load, settings=settings), self._send, run_inline)
        self._thread = threading.Thread(target=self._runner.run, daemon=True)
        self._thread.start()

    def answer(self, request: ChatRequest | Query) -> Generator[Item, None, None]:
        """A failure is the last item. Closing the generator stops the job."""
        self._runner.submit(job := next(self._numbers), request)
        try:
            while self._thread.is_alive():
                with suppress(queue.Empty):
                    for item in (item for n, item in self._steps.get(timeout=1) if n == job):
                        yield item
                        if isinstance(item, Done | Answer | SimonError):
                            return
            raise RuntimeError(f"the engine of {self.name} failed")
        finally:
            self._runner.cancel(job)

    def _send(self, message: StepOutputs | Heartbeat) -> None:
        if not isinstance(message, Heartbeat):
            self._steps.put(message)
