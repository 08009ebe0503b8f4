"""What every dialect does with events: wait for the first, stream them, or fold them into one."""

import asyncio
import logging
import re
import string
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast
from urllib.parse import quote

from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from simonlm.api.encoding import json_response
from simonlm.errors import OutputTooLong, SimonError
from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Events,
    Finished,
    FinishReason,
    Logprob,
    Reasoning,
    Source,
    Started,
    Text,
    Waiting,
)
from simonlm.queries import Answer, Query
from simonlm.request import VIA, ChatRequest
from simonlm.service.service import Service
from simonlm.settings import Settings

log = logging.getLogger(__name__)

UNFORESEEN = "something went wrong; the server's log has the details"
MODEL, SKIPPED, TRUNCATED = "X-SimonLM-Model", "X-SimonLM-Skipped", "X-SimonLM-Truncated"
MANY_EVENTS = 500
MOST_LOGPROBS = 400_000
"""In a reply that isn't streamed, alternatives included. Each takes about 300 bytes."""
Result = TypeVar("Result")


@dataclass
class Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


@dataclass
class Choice:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    reason: FinishReason = "stop"


@dataclass(frozen=True)
class Whole:
    started: Started
    choices: list[Choice]
    done: Done
    events: list[Event]


class Writer(Protocol):
    """One reply, in a dialect's words."""

    slow_ending: bool
    """Whether its last chunks repeat the whole reply, and so are written off the event loop."""

    def whole(self, whole: Whole) -> object: ...

    def opening(self, first: Waiting | Started) -> bytes: ...

    def chunk(self, event: Event) -> bytes:
        """Empty if the event shows only later. `Started` comes here if `Waiting` came first."""

    def failure(self, error: SimonError) -> bytes: ...

    def heartbeat(self) -> bytes:
        """An empty event, since clients that time out don't count a comment as a sign of life."""


async def answer(
    http: Request, request: ChatRequest, writer: Writer, service: Service, settings: Settings
) -> Response:
    events = service.chat(replace(request, via=via(http)))
    if not request.streamed:
        whole = await fold(http, events)
        if writer.slow_ending or len(whole.events) > MANY_EVENTS:
            return json_response(
                await asyncio.to_thread(writer.whole, whole), headers(whole.started)
            )
        return json_response(writer.whole(whole), headers(whole.started))
    # Until the engine has taken the job, a failure can still be an HTTP status.
    first = await while_connected(http, anext(events), events)
    assert isinstance(first, Waiting | Started)

    async def stop_job() -> None:
        await events.aclose()  # `_chunks` can't, if the client left before it was first read.

    return EventSourceResponse(
        _chunks(writer, first, events),
        headers=headers(first) if isinstance(first, Started) else None,
        ping=settings.heartbeat_seconds,
        ping_message_factory=cast(Any, writer.heartbeat),  # It takes bytes too.
        # The service ends each reply with an error at the grace's end; this only backs that up.
        shutdown_grace_period=settings.grace_seconds + 1,
        background=BackgroundTask(stop_job),
    )


async def ask(http: Request, query: Query, model: str | None, service: Service) -> Answer:
    return await while_connected(http, service.ask(query, model, via(http)))


def via(http: Request) -> tuple[str, ...]:
    return tuple(re.findall(r"[0-9a-f]{16}", http.headers.get(VIA, "")))


def headers(started: Started) -> dict[str, str]:
    found = {MODEL: started.model, SKIPPED: " | ".join(started.skipped)[:2000]}
    if lost := started.truncation:
        found[TRUNCATED] = f"messages={lost.messages}, characters={lost.characters}"
    return {
        name: quote(text.strip(), string.punctuation + " ") for name, text in found.items() if text
    }


def remarks(done: Done) -> dict[str, object]:
    """What every dialect adds to its own fields."""
    return {"timings": vars(done.timings), **warnings_of(done)}


def warnings_of(result: Done | Answer) -> dict[str, Any]:
    return {"warnings": list(result.warnings)} if result.warnings else {}


def citations(sources: Sequence[Source], length: int) -> list[dict[str, object]]:
    """Each spans the whole answer, since a model doesn't tell what it took from where."""
    span = {"start_index": 0, "end_index": length}
    return [{"url": source.url, "title": source.title, **span} for source in sources]


async def _chunks(writer: Writer, first: Waiting | Started, events: Events) -> AsyncIterator[bytes]:
    async with aclosing(events):
        yield writer.opening(first)
        try:
            async for event in events:
                if writer.slow_ending and isinstance(event, Finished | Done):
                    chunk = await asyncio.to_thread(writer.chunk, event)
                else:
                    chunk = writer.chunk(event)
                if chunk:
                    yield chunk
        except SimonError as error:
            yield writer.failure(error)
        except Exception:
            log.exception("a stream failed")
            yield writer.failure(SimonError(UNFORESEEN))


async def fold(http: Request, events: Events) -> Whole:
    return await while_connected(http, gather(events), events)


async def gather(events: Events) -> Whole:
    choices: dict[int, Choice] = defaultdict(Choice)
    seen, logprobs = [], 0
    async with aclosing(events):
        async for event in events:
            seen.append(event)
            match event:
                case Started():
                    started = event
                case Reasoning():
                    choices[event.choice].reasoning.append(event.text)
                case Text():
                    choices[event.choice].text.append(event.text)
                    choices[event.choice].logprobs += event.logprobs
                    logprobs += sum(1 + len(entry.alternatives) for entry in event.logprobs)
                    if logprobs > MOST_LOGPROBS:
                        raise OutputTooLong(
                            f"the reply has over {MOST_LOGPROBS:,} log-probabilities; "
                            "stream it, or lower `n`, `max_tokens` or `top_logprobs`",
                            "top_logprobs",
                        )
                case CallStarted():
                    choices[event.choice].calls.append(Call(event.id, event.name))
                case CallArguments():
                    choices[event.choice].calls[event.index].arguments.append(event.text)
                case Finished():
                    choices[event.choice].reason = event.reason
                case Done():
                    return Whole(
                        started, [choices[index] for index in sorted(choices)], event, seen
                    )
    raise AssertionError("events end with Done or an error")


async def while_connected(
    http: Request, work: Awaitable[Result], events: Events | None = None
) -> Result:
    # The body has been read, so the only message left to receive is the disconnect.
    working, left = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        if working.cancel():
            await asyncio.wait([working])
            if events:
                await events.aclose()
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
