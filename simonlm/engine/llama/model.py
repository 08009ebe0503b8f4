"""Loading a GGUF: its weights, placed as the memory plan says, and a context for generation."""

import logging
import threading
from pathlib import Path
from typing import Any

from simonlm.engine import machine
from simonlm.engine.backend import SequenceInput
from simonlm.engine.fair_lock import FairLock
from simonlm.engine.llama import kernels
from simonlm.engine.llama.adapters import Adapters
from simonlm.engine.llama.context import LlamaContext
from simonlm.engine.llama.header import split_files
from simonlm.engine.llama.library import binding, last_error
from simonlm.engine.llama.load_plan import LoadPlan
from simonlm.engine.llama.mtp import MtpContext
from simonlm.engine.llama.params import PlacementParams, samples_on_backend
from simonlm.engine.llama.projector import MtmdProjector
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.engine.memory_plan import PROCESS_BYTES
from simonlm.errors import ModelError
from simonlm.request import Sampling

log = logging.getLogger(__name__)


class Weights:
    """The loaded weights and vocabulary, which `Model` and `Embedder` each add a context to."""

    def __init__(self, plan: LoadPlan) -> None:
        path, options = plan.path, plan.options
        self.info, self.config = info, config = plan.info, plan.config
        self.threads = options.n_threads or machine.usable_cores()
        isa = kernels.select(options, machine.thread_share.of(self.threads), plan.is_draft)
        # The system can page mapped weights in and out, but not repacked ones.
        keep_mapped = bool(isa) and config.ram.fixed - PROCESS_BYTES > machine.free_memory()
        if keep_mapped:
            log.warning("%s is larger than the free memory, so it isn't repacked", path.name)
        self._placement_params = PlacementParams(config.placement, plan.gpus)
        gpus = self._placement_params.gpus
        try:
            self._loader = _load_weights(plan, self._placement_params, self.threads, keep_mapped)
        except ValueError:
            raise ModelError(
                f"llama.cpp can't load {path} ({last_error()}); use another GGUF, "
                "or lower n_gpu_layers if memory ran out"
            ) from None
        cpu_kernels = f"{isa} attention" if isa else "ggml kernels"
        # Beside a local GPU, llama.cpp leaves the CPU's weights in a layout that the GPU can take.
        if isa and not keep_mapped and all(gpu.server for gpu in gpus):
            cpu_kernels = f"{isa} kernels"
            kernels.release_mapped_pages(split_files(str(path)))
        self.handle = self._loader.model
        self.adapters = Adapters(self.handle, options.lora)
        self.metadata: dict[str, str] = self._loader.gguf_metadata
        self.vocabulary = self._read_vocabulary(path)
        device = " + ".join(gpu.name for gpu in gpus) or "the CPU"
        n_cpu_moe = len(config.placement.cpu_experts)
        experts = f" ({n_cpu_moe} without their experts)" if n_cpu_moe else ""
        self.placement = (
            f"{device}, {config.gpu_layers} of {len(info.layers)} layers offloaded{experts}"
        )
        if config.on_gpu < 1:
            self.placement += f", {self.threads} threads, {cpu_kernels}"
        if plan.gpus and config.on_gpu < 1 and options.n_gpu_layers is None:
            part = "the rest" if gpus else "it"
            log.warning("%s doesn't fit in VRAM; the CPU runs %s", path.name, part)
        if config.n_ctx > info.n_ctx_train:
            log.warning("n_ctx exceeds the n_ctx_train of %s, %d", path.name, info.n_ctx_train)

    def close(self) -> None:
        self._loader.close()

    def _read_vocabulary(self, path: Path) -> LlamaVocabulary:
        return LlamaVocabulary(self.handle)


class Model(Weights):
    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan)
        path, options, config = plan.path, plan.options, plan.config
        context_type = MtpContext if config.mtp else LlamaContext
        self.context = context_type(
            self.handle,
            config,
            self.threads,
            options.kv_type,
            self.adapters,
            backend_sampling=samples_on_backend(options, config.on_gpu),
        )
        files = [_stamp(Path(name)) for name in split_files(str(path.absolute()))]
        files += [(*_stamp(adapter), scale) for adapter, scale in options.lora]
        if config.mtp:
            files.append(("MTP head",))  # A saved state then holds the head's too.
        # The device decides on flash attention, and so on the KV cache's layout.
        self.identity = files, binding().__version__, bool(config.gpu_layers), options.kv_type
        """Everything that a saved state depends on. The disk cache uses it as a key."""
        # Warm up: page the mapped weights in, so that the first request doesn't wait for the disk.
        self.context.set_threads(machine.thread_share.of(self.threads))
        self.context.decode([SequenceInput(0, 0, [0, 0], 1, candidates_only=True)])
        self.context.set_threads(self.threads)
        self.context.rewind(0, 0)
        self.cores = FairLock()
        self._mmproj, self._mmproj_gpu = options.mmproj, plan.mmproj_gpu
        self._projector: MtmdProjector | None = None
        self._projector_failure = ""
        self._projector_lock = threading.Lock()

    def projector(self) -> MtmdProjector | None:
        """The mmproj loads on first use, so that text does not wait for it."""
        with self._projector_lock:
            if self._mmproj and not (self._projector or self._projector_failure):
                gpu, architecture = self._mmproj_gpu, self.info.architecture
                cores = None if gpu or self.config.on_gpu == 1 else self.cores
                try:
                    self._projector = MtmdProjector(
                        self._mmproj, self.handle, architecture, self.threads, gpu, cores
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


def _load_weights(
    plan: LoadPlan, placement: PlacementParams, threads: int, keep_mapped: bool
) -> Any:
    # The class is local because llama.cpp is imported lazily.
    class Loader(binding().Llama):  # type: ignore[misc]
        """Chooses devices and buffers and hides the template: `Llama` has no such arguments."""

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "kv_overrides":  # By now, `Llama` has filled in its `model_params`.
                placement.apply(self.model_params)
                self.model_params.use_extra_bufts = not keep_mapped
                self.model_params.load_mtp = plan.config.mtp
                # `Llama` always maps the file, which llama.cpp avoids for an integrated GPU.
                self.model_params.load_mode = binding().LLAMA_LOAD_MODE_AUTO
            elif name == "metadata":
                # `Llama` would compile the chat template with no limits, and fail on a broken one.
                self.gguf_metadata, value = value, {}
            super().__setattr__(name, value)

    loader = Loader(
        split_files(str(plan.path))[0],
        n_gpu_layers=placement.gpu_layers,
        n_ctx=32,  # `Llama` always creates a context, so we ask for a tiny one.
        n_batch=8,
        n_threads=threads,
        verbose=False,
    )
    # `Llama`'s context holds only one sequence, so we never use it. Closing it frees its compute
    # buffers and its KV cache, which llama.cpp pads to 256 cells.
    loader._ctx.close()
    return loader
