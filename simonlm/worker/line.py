"""Messages over a socket between two of our processes. Both ends are ours, so pickle is safe."""

import contextlib
import pickle
import select
import signal
import socket
import struct
import sys
import threading
from typing import Any

LENGTH = struct.Struct("<I")
EXIT_SECONDS = 5.0
LARGE_BYTES = 2**20


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Line:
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


class Parent(Line):
    """A child's end. Its parent alone decides when it stops, by closing the line."""

    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        super().__init__(socket.socket(fileno=int(sys.argv[1])))
