"""Attaching our CPU kernels, the C++ library in `kernels/`, to llama.cpp."""

import ctypes
import functools
import logging
import mmap
import os
import platform
import re
import sys
from collections.abc import Collection
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from simonlm.engine.llama import pin
from simonlm.engine.llama.library import binding, c_function
from simonlm.engine.options import EngineOptions
from simonlm.errors import ConfigError

log = logging.getLogger(__name__)

LIBRARY = Path(__file__).with_name("libsimonlm-kernels.so")
CPU_DEVICE = 0  # ggml_backend_dev_type


@dataclass(frozen=True)
class Kernels:
    library: ctypes.CDLL
    instruction_sets: tuple[str, ...]
    """The ones that this CPU has, fastest first."""


@dataclass(frozen=True)
class NoKernels:
    reason: str
    fix: str = ""
    """Empty if ggml's kernels are the right ones for this machine."""


@functools.cache
def attach() -> Kernels | NoKernels:
    """Register the kernels with ggml, once. Models loaded before this can't use them."""
    if platform.machine() != "x86_64":
        return NoKernels("ours are for x86-64")
    if b"AMX_INT8 = 1" in binding().llama_print_system_info():
        return NoKernels("they use this CPU's AMX")
    if not _is_pinned():
        fix = f"install {pin.REQUIREMENT}, and unset LLAMA_CPP_LIB_PATH"
        return NoKernels(f"ours need llama.cpp at commit {pin.COMMIT}", fix)
    fix = "install GCC 11 or clang 12 or newer, and install SimonLM again"
    if not LIBRARY.exists():
        return NoKernels("ours were not built", fix)
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        return NoKernels(f"ours can't be loaded ({error})", fix)
    library.simonlm_instruction_set.restype = c_char_p
    names = takewhile(bool, map(library.simonlm_instruction_set, count()))
    if not (instruction_sets := tuple(name.decode() for name in names)):
        return NoKernels("ours need AVX2")
    device = c_function("ggml_backend_dev_by_type", c_void_p, c_int)(CPU_DEVICE)
    backend = device and c_function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    library.simonlm_attach.restype = c_bool
    if not library.simonlm_attach(c_void_p(backend), c_void_p(device)):
        return NoKernels("this llama.cpp hides symbols that ours need", "run `make clean install`")
    return Kernels(library, instruction_sets)


def instruction_set(kernels: Kernels, requested: str | None) -> str:
    if requested and requested not in kernels.instruction_sets:
        raise ConfigError(
            f"kernel_isa is {requested}, which this CPU doesn't have; "
            f"unset it, or use one of {', '.join(kernels.instruction_sets)}"
        )
    return requested or kernels.instruction_sets[0]


def select(options: EngineOptions, threads: int, draft: bool = False) -> str | None:
    """Choose the kernels for the next model. Return their instruction set, or None for ggml's.

    Weights keep the kernels that they were loaded with, but attention follows the latest choice.
    With `draft`, our kernels requantise the model's Q8_0 weights to Q5_0 as they load.
    """
    kernels = attach()
    if isinstance(kernels, NoKernels):
        if options.tune_kernels and kernels.fix:
            log.warning("Using ggml's slower CPU kernels: %s; %s", kernels.reason, kernels.fix)
        return None
    name = instruction_set(kernels, options.kernel_isa) if options.tune_kernels else None
    kernels.library.simonlm_select(name and name.encode(), threads, draft)
    return name


def release_mapped_pages(files: Collection[str]) -> None:
    """Drop llama.cpp's mapping of the files from resident memory, once the weights are repacked.

    The pages stay in the system's file cache, and those still in use come back when they are read.
    """
    if sys.platform != "linux":
        return
    paths = {os.fsencode(Path(file).resolve()) for file in files}
    madvise = ctypes.CDLL(None).madvise
    # Only a read-only shared mapping is matched, since dropping its pages can lose nothing.
    mapping = re.compile(rb"^(\w+)-(\w+) r--s \S+ \S+ \S+ +(.*)$", re.MULTILINE)
    for start, end, path in mapping.findall(Path("/proc/self/maps").read_bytes()):
        if path in paths:
            size = int(end, 16) - int(start, 16)
            madvise(c_void_p(int(start, 16)), c_size_t(size), mmap.MADV_DONTNEED)


def _is_pinned() -> bool:
    """Whether this is the llama.cpp whose structures `kernels/ggml_abi.h` declares."""
    commit: str = c_function("ggml_commit", c_char_p)().decode()
    if not commit.startswith("unknown"):
        return commit.startswith(pin.COMMIT)
    # A build made without git doesn't know its commit, but the binding's own build is the pin.
    return binding().__version__ == pin.BINDING_VERSION and "LLAMA_CPP_LIB_PATH" not in os.environ
