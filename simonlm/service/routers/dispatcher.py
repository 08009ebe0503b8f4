"""Settling a request's branch and its `"web_search": "auto"`, before any chat model is loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from simonlm.errors import SimonError
from simonlm.request import ChatRequest
from simonlm.service.routers import decisions
from simonlm.service.routers.decisions import Explanation, Router
from simonlm.service.routers.sorter import Sorter
from simonlm.service.target import Target
from simonlm.settings import Settings


class Dispatched(NamedTuple):
    request: ChatRequest
    branch: str


class Dispatcher:
    """Without the embedder a request is still answered, and its reply says what was assumed."""

    def __init__(self, embedder: Callable[[], Target], settings: Settings) -> None:
        self._embedder, self._settings = embedder, settings
        self._sorter: Sorter | None = None

    async def choose_branch(self, router: Router, request: ChatRequest) -> Dispatched:
        try:
            branch = await decisions.choose_branch(router, request, self._current_sorter())
        except SimonError as error:
            branch = list(router)[-1]
            request = _warned(
                request, f"the router can't sort requests, so it used `{branch}`: {error}"
            )
        return Dispatched(decisions.with_branch_defaults(request, router[branch].entry), branch)

    async def decide_search(self, request: ChatRequest) -> ChatRequest:
        sorter = self._current_sorter()
        if request.web_search is True:
            # A follow-up's subject is not worth a download.
            has_turns = sum(message.role == "user" for message in request.messages) > 1
            if request.search_query or not (has_turns and sorter.embedder.ready):
                return request
        is_auto = request.web_search == "auto"
        try:
            request = await decisions.decide_search(request, sorter)
        except SimonError as error:
            if not is_auto:
                return request
            return _warned(replace(request, web_search=False), f"nothing was searched: {error}")
        if is_auto and request.web_search and not self._settings.web_search:
            problem = "the question needs fresh facts, but web search is off on this server"
            return _warned(replace(request, web_search=False), problem)
        return request

    async def explain(self, router: Router, text: str) -> Explanation:
        return await decisions.explain(router, text, self._current_sorter())

    def close(self) -> None:
        if self._sorter:
            self._sorter.close()

    def _current_sorter(self) -> Sorter:
        """Vectors of two embedders can't be compared, so a change of the catalogue starts anew."""
        embedder, old = self._embedder(), self._sorter
        if old and (old.embedder.name, old.embedder.entry) == (embedder.name, embedder.entry):
            return old
        self._sorter = Sorter(embedder, self._settings)
        return self._sorter


def _warned(request: ChatRequest, warning: str) -> ChatRequest:
    return replace(request, warnings=(*request.warnings, warning))
