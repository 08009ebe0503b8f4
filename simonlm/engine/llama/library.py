"""Loading llama.cpp, with the CUDA libraries that it may need, and capturing its log."""

import ctypes
import functools
import logging
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from simonlm.errors import ModelError

log = logging.getLogger(__name__)

# Each library depends on those before it, so they are loaded in this order.
CUDA_LIBRARIES = ("libcudart.so.*", "libcublasLt.so.*", "libcublas.so.*")
GGML_LOG_ERROR = 4
X86_SPIN_COUNT = 3000
"""How long an OpenMP thread spins at a barrier before it sleeps: about 0.1 ms.

libgomp's default is a hundred times that. When other work takes a core, two of our threads share
one, and each of a step's hundreds of barriers would then last a whole time slice.
"""
ADVICE = {
    "libcuda.so": "install NVIDIA's driver, give the container --gpus all, or use a CPU build",
    "libgomp.so": "install OpenMP's runtime, which is the package libgomp1 or libgomp",
}
NO_LIBRARY_ADVICE = (
    "install the missing library (for CUDA, the toolkit or NVIDIA's runtime and cuBLAS wheels), "
    "or run `make clean install`"
)

_errors: deque[str] = deque(maxlen=16)


@functools.cache
def import_binding() -> Any:
    """Import `llama_cpp`, without yet touching a GPU."""
    # libgomp reads its variables when it loads. Its default spin is only too long on x86.
    if platform.machine() == "x86_64" and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(X86_SPIN_COUNT))
    preload_cuda(sys.path)
    try:
        import llama_cpp
    except (RuntimeError, OSError, ImportError) as error:
        raise _cant_load(str(error)) from None
    return llama_cpp


@functools.cache
def binding() -> Any:
    """Import `llama_cpp` and initialise its backends, once."""
    llama_cpp = import_binding()
    # The binding's own logger maps the levels wrongly.
    llama_cpp.llama_log_set(ctypes.cast(_LOG_CALLBACK, llama_cpp.llama_log_callback), None)
    library = llama_cpp.llama_cpp._lib
    if not library.ggml_backend_reg_count():
        # A build with GGML_BACKEND_DL has its backends beside it, where it wouldn't look itself.
        library.ggml_backend_load_all_from_path(os.fsencode(_folder(llama_cpp)))
    # With no backend at all, `llama_backend_init` would load any from the current folder.
    library.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    if not library.ggml_backend_reg_by_name(b"CPU"):
        raise _cant_load(why_not_loaded("cpu") or f"{_folder(llama_cpp)} has no CPU backend")
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def mtmd_binding() -> Any:
    """Import `llama_cpp.mtmd_cpp`, with the libmtmd that is beside the libllama in use."""
    llama_cpp = binding()
    os.environ.setdefault("MTMD_CPP_LIB", str(_folder(llama_cpp)))
    try:
        from llama_cpp import mtmd_cpp
    except (RuntimeError, OSError, AttributeError) as error:
        raise _cant_load(str(error)) from None
    mtmd_cpp.mtmd_log_set(ctypes.cast(_LOG_CALLBACK, llama_cpp.llama_log_callback), None)
    return mtmd_cpp


@functools.cache
def c_function(name: str, restype: Any, *argtypes: Any) -> Callable[..., Any]:
    """Bind a C function of llama.cpp or ggml that `llama_cpp` doesn't expose."""
    return ctypes.CFUNCTYPE(restype, *argtypes)((name, binding().llama_cpp._lib))


def last_error() -> str:
    """Clear llama.cpp's logged errors and return the first, which is the cause of the others."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return first


def preload_cuda(roots: Iterable[str]) -> list[Path]:
    """Load the CUDA libraries that NVIDIA's and torch's wheels carry, which no linker finds."""
    folders = [
        folder
        for root in roots
        for folder in (*sorted(Path(root).glob("nvidia/*/lib")), Path(root, "torch", "lib"))
    ]
    loaded = []
    for pattern in CUDA_LIBRARIES:
        for path in (path for folder in folders for path in sorted(folder.glob(pattern))):
            try:
                ctypes.CDLL(str(path))
                loaded.append(path)
            except OSError as error:
                log.debug("could not preload %s: %s", path, error)
    return loaded


def why_not_loaded(backend: str) -> str | None:
    """The linker's error for a backend's module, such as `cuda`. ggml skips it without a word."""
    for module in sorted(_folder(import_binding()).glob(f"libggml-{backend}*.so")):
        try:
            ctypes.CDLL(str(module))
        except OSError as error:
            return str(error)
    return None


def _cant_load(reason: str) -> ModelError:
    advice = next((ADVICE[name] for name in ADVICE if name in reason), NO_LIBRARY_ADVICE)
    return ModelError(f"llama.cpp can't be loaded ({reason}); {advice}")


def _folder(llama_cpp: Any) -> Path:
    return Path(llama_cpp.llama_cpp._lib._name).parent


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == GGML_LOG_ERROR:
        _errors.append(line)
    if len(line) > 1:
        log.debug("llama.cpp: %s", line)


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_on_log)
