"""Child processes, and length-prefixed pickles over a socket pair (safe: both ends are ours)."""

import asyncio
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
from asyncio import StreamReader, StreamWriter
from contextlib import suppress
from subprocess import Popen
from typing import Any, Self

import psutil

from simonlm.errors import ModelError
from simonlm.worker.spawn import spawn

HEADER = struct.Struct("<I")
EXIT_SECONDS = 5.0
EXIT_POLL_SECONDS = 0.01


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


class Connection:
    """A blocking connection. Any thread may send, and one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._file = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending, suppress(ConnectionError):
            self._socket.sendall(data)

    def poll(self, seconds: float) -> bool:
        """Wait for data on the socket. This misses messages that `receive` has already buffered."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            self._file.read(HEADER.size)  # A pickle marks its own end. Only asyncio needs the size.
            # Unpickling from the file releases the GIL at each read of a large message.
            return pickle.load(self._file)
        except (pickle.UnpicklingError, EOFError, ConnectionError):
            return None

    def close(self) -> None:
        self._file.close()
        self._socket.close()


class ParentConnection(Connection):
    """The child's end. The child ignores stop signals, and exits when its parent disconnects."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        super().__init__(socket.socket(fileno=int(sys.argv[1])))


class ChildProcess:
    """The server's end: a child process and an asyncio connection to it."""

    def __init__(self, process: "Popen[bytes]", reader: StreamReader, writer: StreamWriter) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self.pid = process.pid

    @classmethod
    async def spawn(cls, module: str) -> Self:
        try:
            process, connection = spawn(module)
        except OSError as error:
            problem = f"no process can be started ({error.strerror}); check the limits"
            raise ModelError(problem) from None
        return cls(process, *await asyncio.open_connection(sock=connection))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """The next message, or None once the child is gone."""
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    @property
    def suspended(self) -> bool:
        """Whether a signal or a debugger has suspended the child."""
        with suppress(psutil.Error):
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = psutil.Process(self.pid).cpu_times()
            return float(times.user + times.system)
        return 0.0

    def kill(self) -> None:
        self._process.kill()
        # A process blocked on a dead disk survives SIGKILL, and would keep the socket open.
        if not self._writer.is_closing():
            self._writer.transport.abort()

    async def close(self) -> str:
        """Close the connection, which tells the child to exit, and describe how it exited."""
        self._writer.close()
        if (status := await self._exit_status()) is None:
            self.kill()
            status = await self._exit_status()
        if status is None:
            return "killed, but still waiting for a device"
        return f"signal: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"

    async def _exit_status(self) -> int | None:
        deadline = time.monotonic() + EXIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(EXIT_POLL_SECONDS)
        return self._process.returncode
