"""Child processes, and messages to and from them. Both ends are ours, so pickle is safe."""

import asyncio
import contextlib
import pickle
import signal
import socket
import struct
import sys
import threading
from typing import Any, Self

LENGTH = struct.Struct("<I")
EXIT_SECONDS = 5.0


def _frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Child:
    """The server's end."""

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
            self._writer.write(_frame(message))

    async def receive(self) -> Any:
        """The next message, or None once the child is gone."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def close(self) -> str:
        """Close the pipe, which tells the child to exit, and say how it did."""
        self._writer.close()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        status = await self._process.wait()
        return f"signal: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


class Parent:
    """The child's end. The server alone decides when a child stops, by closing the pipe."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._file = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(_frame(message))

    def receive(self) -> Any:
        """The next message, or None once the server is gone."""
        try:
            (size,) = LENGTH.unpack(self._file.read(LENGTH.size))
            return pickle.loads(self._file.read(size))
        except (struct.error, pickle.UnpicklingError, EOFError, ConnectionError):
            return None
