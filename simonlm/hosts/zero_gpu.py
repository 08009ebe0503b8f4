"""A model that answers inside `@spaces.GPU`: in a forked worker, with a GPU for the call only."""

import asyncio
import contextvars
import logging
import math
import re
import threading
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace
from typing import cast

import gradio
import spaces

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import BadRequest, Overloaded, SimonError, Unavailable
from simonlm.events import Done, Event, Events, Started
from simonlm.queries import Answer, Count, Query
from simonlm.request import ChatRequest
from simonlm.service.defaults import for_model, token_cap
from simonlm.service.model_status import ModelState, ModelStatus, is_on_disk
from simonlm.service.pool import Hold
from simonlm.service.search import RequestSearch
from simonlm.settings import Settings
from simonlm.worker.in_process import InProcess, Item
from simonlm.worker.messages import FetchedModel, LoadRequest
from simonlm.worker.worker import fetch_model

log = logging.getLogger(__name__)

USUAL_MAX_TOKENS = 2048
"""A call is booked for a time, so a reply can't have all the room that is left."""

_loaded: list[InProcess] = []
"""In a forked worker, which ZeroGPU may use again for the next call."""


def seconds_for(load: LoadRequest, request: ChatRequest | Query) -> int:
    """A generous guess: a call that overruns is killed, but a long booking spends more quota."""
    gigabytes = load.path.stat().st_size / 1e9
    cold_start = 10 + 2 * gigabytes
    reading = len(repr(request)) / 3 * (0.2 + 0.03 * gigabytes) / 1000
    written = (request.max_tokens or 0) * request.n**0.5 if isinstance(request, ChatRequest) else 0
    return math.ceil(cold_start + reading + written * (8 + 1.2 * gigabytes) / 1000)


def _answer(load: LoadRequest, request: ChatRequest | Query) -> Generator[Item, None, None]:
    """An error is yielded, since ZeroGPU passes on only the name of one that is raised."""
    try:
        _loaded[:] = [model for model in _loaded if model.name == load.name] or [InProcess(load)]
    except SimonError as error:
        yield error
        return
    yield from _loaded[0].answer(request)


on_gpu = spaces.GPU(duration=seconds_for)(_answer)


class GpuEntry:
    skip_reason = None

    def __init__(
        self, name: str, entry: ModelEntry, settings: Settings, turn: threading.Lock
    ) -> None:
        self.name, self.entry = name, entry
        self._settings, self._turn = settings, turn
        self._fetched: FetchedModel | None = None
        self._jobs = 0

    @property
    def ready(self) -> bool:
        return is_on_disk(self.entry, self._settings)

    @property
    def card(self) -> ModelStatus:
        n_ctx, cap = self.entry.n_ctx_under(self._settings), token_cap(self.entry, self._settings)
        state: ModelState = "on_disk" if self.ready else "not_downloaded"
        return ModelStatus(self.name, state, n_ctx, cap, self.entry.aliases, jobs=self._jobs)

    async def load(self) -> None:
        """Only as far as the disk, since a download must not spend a visitor's quota."""
        self._fetched = self._fetched or await fetch_model(
            self.entry, self._settings, lambda _: None
        )

    def too_slow(self, reason: str) -> SimonError:
        return Overloaded(reason)

    async def chat(self, request: ChatRequest, findings: RequestSearch, hold: Hold) -> Events:
        request = await findings.added_to(for_model(request, self.entry, self._settings))
        if request.max_tokens is None:
            request = replace(request, max_tokens=USUAL_MAX_TOKENS)
        async with aclosing(self._call(request)) as items:
            async for item in items:
                if isinstance(item, Started):
                    item = replace(item, sources=await findings.sources())
                yield cast(Event, item)

    async def ask(self, query: Query, via: tuple[str, ...]) -> Answer:
        if isinstance(query, Count):
            query = Count(for_model(query.request, self.entry, self._settings))
        async with aclosing(self._call(query)) as items:
            return cast(Answer, await anext(items))

    async def _call(self, request: ChatRequest | Query) -> AsyncGenerator[Event | Answer, None]:
        if self._jobs > self._settings.max_waiting:
            raise Overloaded(f"{self._jobs} requests wait for {self.name}; try again in a moment")
        items: asyncio.Queue[Item] = asyncio.Queue()
        loop, left = asyncio.get_running_loop(), threading.Event()

        def pump(load: LoadRequest) -> None:
            try:
                with self._turn, closing(on_gpu(load, request)) as made:
                    while not left.is_set() and (item := next(made, None)):
                        loop.call_soon_threadsafe(items.put_nowait, item)
            except Exception as error:
                loop.call_soon_threadsafe(items.put_nowait, _explain(error))

        self._jobs += 1
        try:
            await self.load()
            assert self._fetched
            path, embeds = self._fetched.path, self._fetched.info.embeds
            load = LoadRequest(self.name, path, self.entry, self._settings, embeds=embeds)
            # The context tells ZeroGPU whose quota this is.
            threading.Thread(
                target=contextvars.copy_context().run, args=(pump, load), daemon=True
            ).start()
            while not isinstance(item := await items.get(), SimonError):
                yield item
                if isinstance(item, Done | Answer):
                    return
            raise item
        finally:
            self._jobs -= 1
            left.set()


def _explain(error: Exception) -> SimonError:
    if not isinstance(error, gradio.Error):
        log.error("A GPU call failed", exc_info=error)
        return Unavailable("the GPU call failed; try again, or see the Space's log")
    said = f"{error.title}: {error.message}"
    if "illegal duration" in error.title:
        return BadRequest(f"{said}; lower `max_tokens`", "max_tokens")
    if not re.search("quota|credits|queue", error.title):
        return Unavailable(f"{said}; try again")
    spent = Overloaded(said)
    wait = re.search(r"Try again in (\d+):(\d\d):(\d\d)", said)
    spent.retry_after = 3600 * int(wait[1]) + 60 * int(wait[2]) + int(wait[3]) if wait else 60
    return spent
