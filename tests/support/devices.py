"""A stand-in GPU: a ggml RPC server on loopback, whose device is the CPU with a hard memory limit.

llama.cpp takes its whole offload path for one. This file is also the server's program.
"""

import ctypes
import mmap
import os
import subprocess
import sys
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_void_p
from pathlib import Path

from simonlm.engine.llama import rpc_client
from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.rpc_server import RpcServer, cpu_reporting

# The positions of two functions in the tables of ggml-backend-impl.h.
BUFFER_TYPE_ALLOC_BUFFER, BUFFER_FREE_BUFFER = 1, 0


class Counters(ctypes.Structure):
    _fields_ = [(name, c_size_t) for name in ("capacity", "used", "peak", "refused")]


class StandInDevice:
    """`with StandInDevice(450) as device:`, and then `rpc=[device.address]`.

    It serves one client process at a time. A test that has used it in its own process closes its
    models before the device stops, or before `release` passes the device on to another process.
    """

    def __init__(self, megabytes, threads=1, host="127.0.0.1", launcher=()):
        """`launcher` goes before the server's command, such as `ip netns exec NAME`."""
        self._threads, self._host, self._launcher = threads, host, launcher
        self._port, self.process = 0, None
        with tempfile.TemporaryFile() as file:
            self._file = os.dup(file.fileno())
        os.ftruncate(self._file, ctypes.sizeof(Counters))
        self._counters = _shared_counters(self._file)
        self.resize(megabytes)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        os.close(self._file)

    def start(self):
        """After a `stop`, the server comes back on the same port."""
        self._counters.used = 0
        arguments = map(str, (self._host, self._port, self._threads, self._file))
        self.process = subprocess.Popen(
            [*self._launcher, sys.executable, "-m", __name__, *arguments],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._file],
        )
        port = self.process.stdout.readline()
        assert port, "the stand-in device didn't start"
        self._port = int(port)

    def stop(self):
        """Kill the server, as a crash would."""
        if self.process:
            self.release()
            self.process.kill()
            self.process.communicate()
            self.process = None

    def release(self):
        rpc_client.disconnect(self.address)

    def resize(self, megabytes):
        """Change the limit, even while the server runs, and reset `peak_bytes` and `refused`."""
        counters = self._counters
        counters.capacity, counters.peak, counters.refused = int(megabytes * 1e6), counters.used, 0

    @property
    def address(self):
        return f"{self._host}:{self._port}"

    @property
    def used_bytes(self):
        return self._counters.used

    @property
    def peak_bytes(self):
        return self._counters.peak

    @property
    def refused(self):
        """The number of allocations that would have exceeded the limit."""
        return self._counters.refused


def _shared_counters(descriptor):
    return Counters.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Counters)))


def _replace(struct, position, callback):
    """Put `callback` in the table of functions that starts `struct`, and return the old one."""
    table = ctypes.cast(struct, POINTER(c_void_p))
    old, table[position] = table[position], ctypes.cast(callback, c_void_p)
    return type(callback)(old)


def _serve(host, port, threads, counters):
    size_of = c_function("ggml_backend_buffer_get_size", c_size_t, c_void_p)
    stock = {}

    @CFUNCTYPE(None, c_void_p)
    def release(buffer):
        counters.used -= size_of(buffer)
        stock["release"](buffer)

    @CFUNCTYPE(c_void_p, c_void_p, c_size_t)
    def allocate(buffer_type, size):
        if counters.used + size > counters.capacity:
            counters.refused += 1
            return None
        if buffer := stock["allocate"](buffer_type, size):
            counters.used += size_of(buffer)
            counters.peak = max(counters.peak, counters.used)
            stock["release"] = _replace(buffer, BUFFER_FREE_BUFFER, release)
        return buffer

    cpu = cpu_reporting(lambda: (max(0, counters.capacity - counters.used), counters.capacity))
    buffer_type = c_function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(cpu)
    stock["allocate"] = _replace(buffer_type, BUFFER_TYPE_ALLOC_BUFFER, allocate)
    print(RpcServer(host, port, [cpu], threads).port, flush=True)
    sys.stdin.read()  # The pipe closes if the tests' process dies.
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), _shared_counters(int(sys.argv[4])))
