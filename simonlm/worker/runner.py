"""A chat model's main loop: executors prepare requests, and one thread steps the engine."""

import itertools
import logging
import queue
import threading
import time
from dataclasses import dataclass, replace
from functools import partial

from simonlm.chat.input_processor import ChatConfig, InputProcessor
from simonlm.chat.media.reader import MediaConfig
from simonlm.chat.output_parser import OutputParser
from simonlm.chat.sandbox import Sandbox
from simonlm.engine.chunked_prefill import PREFILL_STEP_SECONDS
from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.draft_model import DraftModel
from simonlm.engine.engine import Engine
from simonlm.engine.erasure_log import ErasureLog
from simonlm.engine.generation import Generation
from simonlm.engine.job import JobFailure
from simonlm.engine.llama.model import Model
from simonlm.engine.model_drafter import ModelDrafter
from simonlm.engine.prefix_folder import remove_expired
from simonlm.engine.scheduler import MAX_IDLE_JOBS
from simonlm.errors import SimonError
from simonlm.queries import Count, CountPictures, Detokenize, Render, Tokenize
from simonlm.request import ChatRequest, Message, Sampling
from simonlm.userfiles import read_text
from simonlm.worker.base_runner import BaseRunner, Send
from simonlm.worker.messages import HEARTBEAT_SECONDS, Cancel, Heartbeat, LoadRequest, ThreadShare
from simonlm.worker.output_processor import OutputProcessor
from simonlm.worker.token_queries import detokenize, tokenize

log = logging.getLogger(__name__)

FALLBACK_SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=40)
QUIET_SECONDS = 0.2
"""Idle work waits this long after a step, since a program often sends its next request sooner."""


@dataclass(frozen=True)
class Prepared:
    job: int
    generations: list[Generation]
    parser: OutputParser | None = None
    """An idle job has no parser."""


IdleSource = ChatRequest | OutputParser
"""An idle job prefills a likely next prompt while no request runs. It is built from a request that
is expected soon, or from the parser of a finished reply, whose next turn is expected.
"""
Inbound = Prepared | JobFailure | Cancel | ThreadShare | IdleSource


