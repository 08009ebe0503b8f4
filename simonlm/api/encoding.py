"""Writing JSON, as a server-sent event or as a body of any size."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping

from starlette.responses import Response, StreamingResponse

CHUNK_CHARACTERS = 2**16
LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}

Later = Callable[[], object]
"""It stands for a value that is built only as it is encoded, and freed straight after."""

_encoder = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=lambda later: later()
)


def to_json(value: object) -> bytes:
    return _encoder.encode(value).encode()


def sse(data: object, event: str = "") -> bytes:
    text = _encoder.encode(data)
    if not text.isascii():  # Some clients end a line at these too.
        for character, escape in LINE_BREAKS.items():
            text = text.replace(character, escape)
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
