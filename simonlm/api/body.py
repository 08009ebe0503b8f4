"""Reading a JSON body as people really send it, within limits of size, time and memory."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from simonlm.api.fields import describe_error
from simonlm.api.replies import while_connected
from simonlm.errors import BadRequest, BodyTooLarge, Overloaded, RequestTimeout
from simonlm.settings import Settings
from simonlm.wire import budgeted, parse_json

SMALL_BYTES = 2**14
"""A body up to this size is parsed on the event loop, and is never refused for lack of memory."""
LARGE_BYTES = 2**20
SLOWEST_BYTES_PER_SECOND = 2**13
BODIES_IN_MEMORY = 4
"""All bodies that are being received or parsed may take this many times `max_body_bytes`."""

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    deadline: asyncio.Timeout | None = None
    """None once the whole body has arrived."""
    last_received_at: float = 0.0
    evicted: bool = False


_uploads: set[_Upload] = set()
# More threads would only compete for the GIL. With two, an agent's usual request never waits
# behind a huge one.
_usual_parser = ThreadPoolExecutor(1, "parser")
_large_parser = ThreadPoolExecutor(1, "large-parser")


async def read_body(
    http: Request, model: type[Body], settings: Settings, prepare: Callable[[Body], Result]
) -> Result:
    """The result of `prepare` on the validated body. Both run off the event loop unless small.

    The Content-Type is ignored, since a bare `curl -d` calls its JSON a form.
    """
    upload = _Upload()

    def parse() -> Result:
        with budgeted(settings.max_json_values):
            return prepare(parse_body(upload.data, model, settings.max_json_depth))

    _uploads.add(upload)
    try:
        await _receive(http, upload, settings)
        http.state.body_bytes = len(upload.data)
        return await off_the_loop(http, len(upload.data), parse)
    finally:
        _uploads.discard(upload)


async def off_the_loop(http: Request, size: int, work: Callable[[], Result]) -> Result:
    """Run work on `size` bytes of JSON. If the client leaves before its turn, it never runs."""
    if size <= SMALL_BYTES:
        return work()
    parser = _large_parser if size > LARGE_BYTES else _usual_parser
    return await while_connected(http, asyncio.wrap_future(parser.submit(work)))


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
        raise BadRequest(*describe_error(error)) from None


async def _receive(http: Request, upload: _Upload, settings: Settings) -> None:
    limit, patience = settings.max_body_bytes, settings.read_seconds
    too_large = BodyTooLarge(f"the body is over {limit:,} bytes; send less or raise max_body_bytes")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        async with asyncio.timeout(patience) as upload.deadline:
            async for chunk in http.stream():
                if upload.evicted:
                    raise TimeoutError
                upload.data += chunk
                upload.last_received_at = now = clock()
                if len(upload.data) > limit:
                    raise too_large
                _make_room(upload, BODIES_IN_MEMORY * limit)
                # Each byte earns a little time, so that a trickle can't go on for ever.
                earned = len(upload.data) / SLOWEST_BYTES_PER_SECOND
                upload.deadline.reschedule(min(now, began + earned) + patience)
    except TimeoutError:
        if upload.evicted:
            raise _too_many_bodies() from None
        raise RequestTimeout(
            f"the body stopped arriving after {len(upload.data):,} bytes; send it again, "
            "check its Content-Length, or raise read_seconds"
        ) from None
    finally:
        upload.deadline = None


def _make_room(growing: _Upload, limit: int) -> None:
    """Refuse the uploads that have been silent the longest, or else the one that is growing."""
    if len(growing.data) <= SMALL_BYTES:
        return
    while sum(len(upload.data) for upload in _uploads) > limit:
        others = [
            upload
            for upload in _uploads
            if upload is not growing and upload.deadline and len(upload.data) > SMALL_BYTES
        ]
        if not others:
            raise _too_many_bodies()
        stalled = min(others, key=lambda upload: upload.last_received_at)
        stalled.evicted, stalled.data = True, bytearray()
        if stalled.deadline and not stalled.deadline.expired():
            stalled.deadline.reschedule(0)


def _too_many_bodies() -> Overloaded:
    return Overloaded("too many large requests are arriving at once; try again in a moment")


def _decode(data: bytes | bytearray) -> str:
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # What Windows PowerShell sends.
