"""The server's queue of one job's outputs, which keeps a slow client from blocking the engine."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from simonlm.errors import SimonError, Unavailable
from simonlm.events import CallArguments, Event, Reasoning, Text
from simonlm.worker.messages import JobOutput

# Merged events stop growing at these sizes, since encoding a large one would block the event loop.
MAX_MERGED_CHARS = 4096
MAX_MERGED_LOGPROBS = 64
MAX_UNREAD_BYTES = 2**26
OBJECT_BYTES = 200  # Python takes about this much for an event or a log-probability.


@dataclass(eq=False)
class _Queued:
    output: JobOutput
    size: int


class OutputQueue:
    def __init__(self, on_overflow: Callable[[], None] = lambda: None) -> None:
        """`on_overflow` must stop the job. It is called once `MAX_UNREAD_BYTES` is exceeded."""
        self._on_overflow = on_overflow
        self._queue: deque[_Queued] = deque()
        self._last_by_choice: dict[int | None, _Queued] = {}
        self._unread_bytes = 0
        self._arrived = asyncio.Event()

    def put(self, output: JobOutput) -> None:
        """Text is merged into text that is still queued, so a lagging client gets fewer chunks."""
        if self._unread_bytes > MAX_UNREAD_BYTES:
            return
        choice, size = getattr(output, "choice", None), _payload_bytes(output)
        last = self._last_by_choice.get(choice)
        if last and (merged := _merge(last.output, output)):
            last.output = merged
            last.size += size
        else:
            size += OBJECT_BYTES
            self._last_by_choice[choice] = queued = _Queued(output, size)
            self._queue.append(queued)
        self._unread_bytes += size
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self._overflow()
        self._arrived.set()

    async def take(self) -> JobOutput:
        while not self._queue:
            self._arrived.clear()
            await self._arrived.wait()
        queued = self._queue.popleft()
        if isinstance(output := queued.output, SimonError):
            raise output
        self._unread_bytes -= queued.size
        if self._last_by_choice.get(choice := getattr(output, "choice", None)) is queued:
            del self._last_by_choice[choice]
        return output

    def _overflow(self) -> None:
        error = Unavailable(
            f"over {MAX_UNREAD_BYTES // 2**20} MB of the reply went unread, so it was stopped; "
            "read the stream as it comes, or ask for fewer choices or log-probabilities"
        )
        self._queue = deque([_Queued(error, 0)])
        self._last_by_choice.clear()
        self._on_overflow()


def _payload_bytes(output: JobOutput) -> int:
    if isinstance(output, Text):
        logprobs = sum(1 + len(logprob.alternatives) for logprob in output.logprobs)
        return len(output.text) + OBJECT_BYTES * logprobs
    return len(output.text) if isinstance(output, Reasoning | CallArguments) else 0


def _merge(first: JobOutput, second: JobOutput) -> Event | None:
    """Join two consecutive events of the same choice, or return None if they must stay apart."""
    match first, second:
        case Text() as a, Text() as b:
            if len(a.text) < MAX_MERGED_CHARS and len(a.logprobs) < MAX_MERGED_LOGPROBS:
                return Text(a.choice, a.text + b.text, a.logprobs + b.logprobs)
        case (Reasoning() as c, Reasoning() as d) | (CallArguments() as c, CallArguments() as d):
            # The arguments of two tool calls never merge, since a `CallStarted` lies between them.
            if len(c.text) < MAX_MERGED_CHARS:
                return replace(c, text=c.text + d.text)
    return None
