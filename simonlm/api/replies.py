"""What every dialect does with events: wait for the first, stream them, or fold them into one."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request

from simonlm.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Finished,
    FinishReason,
    Logprob,
    Reasoning,
    Started,
    Text,
)
from simonlm.settings import Settings

TRUNCATED = "X-SimonLM-Truncated"
Events = AsyncGenerator[Event, None]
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
    choices: list[Choice]
    done: Done


async def begin(request: Request, events: Events) -> Started:
    """Until the engine has taken the job, a failure can still be an HTTP status."""

    async def first() -> Event:
        return await anext(events)

    started = await _while_connected(request, first(), events)
    assert isinstance(started, Started)
    return started


def headers(started: Started) -> dict[str, str]:
    if not (lost := started.truncation):
        return {}
    return {TRUNCATED: f"messages={lost.messages}, characters={lost.characters}"}


async def fold(request: Request, events: Events) -> Whole:
    async def gather() -> Whole:
        choices: dict[int, Choice] = defaultdict(Choice)
        async with aclosing(events):
            async for event in events:
                match event:
                    case Reasoning():
                        choices[event.choice].reasoning.append(event.text)
                    case Text():
                        choices[event.choice].text.append(event.text)
                        choices[event.choice].logprobs += event.logprobs
                    case CallStarted():
                        choices[event.choice].calls.append(Call(event.id, event.name))
                    case CallArguments():
                        choices[event.choice].calls[event.index].arguments.append(event.text)
                    case Finished():
                        choices[event.choice].reason = event.reason
                    case Done():
                        return Whole([choices[index] for index in sorted(choices)], event)
        raise AssertionError("events end with Done or an error")

    return await _while_connected(request, gather(), events)


def stream(
    chunks: AsyncIterator[bytes],
    events: Events,
    heartbeat: Callable[[], ServerSentEvent],
    settings: Settings,
) -> EventSourceResponse:
    async def stop_job() -> None:
        await events.aclose()  # `chunks` can't, if the client left before it was first read.

    return EventSourceResponse(
        chunks,
        sep="\n",
        ping=settings.heartbeat_seconds,
        ping_message_factory=heartbeat,
        # The service ends each reply with an error at the grace's end; this only backs that up.
        shutdown_grace_period=settings.grace_seconds + 1,
        background=BackgroundTask(stop_job),
    )


async def _while_connected(
    request: Request, work: Coroutine[Any, Any, Result], events: Events
) -> Result:
    # The body has been read, so the only message left to receive is the disconnect.
    working, left = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        if working.cancel():
            await asyncio.wait([working])
            await events.aclose()
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
