"""What local models' GGUFs say about them, learnt in a child process without loading any."""

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path

from cachetools import LRUCache

from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.llama.header import file_stamps
from simonlm.engine.memory_plan import ModelInfo
from simonlm.errors import SimonError
from simonlm.settings import Settings
from simonlm.worker.messages import Description
from simonlm.worker.worker import describe_model, read_headers

log = logging.getLogger(__name__)

MAX_LIST_WAIT_SECONDS = 3
"""A list of models goes out after this long, without the headers that are still being read."""
MAX_FILES = 4096


class Descriptions:
    """Each result is kept until its GGUF changes. An unreadable GGUF is remembered as None."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._headers = LRUCache[object, ModelInfo | None](MAX_FILES)
        self._descriptions = LRUCache[object, Description | None](MAX_FILES)
        self._reading: asyncio.Task[None] | None = None
        self._describing = asyncio.Lock()

    def header(self, path: Path) -> ModelInfo | None:
        """Only what `read_headers` has read."""
        return self._headers.get(_key(path))

    async def read_headers(self, paths: Iterable[Path]) -> None:
        unread = {key: path for path in paths if (key := _key(path)) not in self._headers}
        if not unread:
            return
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read(unread))
        await asyncio.wait([self._reading], timeout=MAX_LIST_WAIT_SECONDS)

    async def describe(self, path: Path, entry: ModelEntry) -> Description | None:
        key = _key(path), entry.template and _key(entry.template)
        if key not in self._descriptions:
            async with self._describing:  # An editor asks about all the models at once.
                if key not in self._descriptions:
                    self._descriptions[key] = await self._describe(path, entry)
        return self._descriptions[key]

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])

    async def _read(self, paths: dict[object, Path]) -> None:
        headers = await read_headers(list(paths.values()), self._settings)
        self._headers.update(zip(paths, headers, strict=True))

    async def _describe(self, path: Path, entry: ModelEntry) -> Description | None:
        try:
            return await describe_model(path, entry, self._settings)
        except SimonError as error:
            log.warning("%s can't be described: %s", path, error)
            return None


def _key(path: Path) -> object:
    return path, file_stamps(path)
