"""A loaded model at work: requests come from any thread, and one thread steps the engine."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from simonlm.chat.input_processor import ChatConfig, InputProcessor
from simonlm.chat.output_parser import OutputParser
from simonlm.chat.sandbox import Sandbox
from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.engine import FULL_STEP_SECONDS, Engine
from simonlm.engine.generation import Generation
from simonlm.engine.job import Job, JobFailure
from simonlm.engine.llama.model import Model
from simonlm.errors import BadRequest, SimonError
from simonlm.queries import Answer, Count, Embed, Query
from simonlm.request import ChatRequest, Message, Sampling
from simonlm.userfiles import read_text
from simonlm.worker.ahead import AHEAD, Ahead
from simonlm.worker.executors import Executors, executor_for
from simonlm.worker.messages import (
    HEARTBEAT_SECONDS,
    Cancel,
    Heartbeat,
    LoadRequest,
    StepOutputs,
    ThreadShare,
)
from simonlm.worker.output_processor import OutputProcessor
from simonlm.worker.token_queries import answer_token_query

log = logging.getLogger(__name__)

FALLBACK_SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=40)
QUIET_SECONDS = 0.2
"""A program sends its next request sooner than this, and shouldn't find the engine busy."""


@dataclass(frozen=True)
class Later:
    """Work for an idle moment."""

    make_job: Callable[[], Job]


@dataclass(frozen=True)
class Prepared:
    reply: OutputParser
    generations: list[Generation]


class Wake:
    """Makes the engine's thread look again for idle work."""


Inbound = Prepared | JobFailure | Cancel | Later | ThreadShare | Wake


