"""Messages over a socket between two of our processes. Both ends are ours, so pickle is safe."""

import asyncio
import contextlib
import pickle
import select
import signal
import socket
import struct
import sys
import threading
from typing import Any, Self

import psutil

LENGTH = struct.Struct("<I")
EXIT_SECONDS = 5.0
LARGE_BYTES = 2**20


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._file = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(data)

    def has_answer(self, seconds: float) -> bool:
        """Wait this long for `receive` to have work. Only where each message gets one answer."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            (size,) = LENGTH.unpack(self._file.read(LENGTH.size))
            if size > LARGE_BYTES:  # Each read from the file lets other threads have the GIL.
                return pickle.load(self._file)
            return pickle.loads(self._file.read(size))
        except (struct.error, pickle.UnpicklingError, EOFError, ConnectionError):
            return None

    def close(self) -> None:
        self._file.close()
        self._socket.close()


class ParentConnection(Connection):
    """A child's end. Its parent alone decides when it stops, by closing the line."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        super().__init__(socket.socket(fileno=int(sys.argv[1])))


class ChildProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self.pid = process.pid

    @classmethod
    async def spawn(cls, module: str) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a stray `random.py` in the current folder must not be imported.
            command = (sys.executable, "-P", "-m", module, str(theirs.fileno()))
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """The next message, or None once the child is gone."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    @property
    def stopped(self) -> bool:
        """Whether a signal or a debugger has suspended it."""
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(self.pid).cpu_times()
            return float(times.user + times.system)
        return 0.0

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        # A process that waits for a dead disk outlives the signal, and keeps its end open.
        if not self._writer.is_closing():
            self._writer.transport.abort()

    async def close(self) -> str:
        """Close the pipe, which tells the child to exit, and say how it did."""
        self._writer.close()
        if (status := await self._exit_status()) is None:
            self.kill()
            status = await self._exit_status()
        if status is None:
            return "killed, but still waiting for a device"
        return f"signal: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"

    async def _exit_status(self) -> int | None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        return self._process.returncode
