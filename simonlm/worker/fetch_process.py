"""The child process that downloads or converts a model.

The server can stop it at any moment, and keeps none of the memory that it used.
"""

import os
import signal
import threading

from simonlm import logs
from simonlm.catalogue.fetch import fetch
from simonlm.errors import SimonError
from simonlm.worker.pipe import Parent


def main() -> None:
    parent = Parent()
    if (task := parent.receive()) is None:
        return
    entry, settings = task
    logs.configure(settings.log_level)
    # An exception, unlike a kill, lets the download and the converter remove their scratch files.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_interrupt_when_alone, args=(parent,), daemon=True).start()
    try:
        parent.send(fetch(entry, settings))
    except SimonError as error:
        parent.send(error)


def _interrupt_when_alone(parent: Parent) -> None:
    parent.receive()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


if __name__ == "__main__":
    try:
        main()
        os._exit(0)
    except KeyboardInterrupt:
        os._exit(0)
