"""Downloading ggml-org's own build of the pinned llama.cpp."""

import hashlib
import http.client
import os
import platform
import sys
import tempfile
import urllib.request
from pathlib import Path

from scripts.install import LIBRARIES, InstallError, Progress, say, unpack
from simonlm.engine.llama import pin

RELEASES_URL = "https://github.com/ggml-org/llama.cpp/releases/download"
ARCHIVES = {
    ("linux", "x86_64", "cpu"): "ubuntu-x64",
    ("linux", "x86_64", "cuda"): "ubuntu-cuda-12.8-x64",
    ("linux", "x86_64", "vulkan"): "ubuntu-vulkan-x64",
    ("linux", "aarch64", "cpu"): "ubuntu-arm64",
    ("darwin", "arm64", "metal"): "macos-arm64",
    ("darwin", "x86_64", "cpu"): "macos-x64",
}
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
    if folder := downloaded(backend):
        return folder
    if not (name := ARCHIVES.get((sys.platform, platform.machine(), backend))):
        raise InstallError(f"there is none for {sys.platform} on {platform.machine()}")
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
