"""What every kind of loaded model has: a handler for each kind of request that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from simonlm.capabilities import Capability, wrong_task
from simonlm.engine.machine import ThreadShare
from simonlm.engine.memory_plan import EngineConfig
from simonlm.queries import Answer, Query, Result
from simonlm.request import ChatRequest
from simonlm.worker.executors import Executors, executor_for
from simonlm.worker.messages import Heartbeat, JobOutput, Request, StepOutputs

Send = Callable[[StepOutputs | Heartbeat], None]
Handler = Callable[[int, Any], None]
"""Takes a job and its request on an executor's thread, so that a large one stalls no other."""


class BaseRunner(ABC):
    uses_sandbox = True

    def __init__(self, name: str, task: Capability, send: Send) -> None:
        self._name, self._task, self._send = name, task, send
        self._handlers: dict[type, Handler] = {}
        self._executors = Executors()
        self._share = ThreadShare()
        self._pending: set[int] = set()
        """The jobs that have not ended, been cancelled or been passed to an engine."""

    @abstractmethod
    def run(self) -> None:
        """Run the model on the calling thread, and send heartbeats, until `stop`."""

    @abstractmethod
    def stop(self) -> None: ...

    def submit(self, job: int, request: Request) -> None:
        self._pending.add(job)
        work = partial(self._handlers.get(type(request), self._refuse), job, request)
        self._executors.submit(executor_for(request), job, work, partial(self._finish, job))

    def cancel(self, job: int) -> None:
        self._pending.discard(job)
        self._executors.cancel(job)

    def set_thread_share(self, share: ThreadShare) -> None:
        self._share = share

    def prefill_when_idle(self, request: ChatRequest) -> None:  # noqa: B027
        """Only a chat model has a prefix cache to fill."""

    def _serve(self, kind: type[Query[Result]], answer: Callable[[Any], Result]) -> None:
        """Add a handler for a query that needs no turn on the model's thread."""

        def handle(job: int, query: Query[Result]) -> None:
            self._finish(job, Answer(self._name, answer(query)))

        self._handlers[kind] = handle

    def _refuse(self, job: int, request: Request) -> None:
        needs = request.needs if isinstance(request, Query) else Capability.CHAT
        raise wrong_task(self._name, self._task, needs)

    def _finish(self, job: int, output: JobOutput) -> None:
        self.cancel(job)
        self._send([(job, output)])


Loaded = tuple[BaseRunner, EngineConfig]
"""A model's runner, and its config as it was loaded."""
