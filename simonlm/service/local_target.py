"""The `Target` for a local model. It borrows the model from pool.py, which loads and unloads it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from simonlm.errors import SimonError, TooLarge
from simonlm.queries import Answer, Query
from simonlm.request import ChatRequest
from simonlm.service.model_status import ModelState, ModelStatus
from simonlm.service.pool import ModelPool
from simonlm.service.search import RequestSearch
from simonlm.service.target import Generate, OnDownload, Target
from simonlm.settings import Settings

FETCH_RETRY_SECONDS = 600


class LocalTarget(Target):
    def __init__(self, name: str, pool: ModelPool, settings: Settings) -> None:
        self._pool, self._model = pool, pool.models[name]
        super().__init__(name, self._model.entry, settings)

    @property
    def ready(self) -> bool:
        return bool(self._model.fetched) or super().ready

    @property
    def skip_reason(self) -> SimonError | None:
        """A route must not make every request wait for a download that has already failed."""
        failure = self._model.recent_fetch_failure(FETCH_RETRY_SECONDS)
        return failure if failure and (isinstance(failure, TooLarge) or not self.ready) else None

    @property
    def status(self) -> ModelStatus:
        model, worker = self._model, self._model.worker if self._model.loaded else None
        n_ctx = model.n_ctx or self.entry.n_ctx_under(self._settings)
        caps = n_ctx and n_ctx - 1, self._max_tokens_cap
        return ModelStatus(
            self.name,
            self._state(),
            n_ctx,
            min(filter(None, caps), default=None),
            self.entry.aliases,
            progress=model.progress,
            problem=str(model.failure or ""),
            jobs=len(model.queued) + (worker.jobs if worker else 0),
            embeds=model.fetched.info.embeds if model.fetched else False,
            on_gpu=worker.config.on_gpu if worker else None,
            memory_bytes=worker.memory_bytes if worker else None,
            seconds_to_unload=model.seconds_to_unload(self._settings),
        )

    async def load(self, on_download: Callable[[], None] = lambda: None) -> None:
        async with self._pool.lease(self.name, on_download):
            pass

    @asynccontextmanager
    async def _acquire(
        self, request: ChatRequest, search: RequestSearch, on_download: OnDownload
    ) -> AsyncIterator[Generate]:
        async with self._pool.lease(self.name, on_download) as worker:
            # Prefill the earlier messages during the web search, which changes only the last one.
            if search.pending and request.messages[-1].role == "user":
                worker.prefill_when_idle(request)
            yield worker.chat

    async def _answer(self, query: Query, via: tuple[str, ...]) -> Answer:
        async with self._pool.lease(self.name, on_download=None) as worker:
            return await worker.ask(query)

    def _state(self) -> ModelState:
        if self._model.loaded:
            return "loaded"
        if self._model.loading:
            return self._model.progress.stage if self._model.progress else "loading"
        if self._model.failure:
            return "failed"
        return "on_disk" if super().ready else "not_downloaded"
