"""The pool of local models, and each one's life: fetch, wait for memory, load, lease and unload.

A model loads on first use, once, however many requests ask for it. If its process dies, the next
request loads it again. Loads run one at a time, oldest first. A load that needs memory unloads idle
models first. Next it drains a busy one: that model finishes its replies, but takes no new requests.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import Progress
from simonlm.engine import machine
from simonlm.engine.memory_plan import DEFAULT_CONTEXT
from simonlm.errors import CantFetch, ModelError, NotReady, Overloaded, SimonError, Unavailable
from simonlm.service.model_status import path_on_disk
from simonlm.service.target import Backoff, OnDownload
from simonlm.settings import Settings
from simonlm.worker.messages import FetchedModel, LoadRequest, ThreadShare
from simonlm.worker.worker import ThreadShareSender, Worker, fetch_model

log = logging.getLogger(__name__)

MIN_HEALTHY_SECONDS = 300
"""A process that ran this long before it died is not in a crash loop, so its backoff is reset."""
Ticket = asyncio.Future[None]
"""One request's entry in `LocalModel.queued` or `admitted`. The future resolves if a download or a
conversion starts, which wakes the request so that it can tell its client about the wait.
"""


@dataclass(frozen=True)
class Reservation:
    """The memory set aside for a loaded model, including what its KV cache may yet grow to."""

    total_bytes: int
    vram_fraction: float
    """The fraction of `total_bytes` that is in dedicated VRAM."""
    private_bytes: int
    """The RAM that unloading the model would add to the free memory."""


@dataclass(eq=False)
class LocalModel:
    name: str
    entry: ModelEntry
    fetched: FetchedModel | None = None
    max_vram: int = 0
    """The bytes of VRAM that the model could use if no other model were loaded."""
    n_ctx: int | None = None
    """The context length of the model's last load."""
    worker: Worker | None = None
    loading: asyncio.Task[Worker | None] | None = None
    """The task that fetches the model, waits for memory and starts the worker."""
    worker_starting: bool = False
    thread_share: ThreadShareSender = field(default_factory=ThreadShareSender)
    """Tells the process that is fetching or loading the model what share of the cores to use."""
    progress: Progress | None = None
    failure: SimonError | None = None
    failed_at: float = 0.0
    queued: set[Ticket] = field(default_factory=set)
    admitted: set[Ticket] = field(default_factory=set)
    """The requests that may use the worker now. Those that wait for a load are in `queued`."""
    draining: bool = False
    """Whether new requests are held back, so that the model can unload when its replies end."""
    last_used: float = 0.0
    loads: int = 0
    restarts: int = 0
    restart_backoff: Backoff = field(default_factory=lambda: Backoff(failures_without_delay=2))

    @property
    def loaded(self) -> bool:
        return bool(self.worker and self.worker.alive)

    @property
    def busy(self) -> bool:
        return bool(self.admitted or (self.worker and self.worker.jobs))

    @property
    def preparing(self) -> bool:
        """Whether the model is being converted or loaded, both of which use CPU cores."""
        return self.worker_starting or bool(self.progress and self.progress.stage == "converting")

    @property
    def reservation(self) -> Reservation:
        assert self.worker
        config = self.worker.config
        tokens = max(config.n_ctx, self.worker.heartbeat.kv_cells)
        ram, vram = config.ram.at(tokens), config.vram.at(tokens)
        return Reservation(ram + vram, vram / (ram + vram), self.worker.private_bytes)

    def recent_fetch_failure(self, seconds: float) -> SimonError | None:
        recent = time.monotonic() < self.failed_at + seconds and not self.loading
        return self.failure if recent and isinstance(self.failure, CantFetch) else None


