"""How much of a model goes on the GPU, and how large its window and KV pool may be."""

from dataclasses import dataclass
from typing import Literal

from simonlm.errors import ConfigError, ModelError

DEFAULT_WINDOW = 32768
FIRST_POOL = 4096
SMALLEST_WINDOW = 2048
KvType = Literal["f16", "bf16", "q8_0", "q4_0"]
KV_BITS: dict[KvType, float] = {"f16": 16, "bf16": 16, "q8_0": 8.5, "q4_0": 4.5}
CELL_UNIT = 256
"""llama.cpp rounds a pool up to this."""
RESERVE = 512 * 2**20
"""For compute buffers, and on a GPU the driver's own needs."""
KV_SHARE = 0.6
"""Growing the pool holds its old contents twice for a moment, and we are not alone."""


@dataclass(frozen=True)
class Shape:
    """What sizing needs to know of a GGUF."""

    weight_bytes: int
    layers: int
    window: int
    kv_bytes_per_token: int
    embeds: bool = False
    """Whether it makes vectors, and not text."""

    def bytes_with(self, tokens: int) -> int:
        """The memory that it takes with that many tokens in its pool."""
        return self.weight_bytes + tokens * self.kv_bytes_per_token + RESERVE


@dataclass(frozen=True)
class Wishes:
    """The operator's settings. None leaves the choice to us."""

    n_ctx: int | None = None
    kv_tokens: int | None = None
    n_gpu_layers: int | None = None
    n_threads: int | None = None
    parallel: int | None = None
    device_shortlist: bool | None = None
    tune_kernels: bool = True
    require_gpu: bool = False
    kv_type: KvType = "f16"
    ram: int | None = None
    """What other models leave, which is less than looks free: their weights are page cache."""


@dataclass(frozen=True)
class Sizes:
    n_ctx: int
    kv_tokens: int
    first_cells: int
    parallel: int
    gpu_layers: int = 0


def choose_sizes(shape: Shape, wishes: Wishes, free_ram: int, free_vram: int) -> Sizes:
    """`free_vram` is 0 where there is no GPU."""
    gpu_layers = _gpu_layers(shape, wishes, free_vram)
    on_gpu = gpu_layers / (shape.layers + 1)
    affordable = min(
        _tokens_in(free - part * shape.weight_bytes, part * shape.kv_bytes_per_token)
        for free, part in ((free_vram, on_gpu), (free_ram, 1 - on_gpu))
        if part
    )
    if wishes.n_ctx and wishes.kv_tokens and wishes.n_ctx > wishes.kv_tokens:
        raise ConfigError(
            f"n_ctx is {wishes.n_ctx:,} but kv_tokens is only {wishes.kv_tokens:,}; "
            "the pool must hold one whole request, so raise kv_tokens or lower n_ctx"
        )
    n_ctx = wishes.n_ctx or min(shape.window, DEFAULT_WINDOW, wishes.kv_tokens or affordable)
    parallel = wishes.parallel or (32 if on_gpu == 1 else 8)
    # Spare VRAM is of no use to anyone else, and growing costs a GPU its captured graphs.
    preferred = n_ctx * (8 if on_gpu == 1 else 2)
    kv_tokens = wishes.kv_tokens or max(n_ctx, min(preferred, affordable))
    first_cells = min(kv_tokens, 4 * FIRST_POOL if on_gpu == 1 else FIRST_POOL)
    return Sizes(n_ctx, kv_tokens, first_cells, parallel, gpu_layers)


def _gpu_layers(shape: Shape, wishes: Wishes, free_vram: int) -> int:
    every = shape.layers + 1  # llama.cpp counts the output layer too
    if wishes.n_gpu_layers and not free_vram:
        raise ModelError("n_gpu_layers asks for a GPU, but it has no free memory; free some")
    if wishes.n_gpu_layers is not None:
        return every if wishes.n_gpu_layers < 0 else min(wishes.n_gpu_layers, every)
    window = wishes.n_ctx or min(shape.window, 2 * FIRST_POOL)
    whole = shape.weight_bytes + window * shape.kv_bytes_per_token / KV_SHARE
    return max(0, min(every, int((free_vram - RESERVE) / whole * every)))


def _tokens_in(free_bytes: float, bytes_per_token: float) -> int:
    tokens = int((free_bytes - RESERVE) * KV_SHARE / max(bytes_per_token, 1))
    # Mapped weights can be paged out, so a tight machine still gets a window of some use.
    return max(SMALLEST_WINDOW, tokens // CELL_UNIT * CELL_UNIT)
