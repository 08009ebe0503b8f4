"""The server's end of a child process."""

import asyncio
import contextlib
import pickle
import signal
import socket
import sys
from typing import Any, Self

import psutil

from simonlm.worker.line import EXIT_SECONDS, LENGTH, frame


class Child:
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
