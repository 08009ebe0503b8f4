"""Reading a JSON body as people really send it, within limits."""

import asyncio
import json
import math
import re
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError, model_validator
from starlette.requests import Request

from simonlm.errors import BadRequest, BodyTooLarge
from simonlm.settings import Settings

SURROGATE = re.compile("[\ud800-\udfff]")
LARGE = 2**16


class Wire(BaseModel, allow_inf_nan=False):
    """An object in a request. `null` means absent, and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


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


def parse_json(text: str, max_depth: int) -> Any:
    value = json.loads(text, strict=False, parse_constant=_no_nan, parse_float=_finite)
    return _clean(value, max_depth)


def _decode(data: bytes | bytearray) -> str:
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # What Windows PowerShell sends.


def _no_nan(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _no_nan(text[:50])


def _clean(value: Any, depth: int) -> Any:
    """Replace lone surrogates, which JavaScript makes when it cuts a string inside an emoji."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if not isinstance(value, dict | list):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        return [_clean(item, depth - 1) for item in value]
    return {_clean(key, 0): _clean(item, depth - 1) for key, item in value.items()}
