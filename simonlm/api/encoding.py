"""Encode JSON as an HTTP body (chunked if it is large), a single line or an SSE event."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import TypeAlias, TypeVar

from pydantic.json_schema import SkipJsonSchema
from starlette.responses import Response, StreamingResponse

SSE = "text/event-stream"
CHUNK_CHARACTERS = 2**16
LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}

Value = TypeVar("Value")
Lazy: TypeAlias = Value | SkipJsonSchema[Callable[[], Value]]
"""A value, or a function that builds it only when it is encoded, to be freed straight after."""

_encoder = json.JSONEncoder(
    ensure_ascii=False,
    separators=(",", ":"),
    default=lambda value: vars(value) if is_dataclass(value) else value(),
)


def to_json(value: object) -> bytes:
    return _encoder.encode(value).encode()


def json_line(value: object) -> str:
    text = _encoder.encode(value)
    if not text.isascii():  # Some clients also split lines at Unicode's line breaks.
        for character, escape in LINE_BREAKS.items():
            text = text.replace(character, escape)
    return text


def sse(data: object, event: str = "") -> bytes:
    text = json_line(data)
    return (f"event: {event}\ndata: {text}\n\n" if event else f"data: {text}\n\n").encode()


def json_response(value: object, headers: Mapping[str, str] | None = None) -> Response:
    """A large body is encoded in a thread, a chunk at a time, as fast as the client reads it."""
    chunks = _chunks(value)
    first = next(chunks)
    if len(first) < CHUNK_CHARACTERS:
        return Response(first, headers=headers, media_type="application/json")
    body = itertools.chain([first], chunks)
    return StreamingResponse(body, headers=headers, media_type="application/json")


def _chunks(value: object) -> Iterator[bytes]:
    """Unlike `encode`, `iterencode` runs in Python, so other threads get the GIL meanwhile."""
    pieces, size = [], 0
    for piece in _encoder.iterencode(value):
        pieces.append(piece)
        size += len(piece)
        if size >= CHUNK_CHARACTERS:
            yield "".join(pieces).encode()
            pieces, size = [], 0
    yield "".join(pieces).encode()
