"""Who answers a request. Every way in goes through `Service.chat`."""

import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from simonlm.catalogue.catalogue import DEFAULT, EMBEDDINGS, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import CantFetch, SimonError
from simonlm.events import Done, Events, Started
from simonlm.queries import Answer, Count, Embed, Query
from simonlm.request import ChatRequest
from simonlm.service.limits import check_limits
from simonlm.service.local_entry import LocalEntry
from simonlm.service.metrics import Metrics
from simonlm.service.model_status import ModelStatus
from simonlm.service.pool import ModelPool
from simonlm.service.routing import Entry, Routing, first_answer
from simonlm.service.search import RequestSearch, WebSearch
from simonlm.settings import Settings

if TYPE_CHECKING:
    from simonlm.service.upstream.upstream import Upstream

log = logging.getLogger(__name__)
reply_log = logging.getLogger("simonlm.replies")


class Service:
    def __init__(
        self, settings: Settings, local: Callable[[str, ModelEntry], Entry] | None = None
    ) -> None:
        """`local` makes what runs a model, for a host on which the pool can't."""
        self._local = local
        self._settings = settings
        self._catalogue = catalogue = Catalogue.load(settings)
        catalogue.warn_of_unused()
        self._pool = ModelPool({n: e for n, e in catalogue.models.items() if not e.url}, settings)
        self._upstreams: list[Upstream] = []
        self._entries = {name: self._entry(name) for name in catalogue.models}
        self.tasks = catalogue.tasks
        self.metrics = Metrics(list(self._pool.models.values()))
        self.search = WebSearch(settings)
        self.ready_with: str | None = None
        """The start-up model, once it can answer."""

    async def start(self) -> str:
        *first, last = self._route(DEFAULT)
        for entry, fallback in zip(first, [*first[1:], last], strict=False):
            try:
                return await self._start_with(entry)
            except CantFetch as error:
                log.warning("%s. `%s` falls back to %s.", error, DEFAULT, fallback.name)
        return await self._start_with(last)

    async def close(self, reason: SimonError) -> None:
        for upstream in self._upstreams:
            await upstream.close(reason)
        await self._pool.close(reason)

    async def chat(self, request: ChatRequest) -> Events:
        with self.metrics.observing() as seen:
            check_limits(request, self._settings)
            routing = Routing(
                self._route(request.model), request, RequestSearch(self.search, request)
            )
            skipped: tuple[str, ...] = ()
            async with aclosing(routing.events()) as events:
                async for event in events:
                    if isinstance(event, Started):
                        seen.model, skipped = event.model, event.skipped
                    elif isinstance(event, Done):
                        seen.done = event
                        for warning in event.warnings:
                            if warning not in skipped:  # A failure is logged when it happens.
                                reply_log.warning("%s", " ".join(warning.split()))
                        told = self._substitutions(request.model, seen.model, bool(skipped))
                        event = replace(event, warnings=told + event.warnings)
                    yield event

    async def ask(self, query: Query, model: str | None, via: tuple[str, ...] = ()) -> Answer:
        with self.metrics.observing() as seen:
            if isinstance(query, Count):
                check_limits(query.request, self._settings)
            route = self._route(model)
            unnamed = not model or model == DEFAULT or not self._catalogue.knows(model)
            if isinstance(query, Embed) and unnamed and not self._likeliest(DEFAULT).card.embeds:
                route = self._route(EMBEDDINGS)
            answer = await first_answer(route, query, via)
            seen.model = answer.model
            told = self._substitutions(model, answer.model, answer.model != route[0].name)
            return replace(answer, warnings=told + answer.warnings)

    def cards(self) -> list[ModelStatus]:
        """The model behind `default` comes first, since many clients take the first."""
        names = [self._likeliest(DEFAULT).name, *self._catalogue.models, *self._catalogue.routes]
        return [self.card(name) for name in dict.fromkeys(names)]

    def card(self, name: str) -> ModelStatus:
        card = replace(self._likeliest(name).card, name=name)
        if self._likeliest(name).name in self._catalogue.resolve(EMBEDDINGS):
            card = replace(card, embeds=True)
        if members := self._catalogue.routes.get(name):
            return replace(card, route=members, aliases=())
        return card

    def _substitutions(self, name: str | None, answered: str, fell_back: bool) -> tuple[str, ...]:
        """Warnings that another model answered than the one that the client had in mind."""
        if name and not self._catalogue.knows(name):
            return (f"there is no model {name[:200]!r}, so {answered} answered (`unknown_model`)",)
        return (f"the route fell back to {answered}",) if fell_back else ()

    def _route(self, name: str | None) -> list[Entry]:
        if name and self._settings.unknown_model == "default" and not self._catalogue.knows(name):
            name = DEFAULT
        return [self._entries[member] for member in self._catalogue.resolve(name)]

    def _likeliest(self, name: str) -> Entry:
        route = self._route(name)
        return next((entry for entry in route if not entry.skip_reason), route[0])

    async def _start_with(self, entry: Entry) -> str:
        await entry.load()
        spares = [
            e for e in self._route(DEFAULT) if entry.entry.url and e.name in self._pool.models
        ]
        if spares and not spares[0].ready:  # By the time it is needed, the network may be gone.
            self._pool.begin(self._pool.models[spares[0].name])
        self.ready_with = entry.name
        return entry.name

    def _entry(self, name: str) -> Entry:
        if name in self._pool.models:
            if self._local:
                return self._local(name, self._catalogue.models[name])
            return LocalEntry(name, self._pool, self._settings)
        # Only now, since it brings in a grammar library that the server otherwise does without.
        from simonlm.service.upstream.upstream import Upstream

        self._upstreams.append(Upstream(name, self._catalogue.models[name], self._settings))
        return self._upstreams[-1]
