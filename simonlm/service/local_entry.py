"""A model of the pool, as something that a route can try."""

from contextlib import aclosing
from dataclasses import replace

from simonlm.errors import Overloaded, SimonError, TooLarge
from simonlm.events import Events, Started
from simonlm.queries import Answer, Count, Query
from simonlm.request import ChatRequest
from simonlm.service.defaults import for_model, token_cap
from simonlm.service.model_status import ModelStatus, is_on_disk, state_of
from simonlm.service.pool import Hold, ModelPool
from simonlm.service.search import RequestSearch
from simonlm.settings import Settings

RETRY_SECONDS = 600


class LocalEntry:
    def __init__(self, name: str, pool: ModelPool, settings: Settings) -> None:
        self.name = name
        self._model = pool.models[name]
        self.entry = self._model.entry
        self._pool, self._settings = pool, settings

    @property
    def ready(self) -> bool:
        return bool(self._model.fetched) or is_on_disk(self.entry, self._settings)

    @property
    def skip_reason(self) -> SimonError | None:
        """A route doesn't make each request wait for a download that has already failed."""
        failure = self._model.fetch_failure(within=RETRY_SECONDS)
        return failure if failure and (isinstance(failure, TooLarge) or not self.ready) else None

    @property
    def card(self) -> ModelStatus:
        model, worker = self._model, self._model.worker if self._model.loaded else None
        n_ctx = model.n_ctx or self.entry.n_ctx_under(self._settings)
        caps = n_ctx and n_ctx - 1, token_cap(self.entry, self._settings)
        return ModelStatus(
            self.name,
            state_of(model, self._settings),
            n_ctx,
            min(filter(None, caps), default=None),
            self.entry.aliases,
            progress=model.progress,
            problem=str(model.failure or ""),
            jobs=len(model.queued) + (worker.jobs if worker else 0),
            embeds=model.fetched.info.embeds if model.fetched else False,
            on_gpu=worker.config.on_gpu if worker else None,
        )

    async def load(self) -> None:
        async with self._pool.lease(self.name, lambda: None):
            pass

    async def ask(self, query: Query, via: tuple[str, ...]) -> Answer:
        if isinstance(query, Count):
            query = Count(for_model(query.request, self.entry, self._settings))
        async with self._pool.lease(self.name, None) as worker:
            return await worker.ask(query)

    def too_slow(self, reason: str) -> SimonError:
        """It was busy or had much to read, which says nothing of the next request."""
        return Overloaded(reason)

    async def chat(self, request: ChatRequest, findings: RequestSearch, hold: Hold) -> Events:
        request = for_model(request, self.entry, self._settings)
        async with self._pool.lease(self.name, hold) as worker:
            if findings.pending and request.messages[-1].role == "user":
                worker.prefill_when_idle(request)
            events = worker.chat(await findings.added_to(request))
            started = await anext(events)
        async with aclosing(events):
            assert isinstance(started, Started)
            yield replace(started, sources=await findings.sources())
            async for event in events:
                yield event
