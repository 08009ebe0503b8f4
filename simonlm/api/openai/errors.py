"""Errors in OpenAI's shape."""

from starlette.responses import JSONResponse

from simonlm.errors import SimonError

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    413: {"Connection": "close"},  # The rest of the body stays unread.
}


def error_body(error: SimonError) -> dict[str, object]:
    other = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = TYPES.get(error.status, other)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: SimonError) -> JSONResponse:
    retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    return JSONResponse(error_body(error), error.status, HEADERS.get(error.status, {}) | retry)
