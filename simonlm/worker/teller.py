"""The thread that turns the engine's outputs into events, while the next step runs."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Executor

from simonlm.chat.reply import Reply
from simonlm.engine.job import Failure, Output, Token
from simonlm.errors import SimonError
from simonlm.events import Started
from simonlm.worker.messages import Cancel, Step

log = logging.getLogger(__name__)

LONGEST_HOLD = 0.03
"""Seconds: about two frames of a screen."""
News = Reply | Cancel | Output
"""A reply whose job the engine has taken, its cancellation, or something that the engine made."""


class Teller:
    def __init__(
        self,
        model: str,
        send: Callable[[Step], None],
        helpers: Executor,
        cancel: Callable[[int], None],
        on_done: Callable[[Reply], None],
    ) -> None:
        self._model = model
        self._send = send
        self._helpers = helpers
        self._cancel = cancel
        self._on_done = on_done
        self._news: queue.SimpleQueue[list[News]] = queue.SimpleQueue()
        self._replies: dict[int, Reply] = {}
        self._held: list[Output] = []
        self._told_at = 0.0

    def tell(self, news: list[News]) -> None:
        """This and `tell_step` are for the engine's thread."""
        if news := [*self._held, *news]:
            self._held, self._told_at = [], time.monotonic()
            self._news.put(news)

    def tell_step(self, outputs: list[Output], seconds: float) -> None:
        """Each message takes a core from the next step, so quick steps share one."""
        in_time = time.monotonic() + seconds < self._told_at + LONGEST_HOLD
        if in_time and all(isinstance(output, Token) for output in outputs):
            self._held += outputs
        else:
            self.tell([*outputs])

    def run(self) -> None:
        while True:
            step: Step = []
            ended: list[Reply] = []
            for item in self._news.get():
                self._take(item, step, ended)
            if step:
                self._send(step)
            for reply in ended:
                if reply.needs_checking:
                    self._helpers.submit(self._finish, reply)
                else:
                    self._finish(reply)

    def _take(self, item: News, step: Step, ended: list[Reply]) -> None:
        if isinstance(item, Reply):
            self._replies[item.job.id] = item
            step.append((item.job.id, Started(self._model, len(item.job.prompt), item.truncation)))
        elif isinstance(item, Cancel | Failure):
            self._replies.pop(item.job, None)
            step += [(item.job, item.error)] if isinstance(item, Failure) else []
        elif reply := self._replies.get(item.job):
            try:
                step += [(item.job, event) for event in reply.read(item)]
            except Exception:
                log.exception("reading job %d failed", item.job)
                self._cancel(item.job)
                error = SimonError("the model's reply could not be read; the server's log says why")
                return self._take(Failure(item.job, error), step, ended)
            if reply.ended:
                ended.append(self._replies.pop(item.job))
        return None

    def _finish(self, reply: Reply) -> None:
        self._send([(reply.job.id, reply.done())])
        self._on_done(reply)
