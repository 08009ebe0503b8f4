"""A loaded model at work: requests come from any thread, and one thread steps the engine."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from simonlm.chat.chat import Chat, Profile
from simonlm.chat.reply import Reply
from simonlm.engine.engine import Engine
from simonlm.engine.job import Failure
from simonlm.engine.llama.model import Model
from simonlm.errors import SimonError
from simonlm.request import ChatRequest, Sampling
from simonlm.worker.messages import Cancel, Load, Step
from simonlm.worker.teller import Teller

log = logging.getLogger(__name__)

FALLBACK_SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=40)
HELPER_THREADS = 4


class Runner:
    def __init__(self, model: Model, load: Load, send: Callable[[Step], None]) -> None:
        sampling = load.sampling.over(model.sampling.over(FALLBACK_SAMPLING))
        n_ctx = model.sizes.n_ctx
        profile = Profile(load.name, n_ctx, model.template, sampling, load.tool_loop_limit)
        self._chat = Chat(profile, model.vocabulary)
        for warning in self._chat.warnings:
            log.warning("%s", warning)
        self._engine = Engine(model.context, model.vocabulary, model.sizes)
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, "helper")
        self._teller = Teller(load.name, send, self._helpers, self.cancel)
        self._inbox: queue.SimpleQueue[Reply | Failure | Cancel | None] = queue.SimpleQueue()
        self._preparing: set[int] = set()

    def submit(self, job: int, request: ChatRequest) -> None:
        self._preparing.add(job)
        self._helpers.submit(self._prepare, job, request)

    def cancel(self, job: int) -> None:
        self._preparing.discard(job)
        self._inbox.put(Cancel(job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until `stop`. This thread owns the llama.cpp context."""
        threading.Thread(target=self._teller.run, daemon=True).start()
        while True:
            while not self._engine.busy or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    return
                self._take(message)
            self._teller.tell([*self._engine.step()])

    def _prepare(self, job: int, request: ChatRequest) -> None:
        """Beside the engine's thread, so that a large request stalls no stream."""
        try:
            if job in self._preparing:
                self._inbox.put(self._chat.prepare(job, request))
        except SimonError as error:
            self._inbox.put(Failure(job, error))
        except Exception:
            log.exception("preparing job %d failed", job)
            failed = SimonError("the request could not be prepared; the server's log says why")
            self._inbox.put(Failure(job, failed))

    def _take(self, message: Reply | Failure | Cancel) -> None:
        if not isinstance(message, Reply):
            self._preparing.discard(message.job)
            self._engine.cancel(message.job)
        elif message.job.id in self._preparing:
            self._preparing.discard(message.job.id)
            self._engine.submit(message.job)
        else:
            return
        self._teller.tell([message])
