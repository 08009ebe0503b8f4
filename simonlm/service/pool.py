"""The pool of local models, which waits for memory, loads, leases and unloads them.

A model loads on first use, once, however many requests ask for it. If its process dies, the next
request loads it again. Loads run one at a time, oldest first. A load that needs memory unloads idle
models first. Next it drains a busy one: that model finishes its replies, but takes no new requests.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from simonlm.catalogue import mmproj
from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.memory_plan import projector_bytes
from simonlm.errors import (
    LoadCancelled,
    ModelError,
    NotReady,
    Overloaded,
    SimonError,
    Unavailable,
)
from simonlm.service.downloads import NO_PATIENCE, Downloads, Patience, background
from simonlm.service.local_model import LocalModel, Stage
from simonlm.service.memory_budget import Reservation, fits, reserved_vram, unreserved_ram
from simonlm.service.model_status import path_on_disk
from simonlm.service.target import OnDownload
from simonlm.settings import Settings
from simonlm.worker.loaded_files import LoadedFiles, wait_until_still
from simonlm.worker.messages import FetchedModel, LoadRequest, ThreadShare
from simonlm.worker.worker import Worker, inspect_model

log = logging.getLogger(__name__)

MIN_HEALTHY_SECONDS = 300
"""A process that ran this long before it died is not in a crash loop, so its backoff is reset."""


class ModelPool:
    def __init__(self, entries: Mapping[str, ModelEntry], settings: Settings) -> None:
        self.models: dict[str, LocalModel] = {}
        self.uncounted: tuple[str, ...] = ()
        """`max_loaded` leaves out the routers' embedder, or it would evict a model each turn."""
        self._retired: list[LocalModel] = []
        """Models whose entries have changed or gone. They finish the replies they have begun."""
        self._exiting: set[asyncio.Task[None]] = set()
        """Each task waits for an unloaded model's process to exit, and so to free its memory."""
        self._settings = settings
        self._load_lock = asyncio.Lock()
        self._usage_changed = asyncio.Event()
        self._idle_unloader: asyncio.Task[None] | None = None
        self._close_reason: SimonError | None = None
        self.update(entries)

    def update(self, entries: Mapping[str, ModelEntry]) -> None:
        """Take a new catalogue's entries. A model stays loaded if it would load the same."""
        previous = dict(self.models)
        self.models.clear()
        for name, entry in entries.items():
            model = LocalModel(Downloads(name, entry, self._settings, self._divide_cores))
            if old := previous.get(name):
                model.loads, model.restarts = old.loads, old.restarts
                if old.entry.loads_like(entry):
                    model = previous.pop(name)
                    model.downloads.entry = entry
            self.models[name] = model
        for model in previous.values():
            model.downloads.cancel()
            self._retire(model, "since its entry has changed or gone")
        self._usage_changed.set()

    def model(self, name: str) -> LocalModel:
        if name not in self.models:
            raise LoadCancelled(f"{name} has just left the catalogue; use another model")
        return self.models[name]

    def load_again_if_mmproj_changed(self, name: str) -> None:
        """A new process plans its memory with the mmproj. The old one finishes its replies."""
        model = self.models.get(name)
        if model and model.fetched and not self._has_current_mmproj(model.entry, model.fetched):
            self._replace(model, "to load it with its mmproj")

    @asynccontextmanager
    async def lease(
        self,
        name: str,
        on_download: OnDownload,
        keep_alive: float | None = None,
        patience: Patience = NO_PATIENCE,
    ) -> AsyncIterator[Worker]:
        """Yield the model's worker, loading it if need be. It is not unloaded inside the block.

        `keep_alive` replaces the model's idle time until it is unloaded.
        """
        while True:
            model = self.model(name)
            if changed := model.changed_files(self._settings):
                model = self._replace(model, "since one of its files has changed")
                model.changing = changed
            model.stop_reason, ticket = "", object()
            self._refuse_if_full(model)
            self._refuse_if_failing(model)
            try:
                # If the model's entry changes during the wait, the request follows the new one.
                if worker := await self._wait_for_worker(model, ticket, on_download, patience):
                    model.keep_alive = model.keep_alive if keep_alive is None else keep_alive
                    yield worker
                    return
            finally:
                model.queued.discard(ticket)
                model.admitted.discard(ticket)
                self._mark_used(model)

    def start_loading(self, model: LocalModel) -> "asyncio.Task[Worker | None]":
        """Fetch the model in the background, and load it if a request is waiting by then."""
        if not model.loading or model.loading.done():
            model.loading = background(asyncio.create_task(self._load(model)))
        return model.loading

    async def cancel(self, name: str) -> None:
        """Cancel any download or load. A model that is loaded stays so."""
        model = self.models[name]
        tasks = model.downloads.cancel()
        if model.loading and (model.stop_reason or not model.loaded) and model.loading.cancel():
            tasks.append(model.loading)
        if tasks:
            await asyncio.wait(tasks)

    async def unload(self, name: str) -> None:
        """Cancel any download or load. A busy model is unloaded later, when its replies end."""
        model = self.models[name]
        model.stop_reason = "as asked"
        await self.cancel(name)
        if model.loaded and not model.busy:
            await self._unload(model, "as asked")

    async def close(self, reason: SimonError) -> None:
        self._close_reason = reason
        loads = [self._idle_unloader, *(model.loading for model in self._all())]
        tasks = [task for task in loads if task and task.cancel()]
        tasks += [task for model in self._all() for task in model.downloads.cancel()]
        closing = [model.worker.close(reason) for model in self._all() if model.worker]
        await asyncio.gather(*tasks, *closing, *self._exiting, return_exceptions=True)

    def _replace(self, old: LocalModel, why: str) -> LocalModel:
        new = self.models[old.name] = LocalModel(old.downloads)
        new.loads, new.restarts, new.keep_alive = old.loads, old.restarts, old.keep_alive
        self._retire(old, why)
        self._usage_changed.set()
        return new

    def _retire(self, model: LocalModel, why: str) -> None:
        model.stop_reason = why
        if model.loading:
            model.loading.cancel()
        self._retired.append(model)

    def _has_current_mmproj(self, entry: ModelEntry, fetched: FetchedModel) -> bool:
        return fetched.mmproj == mmproj.on_disk(entry, self._settings)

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
        self, model: LocalModel, ticket: object, on_download: OnDownload, patience: Patience
    ) -> Worker | None:
        """Returns None if the catalogue has replaced or dropped the model meanwhile."""
        worker = model.worker if model.loaded and not model.draining else None
        while not (worker or self._close_reason):
            model.queued.add(ticket)
            loading = self.start_loading(model)
            await model.downloads.wait("weights", on_download, patience, until=loading)
            if self._close_reason:
                break
            if self.models.get(model.name) is not model:
                return None
            if loading.cancelled():
                raise LoadCancelled(f"{model.name} was stopped before it had loaded; try again")
            worker = loading.result()
        if self._close_reason:
            raise self._close_reason
        assert worker
        model.admitted.add(ticket)
        self._mark_used(model)
        return worker

    async def _load(self, model: LocalModel) -> Worker | None:
        """Returns None if every waiting request has left before the model could load."""
        model.stage, model.load_failure = Stage.INSPECTING, None
        model.downloads.failures.pop("weights", None)
        try:
            await wait_until_still(model.changing)
            model.changing = []
            while True:
                fetched = await self._inspect(model)
                model.stage = Stage.WAITING_FOR_MEMORY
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
            model.fetched = None
            if model.stage is Stage.FETCHING:  # `Downloads` has recorded the failure.
                raise
            model.load_failure = model.downloads.as_failure(error)
            raise model.load_failure.error from None
        finally:
            try:
                await _close_inspector(model)
            finally:
                model.stage = Stage.IDLE
                self._divide_cores()

    async def _inspect(self, model: LocalModel) -> FetchedModel:
        if model.fetched and (model.loaded or self._is_current(model.entry, model.fetched)):
            return model.fetched
        model.stage = Stage.INSPECTING
        await _close_inspector(model)
        await self._wait_for_exits()
        path = path_on_disk(model.entry, self._settings)
        if path and (inspected := await inspect_model(path, model.entry, self._settings)):
            model.inspector, fetched = inspected
        else:
            model.stage, download = Stage.FETCHING, model.downloads.start("weights")
            await asyncio.wait([download])  # Unlike `await download`, this never cancels it.
            fetched = download.result()
        reserved = reserved_vram(self._reservations())
        model.max_vram = min(fetched.total_vram, fetched.free_vram + reserved)
        model.fetched = fetched
        return fetched

    def _is_current(self, entry: ModelEntry, fetched: FetchedModel) -> bool:
        return not fetched.outdated and self._has_current_mmproj(entry, fetched)

    async def _wait_for_memory(self, model: LocalModel, fetched: FetchedModel) -> bool:
        """Unload other models until this one fits. Returns False if no request waits any more."""
        info, settings = fetched.info, self._settings
        default_ctx = info.default_n_ctx(settings.kv_tokens)
        size = info.min_bytes(model.entry.n_ctx_under(settings) or default_ctx)
        size += projector_bytes(fetched.mmproj)
        cpu_only = info.layout.input_bytes
        try:
            while model.queued:
                await self._wait_for_exits()
                if not (victims := self._too_many_with(model)):
                    if fits(size, model.max_vram, self._reservations(), settings, cpu_only):
                        return True
                    victims = self._loaded()
                victim = min(victims, key=_eviction_order)
                if victim.busy:
                    victim.draining = True
                    self._usage_changed.clear()
                    await self._usage_changed.wait()
                else:
                    await self._unload(victim, f"to free memory for {model.name}")
            return False
        finally:
            for other in self._all():
                other.draining = False

    def _too_many_with(self, model: LocalModel) -> list[LocalModel]:
        """The loaded models that count towards `max_loaded`, if it leaves no place for this one."""
        counted = [other for other in self._loaded() if other.name not in self.uncounted]
        limit = self._settings.max_loaded
        is_full = limit and len(counted) >= limit and model.name not in self.uncounted
        return counted if is_full else []

    async def _start_worker(self, model: LocalModel, fetched: FetchedModel) -> None:
        ram = max(1, unreserved_ram(self._reservations(), self._settings))
        draft = self.models.get(model.entry.draft)
        draft_path = path_on_disk(draft.entry, self._settings) if draft else None
        load = LoadRequest(
            model.name, fetched.path, model.entry, self._settings, ram, fetched.mmproj, draft_path
        )
        model.files, model.stage = LoadedFiles(load), Stage.STARTING
        self._divide_cores()
        inspector, model.inspector = model.inspector, None
        try:
            worker = await Worker.start(load, model.files, model.thread_share, inspector)
        except SimonError as error:
            model.restart_backoff.record_failure(str(error))
            raise
        model.stage = Stage.IDLE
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
        if not self._idle_unloader:
            self._idle_unloader = asyncio.create_task(self._unload_idle_models())

    async def _unload(self, model: LocalModel, why: str) -> None:
        worker, model.worker, model.keep_alive = model.worker, None, None
        assert worker
        reason = Unavailable(f"{model.name} has been unloaded; try again")
        exiting = asyncio.create_task(worker.close(reason))
        self._exiting.add(exiting)
        exiting.add_done_callback(self._exiting.discard)
        await asyncio.shield(exiting)
        log.info("Unloaded %s %s", model.name, why)

    async def _wait_for_exits(self) -> None:
        """Call this before free memory is measured."""
        while self._exiting:
            await asyncio.wait(self._exiting)

    async def _unload_idle_models(self) -> None:
        while True:
            self._retired = [m for m in self._retired if m.loaded or m.stage is not Stage.IDLE]
            waits = [model.seconds_to_unload(self._settings) for model in self._loaded()]
            if 0 in waits:
                async with self._load_lock:
                    for model in self._loaded():
                        if model.seconds_to_unload(self._settings) == 0:
                            seconds = model.idle_seconds(self._settings)
                            why = model.stop_reason or f"after {seconds:g} idle seconds"
                            await self._unload(model, why)
                continue
            self._usage_changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(filter(None, waits), default=None)):
                    await self._usage_changed.wait()

    def _all(self) -> list[LocalModel]:
        return [*self.models.values(), *self._retired]

    def _loaded(self) -> list[LocalModel]:
        return [model for model in self._all() if model.loaded]

    def _reservations(self) -> list[Reservation]:
        return [model.reservation for model in self._loaded()]

    def _mark_used(self, model: LocalModel) -> None:
        model.last_used = time.monotonic()
        self._usage_changed.set()
        self._divide_cores()

    def _divide_cores(self) -> None:
        """Give an equal share of the cores to each busy CPU model, load and conversion."""
        on_cpu = [m for m in self._loaded() if m.worker and m.worker.config.on_gpu < 1]
        active = [m for m in on_cpu if m.busy] + [m for m in self._all() if m.preparing]
        # One model at most may prefill when idle: the only active one, or if none, the last used.
        may_prefill = active or sorted(on_cpu, key=lambda model: model.last_used)[-1:]
        for model in on_cpu:
            assert model.worker
            model.worker.set_thread_share(ThreadShare(max(1, len(active)), may_prefill == [model]))
        for model in self._all():
            # A process that is only downloading is sent the share that it would get for converting.
            parts = len(active) if model.preparing else len(active) + 1
            model.thread_share.send(ThreadShare(parts))
            model.downloads.thread_share.send(ThreadShare(parts))


def _eviction_order(model: LocalModel) -> tuple[bool, bool, float]:
    """Prefer an idle model, then one that is on its way out, then the least recently used."""
    return model.busy, not (model.draining or model.stop_reason), model.last_used


async def _close_inspector(model: LocalModel) -> None:
    inspector, model.inspector = model.inspector, None
    if inspector:
        await inspector.close()
