"""Where a job's events wait for a client, so that a slow reader holds up no one."""

import asyncio
from collections import deque

from simonlm.errors import SimonError
from simonlm.events import Event


class Mailbox:
    def __init__(self) -> None:
        self._items: deque[Event | SimonError] = deque()
        self._arrived = asyncio.Event()

    def put(self, item: Event | SimonError) -> None:
        self._items.append(item)
        self._arrived.set()

    async def take(self) -> Event:
        while not self._items:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(item := self._items.popleft(), SimonError):
            raise item
        return item
