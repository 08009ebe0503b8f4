"""`Service`, through which every API, command and host reaches a model, and the request limits."""

import json
import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from simonlm.catalogue.catalogue import DEFAULT, EMBEDDINGS, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import BadRequest, CantFetch, SimonError
from simonlm.events import Done, Events, Started
from simonlm.queries import Answer, Count, Embed, Query
from simonlm.request import ChatRequest
from simonlm.service.local_target import LocalTarget
from simonlm.service.metrics import Metrics
from simonlm.service.model_status import ModelStatus
from simonlm.service.pool import ModelPool
from simonlm.service.routing import RoutedChat, route_query
from simonlm.service.search import RequestSearch, WebSearch
from simonlm.service.target import Target
from simonlm.settings import Settings

if TYPE_CHECKING:
    from simonlm.service.upstream.upstream import Upstream

log = logging.getLogger(__name__)
reply_log = logging.getLogger("simonlm.replies")


class Service:
    def __init__(
        self, settings: Settings, local: Callable[[str, ModelEntry], Target] | None = None
    ) -> None:
        """`local` replaces `LocalTarget` on a host that allows no child processes, like ZeroGPU."""
        self._make_local_target = local
        self._settings = settings
        self._catalogue = catalogue = Catalogue.load(settings)
        catalogue.warn_of_unused()
        self._pool = ModelPool({n: e for n, e in catalogue.models.items() if not e.url}, settings)
        self._upstreams: list[Upstream] = []
        self._targets = {name: self._make_target(name, e) for name, e in catalogue.models.items()}
        self.tasks = catalogue.tasks
        self.metrics = Metrics(list(self._pool.models.values()))
        self.search = WebSearch(settings)
        self.ready_with: str | None = None
        """The name of the model that `start` loaded, or None until then."""

    async def start(self) -> str:
        """Load the first model of the `default` route that can be fetched, and return its name."""
        route = self._route(DEFAULT)
        for target, fallback in pairwise(route):
            try:
                return await self._start_with(target)
            except CantFetch as error:
                log.warning("%s. `%s` falls back to %s.", error, DEFAULT, fallback.name)
        return await self._start_with(route[-1])

    async def close(self, reason: SimonError) -> None:
        for upstream in self._upstreams:
            await upstream.close(reason)
        await self._pool.close(reason)

    async def chat(self, request: ChatRequest) -> Events:
        with self.metrics.record_request() as record:
            _check_limits(request, self._settings)
            route = self._route(request.model)
            chat = RoutedChat(route, request, RequestSearch(self.search, request))
            skipped: tuple[str, ...] = ()
            async with aclosing(chat.events()) as events:
                async for event in events:
                    if isinstance(event, Started):
                        record.model, skipped = event.model, event.skipped
                    elif isinstance(event, Done):
                        record.done = event
                        for warning in event.warnings:
                            if warning not in skipped:  # routing.py logs why a target failed.
                                reply_log.warning("%s", " ".join(warning.split()))
                        extra = self._fallback_warning(request.model, record.model, bool(skipped))
                        event = replace(event, warnings=extra + event.warnings)
                    yield event

    async def ask(self, query: Query, model: str | None, via: tuple[str, ...] = ()) -> Answer:
        with self.metrics.record_request() as record:
            if isinstance(query, Count):
                _check_limits(query.request, self._settings)
            route = self._route(model)
            unnamed = not model or model == DEFAULT or not self._catalogue.knows(model)
            if isinstance(query, Embed) and unnamed and not self._primary(DEFAULT).status.embeds:
                route = self._route(EMBEDDINGS)
            answer = await route_query(route, query, via)
            record.model = answer.model
            extra = self._fallback_warning(model, answer.model, answer.model != route[0].name)
            return replace(answer, warnings=extra + answer.warnings)

    def cards(self) -> list[ModelStatus]:
        """Each model's and route's status. The default leads, since many clients take the first."""
        names = [self._primary(DEFAULT).name, *self._catalogue.models, *self._catalogue.routes]
        return [self.card(name) for name in dict.fromkeys(names)]

    def card(self, name: str) -> ModelStatus:
        target = self._primary(name)
        status = replace(target.status, name=name)
        if target.name in self._catalogue.resolve(EMBEDDINGS):
            status = replace(status, embeds=True)
        if members := self._catalogue.routes.get(name):
            return replace(status, route=members, aliases=())
        return status

    def _fallback_warning(self, name: str | None, actual: str, fell_back: bool) -> tuple[str, ...]:
        """Warn if the `actual` model that answered is not the one that the client expected."""
        if name and not self._catalogue.knows(name):
            return (f"there is no model {name[:200]!r}, so {actual} answered (`unknown_model`)",)
        return (f"the route fell back to {actual}",) if fell_back else ()

    def _route(self, name: str | None) -> list[Target]:
        if name and self._settings.unknown_model == "default" and not self._catalogue.knows(name):
            name = DEFAULT
        return [self._targets[member] for member in self._catalogue.resolve(name)]

    def _primary(self, name: str) -> Target:
        """The target that a request for `name` is most likely to be answered by."""
        route = self._route(name)
        return next((target for target in route if not target.skip_reason), route[0])

    async def _start_with(self, target: Target) -> str:
        await target.load()
        local = [other for other in self._route(DEFAULT) if not other.entry.url]
        # Download an upstream's local fallback now: when it is needed, the network may be down.
        if target.entry.url and local and not local[0].ready:
            self._pool.start_loading(self._pool.models[local[0].name])
        self.ready_with = target.name
        return target.name

    def _make_target(self, name: str, entry: ModelEntry) -> Target:
        if not entry.url:
            if self._make_local_target:
                return self._make_local_target(name, entry)
            return LocalTarget(name, self._pool, self._settings)
        # This import loads llguidance, which the server's process needs only for upstreams.
        from simonlm.service.upstream.upstream import Upstream

        self._upstreams.append(Upstream(name, entry, self._settings))
        return self._upstreams[-1]


def _check_limits(request: ChatRequest, settings: Settings) -> None:
    """Enforce the limits that apply to every API and every model."""
    _check_limit("n", request.n, settings.max_choices, "choices")
    _check_limit("messages", len(request.messages), settings.max_messages, "messages")
    _check_limit("tools", len(request.tools), settings.max_tools, "tools")
    schemas = {f"tools[{index}]": tool.parameters for index, tool in enumerate(request.tools)}
    for param, schema in {**schemas, "response_format": request.schema}.items():
        if schema:
            size = len(json.dumps(schema.body, ensure_ascii=False, separators=(",", ":")).encode())
            _check_limit(param, size, settings.max_schema_bytes, "schema_bytes")
    if constraint := request.constraint:
        size = sum(map(len, (constraint.regex, constraint.grammar, *constraint.choices)))
        _check_limit(constraint.param, size, settings.max_schema_bytes, "schema_bytes")


def _check_limit(param: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        problem = f"`{param}` has {size:,} {unit.replace('_', ' ')} and the limit is {limit:,}"
        raise BadRequest(f"{problem}; ask for fewer or raise max_{unit}", param)
