"""The installer behind `make install`. It needs only the standard library."""

import hashlib
import os
import subprocess
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simonlm-dev"
LIBRARIES = CACHE / "libraries"
"""Each download and each build of llama.cpp has a folder in this one."""

Command = Sequence[str | Path]
Variables = Mapping[str, str] | None


class InstallError(Exception):
    """A step has failed. The message gives the cause."""


def run(command: Command, failure: str, variables: Variables = None) -> str:
    """Return the command's output. If it fails, show that output and raise `failure`."""
    done = subprocess.run(
        command,
        env={**os.environ, **(variables or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        say(done.stdout[-6000:].rstrip())
        raise InstallError(failure)
    return done.stdout


def pip(python: Path, arguments: Command, failure: str, variables: Variables = None) -> None:
    run([python, "-m", "pip", "--disable-pip-version-check", "-q", *arguments], failure, variables)


def unpack(archive: Path, folder: Path) -> None:
    """Unpack an archive whose hash has been checked."""
    with tarfile.open(archive) as tar:
        # Python 3.11.4 brought this filter, and 3.12 warns without it.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        # With a submodule's .git in place, ninja regenerates the build for ever.
        tar.extractall(folder, (each for each in tar if ".git" not in each.name.split("/")))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # One write, since several threads print.


class Progress:
    """Prints a line at each tenth of a slow job. Other jobs' output would break up a bar."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._tenths, self._printed_at = 0, time.monotonic()

    def update(self, done: int, total: int) -> None:
        tenths = 10 * done // total
        if tenths > self._tenths and time.monotonic() > self._printed_at + 1:
            self._tenths, self._printed_at = tenths, time.monotonic()
            say(f"  {self._label}: {10 * tenths}%")
