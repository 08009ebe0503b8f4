"""What an API dialect, such as OpenAI's or Anthropic's, gives the server: routes and errors.

To add a dialect, give it a folder and list its `Dialect` in `app.DIALECTS`. Its routes turn a body
into a `ChatRequest` and call `replies.respond` with a `ReplyWriter`, which frames the stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.responses import JSONResponse

from simonlm.errors import SimonError
from simonlm.service.metrics import log_fields
from simonlm.service.service import Service
from simonlm.settings import Settings

if TYPE_CHECKING:  # FastAPI is slow to import, and the first model starts to load before that.
    from fastapi import APIRouter

HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},  # The rest of the request's body is never received.
}


@dataclass(frozen=True)
class Dialect:
    routes: Callable[[Service, Settings], "APIRouter"]
    error_body: Callable[[SimonError], object]
    path_prefixes: tuple[str, ...]
    """A request gets the error format of the dialect with the longest prefix of its path."""


def error_response(error: SimonError, path: str, dialects: Sequence[Dialect]) -> JSONResponse:
    log_fields.get({})["outcome"] = error.code
    by_prefix = {prefix: dialect for dialect in dialects for prefix in dialect.path_prefixes}
    body = by_prefix[max(filter(path.startswith, by_prefix), key=len)].error_body(error)
    retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    return JSONResponse(body, error.status, HEADERS_BY_STATUS.get(error.status, {}) | retry)
