"""Errors in OpenAI's shape."""

from simonlm.errors import SimonError

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_detail(error: SimonError) -> dict[str, object]:
    other = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = TYPES.get(error.status, other)
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def error_body(error: SimonError) -> dict[str, object]:
    return {"error": error_detail(error)}
