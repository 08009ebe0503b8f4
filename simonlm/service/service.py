"""Who answers a request. Every way in goes through `Service.chat`."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import pairwise

from simonlm.catalogue.catalogue import DEFAULT, Catalogue
from simonlm.errors import Overloaded, Unavailable
from simonlm.events import Done, Event
from simonlm.request import ChatRequest
from simonlm.service.limits import check_limits
from simonlm.service.pool import CantFetch, ModelPool
from simonlm.settings import Settings
from simonlm.worker.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelCard:
    name: str
    n_ctx: int | None
    """None until the model has been loaded, unless a setting gives it."""
    max_output: int | None


class Service:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._catalogue = Catalogue.load(settings)
        self._pool = ModelPool(self._catalogue.models, settings)
        self.tasks = self._catalogue.tasks
        self._unfetchable: set[str] = set()
        self._awaiting_load = 0
        self.ready_with: str | None = None
        """The start-up model, once it can answer."""

    async def start(self) -> str:
        self.ready_with = (await self._worker_for(DEFAULT)).name
        return self.ready_with

    async def close(self) -> None:
        await self._pool.close(Unavailable("the server is shutting down; try again shortly"))

    async def chat(self, request: ChatRequest) -> AsyncGenerator[Event, None]:
        check_limits(request, self._settings)
        worker = await self._queue_for(request.model)
        async with aclosing(worker.chat(self._with_defaults(request, worker.name))) as events:
            async for event in events:
                for warning in event.warnings if isinstance(event, Done) else ():
                    log.warning("%s", warning)
                yield event

    def cards(self) -> list[ModelCard]:
        """The model behind `default` comes first, since many clients take the first."""
        names = [self._candidates(DEFAULT)[0], *self._catalogue.models, *self._catalogue.routes]
        return [self.card(name) for name in dict.fromkeys(names)]

    def card(self, name: str) -> ModelCard:
        model = self._candidates(name)[0]
        n_ctx = self._settings.n_ctx or self._catalogue.models[model].n_ctx
        if worker := self._pool.loaded(model):
            n_ctx = worker.loaded.n_ctx
        caps = [cap for cap in (n_ctx and n_ctx - 1, self._settings.max_tokens) if cap]
        return ModelCard(name, n_ctx, min(caps, default=None))

    def _candidates(self, name: str | None) -> list[str]:
        """A route doesn't make each request wait for a download that has already failed."""
        members = self._catalogue.resolve(name)
        hopeful = [m for m in members if m not in self._unfetchable or self._pool.loaded(m)]
        return hopeful or list(members)

    async def _queue_for(self, name: str | None) -> Worker:
        limit = self._settings.max_waiting
        busy = Overloaded(f"{limit} requests are waiting already; try again in a moment")
        if self._awaiting_load > limit and not self._pool.loaded(self._candidates(name)[0]):
            raise busy
        self._awaiting_load += 1
        try:
            worker = await self._worker_for(name)
        finally:
            self._awaiting_load -= 1
        if worker.jobs >= worker.loaded.parallel + limit:
            raise busy
        return worker

    async def _worker_for(self, name: str | None) -> Worker:
        candidates = self._candidates(name)
        for model, fallback in pairwise(candidates):
            try:
                return await self._pool.get(model)
            except CantFetch as error:
                if model not in self._unfetchable:
                    log.warning("%s. `%s` falls back to %s.", error, name or DEFAULT, fallback)
                self._unfetchable.add(model)
        return await self._pool.get(candidates[-1])

    def _with_defaults(self, request: ChatRequest, model: str) -> ChatRequest:
        entry = self._catalogue.models[model]
        caps = (request.max_tokens or entry.max_tokens, self._settings.max_tokens)
        return replace(
            request,
            max_tokens=min((cap for cap in caps if cap), default=None),
            think=entry.think if request.think is None else request.think,
            truncate=entry.overflow == "trim" if request.truncate is None else request.truncate,
        )
