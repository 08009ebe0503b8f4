"""Completes FastAPI's OpenAPI description with the types that our handlers take and return.

Class names are published as component names, which generated clients use, so don't rename them.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, get_args

from pydantic import TypeAdapter
from starlette.responses import Response

from simonlm.api.dialect import Dialect, dialect_of
from simonlm.api.generation import GenerationBody, GenerationFields
from simonlm.api.handlers import Route
from simonlm.request import Json

REF = "#/components/schemas/{model}"
KEY_SCHEME = {"type": "http", "scheme": "bearer", "description": "If SIMONLM_API_KEY is set"}


def add_schemas(description: Json, routes: Sequence[Route], dialects: Sequence[Dialect]) -> None:
    typed: list[tuple[Json, Any]] = []  # Each place for a schema, with the type that it shows.

    def content(kind: Any) -> Json:
        place: Json = {}
        typed.append((place, kind))
        return {"application/json": place}

    for route in routes:
        method, path = route.addresses[0].replace(":path}", "}").split()
        operation = description["paths"][path][method.lower()]
        if route.body_type:
            operation["requestBody"] = {"required": True, "content": content(route.body_type)}
        reply_type = _reply_type(route)
        reply = content(reply_type) if reply_type else {}
        if route.media_type:
            # A stream gets no schema: some OpenAPI tools would apply it to the whole body, and
            # others to each event.
            reply[route.media_type] = {}
        success = {"description": "The reply", "content": reply}
        error = content(dialect_of(path, dialects).error_body.__annotations__["return"])
        failure = {"description": "The cause and the next step", "content": error}
        successes = {str(status): success for status in route.statuses}
        operation["responses"] = successes | {"4XX": failure, "5XX": failure}

    content(GenerationFields)
    adapters = [(index, "validation", TypeAdapter(kind)) for index, (_, kind) in enumerate(typed)]
    schemas, shared = TypeAdapter.json_schemas(adapters, ref_template=REF)  # type: ignore[arg-type]
    for index, (place, _) in enumerate(typed):
        place["schema"] = schemas[index, "validation"]
    components = shared["$defs"]
    fields = components.pop(GenerationFields.__name__)["properties"]
    for body in (route.body_type for route in routes if route.body_type):
        if issubclass(body, GenerationBody):
            schema = components[body.__name__]
            schema["properties"] = fields | schema["properties"]
    description["components"] = {"schemas": components, "securitySchemes": {"key": KEY_SCHEME}}
    description["security"] = [{}, {"key": []}]


def _reply_type(route: Route) -> Any:
    """What the handler returns as JSON, if anything, apart from a finished `Response`."""
    returned = route.handler.__annotations__["return"]
    if returned is Response:
        return None
    if Response not in get_args(returned):
        return returned
    return reduce(or_, (kind for kind in get_args(returned) if kind is not Response))
