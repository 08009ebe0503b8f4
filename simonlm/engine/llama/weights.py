"""Loading a GGUF's weights onto the right device."""

import ctypes
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.header import read_model_info, split_files
from simonlm.engine.llama.library import binding, c_function, last_error
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.engine.memory_layout import EXPERT_TENSORS
from simonlm.engine.memory_plan import plan_memory
from simonlm.engine.options import EngineOptions
from simonlm.errors import ModelError

log = logging.getLogger(__name__)


class Weights:
    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.info = info = read_model_info(path, options.kv_type)
        gpus = _usable_gpus(options)
        free_ram = min(machine.free_memory(), options.ram or machine.total_memory())
        free_vram = [gpu.free_bytes for gpu in gpus]
        shares_ram = any(gpu.shares_ram for gpu in gpus)
        self.config = config = plan_memory(info, options, free_ram, free_vram, shares_ram)
        self.spare_ram = free_ram - config.ram.at(config.kv_tokens)
        self.second_layout = 0
        """Bytes of weights that are read both from the file and from their repacked copy."""
        self.threads = options.n_threads or machine.usable_cores()
        try:
            # It would compile the file's template with no limits, and fail on a broken one.
            with (
                mock.patch.object(binding().llama_chat_format, "Jinja2ChatFormatter"),
                _experts_on_cpu(config.cpu_experts) as self._overrides,
            ):
                # Its own context serves one sequence only, so it is as small as can be.
                self._loader = binding().Llama(
                    split_files(str(path))[0],
                    n_gpu_layers=config.gpu_layers,
                    tensor_split=list(config.gpu_split) if len(config.gpu_split) > 1 else None,
                    n_ctx=32,
                    n_batch=8,
                    n_threads=self.threads,
                    verbose=False,
                )
        except ValueError:
            raise ModelError(
                f"llama.cpp can't load {path} ({last_error()}); use another GGUF, "
                "or lower n_gpu_layers if memory ran out"
            ) from None
        self.handle = self._loader.model
        self.metadata: dict[str, str] = self._loader.metadata
        self.vocabulary = LlamaVocabulary(self.handle)
        self.on_gpu = config.on_gpu
        device = " + ".join(gpu.name for gpu in gpus) if config.gpu_layers else "the CPU"
        experts = (
            f" ({len(config.cpu_experts)} without their experts)" if config.cpu_experts else ""
        )
        self.placement = (
            f"{device}, {config.gpu_layers} of {info.layers + 1} layers offloaded{experts}, "
            f"{self.threads} threads"
        )
        if gpus and self.on_gpu < 1 and options.n_gpu_layers is None:
            log.warning("The GPU has no room for all of %s; the CPU runs the rest", path.name)
        if config.n_ctx > info.n_ctx_train:
            log.warning("n_ctx is over the %d tokens that %s knows", info.n_ctx_train, path.name)

    def close(self) -> None:
        self._loader.close()


class _BufferOverride(ctypes.Structure):
    """`struct llama_model_tensor_buft_override` in llama.h."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buft", ctypes.c_void_p))


@contextmanager
def _experts_on_cpu(layers: Sequence[int]) -> Iterator[object]:
    """Make a `Llama` created inside the block keep these layers' experts on the CPU.

    `Llama` has no argument for tensor buffer overrides, so they go into the default parameters
    that it starts from. The model points to what is yielded, so keep that for as long as it lives.
    """
    functions = binding().llama_cpp
    params = functions.llama_model_default_params()
    overrides = (_BufferOverride * 2)()  # An empty entry ends the list.
    if layers:
        numbers = "|".join(map(str, layers))
        overrides[0].pattern = rf"^blk\.({numbers})\.{EXPERT_TENSORS}".encode()
        overrides[0].buft = c_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    with mock.patch.object(functions, "llama_model_default_params", return_value=params):
        yield overrides


def _usable_gpus(options: EngineOptions) -> list[devices.Gpu]:
    if options.n_gpu_layers == 0:
        return []
    gpus = devices.gpus()
    if not gpus and options.n_gpu_layers:
        raise ModelError(
            f"n_gpu_layers is {options.n_gpu_layers}, but {devices.why_no_gpu()}, "
            "or set n_gpu_layers to 0"
        )
    if not gpus and options.require_gpu:
        raise ModelError(f"require_gpu is set, but {devices.why_no_gpu()}")
    if not gpus and devices.gpu_expected():
        log.warning("Running on the CPU: %s", devices.why_no_gpu())
    return gpus
