"""Reading another server's response within bounds, without holding the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar

import httpx2

from simonlm.errors import BodyTooLarge
from simonlm.proxies import AsyncTransport
from simonlm.wire import budgeted, parse_json

MALFORMED = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
"""What reading JSON of the wrong shape raises."""
SLICE_BYTES = 2**14
"""The event loop gets a turn after each slice. JSON that is larger is parsed in a thread."""
MAX_VALUES = 2_000_000
MAX_DEPTH = 32
MAX_EVENT_BYTES = 2**20
EVENT_STREAM = "text/event-stream"

Result = TypeVar("Result")
_parsers = ThreadPoolExecutor(2, "upstream-parser")  # More would only compete for the GIL.


class TooMuch(Exception):
    """The other server passed a bound. The message is a clause about "it"."""


def client(base_url: httpx2.URL | str = "", direct: bool = False) -> httpx2.AsyncClient:
    """A client with no deadline for reading, since each caller has its own."""
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
    return httpx2.AsyncClient(
        base_url=base_url,
        headers={"Accept-Encoding": "gzip"},
        timeout=httpx2.Timeout(None, connect=3),
        transport=httpx2.AsyncHTTPTransport(limits=limits) if direct else AsyncTransport(limits),
    )


async def slices(response: httpx2.Response, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """The body, decompressed. httpx2 inflates at most 1 MiB at a time."""
    if len(response.headers.get_list("content-encoding", split_commas=True)) > 1:
        # An inner layer could inflate without end and yield nothing that we can count.
        raise ValueError("the body is compressed more than once")
    size = 0
    async for data in response.aiter_bytes():
        for start in range(0, len(data), SLICE_BYTES):
            piece = data[start : start + SLICE_BYTES]
            if (size := size + len(piece)) > max_bytes:
                raise TooMuch(f"it sent over {max_bytes:,} bytes")
            yield piece
            await asyncio.sleep(0)


async def read_json(
    response: httpx2.Response, max_bytes: int, read: Callable[[Any], Result]
) -> Result:
    """The result of `read` on the body's JSON."""
    body = bytearray()
    async for data in slices(response, max_bytes):
        body += data
    return await parse(body.decode("utf-8-sig"), read)


async def parse(text: str, read: Callable[[Any], Result]) -> Result:
    if len(text) <= SLICE_BYTES:
        return read(parse_json(text, MAX_DEPTH))

    def parse_within_budget() -> Result:
        try:
            with budgeted(MAX_VALUES):
                return read(parse_json(text, MAX_DEPTH))
        except BodyTooLarge:
            raise TooMuch("it sent too many JSON values at once") from None

    return await asyncio.get_running_loop().run_in_executor(_parsers, parse_within_budget)


async def event_data(response: httpx2.Response, max_bytes: int) -> AsyncGenerator[str, None]:
    """The data of each server-sent event. The stream is UTF-8, whatever its header says."""
    if response.headers.get("content-type", "").partition(";")[0].strip().lower() != EVENT_STREAM:
        raise ValueError("the body is no event stream")
    # EventSource bounds one event, but would read comments and blank lines without end.
    async with aclosing(slices(response, max_bytes)) as content:
        headers = {"content-type": EVENT_STREAM}
        bounded = httpx2.Response(200, headers=headers, content=content, request=response.request)
        try:
            async for event in httpx2.EventSource(bounded, MAX_EVENT_BYTES):
                yield event.data
        except httpx2.SSEError:
            raise TooMuch(f"it sent an event of over {MAX_EVENT_BYTES:,} bytes") from None
