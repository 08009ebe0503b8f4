"""The limits on a request that hold whatever the dialect and the model."""

import json

from simonlm.errors import BadRequest
from simonlm.request import ChatRequest
from simonlm.settings import Settings


def check_limits(request: ChatRequest, settings: Settings) -> None:
    _within("n", request.n, settings.max_choices, "choices")
    _within("messages", len(request.messages), settings.max_messages, "messages")
    _within("tools", len(request.tools), settings.max_tools, "tools")
    schemas = {f"tools[{index}]": tool.parameters for index, tool in enumerate(request.tools)}
    for param, schema in {**schemas, "response_format": request.schema}.items():
        if schema:
            size = len(json.dumps(schema.body, ensure_ascii=False, separators=(",", ":")).encode())
            _within(param, size, settings.max_schema_bytes, "schema_bytes")
    if constraint := request.constraint:
        size = sum(map(len, (constraint.regex, constraint.grammar, *constraint.choices)))
        _within(constraint.param, size, settings.max_schema_bytes, "schema_bytes")


def _within(param: str, size: int, limit: int, what: str) -> None:
    if size > limit:
        raise BadRequest(
            f"`{param}` has {size:,} {what.replace('_', ' ')} and the limit is {limit:,}; "
            f"ask for fewer or raise max_{what}",
            param,
        )
