"""What comes back for a request: `Started`, then output and `Finished` for each choice, `Done`.

A failure is a `SimonError` raised in place of the next event.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Truncation:
    """What was left out of a conversation to make it fit."""

    messages: int
    characters: int


@dataclass(frozen=True)
class Source:
    title: str
    url: str
    snippet: str


@dataclass(frozen=True)
class Waiting:
    """Before `Started`, to a stream only: the wait is long, so the stream should open now."""

    model: str
    """The one most likely to answer."""


@dataclass(frozen=True)
class Started:
    """The engine has taken the job, so the HTTP status may go out."""

    model: str
    prompt_tokens: int
    """0 from an upstream, which tells only at the end."""
    truncation: Truncation | None = None
    skipped: tuple[str, ...] = ()
    """Why a route's earlier entries didn't answer."""
    sources: tuple[Source, ...] = ()
    """The search results that the model was given."""


@dataclass(frozen=True)
class Reasoning:
    choice: int
    text: str


@dataclass(frozen=True)
class Text:
    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class CallStarted:
    choice: int
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the JSON text of a call's arguments."""

    choice: int
    index: int
    text: str


@dataclass(frozen=True)
class Finished:
    choice: int
    reason: FinishReason
    stop: str = ""
    """The stop string that ended it, if that is known."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True)
class Timings:
    """How the tokens were obtained, and the time from the request's arrival to each moment."""

    cached_tokens: int
    evaluated_tokens: int
    guessed_tokens: int
    accepted_tokens: int
    forced_tokens: int
    queue_ms: float
    first_token_ms: float
    total_ms: float


@dataclass(frozen=True)
class Done:
    usage: Usage
    timings: Timings
    warnings: tuple[str, ...]


Event = Waiting | Started | Reasoning | Text | CallStarted | CallArguments | Finished | Done
Events = AsyncGenerator[Event, None]
