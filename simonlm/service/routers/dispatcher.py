"""The stages that settle a request's branch and its `"web_search": "auto"`."""

from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from simonlm.attachments import needs_vision
from simonlm.capabilities import Capability
from simonlm.catalogue.catalogue import ROUTING
from simonlm.errors import SimonError, UnknownModel
from simonlm.events import Done, Events, Started, Waiting
from simonlm.request import ChatRequest
from simonlm.service.live_catalogue import LiveCatalogue
from simonlm.service.metrics import Metrics
from simonlm.service.routers import decisions
from simonlm.service.routers.decisions import Explanation
from simonlm.service.routing import Route
from simonlm.service.stages import Chat
from simonlm.settings import Settings

if TYPE_CHECKING:
    from simonlm.service.routers.sorter import Sorter


class Dispatcher:
    """Without the embedder a request is still answered, and its reply says what was assumed."""

    def __init__(self, models: LiveCatalogue, metrics: Metrics, settings: Settings) -> None:
        self._models, self._metrics, self._settings = models, metrics, settings
        self._sorter: Sorter | None = None

    def branch_stage(self, request: ChatRequest, route: Route, inner: Chat) -> Events:
        if name := self._models.catalogue.router_name(route.name):
            return self._on_a_branch(name, request, route, inner)
        return inner(request, route)

    async def decide_search(self, request: ChatRequest) -> ChatRequest:
        if request.web_search != "auto":
            return request
        try:
            async with self._current_sorter().in_time_for(request) as sorter:
                decided = await decisions.decide_search(request, sorter)
            if not decided.web_search or self._settings.web_search:
                return decided
            problem = "web search is off on this server"
        except SimonError as error:
            problem = str(error)
        return _warned(replace(request, web_search=False), f"nothing was searched: {problem}")

    async def explain(self, name: str, text: str) -> tuple[Explanation, tuple[str, ...]]:
        """What a router would choose for a first message, and that branch's models."""
        catalogue = self._models.catalogue
        if not (key := catalogue.router_name(name)):
            routers = ", ".join(catalogue.routers) or "[routers.NAME] in models.toml"
            raise UnknownModel(f"there is no router {name!r:.200}; use {routers}", "model")
        router = catalogue.routers[key]
        explanation = await decisions.explain(router, text, self._current_sorter())
        return explanation, router[explanation.branch].members

    def close(self) -> None:
        if self._sorter:
            self._sorter.close()

    async def _on_a_branch(
        self, name: str, request: ChatRequest, route: Route, inner: Chat
    ) -> Events:
        router, targets = self._models.catalogue.routers[name], self._models.targets
        try:
            async with self._current_sorter().in_time_for(request) as sorter:
                branch = await decisions.choose_branch(router, request, sorter)
        except SimonError as error:
            branch = list(router)[-1]
            problem = f"the router can't sort requests, so it used `{branch}`: {error}"
            request = _warned(request, problem)
        self._metrics.branches.labels(name, branch).inc()
        request = decisions.with_branch_defaults(request, router[branch].entry)
        own = [targets[member] for member in router[branch].members]
        # An image goes to another branch's model if none of this one's can see.
        if not (needs_vision(request) and all(target.lacks(Capability.VISION) for target in own)):
            route = Route(name, own)
        async with aclosing(inner(request, route)) as events:
            async for event in events:
                if isinstance(event, Waiting | Started | Done):
                    event = replace(event, branch=branch)
                yield event

    def _current_sorter(self) -> "Sorter":
        """Vectors of two embedders can't be compared, so a new entry or GGUF starts anew."""
        # This import loads numpy, which the server's process needs for nothing else.
        from simonlm.service.routers.sorter import Sorter

        embedder = self._models.targets[self._models.catalogue.resolve(ROUTING)[0]]
        old = self._sorter
        same = old and (old.embedder.name, old.embedder.entry) == (embedder.name, embedder.entry)
        if old and same and not old.outdated:
            return old
        self._sorter = Sorter(embedder, self._settings)
        return self._sorter


def _warned(request: ChatRequest, warning: str) -> ChatRequest:
    return replace(request, warnings=(*request.warnings, warning))
