"""The interface for running untrusted work: a model's chat template, or a request's schema."""

import signal
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from simonlm.errors import BadRequest

Result = TypeVar("Result")
time_limit_seconds = ContextVar("time_limit_seconds", default=0)
"""Zero except inside a sandbox process."""


class SandboxLimitExceeded(BadRequest):
    """The work ran out of time or memory. Callers add what the work was, and how to fix it."""


class Sandbox(Protocol):
    def __call__(self, work: Callable[..., Result], /, *arguments: Any) -> Result:
        """Call `work`, perhaps in another process, so it must be a module-level function.

        If `work` is a generator function, it must never return: the caller closes the generator.
        """


def run_inline(work: Callable[..., Result], /, *arguments: Any) -> Result:
    return work(*arguments)


def restart_time_limit() -> None:
    if seconds := time_limit_seconds.get():
        signal.alarm(seconds)  # SIGALRM has no handler, so it ends the process.
