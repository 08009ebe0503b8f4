"""The child process that downloads or converts a model.

In a child, the work can be stopped at any moment, and its memory is freed when it ends.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from simonlm import logs, waits
from simonlm.catalogue import mmproj
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import fetch, on_disk
from simonlm.catalogue.progress import NO_CALLBACKS, FetchCallbacks, Progress
from simonlm.catalogue.update import update
from simonlm.engine import machine
from simonlm.engine.llama.library import binding
from simonlm.engine.memory_plan import PROCESS_BYTES, ModelInfo
from simonlm.engine.memory_usage import Footprint
from simonlm.errors import CantFetch, ModelError, SimonError
from simonlm.settings import Settings
from simonlm.worker.inspection import check_fits
from simonlm.worker.ipc import ParentConnection
from simonlm.worker.messages import Update

PROGRESS_INTERVAL_SECONDS = 0.25
CONVERSION_NICENESS = 10


def fetch_weights(
    entry: ModelEntry,
    settings: Settings,
    report: Callable[[Progress], None] = NO_CALLBACKS.on_progress,
) -> Path:
    """Raises `TooLarge` before the download if the weights alone can never fit here."""
    callbacks = _callbacks(entry, settings, report)
    try:
        is_new = not on_disk(entry, settings)
        path = fetch(entry, settings, callbacks)
    except CantFetch:
        raise
    except ModelError as error:
        raise CantFetch(str(error)) from None
    if is_new:
        mmproj.look_up_quietly(entry, settings)
    return path


def update_weights(
    entry: ModelEntry,
    settings: Settings,
    report: Callable[[Progress], None] = NO_CALLBACKS.on_progress,
) -> str | None:
    """The outcome of `update`, or None if the model is not from the Hub or not on disk."""
    # `update` looks again under its lock. This check spares a missing model the wait for that.
    if not entry.repo or not on_disk(entry, settings):
        return None
    try:
        return update(entry, settings, _callbacks(entry, settings, report))
    except ModelError as error:
        raise ModelError(f"the update failed, and the model stays as it was: {error}") from None


def _callbacks(
    entry: ModelEntry, settings: Settings, report: Callable[[Progress], None]
) -> FetchCallbacks:
    binding()  # Load llama.cpp first, so that a failure to do so isn't blamed on the download.

    def check_weights_fit(size: int) -> None:
        check_fits(ModelInfo(size, 0), Footprint(size + PROCESS_BYTES), entry, settings)

    return FetchCallbacks(report, check_weights_fit)


class _ProgressSender:
    """Sends a new stage or total at once. Byte counts are thinned out, but never the last one."""

    def __init__(self, parent: ParentConnection) -> None:
        self._parent, self._lock = parent, threading.Lock()
        self._latest: Progress | None = None
        self._sent: Progress | None = None
        threading.Thread(target=self._send_periodically, daemon=True).start()

    def report(self, progress: Progress) -> None:
        before, self._latest = self._latest, progress
        if progress.state == "converting" and not (before and before.state == "converting"):
            _lower_priority()
        if not before or (before.stage, before.total) != (progress.stage, progress.total):
            self._send_latest()

    def _send_periodically(self) -> None:
        while True:
            time.sleep(PROGRESS_INTERVAL_SECONDS)
            self._send_latest()

    def _send_latest(self) -> None:
        with self._lock:
            if (latest := self._latest) is not self._sent:
                self._sent = latest
                self._parent.send(latest)


def main() -> None:
    parent = ParentConnection()
    if (task := parent.receive()) is None:
        return
    entry, settings = task.entry, task.settings
    logs.configure(settings.log_level, settings.log_json)
    # An exception, unlike a kill, lets the download and the converter remove their scratch files.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_listen, args=(parent,), daemon=True).start()
    report = _ProgressSender(parent).report
    try:
        if isinstance(task, Update):
            parent.send(update_weights(entry, settings, report))
            return
        path = fetch_weights(entry, settings, report)
        if task.part == "mmproj":
            mmproj.fetch(entry, settings, FetchCallbacks(report))
        parent.send(path)
    except SimonError as error:
        parent.send(error)


def _lower_priority() -> None:
    """Quantisation can't release threads once it has begun, so it runs at a low priority."""
    with suppress(OSError):
        os.nice(CONVERSION_NICENESS)
        # With Linux's autogroups, `nice` counts only within a session, and we have our own session.
        Path("/proc/self/autogroup").write_text(str(CONVERSION_NICENESS))


def _listen(parent: ParentConnection) -> None:
    """Apply each `ThreadShare`, and interrupt the fetch when the server closes the connection."""
    while (share := parent.receive()) is not None:
        machine.thread_share = share
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), waits.hidden():  # The parent shows the progress.
        main()
        os._exit(0)  # The interrupt from `_listen` can still arrive after `main` has returned.
    os._exit(0)
