"""A model that writes text: its weights, and a context sized for this machine."""

import math
import platform
from pathlib import Path

from simonlm.engine import machine
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama import kernels
from simonlm.engine.llama.context import LlamaContext
from simonlm.engine.llama.header import split_files
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.matrices import find_matrices
from simonlm.engine.llama.weights import Weights
from simonlm.engine.options import EngineOptions
from simonlm.engine.step_costs import TILE
from simonlm.request import Sampling

FOUR_BIT_TYPES = ("2", "14", "15")  # llama_ftype: Q4_0, Q4_K_S and Q4_K_M


class Model(Weights):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        super().__init__(path, options)
        config = self.config
        backend_sampling = (
            self.on_gpu == 1 if options.device_shortlist is None else options.device_shortlist
        )
        four_bits = self.metadata.get("general.file_type") in FOUR_BIT_TYPES
        on_x86 = not config.gpu_layers and platform.machine() == "x86_64"
        kernels.reset(tile_attention=options.tune_kernels)
        self.kinds = self._time_kernels(path) if on_x86 and options.tune_kernels else []
        tiled = [matrix for k in self.kinds if k.tiled_from < math.inf for matrix in k.matrices]
        self.second_layout = sum(matrix.size for matrix in tiled if matrix.repacked)
        # With our kernel, a step of 13 tokens is quicker than one of 16.
        ours = any(TILE in kind.our_bands for kind in self.kinds if kind.matrices[0].repacked)
        self.context = LlamaContext(
            self.handle,
            config,
            self.threads,
            options.kv_type,
            backend_sampling=backend_sampling,
            pads=four_bits and on_x86 and options.tune_kernels and not ours,
            kinds=self.kinds,
        )
        files = [
            (f, (s := Path(f).stat()).st_size, s.st_mtime_ns)
            for f in split_files(str(path.absolute()))
        ]
        # The device decides on flash attention, and so on the KV cache's layout.
        self.identity = files, binding().__version__, bool(config.gpu_layers), options.kv_type
        """All that a saved state depends on."""
        # Brings the mapped weights in, so that the first request doesn't wait for the disk.
        self.context.set_threads(machine.core_share.of(self.threads))
        self.context.decode([SequenceInput(0, 0, [0, 0], 1, candidates_only=True)])
        self.context.set_threads(self.threads)
        self.context.rewind(0, 0)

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
        super().close()

    def _time_kernels(self, path: Path) -> list[kernels.Kind]:
        matrices = find_matrices(self.handle, path, machine.core_share.of(self.threads))
        return kernels.time_kinds(matrices, self.threads, self.spare_ram >= self.info.weight_bytes)
