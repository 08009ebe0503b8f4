"""`Service`, through which every API, command and host reaches a model, and the request limits."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from simonlm.attachments import needs_vision
from simonlm.capabilities import TASKS, Capability
from simonlm.catalogue.catalogue import DEFAULT, LATEST, ROUTING, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import on_disk
from simonlm.catalogue.progress import Progress
from simonlm.engine.llama.header import file_stamps
from simonlm.engine.memory_plan import ModelInfo
from simonlm.errors import (
    BadRequest,
    CantFetch,
    CantSee,
    LoadCancelled,
    ModelError,
    SimonError,
    UnknownModel,
)
from simonlm.events import Done, Events, Started, Waiting
from simonlm.queries import Answer, Query, Result
from simonlm.request import ChatRequest
from simonlm.service import pull
from simonlm.service.cache_erasure import expire_periodically
from simonlm.service.catalogue_watcher import CatalogueWatcher
from simonlm.service.descriptions import Descriptions
from simonlm.service.file_reading import with_files_read
from simonlm.service.local_target import LocalTarget
from simonlm.service.metrics import Metrics
from simonlm.service.model_status import ModelStatus
from simonlm.service.pool import ModelPool
from simonlm.service.routing import RoutedChat, route_query
from simonlm.service.search import RequestSearch, WebSearch
from simonlm.service.target import Target
from simonlm.settings import Settings
from simonlm.worker.messages import Description

if TYPE_CHECKING:
    from simonlm.service.routers.decisions import Explanation
    from simonlm.service.routers.dispatcher import Dispatcher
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
        self._watcher = CatalogueWatcher(settings)
        self._pool = ModelPool({}, settings)
        self._descriptions = Descriptions(settings)
        self._upstreams: list[Upstream] = []
        self._targets: dict[str, Target] = {}
        self._loads: set[asyncio.Task[None]] = set()
        self._use(Catalogue.load(settings))
        self.metrics = Metrics(self._pool.models.values())
        self.search = WebSearch(settings)
        self._started_dispatcher: Dispatcher | None = None
        self._expiry: asyncio.Task[None] | None = None
        self.ready_with: str | None = None
        """The name of the model that `start` loaded, or None until then."""

    async def start(self) -> str:
        """Load the first model of the `default` route that can be fetched, and return its name."""
        self._expiry = self._expiry or asyncio.create_task(expire_periodically(self._settings))
        route = self._route(DEFAULT)
        for target, fallback in pairwise(route):
            try:
                return await self._start_with(target)
            except CantFetch as error:
                log.warning("%s. `%s` falls back to %s.", error, DEFAULT, fallback.name)
        return await self._start_with(route[-1])

    def reload(self) -> None:
        """Load the catalogue again. If it has a mistake, the one in force stays."""
        self._watcher.mark_loaded()
        try:
            self._use(Catalogue.load(self._settings))
        except SimonError as error:
            log.error("The models stay as they were: %s", error)
        else:
            log.info("Reloaded the list of models")

    async def reload_on_change(self) -> None:
        await self._watcher.watch(self.reload)

    async def load(self, name: str, keep_alive: float | None = None) -> ModelStatus:
        """Load a model, or a route's first usable one. A download goes on in the background."""
        route = self._members(name)
        target = next((target for target in route if not target.skip_reason), route[0])
        downloading = asyncio.Event()
        loading = self._in_background(target.load(downloading.set, keep_alive))
        download_started = asyncio.create_task(downloading.wait())
        try:
            await asyncio.wait([loading, download_started], return_when=asyncio.FIRST_COMPLETED)
        finally:
            download_started.cancel()
        if loading.done():
            loading.result()
        return self._status(target.name, target)

    async def unload(self, name: str) -> ModelStatus:
        """Unload a model, or each local model of a route. Returns the status of the busiest."""
        targets = self._members(name)
        for target in targets:
            if target.name in self._pool.models:
                await self._pool.unload(target.name)
        return max(
            (self._status(target.name, target) for target in targets),
            key=lambda status: status.jobs,
        )

    async def measure_download(self, name: str) -> ModelStatus:
        """Ask the Hub for the bytes of what a model `needs`."""
        await self._pool.model(self._local_name(name)).downloads.measure()
        return self.card(name)

    def download(self, name: str) -> None:
        """Begin to download all of a model, and then load it. Its status tells the outcome."""
        self._in_background(pull.download_and_load(self._pool, self._local_name(name)))

    async def cancel_download(self, name: str) -> None:
        await self._pool.model(self._local_name(name)).cancel()

    async def close(self, reason: SimonError) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._started_dispatcher:
            self._started_dispatcher.close()
        for upstream in self._upstreams:
            await upstream.close(reason)
        await self._descriptions.close()
        await self._pool.close(reason)

    async def chat(self, request: ChatRequest) -> Events:
        with self.metrics.record_request() as record, self._naming_a_vision_model():
            _check_limits(request, self._settings)
            request, route, branch = await self._dispatch(await with_files_read(request))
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
                    if branch and isinstance(event, Waiting | Started | Done):
                        event = replace(event, branch=branch)
                    yield event

    async def explain_route(self, name: str, text: str) -> tuple["Explanation", tuple[str, ...]]:
        """What a router would choose for a first message, and that branch's models."""
        if not (key := self._catalogue.router_name(name)):
            routers = ", ".join(self._catalogue.routers) or "[routers.NAME] in models.toml"
            raise UnknownModel(f"there is no router {name!r:.200}; use {routers}", "model")
        router = self._catalogue.routers[key]
        explanation = await self._dispatcher.explain(router, text)
        return explanation, router[explanation.branch].members

    async def ask(
        self, query: Query[Result], model: str | None, via: tuple[str, ...] = ()
    ) -> Answer[Result]:
        with self.metrics.record_request() as record, self._naming_a_vision_model():
            if query.request:
                _check_limits(query.request, self._settings)
                query = replace(query, request=await with_files_read(query.request))
            route = self._route(self.name_for(model, query.needs))
            answer = await route_query(route, query, via)
            record.model = answer.model
            extra = self._fallback_warning(model, answer.model, answer.model != route[0].name)
            return replace(answer, warnings=extra + query.warnings + answer.warnings)

    def name_for(self, model: str | None, task: Capability) -> str:
        """The task's own route stands in for the default model, unless that has the task."""
        name, route = self._name_or_default(model), TASKS[task].route
        if route == DEFAULT or name.removesuffix(LATEST) != DEFAULT:
            return name
        return DEFAULT if task in self.card(DEFAULT).capabilities else route

    def cards(self, with_hidden: bool = False) -> list[ModelStatus]:
        """Each model's and route's status. The default leads, since many clients take the first."""
        names = [self._answering(DEFAULT).name, *self._catalogue.models, *self._catalogue.routes]
        hidden = {name for name, entry in self._catalogue.models.items() if entry.hidden}
        return [
            self.card(name) for name in dict.fromkeys(names) if with_hidden or name not in hidden
        ]

    def card(self, name: str) -> ModelStatus:
        return self._status(name, self._answering(name))

    def status_when_ready(self, name: str) -> ModelStatus:
        """Like `card`, but a route is described by its first model that needs no download."""
        return self._status(name, self._first_ready(name))

    async def read_headers(self) -> None:
        """Fill in each status's `info`, and with it the context length before a load."""
        targets = (target for target in self._targets.values() if not target.status.info)
        paths = (on_disk(target.entry, self._settings) for target in targets)
        await self._descriptions.read_headers(filter(None, paths))

    async def describe(self, name: str) -> tuple[ModelStatus, ModelEntry, Description | None]:
        """This neither loads nor downloads. Only a readable, local GGUF has a description."""
        target = self._first_ready(name)
        path = on_disk(target.entry, self._settings)
        description = await self._descriptions.describe(path, target.entry) if path else None
        return (
            self._status(name, target, description.info if description else None),
            target.entry,
            description,
        )

    async def pull(self, name: str) -> AsyncGenerator[Progress, None]:
        """Download a model, or a route's first that can be fetched, unless one is ready."""
        self._follow_registry()
        is_new = not self._catalogue.knows(name)
        if is_new:
            name = await asyncio.to_thread(pull.record_unlisted, name, self._settings)
            self.reload()
        route = self._members(name)
        if any(target.ready for target in route):
            return
        for target in route:
            try:
                async for progress in self._pool.model(target.name).pull():
                    yield progress
                return
            except ModelError:
                if is_new:
                    await asyncio.to_thread(pull.forget, name)
                if target is route[-1]:
                    raise

    async def _dispatch(self, request: ChatRequest) -> tuple[ChatRequest, list[Target], str]:
        """The request as it is to be answered, its route, and the branch if it names a router."""
        route, branch = self._route(request.model), ""
        if name := self._catalogue.router_name(self._name_or_default(request.model)):
            router, targets = self._catalogue.routers[name], self._targets
            request, branch = await self._dispatcher.choose_branch(router, request)
            self.metrics.branches.labels(name, branch).inc()
            own = [targets[member] for member in router[branch].members]
            # An image goes to another branch's model if none of this one's can see.
            if not (needs_vision(request) and all(t.lacks(Capability.VISION) for t in own)):
                route = own
        if request.web_search == "auto":
            request = await self._dispatcher.decide_search(request)
        return request, route, branch

    @property
    def _dispatcher(self) -> "Dispatcher":
        # This import loads numpy, which the server's process needs for nothing else.
        from simonlm.service.routers.dispatcher import Dispatcher

        if not self._started_dispatcher:
            self._started_dispatcher = Dispatcher(lambda: self._route(ROUTING)[0], self._settings)
        return self._started_dispatcher

    def _status(self, name: str, target: Target, info: ModelInfo | None = None) -> ModelStatus:
        status, path = target.status, on_disk(target.entry, self._settings)
        info = info or status.info or (self._descriptions.header(path) if path else None)
        task = info.task if info else self._catalogue.presumed_task(target.name)
        members = self._catalogue.routes.get(name, ())
        targets = [self._targets[member] for member in members] or [target]
        stamps = file_stamps(path) if path else ()
        default_n_ctx = info.default_n_ctx(self._settings.kv_tokens) if info else None
        status = replace(
            status,
            name=name,
            info=info,
            capabilities=frozenset([task]).union(*(each.capabilities for each in targets)),
            ready=target.ready,
            expected_n_ctx=status.n_ctx or default_n_ctx,
            modified_at=stamps[0][2] / 1e9 if stamps else None,
        )
        if members:
            branches = tuple(self._catalogue.routers.get(name, ()))
            status = replace(status, route=members, answering=target.name, branches=branches)
            return replace(status, aliases=())
        return status

    @contextmanager
    def _naming_a_vision_model(self) -> Iterator[None]:
        try:
            yield
        except CantSee as error:
            listed = (target for target in self._targets.values() if not target.entry.hidden)
            seeing = [
                t
                for t in listed
                if t.supports(Capability.VISION) and f"{t.name} can't" not in str(error)
            ]
            best = max(seeing, key=lambda target: target.ready, default=None)
            advice = f"name {best.name}, which can" if best else "name a vision model"
            raise CantSee(f"{error}; {advice}", error.param) from None

    def _first_ready(self, name: str) -> Target:
        return next((t for t in self._route(name) if t.ready), None) or self._answering(name)

    def _fallback_warning(self, name: str | None, actual: str, fell_back: bool) -> tuple[str, ...]:
        """Warn if the `actual` model that answered is not the one that the client expected."""
        if name and not self._catalogue.knows(name):
            return (f"there is no model {name[:200]!r}, so {actual} answered (`unknown_model`)",)
        return (f"the route fell back to {actual}",) if fell_back else ()

    def _follow_registry(self) -> None:
        """A model answers as soon as `simonlm pull` has ended, and not only after the next poll."""
        if self._watcher.registry_changed:
            self.reload()

    def _in_background(self, load: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        def log_failure(loading: "asyncio.Task[None]") -> None:
            self._loads.discard(loading)
            if not loading.cancelled() and (error := loading.exception()):
                log.warning("%s", error)

        self._loads.add(loading := asyncio.create_task(load))
        loading.add_done_callback(log_failure)
        return loading

    def _name_or_default(self, name: str | None) -> str:
        """`name`, unless it is missing or the setting `unknown_model` replaces it."""
        self._follow_registry()
        if name and (self._settings.unknown_model != "default" or self._catalogue.knows(name)):
            return name
        return DEFAULT

    def _route(self, name: str | None) -> list[Target]:
        name = self._name_or_default(name)  # This may reload the catalogue.
        return [self._targets[member] for member in self._catalogue.resolve(name)]

    def _members(self, name: str) -> list[Target]:
        """Like `_route`, but `unknown_model` can't turn a typo into another model."""
        self._follow_registry()
        return [self._targets[member] for member in self._catalogue.resolve(name)]

    def _local_name(self, name: str) -> str:
        target, *others = self._members(name)
        if others or target.entry.url:
            raise BadRequest(f"{name!r:.200} is not one local model; name one", "model")
        return target.name

    def _answering(self, name: str) -> Target:
        """The target that would answer now: a route passes over failures, and then downloads."""

        def rank(target: Target) -> tuple[bool, bool]:
            return target.status.state in ("failed", "unreachable"), not target.ready

        route = self._route(name)
        return min(route, key=rank) if len(route) > 1 else route[0]

    async def _start_with(self, target: Target) -> str:
        try:
            await target.load()
        except LoadCancelled:
            log.info("%s was stopped, and will load when a request asks for it", target.name)
        local = [other for other in self._route(DEFAULT) if not other.entry.url]
        # Download an upstream's local fallback now: when it is needed, the network may be down.
        if target.entry.url and local and not local[0].ready:
            self._pool.models[local[0].name].downloads.start("weights")
        self.ready_with = target.name
        return target.name

    def _use(self, catalogue: Catalogue) -> None:
        """Switch to a catalogue. A request that has begun keeps the targets that it has."""
        entries = catalogue.models
        # A bad URL raises here, before anything has changed.
        targets = {name: self._upstream(name, e) for name, e in entries.items() if e.url}
        self._pool.update({name: entry for name, entry in entries.items() if not entry.url})
        self._pool.uncounted = catalogue.resolve(ROUTING)
        targets |= {name: self._local_target(name, entries[name]) for name in self._pool.models}
        self._catalogue, self._targets, self.tasks = catalogue, targets, catalogue.tasks
        catalogue.warn_of_unused()

    def _local_target(self, name: str, entry: ModelEntry) -> Target:
        if not self._make_local_target:
            return LocalTarget(name, self._pool, self._settings)
        return self._unchanged(name, entry) or self._make_local_target(name, entry)

    def _unchanged(self, name: str, entry: ModelEntry) -> Target | None:
        target = self._targets.get(name)
        return target if target and target.entry == entry else None

    def _upstream(self, name: str, entry: ModelEntry) -> Target:
        if unchanged := self._unchanged(name, entry):
            return unchanged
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
