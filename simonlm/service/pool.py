"""The loaded models. Each loads on first use, once, however many ask, and goes when it must.

Loads take turns, oldest first. One that needs room closes a busy model to new requests and waits
for its replies, so a swap neither cuts a reply nor starves a request.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import Progress
from simonlm.engine.memory_plan import DEFAULT_CONTEXT
from simonlm.errors import CantFetch, ModelError, NotReady, Overloaded, SimonError, Unavailable
from simonlm.service import room
from simonlm.service.local import LocalModel, Ticket
from simonlm.service.model_status import path_on_disk
from simonlm.settings import Settings
from simonlm.worker.messages import FetchedModel, LoadRequest, ThreadShare
from simonlm.worker.worker import Worker, fetch_model

log = logging.getLogger(__name__)

Hold = Callable[[], None] | None
"""Called if the model must first be downloaded. None is for a request that can't wait so long."""


class ModelPool:
    def __init__(self, entries: Mapping[str, ModelEntry], settings: Settings) -> None:
        self.models = {name: LocalModel(name, entry) for name, entry in entries.items()}
        self._settings = settings
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._sweeping: asyncio.Task[None] | None = None
        self._closed: SimonError | None = None

    @asynccontextmanager
    async def lease(self, name: str, hold: Hold) -> AsyncIterator[Worker]:
        """The model stays loaded inside the block, and then for as long as it has jobs."""
        model, ticket = self.models[name], Ticket()
        self._refuse_if_full(model)
        self._refuse_if_failing(model)
        try:
            yield await self._worker(model, ticket, hold)
        finally:
            model.queued.discard(ticket)
            model.admitted.discard(ticket)
            self._used(model)

    def begin(self, model: LocalModel) -> "asyncio.Task[Worker | None]":
        """Fetch it, and load it if anyone waits for it by then."""
        if not model.loading:
            model.loading = asyncio.create_task(self._load(model))
            # Read the error, in case no one else does.
            model.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return model.loading

    async def close(self, reason: SimonError) -> None:
        self._closed = reason
        tasks = [t for t in (self._sweeping, *(m.loading for m in self.models.values())) if t]
        for task in tasks:
            task.cancel()
        closing = [model.worker.close(reason) for model in self.models.values() if model.worker]
        await asyncio.gather(*tasks, *closing, return_exceptions=True)

    def _refuse_if_full(self, model: LocalModel) -> None:
        limit, count = self._settings.max_waiting, len(model.queued)
        if model.worker and model.loaded and not model.leaving:
            count = max(len(model.admitted), model.worker.jobs) - model.worker.config.parallel
        else:
            count -= 1  # The one that makes it load.
        if count >= limit:
            raise Overloaded(f"{limit} requests wait for {model.name}; try again in a moment")

    def _refuse_if_failing(self, model: LocalModel) -> None:
        # Or a client that was told to come back would start the fetch again, and never learn why.
        if failure := model.fetch_failure(within=1.5 * NotReady.retry_after):
            raise type(failure)(str(failure))
        if not model.loaded and (seconds := math.ceil(model.deaths.seconds_left)):
            error = ModelError(f"{model.name} rests for {seconds} s: {model.deaths.reason}")
            error.retry_after = seconds
            raise error

    async def _worker(self, model: LocalModel, ticket: Ticket, hold: Hold) -> Worker:
        worker = model.worker if model.loaded and not model.leaving else None
        while not (worker or self._closed):
            model.queued.add(ticket)
            loading = self.begin(model)
            # Unlike awaiting the load, waiting for it lets it outlive our client.
            if not model.progress:
                either: list[asyncio.Future[Any]] = [loading, ticket]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if model.progress:
                if not hold:
                    raise NotReady(f"{model.name} is {model.progress}; try again soon, or stream")
                hold()
            await asyncio.wait([loading])
            worker = None if self._closed else loading.result()
        if self._closed:
            raise self._closed
        assert worker
        model.admitted.add(ticket)
        self._used(model)
        return worker

    async def _load(self, model: LocalModel) -> Worker | None:
        """None if all who asked have left before its turn."""
        try:
            while True:
                fetched = await self._fetch(model)
                async with self._turn:
                    if not model.loaded and await self._make_room(model, fetched):
                        if fetched.outdated:  # The file was replaced while this load waited.
                            continue
                        await self._start(model, fetched)
                    model.admitted |= model.queued  # Now, or the next load could take it from them.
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
            model.report(progress)
            self._divide_cores()

        if not (model.fetched and (model.loaded or self._is_current(model.entry, model.fetched))):
            fetched = await fetch_model(model.entry, self._settings, report, model.cores)
            model.fetched = fetched
            claimed = room.vram_claimed([other.claim for other in self._loaded()])
            model.vram = min(fetched.total_vram, fetched.free_vram + claimed)
        model.progress = model.failure = None
        self._divide_cores()
        return model.fetched

    def _is_current(self, entry: ModelEntry, fetched: FetchedModel) -> bool:
        if fetched.outdated:
            return False
        # A folder can come to hold another GGUF, or new safetensors to convert.
        return not entry.path or path_on_disk(entry, self._settings) == fetched.path

    async def _make_room(self, model: LocalModel, fetched: FetchedModel) -> bool:
        info, settings = fetched.info, self._settings
        usual = min(info.n_ctx_train, DEFAULT_CONTEXT, settings.kv_tokens or DEFAULT_CONTEXT)
        size = info.bytes_with(model.entry.n_ctx_under(settings) or usual)
        cpu_only = info.layout.input_bytes
        try:
            while model.queued:
                loaded = sorted(self._loaded(), key=lambda m: (m.busy, not m.leaving, m.last_used))
                claims = [other.claim for other in loaded]
                if room.fits(size, model.vram, claims, settings, cpu_only):
                    return True
                if loaded[0].busy:
                    loaded[0].leaving = True
                    self._changed.clear()
                    await self._changed.wait()
                else:
                    await self._unload(loaded[0], f"to make room for {model.name}")
            return False
        finally:
            for other in self.models.values():
                other.leaving = False

    async def _start(self, model: LocalModel, fetched: FetchedModel) -> None:
        ram = room.ram_left([other.claim for other in self._loaded()], self._settings)
        load = LoadRequest(
            model.name, fetched.path, model.entry, self._settings, max(1, ram), fetched.info.embeds
        )
        model.starting = True
        self._divide_cores()
        try:
            worker = await Worker.start(load, model.cores)
        except SimonError as error:
            model.deaths.failed(str(error))
            raise
        finally:
            model.starting = False
        model.started(worker)

        def on_idle() -> None:
            if worker.died_at:
                model.died("its engine keeps dying; the server's log says how")
            self._used(model)

        worker.on_idle = on_idle
        self._used(model)
        if self._settings.idle_seconds and not self._sweeping:
            self._sweeping = asyncio.create_task(self._sweep())

    async def _unload(self, model: LocalModel, why: str) -> None:
        worker, model.worker = model.worker, None
        assert worker
        await worker.close(Unavailable(f"{model.name} has been unloaded; try again"))
        log.info("Unloaded %s %s", model.name, why)

    async def _sweep(self) -> None:
        patience = self._settings.idle_seconds
        while True:
            async with self._turn:
                for model in self._loaded():
                    if not model.busy and time.monotonic() >= model.last_used + patience:
                        await self._unload(model, f"after {patience:g} idle seconds")
            oldest = min((m.last_used for m in self._loaded() if not m.busy), default=None)
            await asyncio.sleep(oldest + patience - time.monotonic() if oldest else patience)

    def _loaded(self) -> list[LocalModel]:
        return [model for model in self.models.values() if model.loaded]

    def _used(self, model: LocalModel) -> None:
        model.last_used = time.monotonic()
        self._changed.set()
        self._divide_cores()

    def _divide_cores(self) -> None:
        """Each busy model on the CPU, each load and each conversion gets an equal part."""
        on_cpu = [m for m in self._loaded() if m.worker and m.worker.config.on_gpu < 1]
        busy = [model for model in on_cpu if model.busy]
        preparing = [model for model in self.models.values() if model.preparing]
        parts = max(1, len(busy) + len(preparing))
        newest = sorted(on_cpu, key=lambda model: model.last_used)[-1:]
        for model in on_cpu:
            assert model.worker
            model.worker.share(ThreadShare(parts, (busy + preparing or newest) == [model]))
        for model in self.models.values():
            # A download is told in advance what its conversion would get.
            others = len(busy) + len(preparing) - model.preparing
            model.cores.send(ThreadShare(others + 1))