class Runner:
    def __init__(
        self,
        model: Model,
        load: LoadRequest,
        send: Callable[[StepOutputs | Heartbeat], None],
        sandbox: Sandbox,
    ) -> None:
        self._name, self._send = load.name, send
        self._model = model  # Its weights are freed when nothing refers to it.
        entry, settings = load.entry, load.settings
        sampling = entry.sampling.over(model.sampling.over(FALLBACK_SAMPLING))
        if entry.temperature_cap is not None:
            coolest = min(sampling.temperature or 0, entry.temperature_cap)
            sampling = replace(sampling, temperature=coolest)
        template = read_text(entry.template) if entry.template else model.template
        profile = ChatConfig(
            load.name, model.config.n_ctx, template, sampling, entry.tool_loop_limit, sandbox
        )
        self._chat = InputProcessor(profile, model.vocabulary)
        for warning in self._chat.warnings:
            log.warning("%s", warning)
        options = load.options
        store = None
        if settings.disk_cache_bytes and options.reuse_prefixes:
            identity = model.identity, settings.api_key
            store = PrefixFiles(settings.cache_dir, settings.disk_cache_bytes, load.name, identity)
        self._engine = Engine(model.context, model.vocabulary, model.config, options, store)
        # A prefill step that overruns its estimate must not be taken for a hang.
        self._engine.full_step_seconds = min(FULL_STEP_SECONDS, settings.hang_seconds / 4)
        # Neither a GPU's memory plan nor a fixed budget has room for two KV caches at once.
        if not model.config.gpu_layers and not settings.max_memory_bytes:
            self._engine.pool.prepare_growth = partial(
                model.context.prepare_growth, bytes_per_token=model.info.kv_bytes_per_token
            )
        self._executors = Executors()
        self._teller = OutputProcessor(
            load.name, send, self._executors, self.cancel, self._answered
        )
        self._inbox: queue.SimpleQueue[Inbound | None] = queue.SimpleQueue()
        self._preparing: set[int] = set()
        self._works_ahead = options.work_ahead and options.reuse_prefixes
        self._share = ThreadShare()
        self._ahead = Ahead(
            self._engine, self._executors, partial(self._inbox.put, Wake()), len(entry.warm)
        )
        for prompt in reversed(entry.warm):
            messages = Message("system", prompt), Message("user", "")
            self.prefill_when_idle(ChatRequest(messages, think=entry.think))

    def submit(self, job: int, request: ChatRequest | Query) -> None:
        self._preparing.add(job)
        prepare = partial(self._prepare, job, request)
        self._executors.submit(executor_for(request), job, prepare, partial(self._fail, job))

    def prefill_when_idle(self, request: ChatRequest) -> None:
        if self._works_ahead:
            self._inbox.put(Later(partial(self._chat.prefix_prefill, AHEAD, request)))

    def share(self, share: ThreadShare) -> None:
        self._inbox.put(share)

    def cancel(self, job: int) -> None:
        self._preparing.discard(job)
        self._executors.cancel(job)
        self._inbox.put(Cancel(job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until `stop`. This thread owns the llama.cpp context."""
        teller = threading.Thread(target=self._teller.run, daemon=True)
        teller.start()
        worked_at = next_pulse = 0.0
        while True:
            if time.monotonic() >= next_pulse:
                if not teller.is_alive():  # Ending the process gives each client an error.
                    raise RuntimeError("the thread that sends the replies has died")
                self._send(Heartbeat(*self._engine.load))
                next_pulse = time.monotonic() + HEARTBEAT_SECONDS / 2
            working = self._engine.busy and not self._ahead.running
            patience = HEARTBEAT_SECONDS
            if working:
                patience = 0.0
            elif self._has_idle_work:
                patience = max(0.0, worked_at + QUIET_SECONDS - time.monotonic())
            try:
                message = self._inbox.get(timeout=patience)
            except queue.Empty:
                if working:
                    began = time.monotonic()
                    self._teller.tell_step(self._engine.step(), time.monotonic() - began)
                    worked_at = time.monotonic()
                elif patience < HEARTBEAT_SECONDS and self._has_idle_work:
                    self._ahead.work()
                continue
            if message is None:
                return self._engine.close()
            self._take(message)

    @property
    def _has_idle_work(self) -> bool:
        return self._ahead.pending and self._share.may_prefill_when_idle and not self._preparing

    def _answered(self, reply: OutputParser) -> None:
        # Choices and records are seldom the start of a conversation.
        request = reply.request
        if self._works_ahead and request.n == 1 and not (request.schema or request.raw):
            self._inbox.put(Later(partial(self._chat.next_turn_prefill, AHEAD, reply)))

    def _prepare(self, job: int, request: ChatRequest | Query) -> None:
        """Beside the engine's thread, so that a large request stalls no stream."""
        if isinstance(request, ChatRequest):
            reply = self._chat.prepare(job, request)
            self._inbox.put(Prepared(reply, self._engine.prepare(reply.job)))
        else:
            self._send([(job, Answer(self._name, self._answer(request)))])
            self.cancel(job)

    def _fail(self, job: int, error: SimonError) -> None:
        self._inbox.put(JobFailure(job, error))

    def _answer(self, query: Query) -> int | list[int] | str:
        if isinstance(query, Embed):
            raise BadRequest(f"{self._name} makes no embeddings; name all-minilm-l6-v2", "model")
        if isinstance(query, Count):
            return self._chat.count(query.request)
        return answer_token_query(query, self._model.vocabulary)

    def _take(self, message: Inbound) -> None:
        if isinstance(message, ThreadShare):
            self._share = message
            self._model.context.set_threads(message.of(self._model.threads))
        elif isinstance(message, Later):
            self._ahead.add(message.make_job)
        elif isinstance(message, JobFailure | Cancel):
            self._preparing.discard(message.job)
            self._engine.cancel(message.job)
            self._teller.tell([message])
        elif isinstance(message, Prepared) and (job := message.reply.job.id) in self._preparing:
            self._preparing.discard(job)
            self._ahead.interrupt()
            self._engine.submit(message.generations)
            self._teller.tell([message.reply])
