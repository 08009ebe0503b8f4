"""The loaded models. Each loads on first use, once, however many ask."""

import asyncio
from collections.abc import Mapping

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import SimonError, Unavailable
from simonlm.settings import Settings
from simonlm.worker.messages import Load
from simonlm.worker.worker import Worker, fetch_model


class CantFetch(Unavailable):
    """A route may move on from this. A model that is here but won't load needs the operator."""

    code = "model_unavailable"


class ModelPool:
    def __init__(self, entries: Mapping[str, ModelEntry], settings: Settings) -> None:
        self._entries = entries
        self._settings = settings
        self._workers: dict[str, Worker] = {}
        self._loading: dict[str, asyncio.Task[Worker]] = {}
        self._closed: SimonError | None = None

    def loaded(self, name: str) -> Worker | None:
        worker = self._workers.get(name)
        return worker if worker and worker.alive else None

    async def get(self, name: str) -> Worker:
        if self._closed:
            raise self._closed
        if worker := self.loaded(name):
            return worker
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(self._load(name))
            # Read the error, in case everyone who asked has left by then.
            self._loading[name].add_done_callback(lambda task: task.cancelled() or task.exception())
        loading = self._loading[name]
        await asyncio.wait(
            [loading]
        )  # Unlike awaiting it, this leaves it going if we are cancelled.
        if self._closed:
            raise self._closed
        return loading.result()

    async def close(self, reason: SimonError) -> None:
        self._closed = reason
        loading = list(self._loading.values())
        for task in loading:
            task.cancel()
        closing = [worker.close(reason) for worker in self._workers.values()]
        await asyncio.gather(*loading, *closing, return_exceptions=True)

    async def _load(self, name: str) -> Worker:
        entry, settings = self._entries[name], self._settings
        path = None
        try:
            path = await fetch_model(entry, settings)
            self._workers[name] = await Worker.start(Load(name, path, entry, settings))
        except SimonError as error:
            kind = Unavailable if path and path.exists() else CantFetch
            raise kind(f"{name} is unavailable: {error}") from None
        finally:
            del self._loading[name]
        return self._workers[name]
