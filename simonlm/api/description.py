"""The OpenAPI description. Our routes read their own bodies, so FastAPI has to be told of them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from simonlm.api import shapes

REFERENCE = "#/components/schemas/{model}"
_bodies: set[type[BaseModel]] = set()


def described(
    reply: Any, body: type[BaseModel] | None = None, error: Any = shapes.Error, streams: bool = True
) -> dict[str, Any]:
    """Arguments for a route's decorator."""
    failure = {"model": error, "description": "The cause and the next step"}
    responses: dict[int | str, Any] = {200: {"model": reply}, "4XX": failure, "5XX": failure}
    if not body:
        return {"responses": responses}
    if streams:
        responses[200]["content"] = {"text/event-stream": {"schema": {"type": "string"}}}
        responses[200]["description"] = "The reply; with `stream`, the dialect's server-sent events"
    _bodies.add(body)
    content = {"application/json": {"schema": {"$ref": REFERENCE.format(model=body.__name__)}}}
    extra = {"requestBody": {"required": True, "content": content}}
    return {"responses": responses, "openapi_extra": extra}


def add_bodies(app: FastAPI) -> None:
    """Nothing is worked out until someone asks for the description."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        description = generate()
        if "security" not in description:
            ordered = sorted(_bodies, key=lambda body: body.__name__)
            _, found = models_json_schema(
                [(b, "validation") for b in ordered], ref_template=REFERENCE
            )
            description["components"]["schemas"] |= found["$defs"]
            key = {"type": "http", "scheme": "bearer", "description": "If SIMONLM_API_KEY is set"}
            description["components"]["securitySchemes"] = {"key": key}
            description["security"] = [{}, {"key": []}]
        return description

    app.openapi = openapi  # type: ignore[method-assign]
