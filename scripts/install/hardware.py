"""Which of llama.cpp's backends suit this machine."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

BACKENDS = {"cpu": "the CPU", "cuda": "CUDA", "metal": "Metal", "vulkan": "Vulkan"}
AMD, INTEL = "0x1002", "0x8086"  # PCI vendor ids
INTEL_INTEGRATED_SLOT = "0000:00:02.0"
MAX_INTEGRATED_VRAM = 2 * 2**30
"""An integrated AMD GPU reports its share of RAM as VRAM. That is seldom more than this."""
LIBCUDA = "libcuda.so.1"
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class CudaGpu:
    name: str
    capability: tuple[int, int]
    driver_cuda: tuple[int, int]
    """The newest version of CUDA that the driver supports."""


def backends(sysfs: Path = Path("/sys")) -> list[str]:
    """The backends to try, best first. The CPU is always the last."""
    if sys.platform == "darwin":
        return ["metal", "cpu"] if platform.machine() == "arm64" else ["cpu"]
    if _has_nvidia_gpu():
        return ["cuda", "vulkan", "cpu"]
    if any(map(_is_discrete, sysfs.glob("class/drm/renderD*/device"))):
        return ["vulkan", "cpu"]
    return ["cpu"]


def cuda_gpus() -> list[CudaGpu]:
    """The GPUs that llama.cpp would see, or none if the driver doesn't answer.

    Unlike nvidia-smi's list, this follows CUDA_VISIBLE_DEVICES and NVIDIA's cuda-compat package.
    """
    try:
        cuda = ctypes.CDLL(LIBCUDA)
    except OSError:
        return []
    if cuda.cuInit(0):
        return []

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version, gpus = ask("cuDriverGetVersion"), []  # 12080 means 12.8.
    for index in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major = ask("cuDeviceGetAttribute", CAPABILITY_MAJOR, device)
        minor = ask("cuDeviceGetAttribute", CAPABILITY_MINOR, device)
        driver_cuda = version // 1000, version % 1000 // 10
        gpus.append(CudaGpu(name.value.decode(), (major, minor), driver_cuda))
    return gpus


def nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def cxx_compiler() -> str | None:
    return os.environ.get("CXX") or shutil.which("c++")


def cpu_features() -> str:
    """Part of a build's cache key: a native build may not run on another machine's CPU."""
    info = Path("/proc/cpuinfo")
    features = re.search(r"(?m)^(flags|Features).*", info.read_text() if info.exists() else "")
    return platform.machine() + (features[0] if features else "")


def _has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.returncode == 0 and "GPU" in listing.stdout


def _is_discrete(device: Path) -> bool:
    """A first guess, which saves a download. Once the libraries load, Vulkan itself is asked."""
    try:
        vendor = (device / "vendor").read_text().strip()
        if vendor == AMD:
            return int((device / "mem_info_vram_total").read_text()) > MAX_INTEGRATED_VRAM
    except OSError:
        return False
    return vendor == INTEL and device.resolve().name != INTEL_INTEGRATED_SLOT
