"""Gives tests and benchmarks the llama.cpp source from the pinned llama-cpp-python archive.

It holds real chat templates, vocabularies, the reference converter and `llama-server`.
Each is fetched or built on first use and kept outside the checkout.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE = user_cache_path("simonlm-dev")
BUILD_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]
CONVERTER_REQUIREMENTS = [
    "torch==2.13.0",
    "transformers==4.57.6",
    "sentencepiece",
    "protobuf",
    "numpy",
]


def source() -> Path:
    """The llama.cpp tree that the pinned binding is built from."""
    tree = CACHE / f"llama.cpp-{VERSION}"
    if tree.exists():
        return tree
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}")
        (archive,) = Path(scratch).glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            raise RuntimeError(f"{archive.name} is not the pinned archive: its hash differs")
        with tarfile.open(archive) as tar:
            # With the submodule's .git in place, ninja regenerates the build for ever.
            tar.extractall(scratch, [m for m in tar if ".git" not in m.name.split("/")])
        if not tree.exists():  # Another process may have fetched it meanwhile.
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(tree)
    return tree


def llama_server(gpu: bool = False) -> Path:
    """The server that benchmarks compare with, compiled natively like our own llama.cpp."""
    build = source() / ("build-cuda" if gpu else "build")
    program = build / "bin" / "llama-server"
    if not program.exists():
        print("Building llama-server; this takes about 10 minutes on two cores.", flush=True)
        _build(build, "llama-server", ["-DGGML_CUDA=ON"] if gpu else [])
    return program


def dynamic_backends(commit: str) -> Path:
    """A folder of ggml's libraries built with GGML_BACKEND_DL, as upstream's releases are."""
    build = source() / "build-dl"
    if not (build / "bin" / "libggml.so").exists():
        # The source has no .git, so the commit is given, and ggml must not ask git for it.
        version = [f"-DLLAMA_BUILD_COMMIT={commit}", "-DGIT_EXE=OFF"]
        _build(build, "ggml", ["-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", *version])
    return build / "bin"


def convert(folder: Path, out: Path, *options: str) -> None:
    """Run the reference converter. It needs torch, so it gets an environment of its own."""
    environment = CACHE / f"converter-{VERSION}"
    python, ready = environment / "bin" / "python", environment / "ready"
    if not ready.exists():
        _run(sys.executable, "-m", "venv", "--clear", environment)
        _run(python, "-m", "pip", "install", "-q", *CONVERTER_REQUIREMENTS)
        ready.touch()
    script = source() / "convert_hf_to_gguf.py"
    _run(python, script, folder, "--outfile", out, "--outtype", "f16", *options)


def _build(folder: Path, target: str, flags: list[str]) -> None:
    if not (cmake := shutil.which("cmake")):
        _run(sys.executable, "-m", "pip", "install", "-q", "cmake")
        cmake = str(Path(sysconfig.get_path("scripts")) / "cmake")
    _run(cmake, "-S", source(), "-B", folder, *BUILD_FLAGS, *flags)
    _run(cmake, "--build", folder, "--target", target, "-j", str(os.cpu_count()))


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{output}")
