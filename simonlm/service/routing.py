"""Trying a route's entries in order, until one has begun to answer."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from simonlm.catalogue.entries import ModelEntry
from simonlm.errors import NotReady, Overloaded, PromptTooLong, RoutingLoop, SimonError, Unavailable
from simonlm.events import Done, Event, Events, Started, Waiting
from simonlm.queries import Answer, Query
from simonlm.request import ChatRequest
from simonlm.service.model_status import ModelStatus
from simonlm.service.pool import Hold
from simonlm.service.search import DEADLINE, RequestSearch

log = logging.getLogger(__name__)

LONGEST_SILENCE = 30.0
UPSTREAM_SECONDS = 20.0
"""For a first token, unless its entry says otherwise. A local model has no default."""


class Entry(Protocol):
    """Something that can answer: a local model or an upstream."""

    name: str
    entry: ModelEntry

    @property
    def ready(self) -> bool:
        """Whether it could answer with no download."""

    @property
    def skip_reason(self) -> SimonError | None:
        """Why a route should not even try it now."""

    def chat(self, request: ChatRequest, findings: RequestSearch, hold: Hold) -> Events: ...

    @property
    def card(self) -> ModelStatus: ...

    async def ask(self, query: Query, via: tuple[str, ...]) -> Answer: ...

    async def load(self) -> None: ...

    def too_slow(self, reason: str) -> SimonError: ...


@dataclass(frozen=True)
class _Begun:
    first: list[Event]
    rest: Events


class Routing:
    """One request's way through its entries."""

    def __init__(
        self, entries: Sequence[Entry], request: ChatRequest, findings: RequestSearch
    ) -> None:
        self._entries, self._request, self._findings = entries, request, findings
        self._failures: list[SimonError] = []
        self._trying = entries[0].name
        self._held: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def events(self) -> Events:
        choosing = asyncio.create_task(self._choose())
        try:
            waits: list[asyncio.Future[Any]] = [choosing, self._held]
            await asyncio.wait(waits, timeout=LONGEST_SILENCE, return_when="FIRST_COMPLETED")
            if self._request.streamed and not choosing.done():
                yield Waiting(self._trying)
            await asyncio.wait([choosing])
            begun = choosing.result()
            skipped = tuple(map(str, self._failures))
            async with aclosing(_chain(begun)) as events:
                async for event in events:
                    if isinstance(event, Started):
                        event = replace(event, skipped=skipped)
                    elif isinstance(event, Done):
                        event = replace(event, warnings=(*skipped, *event.warnings))
                    yield event
        finally:
            choosing.cancel()
            if choosing.done() and not (choosing.cancelled() or choosing.exception()):
                await choosing.result().rest.aclose()

    async def _choose(self) -> _Begun:
        for at, entry in enumerate(self._entries):
            later = [other for other in self._entries[at + 1 :] if not other.skip_reason]
            # A busy model or a long prompt is no reason to download another.
            if not entry.ready and any(not _is_down(error) for error in self._failures):
                continue
            if later and (skip_reason := entry.skip_reason):
                self._failures.append(skip_reason)
                continue
            self._trying = entry.name
            # An upstream's excuse may run out while this one is silent.
            last = not (later or any(other.entry.url for other in self._entries[at + 1 :]))
            try:
                return await self._begin(entry, any(other.ready for other in later), last)
            except (Unavailable, Overloaded, PromptTooLong) as error:
                self._failures.append(error)
                if later:
                    log.warning("%s. Trying %s.", error, later[0].name)
        raise _verdict(self._failures)

    async def _begin(self, entry: Entry, has_spare: bool, last: bool) -> _Begun:
        # A download goes on behind the request that began it, if another entry can answer now.
        hold = self._hold if self._request.streamed and not has_spare else None
        events = entry.chat(self._request, self._findings, hold)
        seconds = entry.entry.first_token_seconds or (UPSTREAM_SECONDS if entry.entry.url else None)
        seconds = None if last else seconds
        first: list[Event] = []
        try:
            # The search's time is not the entry's.
            async with asyncio.timeout(seconds and seconds + DEADLINE * self._findings.pending):
                async for event in events:
                    first.append(event)
                    if not (seconds and isinstance(event, Started)):
                        break
        except TimeoutError:
            reason = f"{entry.name} gave no first token in {seconds:g} s, its first_token_seconds"
            raise entry.too_slow(reason) from None
        return _Begun(first, events)

    def _hold(self) -> None:
        if not self._held.done():
            self._held.set_result(None)


async def first_answer(entries: Sequence[Entry], query: Query, via: tuple[str, ...]) -> Answer:
    """Another model's answer means something else, so only one that is down is passed over."""
    failures: list[SimonError] = []
    any_usable = not all(entry.skip_reason for entry in entries)
    for entry in entries:
        if any_usable and (skip_reason := entry.skip_reason):
            failures.append(skip_reason)
            continue
        try:
            answer = await entry.ask(query, via)
            return replace(answer, warnings=(*map(str, failures), *answer.warnings))
        except Unavailable as error:
            if not _is_down(error):
                raise
            failures.append(error)
    raise _verdict(failures)


def _verdict(failures: list[SimonError]) -> SimonError:
    """What the client can act on, if anything is; else every reason."""
    for kind in (Overloaded, PromptTooLong, RoutingLoop):
        if found := [error for error in failures if isinstance(error, kind)]:
            return found[0]
    if len(failures) == 1:
        return failures[0]
    verdict = type(failures[-1])(". ".join(map(str, failures)))
    verdict.retry_after = max(error.retry_after or 0 for error in failures) or None
    return verdict


def _is_down(error: SimonError) -> bool:
    return isinstance(error, Unavailable) and not isinstance(error, NotReady)


async def _chain(begun: _Begun) -> Events:
    for event in begun.first:
        yield event
    async for event in begun.rest:
        yield event
