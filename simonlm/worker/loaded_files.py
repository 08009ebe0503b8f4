"""The files that a model's process has loaded, and whether they have changed since."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from simonlm.engine.llama.header import file_stamps
from simonlm.worker.messages import LoadRequest

STILL_SECONDS = 0.4


class LoadedFiles:
    def __init__(self, load: LoadRequest) -> None:
        """Create this before the process opens the files, so that no later change is missed."""
        self._mapped = [path for path in (load.path, load.draft) if path]
        adapters = [adapter.path for adapter in load.entry.lora]
        paths = [*self._mapped, *adapters, load.mmproj, load.entry.template]
        self._stamps = {path: file_stamps(path) for path in paths if path}

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    @property
    def changed(self) -> bool:
        """A file that is merely missing doesn't count, since the process still has its content."""
        return any(file_stamps(path) not in ((), old) for path, old in self._stamps.items())

    @property
    def overwritten(self) -> bool:
        """Whether weights were changed in place. They are mapped, so the process has lost them."""
        return any(
            new != old and new[0] == old[0]  # The inode is the same.
            for path in self._mapped
            for new, old in zip(file_stamps(path), self._stamps[path], strict=False)
        )


async def wait_until_still(paths: Sequence[Path]) -> None:
    """Wait for a copy or an editor that may be in the middle of writing."""
    previous: object = []
    while (current := [file_stamps(path) for path in paths]) != previous:
        previous = current
        await asyncio.sleep(STILL_SECONDS)
