"""Where a job's events wait for a client, so that a slow reader holds up no one."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from simonlm.errors import SimonError, Unavailable
from simonlm.events import CallArguments, Event, Reasoning, Text
from simonlm.queries import Answer

LONGEST = 4096
MOST_LOGPROBS = 64
"""A chunk is encoded on the event loop, so joined text has at most this many scored tokens."""
MAX_UNREAD_BYTES = 2**26
OBJECT_BYTES = 200
"""About what Python takes for an event or a log-probability."""

Item = Event | Answer | SimonError


@dataclass(eq=False)
class _Entry:
    item: Item
    size: int


class OutputQueue:
    def __init__(self, on_overflow: Callable[[], None] = lambda: None) -> None:
        """`on_overflow` should stop the job: its client is too far behind, and gets an error."""
        self._on_overflow = on_overflow
        self._entries: deque[_Entry] = deque()
        self._last_of_choice: dict[int | None, _Entry] = {}
        self._unread = 0
        self._arrived = asyncio.Event()

    def put(self, item: Item) -> None:
        """Text that is still waiting grows, so that a client that lags gets fewer chunks."""
        if self._unread > MAX_UNREAD_BYTES:
            return
        choice, size = getattr(item, "choice", None), _size(item)
        last = self._last_of_choice.get(choice)
        if last and (joined := _joined(last.item, item)):
            last.item = joined
            last.size += size
        else:
            size += OBJECT_BYTES
            self._entries.append(entry := _Entry(item, size))
            self._last_of_choice[choice] = entry
        self._unread += size
        if self._unread > MAX_UNREAD_BYTES:
            self._overflow()
        self._arrived.set()

    async def take(self) -> Event | Answer:
        while not self._entries:
            self._arrived.clear()
            await self._arrived.wait()
        entry = self._entries.popleft()
        if isinstance(item := entry.item, SimonError):
            raise item
        self._unread -= entry.size
        if self._last_of_choice.get(choice := getattr(item, "choice", None)) is entry:
            del self._last_of_choice[choice]
        return item

    def _overflow(self) -> None:
        error = Unavailable(
            f"over {MAX_UNREAD_BYTES // 2**20} MB of the reply went unread, so it was stopped; "
            "read the stream as it comes, or ask for fewer choices or log-probabilities"
        )
        self._entries = deque([_Entry(error, 0)])
        self._last_of_choice.clear()
        self._on_overflow()


def _size(item: Item) -> int:
    if isinstance(item, Text):
        scored = sum(1 + len(logprob.alternatives) for logprob in item.logprobs)
        return len(item.text) + OBJECT_BYTES * scored
    return len(item.text) if isinstance(item, Reasoning | CallArguments) else 0


def _joined(first: Item, second: Item) -> Event | None:
    """Both are of the same choice."""
    match first, second:
        case Text() as a, Text() as b if len(a.text) < LONGEST and len(a.logprobs) < MOST_LOGPROBS:
            return Text(a.choice, a.text + b.text, a.logprobs + b.logprobs)
        case (Reasoning() as c, Reasoning() as d) | (CallArguments() as c, CallArguments() as d):
            # Two calls' arguments always have the start of the second between them.
            if len(c.text) < LONGEST:
                return replace(c, text=c.text + d.text)
    return None
