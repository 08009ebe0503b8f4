"""Cooperative cancellation of long work on an executor thread, once its client has gone."""

import threading
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""The event that is set when the current thread's work should stop."""


class Cancelled(BaseException):
    """This is not an `Exception`, so that no caller's handler reports it as invalid input."""


def is_cancelled() -> bool:
    event = cancel_event.get()
    return event is not None and event.is_set()


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise Cancelled
