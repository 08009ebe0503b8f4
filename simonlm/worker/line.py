"""Messages over a socket between two of our processes. Both ends are ours, so pickle is safe."""

import contextlib
import pickle
import signal
import socket
import struct
import sys
import threading
from typing import Any

LENGTH = struct.Struct("<I")
EXIT_SECONDS = 5.0


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._file = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(frame(message))

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            (size,) = LENGTH.unpack(self._file.read(LENGTH.size))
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