class Runner(BaseRunner):
    def __init__(
        self,
        model: Model,
        load: LoadRequest,
        send: Send,
        sandbox: Sandbox,
        draft: Model | None = None,
    ) -> None:
        super().__init__(load.name, model.info.task, send)
        self._model, self._draft = model, draft  # Weights are freed when nothing refers to them.
        entry, settings = load.entry, load.settings
        # The entry's own defaults come with each request, so that they can change without a load.
        sampling = model.sampling.over(FALLBACK_SAMPLING)
        if entry.temperature_cap is not None:
            capped = min(sampling.temperature or 0, entry.temperature_cap)
            sampling = replace(sampling, temperature=capped)
        template = read_text(entry.template) if entry.template else model.template
        media = MediaConfig(model.projector, entry.image_max_tokens, settings)
        config = ChatConfig(
            load.name, model.config.n_ctx, template, sampling, entry.tool_loop_limit, sandbox, media
        )
        self._inputs = inputs = InputProcessor(config, model.vocabulary)
        for warning in self._inputs.warnings:
            log.warning("%s", warning)
        self._handlers[ChatRequest] = self._prepare
        self._serve(Count, lambda query: inputs.count(query.request))
        self._serve(Render, lambda query: inputs.render(query.request))
        self._serve(CountPictures, lambda query: inputs.media.count_pictures(query.request))
        self._serve(Tokenize, partial(tokenize, model.vocabulary))
        self._serve(Detokenize, partial(detokenize, model.vocabulary))
        options = load.options
        files, gguf = None, str(load.path.resolve())
        if settings.disk_cache_bytes and options.prefix_caching:
            remove_expired(settings.cache_dir)
            identity = model.identity, settings.api_key
            files = PrefixFiles(
                settings.cache_dir, settings.disk_cache_bytes, load.name, identity, gguf
            )
        self._max_idle_jobs = MAX_IDLE_JOBS + len(entry.warm)
        drafter = None
        if draft:
            drafter = ModelDrafter(DraftModel(draft.context, draft.vocabulary, model.vocabulary))
        self._engine = Engine(
            model.context,
            model.vocabulary,
            model.config,
            options,
            files,
            self._max_idle_jobs,
            model.cores,
            drafter,
            ErasureLog(settings.cache_dir, load.name, gguf),
        )
        # Keep prefill steps well under `hang_seconds`, or a slow one would get this process killed.
        self._engine.prefill_step_seconds = min(PREFILL_STEP_SECONDS, settings.hang_seconds / 4)
        # Allocating a larger KV cache ahead of time holds two caches at once. There is no room for
        # that in VRAM, or under `max_memory_bytes`.
        if not model.config.gpu_layers and not settings.max_memory_bytes:
            self._engine.kv_cache.prepare_growth = partial(
                model.context.prepare_growth, bytes_per_token=model.info.kv_bytes_per_token
            )
        self._outputs = OutputProcessor(
            load.name, send, self._executors, self.cancel, self._prefill_next_turn
        )
        self._inbox: queue.SimpleQueue[Inbound | None] = queue.SimpleQueue()
        self._idle_prefill = options.idle_prefill and options.prefix_caching
        self._idle_ids = itertools.count(-1, -1)  # Clients' jobs count up from 0.
        self._idle_sources: dict[int, IdleSource] = {}
        """Idle jobs yet to be rendered and tokenised, which waits until no request is running."""
        self._preparing_idle: int | None = None
        for prompt in reversed(entry.warm):
            messages = Message("system", prompt), Message("user", "")
            self.prefill_when_idle(ChatRequest(messages, think=entry.think))

    def prefill_when_idle(self, request: ChatRequest) -> None:
        if self._prefills_ahead(request):
            self._inbox.put(request)

    def set_thread_share(self, share: ThreadShare) -> None:
        self._inbox.put(share)

    def cancel(self, job: int) -> None:
        super().cancel(job)
        self._inbox.put(Cancel(job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Step the engine until `stop`. The calling thread owns the llama.cpp context."""
        output_thread = threading.Thread(target=self._outputs.run, daemon=True)
        output_thread.start()
        quiet_at = next_heartbeat = 0.0
        while True:
            if time.monotonic() >= next_heartbeat:
                if not output_thread.is_alive():  # Ending the process gives each client an error.
                    raise RuntimeError("the thread that sends the replies has died")
                self._engine.drop_erased()
                self._send(Heartbeat(*self._engine.gauges))
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS / 2
            busy, timeout = self._engine.busy, HEARTBEAT_SECONDS
            if busy:
                timeout = 0.0
            elif self._can_work_idle:
                timeout = max(0.0, quiet_at - time.monotonic())
            try:
                message = self._inbox.get(timeout=timeout)
            except queue.Empty:
                if busy:
                    began = time.monotonic()
                    self._outputs.submit_step(self._engine.step(), time.monotonic() - began)
                    quiet_at = time.monotonic() + QUIET_SECONDS
                elif self._can_work_idle:
                    self._work_idle()
                continue
            if message is None:
                return self._engine.close()
            self._handle(message)

    def _handle(self, message: Inbound) -> None:
        if isinstance(message, ThreadShare):
            self._share = message
            for model in filter(None, (self._model, self._draft)):
                model.context.set_threads(message.of(model.threads))
        elif isinstance(message, IdleSource):
            self._idle_sources[next(self._idle_ids)] = message
            if len(self._idle_sources) > self._max_idle_jobs:
                del self._idle_sources[next(iter(self._idle_sources))]
        elif message.job < 0:
            self._submit_idle(message)
        elif not isinstance(message, Prepared):
            self._pending.discard(message.job)
            self._engine.cancel(message.job)
            self._outputs.submit([message])
        elif message.parser and message.job in self._pending:
            self._pending.discard(message.job)
            if self._preparing_idle is not None:  # It is prepared again when the engine is idle.
                self._executors.cancel(self._preparing_idle)
                self._preparing_idle = None
            self._engine.submit(message.generations)
            self._outputs.submit([message.parser])

    def _prepare(self, job: int, request: ChatRequest) -> None:
        parser = self._inputs.prepare(job, request)
        self._inbox.put(Prepared(job, self._engine.prepare(parser.job), parser))

    def _fail(self, job: int, error: SimonError) -> None:
        self._inbox.put(JobFailure(job, error))

    def _prefill_next_turn(self, reply: OutputParser) -> None:
        # Several choices, JSON output or a raw completion seldom have a next turn.
        request = reply.request
        may_go_on = request.messages and request.n == 1 and not request.schema
        if may_go_on and self._prefills_ahead(request):
            self._inbox.put(reply)

    def _prefills_ahead(self, request: ChatRequest) -> bool:
        return self._idle_prefill and request.retention.cache != "none"

    @property
    def _can_work_idle(self) -> bool:
        if self._pending or self._preparing_idle or not self._share.may_prefill_when_idle:
            return False
        return bool(self._idle_sources) or self._engine.has_idle_work

    def _work_idle(self) -> None:
        """Advance the newest idle job, whose id is the lowest: prepare it, or prefill a chunk."""
        job = min([*self._idle_sources, *self._engine.idle_job_ids], default=0)
        if job not in self._idle_sources:
            self._engine.step_idle()
            return
        self._preparing_idle = job
        prepare = partial(self._prepare_idle, job, self._idle_sources[job])
        self._executors.submit("idle", job, prepare, partial(self._fail, job))

    def _prepare_idle(self, job: int, source: IdleSource) -> None:
        try:
            if isinstance(source, ChatRequest):
                idle_job = self._inputs.prefix_prefill(job, source)
            else:
                idle_job = self._inputs.next_turn_prefill(job, source)
            self._inbox.put(Prepared(job, self._engine.prepare(idle_job)))
        except (ValueError, RecursionError) as error:  # A tool call's arguments may not parse.
            raise SimonError(str(error)) from None

    def _submit_idle(self, result: Prepared | JobFailure | Cancel) -> None:
        if result.job == self._preparing_idle:
            self._preparing_idle = None
        source = self._idle_sources.pop(result.job, None)
        if isinstance(result, JobFailure):
            log.info("An idle prefill failed: %s", result.error)
        elif source and isinstance(result, Prepared):
            self._engine.submit(result.generations)
