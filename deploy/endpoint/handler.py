"""Runs SimonLM on an Inference Endpoint. Put this file and the two wheels beside the model.

The Endpoint's own server needs older releases of huggingface-hub and Starlette than SimonLM does.
So this file uses only the standard library: it installs the wheels into a virtual environment of
their own, and passes each call to a process there.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

WHEELS = ("simonlm-*.whl", "llama_cpp_python-*.whl")
# The Endpoint's own CUDA libraries are older than the toolkit that builds the wheel.
CUDA_LIBRARIES = ("nvidia-cuda-runtime-cu12>=12.8", "nvidia-cublas-cu12>=12.8")
# Compiling every module at install time would slow each start, and most are never imported.
PIP_OPTIONS = ("--no-compile", "--no-cache-dir", "--progress-bar=off")
EXIT_SECONDS = 30


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        folder = Path(path).absolute()
        self._handler: Any
        if not list(folder.glob(WHEELS[0])) and importlib.util.find_spec("simonlm"):
            # A custom container has installed SimonLM already.
            from simonlm.hosts import endpoint

            self._handler = endpoint.EndpointHandler(path)
        else:
            self._handler = _IsolatedHandler(folder)

    def __call__(self, data: dict[str, Any]) -> Any:
        return self._handler(data)

    def close(self) -> None:
        self._handler.close()


class _IsolatedHandler:
    """Talks in JSON lines to a process that runs `main` in simonlm/hosts/endpoint.py."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Install into a temporary folder, since the model's folder may be read-only.
        self._scratch = tempfile.TemporaryDirectory(prefix="simonlm-")
        self._python = _install(folder, Path(self._scratch.name))
        self._lock = threading.Lock()  # The pipe carries one call at a time, as the Endpoint does.
        self._start()

    def __call__(self, data: dict[str, Any]) -> Any:
        """The Endpoint turns an exception into a 400 response with the exception's message."""
        line = json.dumps(data).encode() + b"\n"
        with self._lock:
            if self._process.poll() is not None:
                self._stop()
                self._start()
            with suppress(BrokenPipeError):  # `_reply` reports a process that has died.
                self._process.stdin.write(line)
                self._process.stdin.flush()
            return self._reply()

    def close(self) -> None:
        with self._lock:
            self._stop()
            self._scratch.cleanup()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [self._python, "-P", "-m", "simonlm.hosts.endpoint", self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment(),
        )
        self._reply()  # The process sends an empty reply once the model has loaded.

    def _reply(self) -> Any:
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            self._stop()
            raise RuntimeError(
                f"SimonLM's process ended with status {self._process.returncode}; "
                "see the Endpoint's log, and try again"
            )
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    def _stop(self) -> None:
        """The process ends when its input closes, which also happens if the host is killed."""
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()


def _install(folder: Path, target: Path) -> Path:
    """Make a virtual environment with the folder's wheels, and return its Python."""
    simonlm, llama = (_only_wheel(folder, pattern) for pattern in WHEELS)
    with zipfile.ZipFile(llama) as wheel:
        needs_cuda = any("libggml-cuda" in name for name in wheel.namelist())
    packages = [simonlm, llama, *(CUDA_LIBRARIES if needs_cuda else ())]
    python = target / "bin" / "python"
    # The Endpoint's Python has pip but no ensurepip, so its pip installs into the new environment.
    install = ["pip", "--python", python, "install", *PIP_OPTIONS]
    for step in (["venv", "--without-pip", target], [*install, *packages]):
        if subprocess.run([sys.executable, "-m", *step], env=_environment()).returncode:
            raise RuntimeError(f"{step[0]} failed to install SimonLM; see the lines above")
    return python


def _only_wheel(folder: Path, pattern: str) -> Path:
    found = list(folder.glob(pattern))
    if len(found) != 1:
        raise RuntimeError(
            f"{folder} has {len(found)} files named {pattern}; put exactly one beside the model, "
            "built as docs/guide/deploy.md says"
        )
    return found[0]


def _environment() -> dict[str, str]:
    """Drop PYTHONPATH, or the Endpoint's packages would shadow the virtual environment's."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
