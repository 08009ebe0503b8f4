"""Judging a model by its size alone: whether it fits this machine, and which one suits it best."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from simonlm.capabilities import MODEL_KINDS, Capability
from simonlm.catalogue.catalogue import Catalogue
from simonlm.catalogue.entries import About, ModelEntry, read_models_file
from simonlm.catalogue.locations import shipped_file
from simonlm.catalogue.progress import format_size
from simonlm.engine import machine
from simonlm.engine.memory_plan import PROCESS_BYTES
from simonlm.errors import SimonError
from simonlm.settings import Settings
from simonlm.worker.inspection import dedicated_gpus

KV_SHARE = 0.15
"""With no GGUF header to read, this share of the weights is allowed for a KV cache."""
COMPUTE_BYTES = 256 * 2**20
"""The allowance for compute buffers, which only a load can measure."""
RECOMMENDED_RAM_SHARE = 2 / 3
"""A recommended model leaves the rest of the RAM to the user's other programs."""
MIN_TOKENS_PER_SECOND = 5
"""This is about as fast as people read."""
DECODE_EFFICIENCY = 0.7
"""The share of the memory bandwidth that decoding reaches. See docs/reference/performance.md."""
PROBE_BYTES = 512 * 2**20
"""This is larger than nearly any CPU's cache."""
PROBE_ROUNDS = 5


class Fit(StrEnum):
    GPU = "on the GPU"
    PARTLY_GPU = "partly on the GPU"
    RAM = "yes"
    NO = "no"


@dataclass(frozen=True)
class Memory:
    """The bytes that models may have when nothing else is running."""

    ram: int
    vram: int = 0

    @classmethod
    def here(cls, settings: Settings) -> Self:
        try:
            gpus = dedicated_gpus(ModelEntry(), settings)
        except SimonError:  # llama.cpp can't be loaded, which `doctor` and any load will report.
            gpus = []
        vram = sum(gpu.total_bytes for gpu in gpus)
        return cls(machine.ram_for_models(settings.max_memory_bytes), vram)

    def fit(self, weight_bytes: int | None, task: Capability = Capability.CHAT) -> Fit | None:
        if weight_bytes is None:
            return None
        vram = self.vram if MODEL_KINDS[task].uses_gpu else 0
        needed = weight_bytes * (1 + KV_SHARE) + COMPUTE_BYTES + PROCESS_BYTES
        if needed <= vram:
            return Fit.GPU
        if needed > self.ram + vram:
            return Fit.NO
        return Fit.PARTLY_GPU if vram else Fit.RAM


def recommendation(settings: Settings) -> str | None:
    """A sentence that names the best shipped model for this machine, or None if none fits."""
    here = Memory.here(settings)
    memory = Memory(min(here.ram, int(machine.total_memory() * RECOMMENDED_RAM_SHARE)), here.vram)
    listed = Catalogue.load_ignoring_errors(settings).models
    models = {
        name: entry.about
        for name, entry in read_models_file(shipped_file()).models.items()
        if name in listed and listed[name].about == entry.about  # Else it is the user's own model.
    }
    bytes_per_second = DECODE_EFFICIENCY * memory_bandwidth(settings)
    if not (name := best_model(models, memory, bytes_per_second)):
        return None
    about = models[name]
    assert about.size_bytes and about.active_bytes
    speed = bytes_per_second / about.active_bytes
    on_gpu = "" if memory.fit(about.size_bytes) is Fit.RAM else ", and more with the GPU"
    return (
        f"{name} ({format_size(about.size_bytes)}) suits this machine best, at an estimated "
        f"{speed:.0f} tokens a second on the CPU{on_gpu}; try `simonlm run {name}`"
    )


def best_model(models: Mapping[str, About], memory: Memory, bytes_per_second: float) -> str | None:
    """The largest model that fits and is fast enough, or else the fastest that fits.

    `bytes_per_second` is the CPU's. A model that is wholly on a GPU counts as fast enough.
    """
    speeds, fast_enough = {}, {}
    for name, about in models.items():
        fit = memory.fit(about.size_bytes)
        if not (about.size_bytes and about.active_bytes) or fit is Fit.NO:
            continue
        speeds[name] = bytes_per_second / about.active_bytes
        if fit is Fit.GPU or speeds[name] >= MIN_TOKENS_PER_SECOND:
            fast_enough[name] = about.size_bytes
    scores = fast_enough or speeds
    return max(scores, key=lambda name: scores[name], default=None)


def memory_bandwidth(settings: Settings) -> float:
    """Measure the bytes a second that a model's threads can read from RAM."""
    import numpy as np  # `list` and `search` don't need it.

    size = min(PROBE_BYTES, machine.free_memory() // 4)
    n_threads = settings.n_threads or machine.usable_cores()
    # Zeros would all map to one page. `np.max` releases the GIL, and is limited by its reads.
    parts = np.array_split(np.ones(size // 4, np.float32), n_threads)
    seconds = []
    with ThreadPoolExecutor(n_threads) as threads:
        for _ in range(PROBE_ROUNDS):
            start, cpu_start = time.perf_counter(), time.process_time()
            list(threads.map(np.max, parts))
            # On a busy machine the CPU time is the shorter, and gives one thread's bandwidth.
            seconds += [time.perf_counter() - start, time.process_time() - cpu_start]
    return size / min(seconds)
