"""Loading a GGUF: its weights, placed as the memory plan says, and a context for generation."""

import ctypes
import logging
import threading
from pathlib import Path
from typing import Any

from simonlm.engine import machine
from simonlm.engine.backend import SequenceInput
from simonlm.engine.fair_lock import FairLock
from simonlm.engine.llama import devices, kernels
from simonlm.engine.llama.adapters import Adapters
from simonlm.engine.llama.context import LlamaContext
from simonlm.engine.llama.header import read_model_info, split_files
from simonlm.engine.llama.library import binding, c_function, last_error
from simonlm.engine.llama.projector import MtmdProjector
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.engine.memory_layout import EXPERT_TENSORS
from simonlm.engine.memory_plan import RESERVE_BYTES, EngineConfig, plan_memory, projector_bytes
from simonlm.engine.options import EngineOptions
from simonlm.errors import ModelError
from simonlm.request import Sampling

log = logging.getLogger(__name__)


class Weights:
    """The loaded weights and vocabulary, which `Model` and `Embedder` each add a context to."""

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.info = info = read_model_info(path, options.kv_type)
        gpus = _usable_gpus(options)
        free_ram, free_vram = machine.free_memory(), [gpu.free_bytes for gpu in gpus]
        shares_ram = any(gpu.shares_ram for gpu in gpus)
        mmproj = projector_bytes(options.mmproj)
        self.config = config = plan_memory(info, options, free_ram, free_vram, shares_ram, mmproj)
        self.threads = options.n_threads or machine.usable_cores()
        isa = kernels.select(options, machine.thread_share.of(self.threads))
        # The system can page mapped weights in and out, but not repacked ones.
        keep_mapped = bool(isa) and config.ram.fixed - RESERVE_BYTES > free_ram
        if keep_mapped:
            log.warning("%s is larger than the free memory, so it isn't repacked", path.name)
        try:
            self._loader = _load_weights(path, config, self.threads, keep_mapped)
        except ValueError:
            raise ModelError(
                f"llama.cpp can't load {path} ({last_error()}); use another GGUF, "
                "or lower n_gpu_layers if memory ran out"
            ) from None
        cpu_kernels = f"{isa} attention" if isa else "ggml kernels"
        # Where there is a GPU, llama.cpp leaves the CPU's weights in a layout that it can take.
        if isa and not keep_mapped and not devices.gpus():
            cpu_kernels = f"{isa} kernels"
            kernels.release_mapped_pages(split_files(str(path)))
        self.handle = self._loader.model
        self.adapters = Adapters(self.handle, options.lora)
        self.metadata: dict[str, str] = self._loader.gguf_metadata
        self.vocabulary = self._read_vocabulary(path)
        device = " + ".join(gpu.name for gpu in gpus) if config.gpu_layers else "the CPU"
        n_cpu_moe = len(config.cpu_experts)
        experts = f" ({n_cpu_moe} without their experts)" if n_cpu_moe else ""
        self.placement = (
            f"{device}, {config.gpu_layers} of {info.layers + 1} layers offloaded{experts}, "
            f"{self.threads} threads, {cpu_kernels}"
        )
        if gpus and config.on_gpu < 1 and options.n_gpu_layers is None:
            log.warning("%s doesn't fit in VRAM; the CPU runs the rest", path.name)
        if config.n_ctx > info.n_ctx_train:
            log.warning("n_ctx exceeds the n_ctx_train of %s, %d", path.name, info.n_ctx_train)

    def close(self) -> None:
        self._loader.close()

    def _read_vocabulary(self, path: Path) -> LlamaVocabulary:
        return LlamaVocabulary(self.handle)


