"""A chat model's main loop: executors prepare requests, and one thread steps the engine."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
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
from simonlm.engine.job import Job, JobFailure
from simonlm.engine.llama.model import Model
from simonlm.engine.llama.mtp import MtpContext
from simonlm.engine.machine import ThreadShare
from simonlm.engine.model_drafter import DraftSource, ModelDrafter
from simonlm.engine.mtp_model import MtpModel
from simonlm.engine.prefix_folder import remove_expired
from simonlm.queries import Count, CountPictures, Detokenize, Render, Tokenize
from simonlm.request import ChatRequest, Message, Sampling
from simonlm.userfiles import read_text
from simonlm.worker.base_runner import BaseRunner, Send
from simonlm.worker.idle_queue import MAX_IDLE_JOBS, Call, IdleQueue
from simonlm.worker.messages import HEARTBEAT_SECONDS, Cancel, Heartbeat, LoadRequest, TokenCounts
from simonlm.worker.output_processor import OutputProcessor
from simonlm.worker.token_queries import detokenize, tokenize

log = logging.getLogger(__name__)

FALLBACK_SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=40)
QUIET_SECONDS = 0.2
"""Idle work waits this long after a step, since a program often sends its next request sooner."""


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
        media = MediaConfig(model.projector, load.options.image_max_tokens, settings)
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
        self._engine = Engine(
            model.context,
            model.vocabulary,
            model.config,
            options,
            files,
            model.cores,
            _drafter(model, draft),
            ErasureLog(settings.cache_dir, load.name, gguf),
        )
        # Keep prefill steps well under `hang_seconds`, or a slow one would get this process killed.
        self._engine.prefill_step_seconds = min(PREFILL_STEP_SECONDS, settings.hang_seconds / 4)
        # Allocating a larger KV cache ahead of time holds two caches at once. There is no room for
        # that in VRAM, or under `max_memory_bytes`.
        if not model.config.gpu_layers and not settings.max_memory_bytes:
            self._engine.kv_cache.prepare_growth = partial(
                model.context.prepare_growth, bytes_per_token=model.config.kv_bytes_per_token
            )
        self._outputs = OutputProcessor(
            load.name,
            send,
            self._executors,
            self.cancel,
            self._prefill_next_turn,
            options.buffer_tokens,
        )
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        """What other threads want done on the engine's thread, between its steps."""
        self._generations: dict[int, list[Generation]] = {}
        self._stopped: set[int] = set()
        """The jobs that were cancelled or failed since the last heartbeat."""
        self._idle_prefill = options.idle_prefill and options.prefix_caching
        self._idle_queue = IdleQueue(
            self._engine, self._executors, self._inbox.put, MAX_IDLE_JOBS + len(entry.warm)
        )
        self._needs_warm_up = options.idle_prefill
        for prompt in reversed(entry.warm):
            messages = Message("system", prompt), Message("user", "")
            self.prefill_when_idle(ChatRequest(messages, think=entry.think))

    def prefill_when_idle(self, request: ChatRequest) -> None:
        self._add_idle_job(request, lambda job: self._inputs.prefix_prefill(job, request))

    def set_thread_share(self, share: ThreadShare) -> None:
        self._inbox.put(partial(self._apply_thread_share, share))

    def cancel(self, job: int) -> None:
        super().cancel(job)
        self._inbox.put(partial(self._stop_job, job))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Step the engine until `stop`. The calling thread owns the llama.cpp context."""
        output_thread = threading.Thread(target=self._outputs.run, daemon=True)
        output_thread.start()
        quiet_at = next_heartbeat = 0.0
        counter, running = self._model.context.step_counter, 0
        while True:
            if time.monotonic() >= next_heartbeat:
                if not output_thread.is_alive():  # Ending the process gives each client an error.
                    raise RuntimeError("the thread that sends the replies has died")
                self._engine.drop_erased()
                self._idle_queue.drop_erased()
                running = self._send_heartbeat()
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS / 2
            elif self._engine.running_jobs != running:  # Load balancers route by this number.
                running = self._send_heartbeat()
            ordinary, timeout = self._engine.has_ordinary_requests, HEARTBEAT_SECONDS
            busy = ordinary or (self._engine.busy and not self._share.pauses_low_priority)
            if busy:
                timeout = 0.0
            else:
                counter.pause()
                if self._can_work_idle:
                    timeout = max(0.0, quiet_at - time.monotonic())
            try:
                call = self._inbox.get(timeout=timeout)
            except queue.Empty:
                if busy and not ordinary and time.monotonic() >= quiet_at and self._has_idle_work:
                    self._idle_queue.step()  # It goes before low-priority requests.
                elif busy:
                    self._step()
                    if ordinary:
                        quiet_at = time.monotonic() + QUIET_SECONDS
                elif self._can_work_idle:
                    self._idle_queue.step()
                elif self._can_warm_up:
                    # It holds the GIL for a while, so it has waited for a heartbeat of silence.
                    self._needs_warm_up = False
                    threading.Thread(target=self._warm_up, daemon=True).start()
                continue
            if call is None:
                return self._engine.close()
            call()

    def _step(self) -> None:
        began = time.monotonic()
        outputs = self._engine.step()
        self._outputs.submit_step(outputs, time.monotonic() - began)
        self._stopped.update(each.job for each in outputs if isinstance(each, JobFailure))

    def _warm_up(self) -> None:
        try:
            self._inputs.warm_up()
        except Exception as error:  # The first request with a grammar meets it too, and reports it.
            log.debug("The warm-up failed: %s", error)

    def _send_heartbeat(self) -> int:
        """Returns the number of running jobs that it reported."""
        engine, counts = self._engine, self._model.context.step_counter.counts
        tokens = {job: _tokens_so_far(choices) for job, choices in self._generations.items()}
        # With `max_tokens` 0, a generation is `finished` even before its prefill.
        self._generations = {
            job: choices
            for job, choices in self._generations.items()
            if job not in self._stopped
            and not all(each.finished and each.stats.first_token_at for each in choices)
        }
        self._stopped.clear()
        running = engine.running_jobs
        self._send(Heartbeat(*engine.gauges, counts, running, engine.kv_cache.usage, tokens))
        return running

    def _apply_thread_share(self, share: ThreadShare) -> None:
        self._share = share
        if not share.may_prefill_when_idle:
            self._idle_queue.interrupt()
        for model in filter(None, (self._model, self._draft)):
            model.context.set_threads(share.of(model.threads))

    def _prepare(self, job: int, request: ChatRequest) -> None:
        parser = self._inputs.prepare(job, request)
        self._inbox.put(partial(self._start, parser, self._engine.prepare(parser.job)))

    def _start(self, parser: OutputParser, generations: list[Generation]) -> None:
        if parser.job.id in self._pending:
            self._pending.discard(parser.job.id)
            if not parser.job.priority.is_low:
                self._idle_queue.interrupt()
            self._engine.submit(generations)
            self._generations[parser.job.id] = generations
            self._outputs.submit([parser])

    def _stop_job(self, job: int) -> None:
        self._engine.cancel(job)
        self._stopped.add(job)
        self._outputs.submit([Cancel(job)])

    def _prefill_next_turn(self, reply: OutputParser) -> None:
        # Several choices, JSON output or a raw completion seldom have a next turn.
        request = reply.request
        if request.messages and request.n == 1 and not request.schema:
            self._add_idle_job(request, lambda job: self._inputs.next_turn_prefill(job, reply))

    def _add_idle_job(self, request: ChatRequest, build: Callable[[int], Job]) -> None:
        if self._idle_prefill and request.retention.cache != "none" and not request.priority.is_low:
            self._inbox.put(partial(self._idle_queue.add, build, request.retention))

    @property
    def _can_work_idle(self) -> bool:
        return not self._pending and self._has_idle_work

    @property
    def _can_warm_up(self) -> bool:
        return self._needs_warm_up and not self._pending and self._share.may_prefill_when_idle

    @property
    def _has_idle_work(self) -> bool:
        return self._share.may_prefill_when_idle and self._idle_queue.has_work


def _tokens_so_far(choices: list[Generation]) -> TokenCounts:
    """The counts of a `Done`, for a job that may never get one."""
    stats = [choice.stats for choice in choices]
    cached = min((each.cached for each in stats if each.cached or each.evaluated), default=0)
    guessed, forced = sum(each.accepted for each in stats), sum(each.forced for each in stats)
    sampled = sum(choice.n_generated for choice in choices) - guessed - forced
    return TokenCounts(cached, sum(each.evaluated for each in stats), guessed, forced, sampled)


def _drafter(model: Model, draft: Model | None) -> ModelDrafter | None:
    source: DraftSource
    if draft:
        source = DraftModel(draft.context, draft.vocabulary, model.vocabulary)
    elif isinstance(model.context, MtpContext):
        source = MtpModel(model.context, model.vocabulary)
    else:
        return None
    return ModelDrafter(source, model.context.snapshots)
