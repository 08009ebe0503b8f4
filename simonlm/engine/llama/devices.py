"""The GPUs that llama.cpp can use, and the reason if there are none."""

import shutil
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from simonlm.engine.llama.library import c_function, last_error, why_not_loaded

DEDICATED, INTEGRATED = 1, 2  # ggml_backend_dev_type
GPU_BACKENDS = {"CUDA", "ROCm", "MTL", "Metal", "Vulkan", "SYCL"}


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    total_bytes: int
    shares_ram: bool


def gpus() -> list[Gpu]:
    found: dict[int, list[Gpu]] = {DEDICATED: [], INTEGRATED: []}
    memory = c_function("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
    for index in range(c_function("ggml_backend_dev_count", c_size_t)()):
        device = c_function("ggml_backend_dev_get", c_void_p, c_size_t)(index)
        if (kind := c_function("ggml_backend_dev_type", c_int, c_void_p)(device)) in found:
            free, total = c_size_t(), c_size_t()
            memory(device, byref(free), byref(total))
            name = c_function("ggml_backend_dev_description", c_char_p, c_void_p)(device)
            shares_ram = kind == INTEGRATED or sys.platform == "darwin"
            found[kind].append(Gpu(name.decode(), free.value, total.value, shares_ram))
    return found[DEDICATED] or found[INTEGRATED]  # llama.cpp prefers dedicated GPUs too.


def built_for() -> set[str]:
    count = c_function("ggml_backend_reg_count", c_size_t)()
    backends = map(c_function("ggml_backend_reg_get", c_void_p, c_size_t), range(count))
    names = map(c_function("ggml_backend_reg_name", c_char_p, c_void_p), backends)
    return {name.decode() for name in names} & GPU_BACKENDS


def gpu_expected() -> bool:
    """Whether running on the CPU would surprise the operator."""
    return bool(built_for() or shutil.which("nvidia-smi"))


def why_no_gpu() -> str:
    if backends := built_for():
        visibility = ", CUDA_VISIBLE_DEVICES" if "CUDA" in backends else ""
        return (
            f"llama.cpp was built for {', '.join(backends)} but finds no device ({last_error()}); "
            f"check the driver{visibility} and a container's --gpus"
        )
    if reason := why_not_loaded("cuda") or why_not_loaded("vulkan"):
        return (
            f"its GPU backend can't be loaded ({reason}); check the driver and a container's --gpus"
        )
    return "llama.cpp was built for the CPU only; run `make clean install` to set up the GPU"
