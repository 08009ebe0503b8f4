"""The pinned llama-cpp-python archive: its Python binding, and building its llama.cpp."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from pathlib import Path

from scripts.install import (
    CACHE,
    LIBRARIES,
    InstallError,
    Progress,
    digest,
    hardware,
    pip,
    run,
    say,
    unpack,
)
from simonlm.engine.llama import pin

TREE = CACHE / f"llama-cpp-python-{pin.BINDING_VERSION}"
LLAMA_CPP = TREE / "vendor" / "llama.cpp"
PROJECT = Path(__file__).with_name("CMakeLists.txt")
BACKEND_FLAGS = {
    "cpu": ["-DGGML_METAL=OFF"],
    "cuda": ["-DGGML_CUDA=ON"],
    "metal": ["-DGGML_METAL=ON"],
    "vulkan": ["-DGGML_VULKAN=ON"],
}
# The unpacked source has no .git, so the commit is given, and ggml must not ask git for it.
VERSION_FLAGS = [f"-DLLAMA_BUILD_COMMIT={pin.COMMIT}", "-DGIT_EXE=OFF"]
PYTHON_ONLY = {"SKBUILD_WHEEL_CMAKE": "false"}
"""Makes the binding's build backend, scikit-build-core, compile nothing."""


def fetch(python: Path) -> None:
    """Unpack the archive into `TREE`, if it isn't there."""
    if TREE.exists():
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
        failure = "can't download llama-cpp-python; check the network"
        pip(python, [*download, pin.REQUIREMENT], failure, PYTHON_ONLY)
        (archive,) = Path(scratch).glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != pin.BINDING_SHA256:
            raise InstallError(f"{archive.name} has another hash than the pinned one; check pip")
        unpack(archive, Path(scratch))
        if not TREE.exists():  # Another process may have fetched it meanwhile.
            Path(scratch, archive.name.removesuffix(".tar.gz")).rename(TREE)


def install_binding(python: Path) -> None:
    """Install the binding's Python, with none of llama.cpp's libraries."""
    arguments = ["install", "--no-deps", "--force-reinstall", TREE]
    pip(python, arguments, "can't install llama-cpp-python; check the network", PYTHON_ONLY)


def folder_for(backend: str) -> Path:
    key = digest(
        pin.BINDING_VERSION, _flags(backend), hardware.cpu_features(), PROJECT.read_bytes()
    )
    return LIBRARIES / f"{backend}-{key}"


def check_tools(backend: str) -> None:
    if not hardware.cxx_compiler():
        raise InstallError("there is no C++ compiler; install one, such as g++")
    if backend == "cuda" and not hardware.nvcc():
        raise InstallError("there is no nvcc; install the CUDA toolkit")
    if backend == "vulkan" and not (shutil.which("glslc") or os.environ.get("VULKAN_SDK")):
        raise InstallError("there is no glslc; install the Vulkan SDK")


def build(backend: str, python: Path) -> None:
    """Compile the libraries for this machine into `folder_for(backend)`."""
    folder = folder_for(backend)
    work = folder.with_suffix(".partial")  # An interrupted build goes on from here.
    cmake, ninja = _build_tools(python)
    configure = [cmake, "-S", PROJECT.parent, "-B", work, f"-DLLAMA_SOURCE={LLAMA_CPP}"]
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    variables = {"CUDACXX": nvcc} if (nvcc := hardware.nvcc()) else {}
    try:
        failure = "CMake failed; its output is above"
        run([*configure, *generator, *VERSION_FLAGS, *_flags(backend)], failure, variables)
        _compile(ninja, work)
    except InstallError:
        shutil.rmtree(work, ignore_errors=True)  # CMake would remember what it failed to find.
        raise
    (work / "bin").rename(folder)
    shutil.rmtree(work)


def _flags(backend: str) -> list[str]:
    return [*BACKEND_FLAGS[backend], *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def _build_tools(python: Path) -> tuple[Path, Path]:
    """CMake and Ninja come from their makers' wheels, since the system's may be missing or old."""
    folder = CACHE / "build-tools"
    cmake, ninja = folder / "cmake/data/bin/cmake", folder / "bin/ninja"
    if not (cmake.exists() and ninja.exists()):
        arguments = ["install", "--upgrade", "--target", folder, "cmake>=3.28", "ninja>=1.13"]
        pip(python, arguments, "can't install CMake; check the network")
    return cmake, ninja


def _compile(ninja: Path, work: Path) -> None:
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count())
    progress, last_lines = Progress("llama.cpp build"), deque[str](maxlen=40)
    with subprocess.Popen(
        [ninja, "-C", work, "-j", jobs, "llama", "mtmd"],
        env=os.environ | {"NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if step := re.match(r"\[(\d+)/(\d+)\] ", line):
                progress.update(int(step[1]), int(step[2]))
            else:
                last_lines.append(line)
    if process.returncode:
        say("".join(last_lines).rstrip())
        raise InstallError("the compiler failed; its output is above")
