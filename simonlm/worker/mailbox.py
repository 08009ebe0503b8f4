"""Where a job's events wait for a client, so that a slow reader holds up no one."""

import asyncio
from collections import deque
from dataclasses import replace

from simonlm.errors import SimonError
from simonlm.events import CallArguments, Event, Reasoning, Text
from simonlm.queries import Answer

LONGEST = 4096


class Mailbox:
    def __init__(self) -> None:
        self._items: deque[Event | Answer | SimonError] = deque()
        self._arrived = asyncio.Event()

    def put(self, item: Event | Answer | SimonError) -> None:
        """Text that is still waiting grows, so that a client that lags gets fewer chunks."""
        last = self._items[-1] if self._items else None
        if joined := _joined(last, item):
            self._items[-1] = joined
        else:
            self._items.append(item)
        self._arrived.set()

    async def take(self) -> Event | Answer:
        while not self._items:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(item := self._items.popleft(), SimonError):
            raise item
        return item


def _joined(first: object, second: object) -> Event | None:
    match first, second:
        case Text() as a, Text() as b if a.choice == b.choice and len(a.text) < LONGEST:
            return Text(a.choice, a.text + b.text, a.logprobs + b.logprobs)
        case (Reasoning() as c, Reasoning() as d) | (CallArguments() as c, CallArguments() as d):
            # Two calls' arguments always have the start of the second between them.
            if c.choice == d.choice and len(c.text) < LONGEST:
                return replace(c, text=c.text + d.text)
    return None
