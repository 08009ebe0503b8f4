"""Connections to ggml's RPC servers, whose devices llama.cpp uses as GPUs.

A server serves one connection at a time and leaves the next waiting. ggml's client has no timeouts,
and drops its connection whenever it holds nothing on the server. So we put a deadline on the first
connection, and then keep it open, which leaves no gap for another client.
"""

import ctypes
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import psutil

from simonlm.engine.llama.library import c_function, last_error
from simonlm.errors import ModelError, RpcUnavailable

CONNECT_SECONDS = 3.0


@dataclass(frozen=True)
class Connection:
    devices: list[int]
    """The `ggml_backend_dev_t` of each of the server's devices."""
    backend: int
    """ggml keeps the connection open for as long as this `ggml_backend_t` exists."""


_connections: dict[str, Connection] = {}


def rpc_function(name: str, restype: type | None, *argtypes: type) -> Callable[..., Any]:
    """Bind a function of the RPC backend, which may be a module that ggml has loaded itself."""
    backend = c_function("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")
    if not backend:
        raise ModelError(
            "llama.cpp was built without its RPC backend; run `make clean install`, or reinstall "
            "llama-cpp-python with -DGGML_RPC=ON in CMAKE_ARGS"
        )
    find = c_function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return ctypes.CFUNCTYPE(restype, *argtypes)(find(backend, name.encode()))


def connect(address: str) -> Connection:
    """Take the server at `address` for this process, whose models then share the connection."""
    if address not in _connections:
        _connections[address] = _connect_with_deadline(address)
    return _connections[address]


def disconnect(address: str) -> None:
    """Give the server up. Every model that uses it must have been closed."""
    if connection := _connections.pop(address, None):
        c_function("ggml_backend_free", None, c_void_p)(connection.backend)


def _connect_with_deadline(address: str) -> Connection:
    add_server = rpc_function("ggml_backend_rpc_add_server", c_void_p, c_char_p)
    opened: list[Connection] = []

    def open_connection() -> None:
        if not (server := add_server(address.encode())):
            return
        count = c_function("ggml_backend_reg_dev_count", c_size_t, c_void_p)(server)
        get_device = c_function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        devices = [get_device(server, index) for index in range(count)]
        init = c_function("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)
        if backend := init(devices[0], None):
            c_function("ggml_backend_register", None, c_void_p)(server)
            opened.append(Connection(devices, backend))

    last_error()
    others = _sockets_to(address)
    thread = threading.Thread(target=open_connection, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if thread.is_alive():
        # Shutting ggml's socket down ends the call that waits on it.
        for descriptor in _sockets_to(address) - others:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as waiting:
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
