"""Embedding requests and their vectors, for every dialect. A vector is packed float32."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator

from simonlm.errors import BadRequest
from simonlm.queries import Embed

MAX_INPUTS = 2048
LazyVector = Callable[[], bytes]


def _as_truncate(given: object) -> bool:
    """Cohere and NVIDIA write "END". Any other value cuts nothing, so a long text is refused."""
    return given in (True, "true", "END", "end")


Truncate = Annotated[bool, BeforeValidator(_as_truncate, json_schema_input_type=bool | str)]


def embed_query(
    inputs: Sequence[str | tuple[int, ...]], truncate: bool, keep_alive: float | None = None
) -> Embed:
    if len(inputs) > MAX_INPUTS:
        raise BadRequest(f"`input` has over {MAX_INPUTS:,} texts; send them in parts", "input")
    if not all(inputs):
        raise BadRequest("`input` is empty, or holds an empty text; leave that out", "input")
    return Embed(tuple(inputs), truncate, keep_alive)


def shortened(vectors: list[bytes], dimensions: int | None) -> list[LazyVector]:
    """Cut each vector to `dimensions` and give it unit length again, as the reply is encoded."""
    width = len(vectors[0]) // 4
    if dimensions and dimensions > width:
        problem = f"this model's vectors have {width} `dimensions`; ask for at most that"
        raise BadRequest(problem, "dimensions")
    return [partial(_shortened, vector, dimensions or width) for vector in vectors]


def as_floats(vector: LazyVector) -> tuple[float, ...]:
    data = vector()
    return struct.unpack(f"<{len(data) // 4}f", data)


def _shortened(vector: bytes, dimensions: int) -> bytes:
    if len(vector) == 4 * dimensions:
        return vector
    values = struct.unpack_from(f"<{dimensions}f", vector)
    length = math.hypot(*values) or 1
    return struct.pack(f"<{dimensions}f", *(value / length for value in values))
