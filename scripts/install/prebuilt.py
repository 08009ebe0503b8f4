"""Downloading ggml-org's own build of the pinned llama.cpp."""

import hashlib
import http.client
import os
import platform
import sys
import tempfile
import urllib.request
from pathlib import Path

from scripts.install import LIBRARIES, InstallError, Progress, hardware, say, unpack
from simonlm.engine.llama import pin

RELEASES_URL = "https://github.com/ggml-org/llama.cpp/releases/download"
ARCHIVES = {
    ("linux", "x86_64", "cpu"): "ubuntu-x64",
    ("linux", "x86_64", "cuda"): "ubuntu-cuda-12.8-x64",
    ("linux", "x86_64", "vulkan"): "ubuntu-vulkan-x64",
    ("linux", "aarch64", "cpu"): "ubuntu-arm64",
    ("linux", "aarch64", "vulkan"): "ubuntu-vulkan-arm64",
    ("darwin", "arm64", "metal"): "macos-arm64",
    ("darwin", "x86_64", "cpu"): "macos-x64",
}
"""The archives whose SHA-256 is pinned. The release's CUDA archive for ARM isn't among them."""
# The CUDA archive has the default architectures of llama.cpp's ggml/src/ggml-cuda/CMakeLists.txt.
CUDA_MACHINE_CODE = {(8, 6), (8, 9), (12, 0)}
OLDEST_PTX = 5, 0
# Machine code runs on any driver of the toolkit's major version, but PTX only on one as new as the
# toolkit. Each version of CUDA is given with the first driver that supports it.
DRIVER_FOR_MACHINE_CODE = (12, 0), 525
DRIVER_FOR_PTX = (12, 8), 570
CUDA_RUNTIME = ("nvidia-cuda-runtime-cu12>=12.8", "nvidia-cublas-cu12>=12.8")
"""NVIDIA's wheels of the libraries that the CUDA archive links to."""
SILENCE_SECONDS = 15
MAX_ARCHIVE_BYTES = 2**30


def downloaded(backend: str) -> Path | None:
    name = ARCHIVES.get((sys.platform, platform.machine(), backend))
    folder = LIBRARIES / f"{pin.RELEASE}-{name}"
    return folder if folder.exists() else None


def download(backend: str) -> Path:
    """Return a folder of the release's libraries and programs for this system."""
    if not (name := ARCHIVES.get((sys.platform, platform.machine(), backend))):
        raise InstallError(f"none is pinned for {sys.platform} on {platform.machine()}")
    if backend == "cuda":
        for gpu in hardware.cuda_gpus():
            _check_runs_on(gpu)
    if folder := downloaded(backend):
        return folder
    base = (os.environ.get("LLAMA_RELEASES_URL") or RELEASES_URL).rstrip("/")
    url = f"{base}/{pin.RELEASE}/llama-{pin.RELEASE}-bin-{name}.tar.gz"
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=LIBRARIES) as scratch:
        archive = Path(scratch, "archive")
        try:
            sha256 = _save(url, archive)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InstallError(f"the download failed ({error})") from None
        if sha256 != pin.RELEASE_SHA256[name]:
            raise InstallError(f"the download's SHA-256 is {sha256}, and not the pinned one")
        unpack(archive, Path(scratch))
        return Path(scratch, f"llama-{pin.RELEASE}").rename(LIBRARIES / f"{pin.RELEASE}-{name}")


def _check_runs_on(gpu: hardware.CudaGpu) -> None:
    """Refuse the CUDA archive before its download, if it would crash on this GPU's driver."""
    named = f"the {gpu.name} (compute capability {_dotted(gpu.capability)})"
    if gpu.capability < OLDEST_PTX:
        raise InstallError(f"{named} is too old for it, which needs {_dotted(OLDEST_PTX)}")
    has_machine_code = gpu.capability in CUDA_MACHINE_CODE
    cuda, driver = DRIVER_FOR_MACHINE_CODE if has_machine_code else DRIVER_FOR_PTX
    if gpu.driver_cuda < cuda:
        raise InstallError(
            f"on {named} it needs a driver for CUDA {_dotted(cuda)}, and this one is for "
            f"{_dotted(gpu.driver_cuda)}; install NVIDIA's driver {driver} or newer"
        )
    if not has_machine_code:
        say(f"The driver will compile the kernels for {named}, so their first use is slow.")


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _save(url: str, path: Path) -> str:
    """Download a file, and return its SHA-256."""
    sha256, progress = hashlib.sha256(), Progress("llama.cpp download")
    with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response, path.open("wb") as file:
        total = int(response.headers.get("Content-Length", 0))
        size = f" ({total / 1e6:.0f} MB)" if total else ""
        say(f"Downloading llama.cpp {pin.RELEASE}{size}.")
        while chunk := response.read(2**20):
            file.write(chunk)
            sha256.update(chunk)
            if file.tell() > MAX_ARCHIVE_BYTES:
                raise InstallError("the download is larger than any release")
            if total:
                progress.update(file.tell(), total)
        if file.tell() < total:
            raise InstallError(f"the download ended after {file.tell():,} of {total:,} bytes")
    return sha256.hexdigest()
