"""Settling a request's branch and its `"web_search": "auto"`, before any chat model is loaded."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from simonlm.errors import NotReady, SimonError
from simonlm.request import ChatRequest
from simonlm.service.routers import decisions
from simonlm.service.routers.decisions import Explanation, Router
from simonlm.service.routers.sorter import MAX_WAIT_SECONDS, Sorter
from simonlm.service.target import Target
from simonlm.settings import Settings

MIN_WAIT_SECONDS = 2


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
            async with _in_time(request):
                branch = await decisions.choose_branch(router, request, self._current_sorter())
        except SimonError as error:
            branch = list(router)[-1]
            problem = f"the router can't sort requests, so it used `{branch}`: {error}"
            request = _warned(request, problem)
        return Dispatched(decisions.with_branch_defaults(request, router[branch].entry), branch)

    async def decide_search(self, request: ChatRequest) -> ChatRequest:
        try:
            async with _in_time(request):
                decided = await decisions.decide_search(request, self._current_sorter())
            if not decided.web_search or self._settings.web_search:
                return decided
            problem = "web search is off on this server"
        except SimonError as error:
            problem = str(error)
        return _warned(replace(request, web_search=False), f"nothing was searched: {problem}")

    async def explain(self, router: Router, text: str) -> Explanation:
        return await decisions.explain(router, text, self._current_sorter())

    def close(self) -> None:
        if self._sorter:
            self._sorter.close()

    def _current_sorter(self) -> Sorter:
        """Vectors of two embedders can't be compared, so a new entry or GGUF starts anew."""
        embedder, old = self._embedder(), self._sorter
        same = old and (old.embedder.name, old.embedder.entry) == (embedder.name, embedder.entry)
        if old and same and not old.outdated:
            return old
        self._sorter = Sorter(embedder, self._settings)
        return self._sorter


@asynccontextmanager
async def _in_time(request: ChatRequest) -> AsyncIterator[None]:
    """No header or heartbeat goes out meanwhile, so all of a request's waits share one deadline."""
    left = request.received_at + MAX_WAIT_SECONDS - time.monotonic()
    try:
        async with asyncio.timeout(max(left, MIN_WAIT_SECONDS)):
            yield
    except TimeoutError:
        raise NotReady("the embedding model is not ready yet") from None


def _warned(request: ChatRequest, warning: str) -> ChatRequest:
    return replace(request, warnings=(*request.warnings, warning))
