"""A `Guard` that runs work in small processes, which limits on time and memory can end.

Jinja's own sandbox keeps a template from our data, but not from filling the memory or holding the
GIL for ever. And a hostile schema can keep llguidance busy for years, or overflow its stack.
"""

import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from simonlm.chat.sandbox import Result, SandboxLimitExceeded
from simonlm.engine.cancellation import raise_if_cancelled
from simonlm.errors import SimonError
from simonlm.worker.ipc import Connection, ParentConnection

SECONDS = 5
MEMORY_BYTES = 2**30
PATIENCE = 0.2
"""Seconds to wait for a process that is busy, before starting another."""
MAX_PROCESSES = 10
"""One for each thread of a model's lanes, so that none of those waits for another."""
MAX_IDLE = 2
GRACE_SECONDS = 15
"""For starting, and for passing messages. A process that takes longer has hung, and is killed."""

Process = tuple[Connection, "subprocess.Popen[bytes]"]


class ProcessSandbox:
    """For any thread."""

    def __init__(self) -> None:
        self._idle: queue.LifoQueue[Process] = queue.LifoQueue()
        self._all: set[Process] = set()
        self._permits = threading.BoundedSemaphore(MAX_PROCESSES)

    def __call__(self, work: Callable[..., Result], /, *arguments: Any) -> Result:
        raise_if_cancelled()
        while not self._permits.acquire(timeout=PATIENCE):
            raise_if_cancelled()
        try:
            answer = self._ask(self._take(), (work, arguments))
        finally:
            self._permits.release()
        if answer is None:
            raise SandboxLimitExceeded(f"takes over {SECONDS} s or too much memory")
        if isinstance(result := answer[0], Exception):
            raise result
        return cast(Result, result)

    def _ask(self, process: Process, message: object) -> list[Any] | None:
        """The process is used again only if it has answered."""
        line, answer = process[0], None
        try:
            line.send(message)
            deadline = time.monotonic() + SECONDS + GRACE_SECONDS
            while not line.has_answer(PATIENCE):
                raise_if_cancelled()
                if time.monotonic() > deadline:
                    return None
            answer = line.receive()
        except RecursionError:  # From pickle.
            return None
        finally:
            if answer is None or self._idle.qsize() >= MAX_IDLE:
                self._discard(process)
            else:
                self._idle.put(process)
        return cast(list[Any] | None, answer)

    def _take(self) -> Process:
        with suppress(queue.Empty):
            while (idle := self._idle.get(bool(self._all), PATIENCE))[1].poll() is not None:
                self._discard(idle)
            return idle
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # Each of numpy's threads would count against the memory.
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            started = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment)
        self._all.add(process := (Connection(ours), started))
        return process

    def _discard(self, process: Process) -> None:
        self._all.discard(process)
        process[0].close()
        process[1].kill()
        process[1].wait()


def main() -> None:
    parent = ParentConnection()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    while (message := parent.receive()) is not None:
        work, arguments = message
        signal.alarm(SECONDS)  # Unhandled, it ends the process.
        try:
            parent.send([work(*arguments)])
        except SimonError as error:
            parent.send([error])
        except (MemoryError, RecursionError):
            return
        except Exception:
            parent.send([RuntimeError(traceback.format_exc())])
        signal.alarm(0)


if __name__ == "__main__":
    main()
