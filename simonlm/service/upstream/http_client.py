"""An HTTP client, and readers of JSON and SSE that limit sizes and don't block the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import httpx2

from simonlm import proxies
from simonlm.errors import BodyTooLarge
from simonlm.wire import budgeted, parse_json

MALFORMED = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
"""The exceptions that JSON with an unexpected structure can cause."""
SLICE_BYTES = 2**14
"""We yield to the event loop after each slice of a body, and parse larger JSON in a thread."""
MAX_JSON_VALUES = 2_000_000
MAX_JSON_DEPTH = 32
MAX_EVENT_BYTES = 2**20
EVENT_STREAM = "text/event-stream"

Result = TypeVar("Result")
# More threads would only compete for the GIL.
_parser_threads = ThreadPoolExecutor(2, "upstream-parser")


class InvalidResponse(Exception):
    """A response is too large or can't be right. The message is a clause: "it sent over..."."""


def client(base_url: httpx2.URL | str = "", direct: bool = False) -> httpx2.AsyncClient:
    """A client with no read timeout, since each caller sets its own. `direct` ignores proxies."""
    new_client = partial(httpx2.AsyncClient, trust_env=False) if direct else proxies.AsyncClient
    return new_client(
        base_url=base_url,
        headers={"Accept-Encoding": "gzip"},
        timeout=httpx2.Timeout(None, connect=3),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
    )


async def read_slices(response: httpx2.Response, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """Yield the decompressed body in slices. httpx2 inflates at most 1 MiB at a time."""
    if len(response.headers.get_list("content-encoding", split_commas=True)) > 1:
        # An inner layer of compression could inflate forever without yielding a byte to count.
        raise ValueError("the body is compressed more than once")
    size = 0
    async for data in response.aiter_bytes():
        for start in range(0, len(data), SLICE_BYTES):
            piece = data[start : start + SLICE_BYTES]
            if (size := size + len(piece)) > max_bytes:
                raise InvalidResponse(f"it sent over {max_bytes:,} bytes")
            yield piece
            await asyncio.sleep(0)


async def read_json(
    response: httpx2.Response, max_bytes: int, convert: Callable[[Any], Result]
) -> Result:
    """Parse the body as JSON, and pass it to `convert`."""
    body = bytearray()
    async for data in read_slices(response, max_bytes):
        body += data
    return await parse(body.decode("utf-8-sig"), convert)


async def parse(text: str, convert: Callable[[Any], Result]) -> Result:
    if len(text) <= SLICE_BYTES:
        return convert(parse_json(text, MAX_JSON_DEPTH))

    def parse_within_budget() -> Result:
        try:
            with budgeted(MAX_JSON_VALUES):
                return convert(parse_json(text, MAX_JSON_DEPTH))
        except BodyTooLarge:
            raise InvalidResponse("it sent too many JSON values at once") from None

    return await asyncio.get_running_loop().run_in_executor(_parser_threads, parse_within_budget)


async def read_sse(response: httpx2.Response, max_bytes: int) -> AsyncGenerator[str, None]:
    """Yield each server-sent event's data. The stream is UTF-8, whatever its header says."""
    if response.headers.get("content-type", "").partition(";")[0].strip().lower() != EVENT_STREAM:
        raise ValueError("the body is no event stream")
    # EventSource limits the size of an event, but would read comments and blank lines forever.
    async with aclosing(read_slices(response, max_bytes)) as content:
        headers = {"content-type": EVENT_STREAM}
        bounded = httpx2.Response(200, headers=headers, content=content, request=response.request)
        try:
            async for event in httpx2.EventSource(bounded, MAX_EVENT_BYTES):
                yield event.data
        except httpx2.SSEError:
            raise InvalidResponse(f"it sent an event of over {MAX_EVENT_BYTES:,} bytes") from None
