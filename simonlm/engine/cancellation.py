"""Lets long work on a helper thread stop once its client has gone."""

import threading
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""The event that is set when the current thread's work is no longer wanted."""


class Cancelled(BaseException):
    """Not an `Exception`, so that no handler on the way up takes it for a fault of the input."""


def raise_if_cancelled() -> None:
    if (event := cancel_event.get()) and event.is_set():
        raise Cancelled
