"""A failure as an HTTP response, in the shape of the dialect that was spoken."""

from starlette.responses import JSONResponse

from simonlm.api.anthropic import errors as anthropic
from simonlm.api.anthropic.routes import PREFIX
from simonlm.api.openai import errors as openai
from simonlm.errors import SimonError
from simonlm.service.metrics import log_fields

HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},  # The rest of the body stays unread.
}


def error_response(error: SimonError, path: str) -> JSONResponse:
    log_fields.get({})["outcome"] = error.code
    body = (anthropic if path.startswith(PREFIX) else openai).error_body(error)
    retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    return JSONResponse(body, error.status, HEADERS.get(error.status, {}) | retry)
