"""Noticing that a `models.toml` or the registry has changed."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from simonlm.catalogue import registry
from simonlm.catalogue.catalogue import watched_files
from simonlm.settings import Settings

POLL_SECONDS = 0.4


class CatalogueWatcher:
    """It polls, since editors replace files, and containers and network disks lose events."""

    def __init__(self, settings: Settings) -> None:
        self._files, self._registry = watched_files(settings), registry.path()
        self.mark_loaded()

    def mark_loaded(self) -> None:
        """Call this just before the files are read, so that no later change is missed."""
        self._loaded = self._stamps()

    @property
    def registry_changed(self) -> bool:
        return _stamp(self._registry) != self._loaded[self._registry]

    async def watch(self, reload: Callable[[], None]) -> None:
        """Reload once the files have been still for one poll, since an editor may be mid-write."""
        previous = self._loaded
        while True:
            await asyncio.sleep(POLL_SECONDS)
            current = self._stamps()
            if current == previous and current != self._loaded:
                reload()
            previous = current

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        return {path: _stamp(path) for path in self._files}


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
