"""ggml's RPC server, which lends this machine's devices to a model on another.

Its tensor cache stays off: ggml takes a file that a kill or a full disk cut short for whole
weights, and the model would then give wrong answers.
"""

import ctypes
import socket
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from typing import Any

import psutil

from simonlm.engine import machine
from simonlm.engine.llama.devices import Gpu
from simonlm.engine.llama.library import c_function, last_error
from simonlm.engine.llama.rpc_client import LOST_SECONDS, borrow_socket, keep_alive, rpc_function
from simonlm.errors import ModelError

GET_MEMORY = 2
"""The position of `get_memory` among the functions of `ggml_backend_device_i`."""

_callbacks: list[object] = []
"""ggml keeps only the address of a callback, so the object must never be collected."""


class RpcServer:
    """Serves on a thread until the process exits, since ggml has no way to stop it."""

    def __init__(self, ip: str, port: int, devices: Sequence[int], threads: int) -> None:
        """Returns once the server listens. Port 0 picks a free one."""
        start = rpc_function(
            "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        handles = (c_void_p * len(devices))(*devices)
        arguments = f"{ip}:{port}".encode(), None, threads, len(devices), handles
        last_error()  # This clears any earlier error.
        self._thread = threading.Thread(target=start, args=arguments, daemon=True)
        self._thread.start()
        with self._wait_for_listener() as listener:
            self.port: int = listener.getsockname()[1]
            # Connections inherit these options. Without them, a client that vanished would keep
            # the server from every other.
            keep_alive(listener)
            if option := getattr(socket, "TCP_USER_TIMEOUT", None):
                listener.setsockopt(socket.IPPROTO_TCP, option, 1000 * LOST_SECONDS)

    def wait(self) -> None:
        self._thread.join()
        raise ModelError(f"the RPC server has stopped ({last_error()}); start it again")

    def _wait_for_listener(self) -> socket.socket:
        while self._thread.is_alive():
            for each in psutil.Process().net_connections("tcp4"):
                if each.status == psutil.CONN_LISTEN:
                    return borrow_socket(each.fd)
            time.sleep(0.005)
        raise ModelError(
            f"the RPC server can't start ({last_error()}); "
            "check that the port is free and the address is this machine's"
        )


def cpu_as_gpu(max_bytes: int | None) -> Gpu:
    """The CPU, made to report its free memory. ggml would report all of the RAM as free."""
    process = psutil.Process()
    total, at_rest = machine.ram_for_models(max_bytes), process.memory_info().rss

    def memory() -> tuple[int, int]:
        used = max(0, process.memory_info().rss - at_rest)
        return max(0, min(machine.free_memory(), total - used)), total

    return Gpu("CPU", *memory(), shares_ram=True, handle=cpu_reporting(memory))


def cpu_reporting(memory: Callable[[], tuple[int, int]]) -> int:
    """ggml's CPU device, whose free and total bytes from now on come from `memory`."""

    def get_memory(_: int, free: Any, total: Any) -> None:
        free[0], total[0] = memory()

    cpu: int = c_function("ggml_backend_dev_by_name", c_void_p, c_char_p)(b"CPU")
    callback = CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))(get_memory)
    _callbacks.append(callback)
    ctypes.cast(cpu, POINTER(c_void_p))[GET_MEMORY] = ctypes.cast(callback, c_void_p)
    return cpu
