"""Downloading a model's mmproj for its first image, while the model goes on answering text."""

import asyncio
import time

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import Progress
from simonlm.errors import CantFetch, LoadCancelled, NotReady, SimonError
from simonlm.service.target import OnDownload
from simonlm.settings import Settings
from simonlm.worker.worker import fetch_mmproj

MAX_DOWNLOAD_WAIT_SECONDS = 55
"""A reply that doesn't stream has no heartbeats, so it waits only as long as clients do."""
RETRY_SECONDS = 30
POLL_SECONDS = 0.25


class MmprojDownload:
    """All requests share one download. It goes on if they leave, and an unload cancels it."""

    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.task: asyncio.Task[SimonError | None] | None = None
        self._retry_at = 0.0

    async def wait(
        self, name: str, entry: ModelEntry, settings: Settings, on_download: OnDownload
    ) -> None:
        if not self.task or (self.task.done() and time.monotonic() >= self._retry_at):
            self.task = asyncio.create_task(self._download(entry, settings))
        task, deadline = self.task, time.monotonic() + MAX_DOWNLOAD_WAIT_SECONDS
        while not task.done():
            if on_download and self.progress and self.progress.total:
                on_download()
            elif not on_download and time.monotonic() > deadline:
                state = self.progress or "being fetched"
                raise NotReady(f"the mmproj of {name} is {state}; try again soon, or stream")
            await asyncio.wait([task], timeout=POLL_SECONDS)
        if task.cancelled():
            raise LoadCancelled(f"the download of the mmproj of {name} was stopped; try again")
        if error := task.result():
            raise CantFetch(f"{name} has no mmproj to see with: {error}")

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def _download(self, entry: ModelEntry, settings: Settings) -> SimonError | None:
        def report(progress: Progress) -> None:
            self.progress = progress

        try:
            await fetch_mmproj(entry, settings, report)
        except SimonError as error:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return error
        finally:
            self.progress = None
        return None
