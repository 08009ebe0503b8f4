"""Errors in Anthropic's shape."""

from simonlm.errors import HistoryNotHeld, PromptTooLong, SimonError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: SimonError) -> dict[str, object]:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    detail: dict[str, object] = {"type": TYPES.get(error.status, other), "message": str(error)}
    if isinstance(error, PromptTooLong):  # Claude Code compacts its history on these very words.
        numbers = ": {} tokens > {} maximum".format(*error.numbers) if error.numbers else ""
        detail["message"] = f"prompt is too long{numbers} ({error})"
    if isinstance(error, HistoryNotHeld):  # On this, the SDK sends the whole history.
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}
