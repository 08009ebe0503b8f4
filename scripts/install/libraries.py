"""Getting llama.cpp libraries that work: prebuilt before compiled, and a GPU's before the CPU's."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts.install import ROOT, InstallError, hardware, say

INTEGRATED_GPU = "the GPU is an integrated one; BACKEND=vulkan would use it"
CHECK_SECONDS = 180
"""A driver may first have to compile the GPU's kernels."""
SHOWN_LINES = 15
# A release also holds llama.cpp's programs, and libraries such as libllama-common for them.
LIBRARY = re.compile(r"lib(llama|mtmd|ggml(-[\w.]+)*)[.\d]*\.(so[.\d]*|dylib)")


class Unsuitable(InstallError):
    """The libraries work, but the GPU is not worth using, so a source build wouldn't help."""


@dataclass(frozen=True)
class Candidate:
    backend: str
    prebuilt: bool
    check_flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        kind = "prebuilt llama.cpp" if self.prebuilt else "source build of llama.cpp"
        return f"{kind} for {hardware.BACKENDS[self.backend]}"


def candidates() -> list[Candidate]:
    """What to try, in order, given the machine and BACKEND, CMAKE_ARGS and FROM_SOURCE."""
    requested = os.environ.get("BACKEND", "").strip().lower()
    if requested and requested not in hardware.BACKENDS:
        raise InstallError(f"BACKEND is {requested}; use one of {', '.join(hardware.BACKENDS)}")
    backends = [requested] if requested else hardware.backends()
    has_cmake_args = bool(os.environ.get("CMAKE_ARGS", "").strip())
    if has_cmake_args and not requested and "vulkan" in backends:
        backends.remove("vulkan")  # The arguments may choose ROCm or SYCL for the same GPU.
    from_source = has_cmake_args or os.environ.get("FROM_SOURCE", "0") not in ("", "0")
    found = []
    for backend in backends:
        flags: tuple[str, ...] = () if backend == "cpu" else ("--gpu",)
        if backend == "vulkan" and not requested:
            flags += ("--discrete",)
        if not from_source:
            found.append(Candidate(backend, prebuilt=True, check_flags=flags))
        # A build that BACKEND asks for counts without its GPU, which may be attached later.
        found.append(Candidate(backend, prebuilt=False, check_flags=() if requested else flags))
    return found


def first_working(
    candidates: list[Candidate], obtain: Callable[[Candidate], Path], python: Path
) -> Path:
    """Return the folder of the first candidate that can be obtained and runs a model."""
    unsuitable = set()
    for candidate in candidates:
        if candidate.backend in unsuitable:
            continue
        try:
            folder = obtain(candidate)
            device = _check(folder, candidate.check_flags, python)
        except InstallError as error:
            say(f"Can't use the {candidate}: {error}.")
            if isinstance(error, Unsuitable):
                unsuitable.add(candidate.backend)
            continue
        say(f"Using the {candidate}, which has run a test model on {device}.")
        if candidate.backend != candidates[0].backend:
            say("Once the GPU's problem is mended, `make clean install` tries it again.")
        return folder
    raise InstallError("no llama.cpp works here; mend one of the problems above, and try again")


def copy(folder: Path, target: Path) -> None:
    # The files are replaced, not overwritten, so a running server keeps those that it has mapped.
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for file in folder.iterdir():
        if LIBRARY.fullmatch(file.name):
            shutil.copy(file, target, follow_symlinks=False)


def _check(folder: Path, flags: tuple[str, ...], python: Path) -> str:
    try:
        done = subprocess.run(
            [python, "-m", "scripts.install.check", "--verbose", *flags],
            cwd=ROOT,
            # A backtrace would push the cause of a crash out of the lines that are shown.
            env=os.environ | {"LLAMA_CPP_LIB_PATH": str(folder), "GGML_NO_BACKTRACE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CHECK_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as timeout:
        _show_end_of((timeout.stderr or b"").decode(errors="replace"))
        raise InstallError(f"a test model gave no answer in {CHECK_SECONDS} s") from None
    if done.returncode < 0:
        _show_end_of(done.stderr)
        raise InstallError(f"it crashed on a test model ({signal.strsignal(-done.returncode)})")
    last_line = (done.stdout or done.stderr).strip().rpartition("\n")[2]
    if done.returncode:
        if not done.stdout:  # The check has ended without its verdict.
            _show_end_of(done.stderr)
        raise (Unsuitable if last_line == INTEGRATED_GPU else InstallError)(last_line)
    return last_line


def _show_end_of(output: str) -> None:
    for line in output.strip().splitlines()[-SHOWN_LINES:]:
        say(f"  {line}")
