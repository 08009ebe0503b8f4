"""Reading a JSON body as people really send it, within limits."""

import asyncio
import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from simonlm.errors import BadRequest, BodyTooLarge
from simonlm.settings import Settings
from simonlm.wire import parse_json

LARGE = 2**16


Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, model: type[Body], settings: Settings) -> Body:
    """Whatever the Content-Type says, since a bare `curl -d` calls its JSON a form."""
    limit = settings.max_body_bytes
    too_large = BodyTooLarge(f"the body is over {limit:,} bytes; send less or raise max_body_bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    if len(data) > LARGE:
        return await asyncio.to_thread(parse_body, data, model, settings.max_json_depth)
    return parse_body(data, model, settings.max_json_depth)


def parse_body(data: bytes | bytearray, model: type[Body], max_depth: int) -> Body:
    try:
        value = parse_json(_decode(data), max_depth)
    except RecursionError:
        raise BadRequest(f"the JSON is nested over {max_depth} levels deep; flatten it") from None
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON ({error}); check its quotes") from None
    if not isinstance(value, dict):
        raise BadRequest('the body must be a JSON object, such as {"messages": [...]}')
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"])[1:200]
        raise BadRequest(f"`{path}`: {first['msg'].removeprefix('Value error, ')}", path) from None


def _decode(data: bytes | bytearray) -> str:
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # What Windows PowerShell sends.
