"""The child process that downloads or converts a model.

The server can stop it at any moment, and keeps none of the memory that it used.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from simonlm import logs
from simonlm.catalogue.progress import Progress
from simonlm.engine import machine
from simonlm.errors import SimonError
from simonlm.worker.ipc import ParentConnection
from simonlm.worker.survey import fetch_and_inspect

REPORT_SECONDS = 0.25
NICENESS = 10


def main() -> None:
    parent = ParentConnection()
    if (task := parent.receive()) is None:
        return
    entry, settings = task
    logs.configure(settings.log_level, settings.log_json)
    # An exception, unlike a kill, lets the download and the converter remove their scratch files.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_listen, args=(parent,), daemon=True).start()
    told: tuple[str, float] = "", 0.0

    def report(progress: Progress) -> None:
        nonlocal told
        if progress.stage == "converting" and told[0] != "converting":
            _lower_priority()
        if progress.stage != told[0] or not progress.done or time.monotonic() > told[1]:
            told = progress.stage, time.monotonic() + REPORT_SECONDS
            parent.send(progress)

    try:
        parent.send(fetch_and_inspect(entry, settings, report))
    except SimonError as error:
        parent.send(error)


def _lower_priority() -> None:
    """Quantising can't give up threads once it has begun, so later replies outrank it instead."""
    with suppress(OSError):
        os.nice(NICENESS)
        # Linux desktops first divide the CPU among process sessions, and this one has its own.
        Path("/proc/self/autogroup").write_text(str(NICENESS))


def _listen(parent: ParentConnection) -> None:
    """Follow the share of the cores, and interrupt the fetch once the server has gone."""
    while (share := parent.receive()) is not None:
        machine.core_share.parts = share.parts
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


if __name__ == "__main__":
    try:
        main()
        os._exit(0)
    except KeyboardInterrupt:
        os._exit(0)
