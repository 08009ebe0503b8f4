"""The thread that turns the engine's outputs into events, while the next step runs."""

import queue
import time
from collections.abc import Callable
from functools import partial

from simonlm.chat.output_parser import OutputParser
from simonlm.engine.job import JobFailure, Output, TokenOutput
from simonlm.errors import SimonError
from simonlm.events import Started
from simonlm.worker.executors import Executors, client_error
from simonlm.worker.messages import Cancel, StepOutputs

LONGEST_HOLD = 0.03
"""Seconds: about two frames of a screen."""
News = OutputParser | Cancel | Output
"""A reply whose job the engine has taken, its cancellation, or something that the engine made."""


class OutputProcessor:
    def __init__(
        self,
        model: str,
        send: Callable[[StepOutputs], None],
        executors: Executors,
        cancel: Callable[[int], None],
        on_done: Callable[[OutputParser], None],
    ) -> None:
        self._model = model
        self._send = send
        self._executors = executors
        self._cancel = cancel
        self._on_done = on_done
        self._news: queue.SimpleQueue[list[News]] = queue.SimpleQueue()
        self._replies: dict[int, OutputParser] = {}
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
        if in_time and all(isinstance(output, TokenOutput) for output in outputs):
            self._held += outputs
        else:
            self.tell([*outputs])

    def run(self) -> None:
        """Whatever goes wrong with one job ends that job with an error, and no other."""
        while True:
            step: StepOutputs = []
            ended: list[OutputParser] = []
            for item in self._news.get():
                try:
                    self._take(item, step, ended)
                except BaseException as error:
                    job = item.job.id if isinstance(item, OutputParser) else item.job
                    self._drop(job)
                    step.append((job, client_error(error, job)))
            self._send_step(step)
            for reply in ended:
                job = reply.job.id
                try:
                    if reply.needs_checking:
                        finish, fail = partial(self._finish, reply), partial(self._fail, job)
                        self._executors.submit("checks", job, finish, fail)
                    else:
                        self._finish(reply)
                except BaseException as error:
                    self._fail(job, client_error(error, job))

    def _take(self, item: News, step: StepOutputs, ended: list[OutputParser]) -> None:
        if isinstance(item, OutputParser):
            self._replies[item.job.id] = item
            step.append((item.job.id, Started(self._model, len(item.job.prompt), item.truncation)))
        elif isinstance(item, Cancel | JobFailure):
            self._replies.pop(item.job, None)
            self._executors.cancel(item.job)
            step += [(item.job, item.error)] if isinstance(item, JobFailure) else []
        elif reply := self._replies.get(item.job):
            step += [(item.job, event) for event in reply.read(item)]
            if reply.ended:
                ended.append(self._replies.pop(item.job))

    def _send_step(self, step: StepOutputs) -> None:
        try:
            if step:
                self._send(step)
        except Exception:  # Something can't be pickled. Sending one by one finds its job.
            for job, item in step:
                try:
                    self._send([(job, item)])
                except Exception as error:
                    self._fail(job, client_error(error, job))

    def _finish(self, reply: OutputParser) -> None:
        self._send([(reply.job.id, reply.done())])
        self._on_done(reply)

    def _fail(self, job: int, error: SimonError) -> None:
        self._drop(job)
        self._send([(job, error)])

    def _drop(self, job: int) -> None:
        self._replies.pop(job, None)
        self._cancel(job)
