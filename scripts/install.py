"""Install SimonLM into .venv, with llama.cpp built for this machine.

Needs only the standard library, and returns at once if nothing has changed.
Set BACKEND to cpu, cuda or metal to override the detection, and CMAKE_ARGS to add to the build.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
BUILDS = CACHE / "simonlm-dev" / "wheels"
KERNELS = ROOT / "kernels"
FLAGS = {"cpu": "-DGGML_METAL=OFF", "cuda": "-DGGML_CUDA=ON", "metal": "-DGGML_METAL=ON"}


def choose_backend() -> tuple[str, str]:
    """Return the backend, and a description of it for the user."""
    if requested := os.environ.get("BACKEND", "").lower():
        if requested not in FLAGS:
            sys.exit(f"error: BACKEND is {requested}; use one of {', '.join(FLAGS)}")
        return requested, f"{requested}, as BACKEND asks"
    if sys.platform == "darwin":
        return "metal", "Metal"
    if not _has_nvidia_gpu():
        return "cpu", "this CPU"
    if _nvcc():
        return "cuda", "CUDA"
    return "cpu", "this CPU (there is an NVIDIA GPU, but no nvcc: install the CUDA toolkit)"


def main() -> None:
    if "--forget-builds" in sys.argv:
        shutil.rmtree(BUILDS, ignore_errors=True)
        return
    if sys.version_info < (3, 11):  # noqa: UP036 - an older Python may run this script
        sys.exit("error: SimonLM needs Python 3.11 or newer; try `make run PYTHON=python3.12`")
    if not (VENV / "bin" / "pip").exists():
        advice = "on Debian or Ubuntu, install python3-venv"
        _run([sys.executable, "-m", "venv", VENV], f"can't create .venv; {advice}")
    project = (ROOT / "pyproject.toml").read_text()
    binding = re.findall(r'"(llama-cpp-python==[\d.]+)"', project)[0]
    backend, description = choose_backend()
    flags = f"-DLLAVA_BUILD=OFF {FLAGS[backend]} {os.environ.get('CMAKE_ARGS', '')}".strip()

    build = BUILDS / f"{backend}-{_digest(binding, flags, _cpu_features())}"
    if not (VENV / f"built-{build.name}").exists():
        wheel = _build(binding, flags, description, build)
        _pip(["install", "-q", "--force-reinstall", "--no-deps", wheel], "can't install llama.cpp")
        _write_stamp("built", build.name, replaces=("built",))

    # Installing the project compiles the CPU kernels, so a change to them installs it again.
    # The pattern skips hidden files, such as an editor's swap files.
    sources = [file.read_bytes() for file in sorted(KERNELS.glob("[a-z]*.*"))]
    version = _digest(project, str(ROOT), *sources)
    extras = "dev" if "--dev" in sys.argv else "run"
    if not any((VENV / f"{kind}-{version}").exists() for kind in {extras, "dev"}):
        print("Installing the Python packages and building the CPU kernels.", flush=True)
        target = f"{ROOT}[dev]" if extras == "dev" else ROOT
        _pip(["install", "-q", "-e", target], "can't install the packages; check the network")
        _write_stamp(extras, version, replaces=("dev", "run"))
    if not any(ROOT.glob("simonlm/engine/llama/*.so")):
        # pip hides why the kernels didn't build, and a compiler may have been installed since.
        subprocess.run([PYTHON, KERNELS / "build.py"], check=False)


def _build(binding: str, flags: str, description: str, folder: Path) -> Path:
    if wheels := list(folder.glob("*.whl")):
        print(f"Using llama.cpp as built earlier for {description}.", flush=True)
        return wheels[0]
    print(f"Building llama.cpp for {description}. This takes some minutes, once.", flush=True)
    os.environ["CMAKE_ARGS"] = flags
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    if nvcc := _nvcc():
        os.environ.setdefault("CUDACXX", nvcc)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # pip's own cache ignores CMAKE_ARGS, and would hand a CPU build to a CUDA machine.
        fresh = ["--no-cache-dir", "--no-deps", "--no-binary", "llama-cpp-python"]
        failure = "llama.cpp didn't build; check the network and that a C++ compiler is installed"
        _pip(["wheel", "-q", *fresh, "-w", scratch, binding], failure)
        (wheel,) = Path(scratch).glob("*.whl")
        return wheel.rename(folder / wheel.name)


def _has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.returncode == 0 and "GPU" in listing.stdout


def _nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=str(toolkit))


def _cpu_features() -> str:
    """Part of the build's cache key: a native build may not run on another machine's CPU."""
    info = Path("/proc/cpuinfo")
    features = re.search(r"(?m)^(flags|Features).*", info.read_text() if info.exists() else "")
    return platform.machine() + (features[0] if features else "")


def _digest(*parts: str | bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _write_stamp(kind: str, version: str, replaces: tuple[str, ...]) -> None:
    for old_kind in replaces:
        for old in VENV.glob(f"{old_kind}-*"):
            old.unlink()
    (VENV / f"{kind}-{version}").touch()


def _pip(arguments: list[str | Path], failure: str) -> None:
    _run([PYTHON, "-m", "pip", "--disable-pip-version-check", *arguments], failure)


def _run(command: list[str | Path], failure: str) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout.decode(errors='replace')[-6000:]}\nerror: {failure}")


if __name__ == "__main__":
    main()