class ModelPool:
    def __init__(self, entries: Mapping[str, ModelEntry], settings: Settings) -> None:
        self.models = {name: LocalModel(name, entry) for name, entry in entries.items()}
        self._settings = settings
        self._load_lock = asyncio.Lock()
        self._usage_changed = asyncio.Event()
        self._idle_unloader: asyncio.Task[None] | None = None
        self._close_reason: SimonError | None = None

    @asynccontextmanager
    async def lease(self, name: str, on_download: OnDownload) -> AsyncIterator[Worker]:
        """Yield the model's worker, loading it if need be. It is not unloaded inside the block."""
        model, ticket = self.models[name], Ticket()
        self._refuse_if_full(model)
        self._refuse_if_failing(model)
        try:
            yield await self._wait_for_worker(model, ticket, on_download)
        finally:
            model.queued.discard(ticket)
            model.admitted.discard(ticket)
            self._mark_used(model)

    def start_loading(self, model: LocalModel) -> "asyncio.Task[Worker | None]":
        """Fetch the model in the background, and load it if a request is waiting by then."""
        if not model.loading:
            model.loading = asyncio.create_task(self._load(model))
            # Retrieve the exception, or asyncio logs it when no request is left to await the task.
            model.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return model.loading

    async def close(self, reason: SimonError) -> None:
        self._close_reason = reason
        tasks = [t for t in (self._idle_unloader, *(m.loading for m in self.models.values())) if t]
        for task in tasks:
            task.cancel()
        closing = [model.worker.close(reason) for model in self.models.values() if model.worker]
        await asyncio.gather(*tasks, *closing, return_exceptions=True)

    def _refuse_if_full(self, model: LocalModel) -> None:
        if model.worker and model.loaded and not model.draining:
            waiting = max(len(model.admitted), model.worker.jobs) - model.worker.config.parallel
        else:
            waiting = len(model.queued) - 1  # The request that started the load is not counted.
        if waiting >= (limit := self._settings.max_waiting):
            raise Overloaded(f"{limit} requests wait for {model.name}; try again in a moment")

    def _refuse_if_failing(self, model: LocalModel) -> None:
        # A client that retries after `NotReady` must see the failure, and not restart the fetch.
        if failure := model.recent_fetch_failure(1.5 * NotReady.retry_after):
            raise type(failure)(str(failure))
        backoff = model.restart_backoff
        if not model.loaded and (seconds := math.ceil(backoff.seconds_left)):
            error = ModelError(f"{model.name} rests for {seconds} s: {backoff.reason}")
            error.retry_after = seconds
            raise error

    async def _wait_for_worker(
        self, model: LocalModel, ticket: Ticket, on_download: OnDownload
    ) -> Worker:
        worker = model.worker if model.loaded and not model.draining else None
        while not (worker or self._close_reason):
            model.queued.add(ticket)
            loading = self.start_loading(model)
            # Unlike `await loading`, `asyncio.wait` doesn't cancel the load if our client leaves.
            if not model.progress:
                either: list[asyncio.Future[Any]] = [loading, ticket]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if model.progress:
                if not on_download:
                    raise NotReady(f"{model.name} is {model.progress}; try again soon, or stream")
                on_download()
            await asyncio.wait([loading])
            worker = None if self._close_reason else loading.result()
        if self._close_reason:
            raise self._close_reason
        assert worker
        model.admitted.add(ticket)
        self._mark_used(model)
        return worker

    async def _load(self, model: LocalModel) -> Worker | None:
        """Returns None if every waiting request has left before the model could load."""
        try:
            while True:
                fetched = await self._fetch(model)
                async with self._load_lock:
                    if not model.loaded and await self._wait_for_memory(model, fetched):
                        if fetched.outdated:  # The file was replaced while this load waited.
                            continue
                        await self._start_worker(model, fetched)
                    # Mark the model busy before releasing the lock, or the next load may unload it.
                    model.admitted |= model.queued
                    model.queued.clear()
                    return model.worker if model.loaded else None
        except SimonError as error:
            kind = type(error) if isinstance(error, CantFetch) else ModelError
            model.fetched, model.failure = None, kind(f"{model.name} is unavailable: {error}")
            model.failed_at = time.monotonic()
            raise model.failure from None
        finally:
            model.loading = model.progress = None
            self._divide_cores()

    async def _fetch(self, model: LocalModel) -> FetchedModel:
        def report(progress: Progress) -> None:
            model.progress = progress
            for ticket in model.queued:
                if not ticket.done():
                    ticket.set_result(None)
            self._divide_cores()

        if not (model.fetched and (model.loaded or self._is_current(model.entry, model.fetched))):
            fetched = await fetch_model(model.entry, self._settings, report, model.thread_share)
            model.fetched = fetched
            reserved = _reserved_vram(self._reservations())
            model.max_vram = min(fetched.total_vram, fetched.free_vram + reserved)
        model.progress = model.failure = None
        self._divide_cores()
        return model.fetched

    def _is_current(self, entry: ModelEntry, fetched: FetchedModel) -> bool:
        if fetched.outdated:
            return False
        # If `path` is a folder, it may now hold another GGUF, or new safetensors to convert.
        return not entry.path or path_on_disk(entry, self._settings) == fetched.path

    async def _wait_for_memory(self, model: LocalModel, fetched: FetchedModel) -> bool:
        """Unload other models until this one fits. Returns False if no request waits any more."""
        info, settings = fetched.info, self._settings
        default_ctx = min(info.n_ctx_train, DEFAULT_CONTEXT, settings.kv_tokens or DEFAULT_CONTEXT)
        size = info.min_bytes(model.entry.n_ctx_under(settings) or default_ctx)
        cpu_only = info.layout.input_bytes
        try:
            while model.queued:
                if fits(size, model.max_vram, self._reservations(), settings, cpu_only):
                    return True
                # Prefer an idle model, then one that is draining, then the least recently used.
                victim = min(self._loaded(), key=lambda m: (m.busy, not m.draining, m.last_used))
                if victim.busy:
                    victim.draining = True
                    self._usage_changed.clear()
                    await self._usage_changed.wait()
                else:
                    await self._unload(victim, f"to free memory for {model.name}")
            return False
        finally:
            for other in self.models.values():
                other.draining = False

    async def _start_worker(self, model: LocalModel, fetched: FetchedModel) -> None:
        ram = max(1, _unreserved_ram(self._reservations(), self._settings))
        embeds = fetched.info.embeds
        load = LoadRequest(model.name, fetched.path, model.entry, self._settings, ram, embeds)
        model.worker_starting = True
        self._divide_cores()
        try:
            worker = await Worker.start(load, model.thread_share)
        except SimonError as error:
            model.restart_backoff.record_failure(str(error))
            raise
        finally:
            model.worker_starting = False
        model.loads += 1
        if model.worker:  # `_unload` clears `model.worker`, so this one must have died.
            model.restarts += 1
        model.worker, model.n_ctx, loaded_at = worker, worker.config.n_ctx, time.monotonic()

        def on_idle_or_death() -> None:
            if worker.died_at:
                backoff = model.restart_backoff
                if worker.died_at > loaded_at + MIN_HEALTHY_SECONDS:
                    backoff.reset()
                backoff.record_failure("its engine keeps dying; the server's log says how")
            self._mark_used(model)

        worker.on_idle = on_idle_or_death
        self._mark_used(model)
        if self._settings.idle_seconds and not self._idle_unloader:
            self._idle_unloader = asyncio.create_task(self._unload_idle_models())

    async def _unload(self, model: LocalModel, why: str) -> None:
        worker, model.worker = model.worker, None
        assert worker
        await worker.close(Unavailable(f"{model.name} has been unloaded; try again"))
        log.info("Unloaded %s %s", model.name, why)

    async def _unload_idle_models(self) -> None:
        seconds = self._settings.idle_seconds
        while True:
            async with self._load_lock:
                for model in self._loaded():
                    if not model.busy and time.monotonic() >= model.last_used + seconds:
                        await self._unload(model, f"after {seconds:g} idle seconds")
            oldest = min((m.last_used for m in self._loaded() if not m.busy), default=None)
            await asyncio.sleep(oldest + seconds - time.monotonic() if oldest else seconds)

    def _loaded(self) -> list[LocalModel]:
        return [model for model in self.models.values() if model.loaded]

    def _reservations(self) -> list[Reservation]:
        return [model.reservation for model in self._loaded()]

    def _mark_used(self, model: LocalModel) -> None:
        model.last_used = time.monotonic()
        self._usage_changed.set()
        self._divide_cores()

    def _divide_cores(self) -> None:
        """Give an equal share of the cores to each busy CPU model, load and conversion."""
        on_cpu = [m for m in self._loaded() if m.worker and m.worker.config.on_gpu < 1]
        active = [m for m in on_cpu if m.busy] + [m for m in self.models.values() if m.preparing]
        # One model at most may prefill when idle: the only active one, or if none, the last used.
        may_prefill = active or sorted(on_cpu, key=lambda model: model.last_used)[-1:]
        for model in on_cpu:
            assert model.worker
            model.worker.set_thread_share(ThreadShare(max(1, len(active)), may_prefill == [model]))
        for model in self.models.values():
            # A process that is only downloading is sent the share that it would get for converting.
            parts = len(active) if model.preparing else len(active) + 1
            model.thread_share.send(ThreadShare(parts))


def fits(
    size: int, max_vram: int, loaded: Sequence[Reservation], settings: Settings, cpu_only: int = 0
) -> bool:
    """Whether `size` bytes, `cpu_only` of which can't be offloaded, fit beside `loaded` models."""
    if not loaded:
        return True  # A lone model always gets a try: its load adapts to the free memory.
    if settings.max_loaded and len(loaded) >= settings.max_loaded:
        return False
    offloaded = min(max_vram, size - cpu_only)
    # If other models hold VRAM that this one needs, unloading them beats running it on the CPU.
    if max_vram and offloaded > max_vram - _reserved_vram(loaded):
        return False
    return size - offloaded <= max(0, _unreserved_ram(loaded, settings))


def _reserved_vram(loaded: Sequence[Reservation]) -> int:
    return int(sum(model.total_bytes * model.vram_fraction for model in loaded))


def _unreserved_ram(loaded: Sequence[Reservation], settings: Settings) -> int:
    free_if_unloaded = machine.free_memory() + sum(model.private_bytes for model in loaded)
    reserved = sum(model.total_bytes * (1 - model.vram_fraction) for model in loaded)
    return int(min(machine.ram_for_models(settings.max_memory_bytes), free_if_unloaded) - reserved)
