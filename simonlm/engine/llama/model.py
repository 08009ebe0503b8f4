"""Loading a GGUF onto the right device, with a context sized for this machine."""

import logging
from pathlib import Path

from jinja2 import TemplateError

from simonlm.engine import machine
from simonlm.engine.backend import Run
from simonlm.engine.llama import devices
from simonlm.engine.llama.context import LlamaContext
from simonlm.engine.llama.header import parts, read_shape
from simonlm.engine.llama.library import binding, complaint
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.engine.sizing import Wishes, choose_sizes
from simonlm.errors import ModelError
from simonlm.request import Sampling

log = logging.getLogger(__name__)


class Model:
    def __init__(self, path: Path, wishes: Wishes) -> None:
        shape = read_shape(path, wishes.kv_type)
        gpus = _usable_gpus(wishes)
        free_ram = min(machine.free_memory(), wishes.ram or machine.total_memory())
        free_vram = sum(gpu.free_bytes for gpu in gpus)
        self.sizes = sizes = choose_sizes(shape, wishes, free_ram, free_vram)
        threads = wishes.n_threads or machine.usable_cores()
        try:
            # Its own context serves one sequence only, so it is as small as can be.
            self._weights = binding().Llama(
                parts(str(path))[0],
                n_gpu_layers=sizes.gpu_layers,
                n_ctx=32,
                n_batch=8,
                n_threads=threads,
                verbose=False,
            )
        except TemplateError as error:
            problem = f"{path} has a broken chat template ({error}); use another GGUF"
            raise ModelError(problem) from None
        except ValueError:
            raise ModelError(
                f"llama.cpp can't load {path} ({complaint()}); use another GGUF, "
                "or lower n_gpu_layers if memory ran out"
            ) from None
        self.metadata: dict[str, str] = self._weights.metadata
        self.vocabulary = LlamaVocabulary(self._weights.model)
        self.on_gpu = sizes.gpu_layers / (shape.layers + 1)
        shortlists = (
            self.on_gpu == 1 if wishes.device_shortlist is None else wishes.device_shortlist
        )
        self.context = LlamaContext(self._weights.model, sizes, threads, shortlists, wishes.kv_type)
        files = [
            (f, (s := Path(f).stat()).st_size, s.st_mtime_ns) for f in parts(str(path.absolute()))
        ]
        # The device decides on flash attention, and so on the KV cache's layout.
        self.identity = files, binding().__version__, bool(sizes.gpu_layers), wishes.kv_type
        """All that a saved state depends on."""
        # Brings the mapped weights in, so that the first request doesn't wait for the disk.
        self.context.decode([Run(0, 0, [0, 0], 1, shortlisted=True)])
        self.context.rewind(0, 0)

        device = " + ".join(gpu.name for gpu in gpus) if sizes.gpu_layers else "the CPU"
        self.placement = (
            f"{device}, {sizes.gpu_layers} of {shape.layers + 1} layers offloaded, "
            f"{threads} threads"
        )
        if gpus and sizes.gpu_layers <= shape.layers and wishes.n_gpu_layers is None:
            log.warning("The GPU has no room for all of %s; the CPU runs the rest", path.name)
        if sizes.n_ctx > shape.window:
            log.warning("n_ctx is over the %d tokens that %s knows", shape.window, path.name)

    @property
    def template(self) -> str | None:
        return self.metadata.get("tokenizer.chat_template")

    @property
    def sampling(self) -> Sampling:
        """The defaults that the makers wrote into the file."""

        def value(key: str) -> float | None:
            text = self.metadata.get(f"general.sampling.{key}")
            return None if text is None else float(text)

        top_k = value("top_k")
        return Sampling(
            value("temp"), value("top_p"), None if top_k is None else int(top_k), value("min_p")
        )

    def close(self) -> None:
        self.context.close()
        self._weights.close()


def _usable_gpus(wishes: Wishes) -> list[devices.Gpu]:
    if wishes.n_gpu_layers == 0:
        return []
    gpus = devices.gpus()
    if not gpus and wishes.n_gpu_layers:
        raise ModelError(
            f"n_gpu_layers is {wishes.n_gpu_layers}, but {devices.why_no_gpu()}, "
            "or set n_gpu_layers to 0"
        )
    if not gpus and devices.gpu_expected():
        log.warning("Running on the CPU: %s", devices.why_no_gpu())
    return gpus
