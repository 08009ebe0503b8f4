"""How work is run whose cost a stranger decides: a model's template, or a request's schema."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from simonlm.errors import BadRequest

Result = TypeVar("Result")


class SandboxLimitExceeded(BadRequest):
    """The work ran out of time or memory. The caller knows what to advise."""


class Sandbox(Protocol):
    def __call__(self, work: Callable[..., Result], /, *arguments: Any) -> Result:
        """It may run in another process, so `work` is a module's function."""


def run_inline(work: Callable[..., Result], /, *arguments: Any) -> Result:
    return work(*arguments)
