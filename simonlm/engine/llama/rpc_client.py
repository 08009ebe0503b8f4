"""Connections to ggml's RPC servers, whose devices llama.cpp uses as GPUs.

A server serves one connection at a time and leaves the next waiting. ggml's client has no timeouts,
drops its connection whenever it holds nothing on the server, and aborts the process if a call
fails. So we put a deadline on the first connection, keep it open, which leaves no gap for another
client, and watch its socket.
"""

import ctypes
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, NoReturn

import psutil

from simonlm.engine.llama.library import c_function, last_error, why_not_loaded
from simonlm.errors import ModelError, RpcUnavailable

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3.0
LOST_SECONDS = 10
"""About how long a peer's machine may be silent. Its kernel answers even while it computes."""
MAX_UNANSWERED = 5
"""The keepalive probes or retransmissions in a row after which a peer counts as lost."""
WATCH_SECONDS = 0.25


@dataclass(frozen=True)
class Connection:
    devices: list[int]
    """The `ggml_backend_dev_t` of each of the server's devices."""
    backend: int
    """ggml keeps the connection open for as long as this `ggml_backend_t` exists."""
    tcp: socket.socket
    """A duplicate of ggml's socket, from which nothing is ever taken."""

    @property
    def is_lost(self) -> bool:
        try:
            return self.tcp.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
        except BlockingIOError:
            return _unanswered(self.tcp) >= MAX_UNANSWERED
        except OSError:
            return True


_connections: dict[str, Connection] = {}
_on_loss: Callable[[RpcUnavailable], NoReturn] | None = None


def find_backend() -> int | None:
    backend: int | None = c_function("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")
    return backend


def rpc_function(name: str, restype: type | None, *argtypes: type) -> Callable[..., Any]:
    """Bind a function of the RPC backend, which may be a module that ggml has loaded itself."""
    if not (backend := find_backend()):
        if reason := why_not_loaded("rpc"):
            raise ModelError(f"llama.cpp's RPC backend can't be loaded ({reason}); install that")
        raise ModelError(
            "llama.cpp was built without its RPC backend; run `make clean install`, or reinstall "
            "llama-cpp-python with --no-cache-dir and -DGGML_RPC=ON added to CMAKE_ARGS"
        )
    find = c_function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(restype, *argtypes)(find(backend, name.encode()))


def exit_on_loss(report_and_exit: Callable[[RpcUnavailable], NoReturn]) -> None:
    """Have this called if a server that connects from now on is lost. ggml can't recover."""
    global _on_loss
    _on_loss = report_and_exit


def connect(address: str) -> Connection:
    """Take the server at `address` for this process, whose models then share the connection."""
    if address not in _connections:
        _connections[address] = _connect_with_deadline(address)
        if _on_loss and len(_connections) == 1:
            c_function("ggml_set_abort_callback", c_void_p, c_void_p)(_ABORT_CALLBACK)
            threading.Thread(target=_watch, daemon=True).start()
    return _connections[address]


def disconnect(address: str) -> None:
    """Give the server up. Every model that uses it must have been closed."""
    if connection := _connections.pop(address, None):
        connection.tcp.close()
        c_function("ggml_backend_free", None, c_void_p)(connection.backend)


def borrow_socket(descriptor: int) -> socket.socket:
    """One of ggml's sockets, which stays open when the result is closed."""
    return socket.socket(fileno=os.dup(descriptor))


def keep_alive(tcp: socket.socket) -> None:
    """Make an idle connection fail if its peer vanishes without closing it."""
    if sys.platform == "darwin":
        idle = socket.TCP_KEEPALIVE
    else:
        idle = socket.TCP_KEEPIDLE
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, idle, LOST_SECONDS - MAX_UNANSWERED)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, MAX_UNANSWERED)


def _connect_with_deadline(address: str) -> Connection:
    add_server = rpc_function("ggml_backend_rpc_add_server", c_void_p, c_char_p)
    opened: list[Connection] = []
    others = _sockets_to(address)

    def open_connection() -> None:
        if not (server := add_server(address.encode())):
            return
        count = c_function("ggml_backend_reg_dev_count", c_size_t, c_void_p)(server)
        get_device = c_function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        devices = [get_device(server, index) for index in range(count)]
        init = c_function("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
        if (backend := init(devices[0], None)) and (ours := _sockets_to(address) - others):
            keep_alive(tcp := borrow_socket(ours.pop()))
            opened.append(Connection(devices, backend, tcp))

    last_error()  # This clears any earlier error.
    thread = threading.Thread(target=open_connection, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if thread.is_alive():
        # Shutting ggml's socket down ends the call that waits on it.
        for descriptor in _sockets_to(address) - others:
            with suppress(OSError), borrow_socket(descriptor) as waiting:
                waiting.shutdown(socket.SHUT_RDWR)
        thread.join(1)
        raise RpcUnavailable(
            f"the RPC server {address} didn't answer in {CONNECT_SECONDS:g} s, so another client "
            "has it or it is unreachable; stop that client, or check the address and the network"
        )
    if not opened:
        raise RpcUnavailable(
            f"the RPC server {address} can't be used ({last_error()}); check the address, and "
            "that `simonlm rpc-server` of this version runs there"
        )
    return opened[0]


def _sockets_to(address: str) -> set[int]:
    """The descriptors of this process's sockets to the address's port. ggml hides its own."""
    port = int(address.rpartition(":")[2])
    sockets = psutil.Process().net_connections("tcp4")
    return {each.fd for each in sockets if each.raddr and each.raddr[1] == port}


def _unanswered(tcp: socket.socket) -> int:
    """Keepalive rests while data is in flight, and Linux would then retransmit for 15 minutes.

    TCP_USER_TIMEOUT is no remedy: it also drops a server that is too busy computing to read.
    """
    if sys.platform != "linux":
        return 0
    _, _, retransmits, probes = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    return max(retransmits, probes)


def _report_any_loss() -> None:
    for address, connection in list(_connections.items()):
        if _on_loss and connection.is_lost:
            advice = "check it and the network, and the model loads again once it is back"
            _on_loss(RpcUnavailable(f"the RPC server {address} was lost; {advice}"))


def _watch() -> None:
    while True:
        time.sleep(WATCH_SECONDS)
        _report_any_loss()


def _on_abort(message: bytes) -> None:
    _report_any_loss()
    log.error("llama.cpp: %s", message.decode(errors="replace"))


_ABORT_CALLBACK = ctypes.CFUNCTYPE(None, c_char_p)(_on_abort)
