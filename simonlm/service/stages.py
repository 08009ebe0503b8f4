"""The stages that a chat passes through on its way to a route. `Service` lists them."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from simonlm.errors import BadRequest
from simonlm.events import Events
from simonlm.request import ChatRequest
from simonlm.service.routing import Route
from simonlm.settings import Settings

Prepare = Callable[[ChatRequest], Awaitable[ChatRequest]]
Chat = Callable[[ChatRequest, Route], Events]
Stage = Callable[[ChatRequest, Route, Chat], Events]
"""A stage wraps the rest, which it gets as a `Chat`. It may change the request and the route on
their way in, and the events on their way out."""


def through(stages: Sequence[Stage], request: ChatRequest, route: Route) -> Events:
    if not stages:
        return route.chat(request)
    return stages[0](request, route, lambda request, route: through(stages[1:], request, route))


def preparing(prepare: Prepare) -> Stage:
    """A stage that only checks or changes the request."""

    async def stage(request: ChatRequest, route: Route, inner: Chat) -> Events:
        async with aclosing(inner(await prepare(request), route)) as events:
            async for event in events:
                yield event

    return stage


async def within_limits(settings: Settings, request: ChatRequest) -> ChatRequest:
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
    return request


def _check_limit(param: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        problem = f"`{param}` has {size:,} {unit.replace('_', ' ')} and the limit is {limit:,}"
        raise BadRequest(f"{problem}; ask for fewer or raise max_{unit}", param)
