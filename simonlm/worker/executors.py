"""The threads beside the engine's, for work whose cost a client decides.

Each kind of work has a lane of threads, so heavy requests wait for each other and never keep a
short chat from being prepared.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from simonlm.engine.cancellation import Cancelled, cancel_event
from simonlm.errors import SimonError
from simonlm.queries import Count, Detokenize, Embed, Query, Tokenize
from simonlm.request import ChatRequest

log = logging.getLogger(__name__)

Lane = Literal["small", "schemas", "large", "checks", "idle"]
THREADS: dict[Lane, int] = {"small": 2, "schemas": 3, "large": 2, "checks": 2, "idle": 1}
SMALL = 2**16
"""The most characters or tokens in a small request."""
ITEM_SIZE = 100
"""What a message or an input costs beside its text, in characters."""


@dataclass(eq=False)
class _Task:
    work: Callable[[], None]
    fail: Callable[[SimonError], None]
    cancelled: threading.Event = field(default_factory=threading.Event)


class Executors:
    """For any thread. A job has one task at a time."""

    def __init__(self) -> None:
        self._executors = {lane: ThreadPoolExecutor(count, lane) for lane, count in THREADS.items()}
        self._queued: dict[int, _Task] = {}
        self._started: dict[int, _Task] = {}
        self._lock = threading.Lock()

    def submit(
        self, lane: Lane, job: int, work: Callable[[], None], fail: Callable[[SimonError], None]
    ) -> None:
        """Whatever `work` raises reaches `fail`, unless the job has been cancelled."""
        with self._lock:
            self._queued[job] = _Task(work, fail)
        self._executors[lane].submit(self._run, job)

    def cancel(self, job: int) -> None:
        """A queued task is freed at once. A started one stops when it next tokenises or waits."""
        with self._lock:
            self._queued.pop(job, None)
            if task := self._started.get(job):
                task.cancelled.set()

    def _run(self, job: int) -> None:
        with self._lock:
            if not (task := self._queued.pop(job, None)):
                return
            self._started[job] = task
        cancel_event.set(task.cancelled)
        try:
            task.work()
        except Cancelled:
            pass
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            task.fail(client_error(error, job))
        finally:
            with self._lock:
                if self._started.get(job) is task:
                    del self._started[job]


def client_error(error: BaseException, job: int) -> SimonError:
    """The error to end a job with. An unexpected one is logged, and its text is not passed on."""
    if isinstance(error, SimonError):
        return error
    log.error("job %d failed", job, exc_info=error)
    return SimonError("the request failed in the model's process; the server's log says why")


def executor_for(request: ChatRequest | Query) -> Lane:
    if isinstance(request, Count):
        request = request.request
    if _size(request) > SMALL:
        return "large"
    # A few bytes of a schema or a grammar can take seconds, and nested JSON isn't measured.
    if isinstance(request, ChatRequest) and (
        request.schema
        or request.constraint
        or request.tools
        or any(message.calls for message in request.messages)
        or any(isinstance(value, list | dict) for value in request.template_kwargs.values())
    ):
        return "schemas"
    return "small"


def _size(request: ChatRequest | Tokenize | Detokenize | Embed) -> int:
    if isinstance(request, Tokenize):
        return len(request.text)
    if isinstance(request, Detokenize):
        return len(request.tokens)
    if isinstance(request, Embed):
        return sum(ITEM_SIZE + len(given) for given in request.inputs)
    size = len(request.prediction) + len(request.sampling.logit_bias or ())
    size += sum(map(len, request.banned_words))
    size += sum(len(value) for value in request.template_kwargs.values() if isinstance(value, str))
    if request.raw:
        size += len(request.raw.prompt) + len(request.raw.suffix)
    for message in request.messages:
        size += ITEM_SIZE + len(message.content) + len(message.reasoning) + len(message.quoted)
    return size
