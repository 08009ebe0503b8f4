"""Which of llama.cpp's backends suit this machine."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

BACKENDS = {"cpu": "the CPU", "cuda": "CUDA", "metal": "Metal", "vulkan": "Vulkan"}
AMD, INTEL = "0x1002", "0x8086"  # PCI vendor ids
INTEL_INTEGRATED_SLOT = "0000:00:02.0"
MAX_INTEGRATED_VRAM = 2 * 2**30
"""An integrated AMD GPU reports its share of RAM as VRAM. That is seldom more than this."""


def backends(sysfs: Path = Path("/sys")) -> list[str]:
    """The backends to try, best first. The CPU is always the last."""
    if sys.platform == "darwin":
        return ["metal", "cpu"] if platform.machine() == "arm64" else ["cpu"]
    if _has_nvidia_gpu():
        return ["cuda", "vulkan", "cpu"]
    if any(map(_is_discrete, sysfs.glob("class/drm/renderD*/device"))):
        return ["vulkan", "cpu"]
    return ["cpu"]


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