class Model(Weights):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        super().__init__(path, options)
        config = self.config
        backend_sampling = options.backend_sampling
        if backend_sampling is None:
            backend_sampling = config.on_gpu == 1
        self.context = LlamaContext(
            self.handle,
            config,
            self.threads,
            options.kv_type,
            self.adapters,
            backend_sampling=backend_sampling,
        )
        files = [_stamp(Path(name)) for name in split_files(str(path.absolute()))]
        files += [(*_stamp(adapter), scale) for adapter, scale in options.lora]
        # The device decides on flash attention, and so on the KV cache's layout.
        self.identity = files, binding().__version__, bool(config.gpu_layers), options.kv_type
        """Everything that a saved state depends on. The disk cache uses it as a key."""
        # Warm up: page the mapped weights in, so that the first request doesn't wait for the disk.
        self.context.set_threads(machine.thread_share.of(self.threads))
        self.context.decode([SequenceInput(0, 0, [0, 0], 1, candidates_only=True)])
        self.context.set_threads(self.threads)
        self.context.rewind(0, 0)
        self.cores = FairLock()
        self._mmproj = options.mmproj
        self._projector: MtmdProjector | None = None
        self._projector_failure = ""
        self._projector_lock = threading.Lock()

    def projector(self) -> MtmdProjector | None:
        """The mmproj loads on first use, so that text neither waits for it nor depends on it."""
        with self._projector_lock:
            if self._mmproj and not (self._projector or self._projector_failure):
                on_gpu, architecture = self.config.mmproj_on_gpu, self.info.architecture
                cores = None if on_gpu or self.config.on_gpu == 1 else self.cores
                try:
                    self._projector = MtmdProjector(
                        self._mmproj, self.handle, architecture, self.threads, on_gpu, cores
                    )
                except ModelError as error:
                    self._projector_failure = str(error)
        if self._projector_failure:
            raise ModelError(self._projector_failure)
        return self._projector

    @property
    def template(self) -> str | None:
        return self.metadata.get("tokenizer.chat_template")

    @property
    def sampling(self) -> Sampling:
        """The sampling defaults in the GGUF's metadata."""

        def value(key: str) -> float | None:
            text = self.metadata.get(f"general.sampling.{key}")
            return None if text is None else float(text)

        top_k = None if (number := value("top_k")) is None else int(number)
        return Sampling(value("temp"), value("top_p"), top_k, value("min_p"))

    def close(self) -> None:
        if self._projector:
            self._projector.close()
        self.context.close()
        super().close()


def _stamp(path: Path) -> tuple[object, ...]:
    stat = path.stat()
    return str(path), stat.st_size, stat.st_mtime_ns


class _BufferOverride(ctypes.Structure):  # llama_model_tensor_buft_override
    _fields_ = (("pattern", ctypes.c_char_p), ("buft", ctypes.c_void_p))


def _load_weights(path: Path, config: EngineConfig, threads: int, keep_mapped: bool) -> Any:
    overrides = (_BufferOverride * 2)()  # A null pattern ends the list.
    if config.cpu_experts:
        layers = "|".join(map(str, config.cpu_experts))
        overrides[0].pattern = rf"^blk\.({layers})\.{EXPERT_TENSORS}".encode()
        overrides[0].buft = c_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()

    # The class is local because llama.cpp is imported lazily. Its closure keeps `overrides` alive.
    class Loader(binding().Llama):  # type: ignore[misc]
        """Chooses buffers and hides the chat template: `Llama` has no argument for either."""

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "model_params":
                value.use_extra_bufts = not keep_mapped
                if config.cpu_experts:
                    value.tensor_buft_overrides = ctypes.addressof(overrides)
            elif name == "metadata":
                # `Llama` would compile the chat template with no limits, and fail on a broken one.
                self.gguf_metadata, value = value, {}
            super().__setattr__(name, value)

    loader = Loader(
        split_files(str(path))[0],
        n_gpu_layers=config.gpu_layers,
        tensor_split=list(config.gpu_split) if len(config.gpu_split) > 1 else None,
        n_ctx=32,  # `Llama` always creates a context, so we ask for a tiny one.
        n_batch=8,
        n_threads=threads,
        verbose=False,
    )
    # `Llama`'s context holds only one sequence, so we never use it. Closing it frees its compute
    # buffers and its KV cache, which llama.cpp pads to 256 cells.
    loader._ctx.close()
    return loader


def _usable_gpus(options: EngineOptions) -> list[devices.Gpu]:
    if options.n_gpu_layers == 0:
        return []
    gpus = devices.gpus(options.rpc)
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
