"""The servers in a race, as real processes on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from scripts import upstream
from simonlm.engine.machine import usable_cores

OURS = "SimonLM"


class Server:
    def __init__(self, name: str, command: list[str | Path], thrift: str = "") -> None:
        """`thrift` is flags that are only there to leave memory for the other servers."""
        self.name = name
        self._command = command
        self._thrift = thrift.split()
        self._folder = tempfile.TemporaryDirectory()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._folder.cleanup()

    def start(self, thrifty: bool = True) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        log = Path(self._folder.name, "log")
        command = self._command + self._thrift * thrifty
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                cwd=self._folder.name,
                env=os.environ | {"SIMONLM_CACHE_DIR": self._folder.name},
                stdout=output,
                stderr=output,
            )
        while self._process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health"):
                return
            time.sleep(0.1)
        sys.exit(f"{self.name} didn't start:\n{log.read_text()[-2000:]}")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def restart(self, thrifty: bool = True) -> None:
        self.stop()
        self.start(thrifty)

    @contextmanager
    def at_full_size(self) -> Iterator[None]:
        """For work whose time depends on what the thrifty flags change."""
        if self._thrift:
            self.restart(thrifty=False)
        yield
        if self._thrift:
            self.restart()

    def megabytes(self) -> float:
        """Resident memory, of all its processes."""
        total = 0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 1e6

    def cap_memory(self, size: int) -> None:
        """For each of its processes, and those that they start. Only Linux can do this."""
        if sys.platform == "linux":
            for process in self._processes():
                soft, hard = process.rlimit(psutil.RLIMIT_DATA)
                if soft == psutil.RLIM_INFINITY or soft > size:
                    process.rlimit(psutil.RLIMIT_DATA, (size, hard))

    def settle(self) -> None:
        """Wait until it is idle, so that its work is never on another server's clock."""
        before = None
        while before is None or self._cpu_seconds() - before > 0.02:
            before = self._cpu_seconds()
            time.sleep(0.3)

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def _processes(self) -> list[psutil.Process]:
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


def ours(model: Path, flags: str = "", name: str = OURS) -> Server:
    program = Path(sys.executable).with_name("simonlm")
    return Server(name, [program, "serve", model, f"--n-threads={usable_cores()}", *flags.split()])


def peer(
    model: Path, flags: str = "", name: str = "llama-server", gpu: bool = False, thrift: str = ""
) -> Server:
    threads = ["--threads", str(usable_cores())]
    return Server(name, [upstream.llama_server(gpu), "-m", model, *threads, *flags.split()], thrift)
