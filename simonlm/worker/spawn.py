"""Starting a child process, perhaps ahead of need. This imports little, so it can run first."""

import os
import socket
import subprocess
import sys

from simonlm.clients import without_keys

FETCH_PROCESS = "simonlm.worker.fetch_process"
MODEL_PROCESS = "simonlm.worker.model_process"
SPARE = "--spare"
"""The argument of a process that was started ahead of need."""
VARIABLES = {
    # No child multiplies matrices in numpy, whose threads would spin on every core at its import.
    "OPENBLAS_NUM_THREADS": "1",
    # The KV cache and the graphs go on huge pages even where Linux gives those only on request.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

Spawned = tuple["subprocess.Popen[bytes]", socket.socket]
_spares: dict[str, Spawned] = {}


def spawn(module: str, *arguments: str) -> Spawned:
    """Return a process that runs `module`, and our end of a socket to it."""
    if spare := _spares.pop(module, None):
        if spare[0].poll() is None:
            return spare
        spare[1].close()
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps a stray `random.py` in the current folder from being imported.
        command = (sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments)
        # The terminal's Ctrl-C doesn't reach a child in a new session.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=VARIABLES | without_keys(os.environ),
        )
    return process, ours


def start_spare(module: str) -> None:
    """Start the process that the next `spawn` returns, so that its imports run beside ours."""
    _spares[module] = spawn(module, SPARE)


def discard_spares() -> None:
    while _spares:
        process, connection = _spares.popitem()[1]
        process.kill()
        process.wait()
        connection.close()
