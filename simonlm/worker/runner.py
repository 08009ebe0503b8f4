"""A loaded model at work: requests come from any thread, and one thread steps the engine."""

import logging
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from simonlm.chat.chat import Chat, Profile
from simonlm.chat.reply import Reply
from simonlm.engine.engine import Engine
from simonlm.engine.job import Failure, Output
from simonlm.engine.llama.model import Model
from simonlm.errors import SimonError
from simonlm.events import Started
from simonlm.request import ChatRequest, Sampling
from simonlm.worker.messages import Cancel, Load, Step

log = logging.getLogger(__name__)

FALLBACK_SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=40)
PREPARING_THREADS = 4


class Runner:
    def __init__(self, name: str, chat: Chat, engine: Engine) -> None:
        self._name = name
        self._chat = chat
        self._engine = engine
        self._preparers = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._inbox: queue.SimpleQueue[Reply | Failure | Cancel | None] = queue.SimpleQueue()
        self._wanted: set[int] = set()
        self._replies: dict[int, Reply] = {}

    @classmethod
    def over(cls, model: Model, load: Load) -> Self:
        sampling = load.sampling.over(model.sampling.over(FALLBACK_SAMPLING))
        profile = Profile(load.name, model.sizes.n_ctx, model.template, sampling)
        chat = Chat(profile, model.vocabulary)
        for warning in chat.warnings:
            log.warning("%s", warning)
        return cls(load.name, chat, Engine(model.context, model.vocabulary, model.sizes))

    def submit(self, job: int, request: ChatRequest) -> None:
        self._wanted.add(job)
        self._preparers.submit(self._prepare, job, request)

    def cancel(self, job: int) -> None:
        self._wanted.discard(job)
        self._inbox.put(Cancel(job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, send: Callable[[Step], None]) -> None:
        """Until `stop`. This thread owns the llama.cpp context."""
        while True:
            while not self._engine.busy or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    return
                if step := self._take(message):
                    send(step)
            if step := [item for output in self._engine.step() for item in self._read(output)]:
                send(step)

    def _prepare(self, job: int, request: ChatRequest) -> None:
        """Beside the engine's thread, so that a large request stalls no stream."""
        try:
            if job in self._wanted:
                self._inbox.put(self._chat.prepare(job, request))
        except SimonError as error:
            self._inbox.put(Failure(job, error))
        except Exception:
            log.exception("preparing job %d failed", job)
            failed = SimonError("the request could not be prepared; the server's log says why")
            self._inbox.put(Failure(job, failed))

    def _take(self, message: Reply | Failure | Cancel) -> Step:
        if isinstance(message, Failure):
            return self._read(message)
        if isinstance(message, Cancel):
            self._engine.cancel(message.job)
            self._forget(message.job)
        elif (job := message.job).id in self._wanted:
            self._engine.submit(job)
            self._replies[job.id] = message
            return [(job.id, Started(self._name, len(job.prompt)))]
        return []

    def _read(self, output: Output) -> Step:
        if isinstance(output, Failure):
            self._forget(output.job)
            return [(output.job, output.error)]
        reply = self._replies[output.job]
        events = reply.read(output)
        if reply.done:
            self._forget(output.job)
        return [(output.job, event) for event in events]

    def _forget(self, job: int) -> None:
        self._wanted.discard(job)
        self._replies.pop(job, None)
