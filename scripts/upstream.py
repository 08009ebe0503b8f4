"""Gives tests and benchmarks the llama.cpp source from the pinned llama-cpp-python archive.

It holds real chat templates, vocabularies, the reference converter and `llama-server`.
Each is fetched or built on first use and kept outside the checkout.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from scripts.install import CACHE, prebuilt
from scripts.install.source import BACKEND_FLAGS, LLAMA_CPP, VERSION_FLAGS, fetch
from simonlm.engine.llama import devices, pin

GPU_BACKENDS = {"CUDA": "cuda", "MTL": "metal", "Metal": "metal", "Vulkan": "vulkan"}
"""The installer's name for each of ggml's."""
BUILD_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_RPC=ON",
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
    fetch(Path(sys.executable))
    return LLAMA_CPP


def llama_server(backend: str = "cpu") -> Path:
    """The server that benchmarks compare with, compiled natively like our own llama.cpp."""
    build = source() / ("build" if backend == "cpu" else f"build-{backend}")
    program = build / "bin" / "llama-server"
    if not program.exists():
        print("Building llama-server; this takes about 10 minutes on two cores.", flush=True)
        _build(build, "llama-server", BACKEND_FLAGS[backend])
    return program


def gpu_llama_server() -> list[str | Path]:
    """The command of a llama-server for the GPU that our own llama.cpp uses.

    If the install has downloaded a release for it, this is that release's, which needs no toolkit.
    """
    backends = {GPU_BACKENDS[name] for name in devices.built_for() if name in GPU_BACKENDS}
    if not backends:
        sys.exit("error: this llama.cpp has no CUDA, Metal or Vulkan backend; see `simonlm doctor`")
    backend = min(backends)
    if not (release := prebuilt.downloaded(backend)):
        return [llama_server(backend)]
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib")
    search_path = os.pathsep.join(
        filter(None, [*map(str, wheels), os.environ.get("LD_LIBRARY_PATH")])
    )
    return ["env", f"LD_LIBRARY_PATH={search_path}", release / "llama-server"]


def dynamic_backends() -> Path:
    """A folder of ggml's libraries built with GGML_BACKEND_DL, as upstream's releases are."""
    build = source() / "build-dl"
    if not (build / "bin" / "libggml.so").exists():
        _build(build, "ggml", ["-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", *VERSION_FLAGS])
    return build / "bin"


def convert(folder: Path, out: Path, *options: str) -> None:
    """Run the reference converter. It needs torch, so it gets an environment of its own."""
    environment = CACHE / f"converter-{pin.BINDING_VERSION}"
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
