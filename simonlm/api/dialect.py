"""The error format of an API dialect, such as OpenAI's or Anthropic's, and the paths that have it.

To add a dialect, give it a folder, and list its `Routes` and `Dialect` in app.py. Its routes turn a
body into a `ChatRequest` and call `replies.respond` with a `ReplyWriter`, which frames the stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.responses import JSONResponse

from simonlm.errors import SimonError
from simonlm.service.metrics import log_fields

HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},  # The rest of the request's body is never received.
}


@dataclass(frozen=True)
class Dialect:
    error_body: Callable[[SimonError], object]
    path_prefixes: tuple[str, ...]


def dialect_of(path: str, dialects: Sequence[Dialect]) -> Dialect:
    """The dialect with the longest prefix of `path`."""
    by_prefix = {prefix: dialect for dialect in dialects for prefix in dialect.path_prefixes}
    return by_prefix[max(filter(path.startswith, by_prefix), key=len)]


def error_response(error: SimonError, path: str, dialects: Sequence[Dialect]) -> JSONResponse:
    log_fields.get({})["outcome"] = error.code
    body = dialect_of(path, dialects).error_body(error)
    retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    return JSONResponse(body, error.status, HEADERS_BY_STATUS.get(error.status, {}) | retry)
