"""Memory planning: what goes on the GPU, and how large the context and the KV cache may be.

`plan_memory` is a pure function of the sizes from `memory_layout.py` and the free memory. When VRAM
is short, it follows llama.cpp's `common/fit.cpp`: shorten the context, then keep MoE experts on the
CPU, then whole layers. The KV cache starts at `initial_cells` and doubles up to `kv_tokens`.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from simonlm.capabilities import Capability
from simonlm.engine.memory_layout import KV_BITS, Layout
from simonlm.engine.options import EngineOptions
from simonlm.errors import ConfigError, ModelError

DEFAULT_CONTEXT = 32768
DEFAULT_ENCODER_CONTEXT = 2048
"""An encoder's input must fit in one batch, whose buffers are large."""
INITIAL_CELLS = 4096
MIN_CONTEXT = 2048
MIN_FULL_OFFLOAD_CONTEXT = 4096
"""The context length may shrink to this many tokens if the whole model then fits on the GPU."""
PARTIAL_OFFLOAD_CONTEXT = 8192
"""The context length to reserve VRAM for, once some weights have to stay on the CPU anyway."""
CELL_ALIGNMENT = 256  # llama.cpp rounds the KV cache's size up to a multiple of this.
MAX_BATCH_TOKENS = 512
MASK_BYTES_PER_CELL = 2 * MAX_BATCH_TOKENS
"""An attention mask has one F16 value for each KV cell and each token of a batch."""
PARALLEL_CANDIDATES = (32, 16, 8, 4)
MAX_CPU_PARALLEL = 8
RESERVE_BYTES = 512 * 2**20
"""Memory set aside on each device for compute buffers and a GPU's driver."""
SPARE_VRAM_BYTES = 512 * 2**20
"""Extra VRAM to leave free when the KV cache is made larger than `n_ctx`."""
GROWTH_COPY_RATIO = 2 / 3
"""A growing KV cache is copied through RAM. The last copy is a little over half its final size."""
PROJECTOR_RESERVE_BYTES = 384 * 2**20
"""Memory set aside for a vision encoder's compute buffers and an image's pixels."""


def projector_bytes(mmproj: Path | None) -> int:
    if mmproj and mmproj.exists():
        return mmproj.stat().st_size + PROJECTOR_RESERVE_BYTES
    return 0


def slot_count(parallel: int, *, recurrent: bool) -> int:
    """Add idle slots for the prefix cache. Recurrent models get few: each costs a whole state."""
    return parallel + (4 if recurrent else 24)


@dataclass(frozen=True)
class ModelInfo:
    """The facts in a GGUF's header that memory planning and the lists of models need."""

    weight_bytes: int
    layers: int
    n_ctx_train: int
    kv_bytes_per_token: int
    task: Capability = Capability.CHAT
    layout: Layout = field(default=Layout(()), compare=False, repr=False)
    architecture: str = ""
    parameters: int = 0
    width: int = 0
    quantisation: str = ""
    """The type that holds the most weights, such as Q4_K."""

    def default_n_ctx(self, kv_tokens: int | None) -> int:
        """The context length if no setting gives one, and if the memory allows it."""
        if self.task is not Capability.CHAT:
            return min(self.n_ctx_train, DEFAULT_ENCODER_CONTEXT)
        return min(self.n_ctx_train, DEFAULT_CONTEXT, kv_tokens or DEFAULT_CONTEXT)

    @property
    def state_bytes(self) -> int:
        """The recurrent state of one sequence."""
        return sum(layer.state for layer in self.layout.layers)

    def min_bytes(self, tokens: int) -> int:
        """The minimum memory that the model needs with a KV cache of `tokens` cells."""
        states = self.state_bytes * slot_count(PARALLEL_CANDIDATES[-1], recurrent=True)
        return self.weight_bytes + states + tokens * self.kv_bytes_per_token + RESERVE_BYTES


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes in one kind of memory."""

    fixed: int = 0
    per_token: int = 0

    def at(self, tokens: int) -> int:
        return self.fixed + tokens * self.per_token

    def plus(self, size: int) -> "Footprint":
        return Footprint(self.fixed + size, self.per_token)

    def tokens_in(self, free: int) -> float:
        """How many tokens fit in `free` bytes. The result is negative if `fixed` doesn't fit."""
        return (free - self.fixed) / max(self.per_token, 1)


@dataclass(frozen=True)
class EngineConfig:
    n_ctx: int  # The context length of one request.
    kv_tokens: int  # The maximum size of the KV cache, which all requests share.
    initial_cells: int
    parallel: int
    gpu_layers: int = 0
    gpu_split: tuple[int, ...] = ()
    """How many of `gpu_layers` each GPU takes."""
    cpu_experts: tuple[int, ...] = ()
    """The offloaded layers whose experts stay on the CPU."""
    on_gpu: float = 0.0
    """The fraction of the layers on the GPU. One with CPU experts counts in part, by bytes."""
    ram: Footprint = Footprint()
    vram: Footprint = Footprint()
    """Dedicated VRAM only: on a GPU that shares the RAM, everything is counted in `ram`."""
    mmproj_on_gpu: bool = False


def plan_memory(
    info: ModelInfo,
    options: EngineOptions,
    free_ram: int,
    free_vram: int | Sequence[int],
    shares_ram: bool = False,
    mmproj_bytes: int = 0,
) -> EngineConfig:
    """`free_vram` has a number for each GPU, and is 0 or empty where there is none.

    With `shares_ram`, as on a Mac, `free_vram` only caps the part of the RAM that the GPU may use.
    An mmproj goes on the first GPU if all the layers still fit beside it, and else in RAM.
    """
    if options.n_ctx and options.kv_tokens and options.n_ctx > options.kv_tokens:
        raise ConfigError(
            f"n_ctx is {options.n_ctx:,} but kv_tokens is only {options.kv_tokens:,}; "
            "the KV cache must hold one whole request, so raise kv_tokens or lower n_ctx"
        )
    gpus = [free_vram] if isinstance(free_vram, int) else list(free_vram)
    if options.n_gpu_layers and not any(gpus):
        raise ModelError("n_gpu_layers asks for a GPU, but it has no free memory; free some")
    free_ram = min(free_ram, options.ram or free_ram)
    if mmproj_bytes and gpus and gpus[0] > mmproj_bytes:
        in_ram = mmproj_bytes if shares_ram else 0
        beside = [gpus[0] - mmproj_bytes, *gpus[1:]]
        config = _Planner(info, options, free_ram - in_ram, beside, shares_ram).plan()
        if config.on_gpu == 1:
            ram, vram = config.ram.plus(in_ram), config.vram.plus(mmproj_bytes - in_ram)
            return replace(config, ram=ram, vram=vram, mmproj_on_gpu=True)
    config = _Planner(info, options, free_ram - mmproj_bytes, gpus, shares_ram).plan()
    return replace(config, ram=config.ram.plus(mmproj_bytes))


@dataclass(frozen=True)
class _Placement:
    by_gpu: tuple[tuple[int, ...], ...] = ()
    """The indexes of each GPU's layers."""
    cpu_experts: frozenset[int] = frozenset()

    @property
    def offloaded(self) -> set[int]:
        return {index for indexes in self.by_gpu for index in indexes}


@dataclass
class _Planner:
    info: ModelInfo
    options: EngineOptions
    free_ram: int
    free_vram: list[int]
    shares_ram: bool

    def __post_init__(self) -> None:
        self._layers = self.info.layout.layers
        self._min_parallel = self.options.parallel or PARALLEL_CANDIDATES[-1]

    def plan(self) -> EngineConfig:
        options = self.options
        default_ctx = min(self.info.n_ctx_train, DEFAULT_CONTEXT)
        fixed_ctx = options.n_ctx or min(default_ctx, options.kv_tokens or 0)  # 0 means automatic.
        placement = self._place(fixed_ctx)
        on_gpu = self._fraction_on_gpu(placement)
        parallel = options.parallel or self._parallel(placement, fixed_ctx or default_ctx, on_gpu)
        ram = self._ram(placement, parallel)
        max_cells = _usable_cells(self._max_tokens(placement, parallel))
        n_ctx = fixed_ctx or min(default_ctx, max_cells)

        # Be generous with VRAM: nothing else uses it, and growth discards a GPU's captured graphs.
        all_in_vram = on_gpu == 1 and not self.shares_ram
        preferred = n_ctx * (8 if all_in_vram else 2)
        copy_per_token = GROWTH_COPY_RATIO * self.info.kv_bytes_per_token
        growth_per_token = max(ram.per_token + copy_per_token, 1)
        growth_limit = _usable_cells((self.free_ram - ram.fixed) / growth_per_token)
        in_vram = self._tokens_in_vram(placement, parallel, SPARE_VRAM_BYTES)
        memory_limit = _usable_cells(min(max_cells, in_vram))
        kv_tokens = options.kv_tokens or max(n_ctx, min(preferred, memory_limit, growth_limit))
        initial_cells = _initial_cells(
            kv_tokens, 4 * INITIAL_CELLS if all_in_vram else INITIAL_CELLS
        )
        vram = []
        if placement.offloaded and not self.shares_ram:
            vram = self._vram(placement, parallel)
            if kv_tokens > growth_limit:
                # RAM can't hold the copy that growth makes, so allocate the KV cache up front.
                initial_cells = min(kv_tokens, max_cells)
        return EngineConfig(
            n_ctx,
            kv_tokens,
            initial_cells,
            parallel,
            gpu_layers=len(placement.offloaded),
            gpu_split=tuple(map(len, placement.by_gpu)),
            cpu_experts=tuple(sorted(placement.cpu_experts)),
            on_gpu=on_gpu,
            ram=ram,
            vram=Footprint(sum(gpu.fixed for gpu in vram), sum(gpu.per_token for gpu in vram)),
        )

    def _place(self, fixed_ctx: int) -> _Placement:
        n_layers, requested = len(self._layers), self.options.n_gpu_layers
        if requested == 0 or not any(self.free_vram):
            return _Placement()
        cells = _round_up(fixed_ctx or min(self.info.n_ctx_train, MIN_FULL_OFFLOAD_CONTEXT))
        if requested is not None:
            count = n_layers if requested < 0 else min(requested, n_layers)
            return self._split_layers(count, cells)
        full_offload = self._split_layers(n_layers, cells)
        if self._tokens_in_vram(full_offload, self._min_parallel) >= cells:
            return full_offload
        cells = _round_up(fixed_ctx or min(self.info.n_ctx_train, PARTIAL_OFFLOAD_CONTEXT))
        for count in range(n_layers, 0, -1):
            placement = self._move_experts(self._split_layers(count, cells), cells)
            if self._tokens_in_vram(placement, self._min_parallel) >= cells:
                return placement
        return _Placement()

    def _split_layers(self, count: int, cells: int) -> _Placement:
        """Divide the last `count` layers among the GPUs, in proportion to their free memory."""
        first = len(self._layers) - count
        sizes = [layer.weights + cells * layer.kv_per_token for layer in self._layers[first:]]
        limits = list(accumulate(max(free - RESERVE_BYTES, 1) for free in self.free_vram))
        scale = limits[-1] / max(sum(sizes), 1)
        by_gpu: list[list[int]] = [[] for _ in limits]
        for offset, end in enumerate(accumulate(sizes)):
            middle = (end - sizes[offset] / 2) * scale
            by_gpu[bisect_right(limits[:-1], middle)].append(first + offset)
        return _Placement(tuple(map(tuple, by_gpu)))

    def _move_experts(self, placement: _Placement, cells: int) -> _Placement:
        """Move experts to the CPU, layer by layer, until each GPU's part fits or none are left."""
        moved = set()
        for gpu, indexes in enumerate(placement.by_gpu):
            use = self._gpu_footprint(indexes, frozenset(), self._min_parallel, uploads=gpu == 0)
            excess = use.at(cells) - self.free_vram[gpu]
            for index in indexes:
                if excess > 0 and self._layers[index].experts:
                    moved.add(index)
                    excess -= self._layers[index].experts
        return _Placement(placement.by_gpu, frozenset(moved))

    def _parallel(self, placement: _Placement, n_ctx: int, on_gpu: float) -> int:
        """The largest number of sequences whose recurrent states don't shorten the context."""
        limit = PARALLEL_CANDIDATES[0] if on_gpu == 1 else MAX_CPU_PARALLEL
        target = min(n_ctx, self._max_tokens(placement, self._min_parallel))
        counts = (count for count in PARALLEL_CANDIDATES if count <= limit)
        return next(count for count in counts if self._max_tokens(placement, count) >= target)

    def _fraction_on_gpu(self, placement: _Placement) -> float:
        split = (self._layers[index] for index in placement.cpu_experts)
        on_cpu = sum(layer.experts / layer.weights for layer in split)
        return (len(placement.offloaded) - on_cpu) / len(self._layers)

    def _max_tokens(self, placement: _Placement, parallel: int) -> float:
        """The size of the largest KV cache that fits both VRAM and RAM."""
        tokens = self._tokens_in_vram(placement, parallel)
        ram = self._ram(placement, parallel)
        if ram.per_token or self.shares_ram or not placement.offloaded:
            tokens = min(tokens, ram.tokens_in(self.free_ram) / (1 + GROWTH_COPY_RATIO))
        return tokens

    def _tokens_in_vram(self, placement: _Placement, parallel: int, margin: int = 0) -> float:
        uses = zip(self._vram(placement, parallel), self.free_vram, strict=False)
        tokens = (use.tokens_in(free - margin) for use, free in uses if use.fixed)
        return min(tokens, default=math.inf)

    def _vram(self, placement: _Placement, parallel: int) -> list[Footprint]:
        partial = self._fraction_on_gpu(placement) < 1
        return [
            self._gpu_footprint(indexes, placement.cpu_experts, parallel, partial and gpu == 0)
            for gpu, indexes in enumerate(placement.by_gpu)
        ]

    def _gpu_footprint(
        self, indexes: Sequence[int], cpu_experts: frozenset[int], parallel: int, uploads: bool
    ) -> Footprint:
        """`uploads` adds room for one CPU tensor: prefill copies each to the first GPU in turn."""
        if not indexes:
            return Footprint()
        layers = [self._layers[index] for index in indexes]
        weights = sum(layer.weights for layer in layers)
        weights -= sum(self._layers[index].experts for index in cpu_experts.intersection(indexes))
        if uploads:
            # The largest tensor, a merged gate and up projection, is up to two thirds of a layer.
            weights += max((layer.weights for layer in self._layers[:-1]), default=0) * 2 // 3
        states = sum(layer.state for layer in layers) * slot_count(parallel, recurrent=True)
        per_token = sum(layer.kv_per_token for layer in layers)
        per_token += self.info.layout.masks * MASK_BYTES_PER_CELL
        if (bits := KV_BITS[self.options.kv_type]) < 16:
            # CUDA's flash attention widens one layer's quantised cache to F16 at a time.
            per_token += int(max(layer.kv_per_token for layer in layers) * 16 / bits)
        return Footprint(RESERVE_BYTES + weights + states, per_token)

    def _ram(self, placement: _Placement, parallel: int) -> Footprint:
        slots, offloaded = slot_count(parallel, recurrent=True), placement.offloaded
        if self.shares_ram or not offloaded:
            fixed = self.info.weight_bytes + self.info.state_bytes * slots
            return Footprint(RESERVE_BYTES + fixed, self.info.kv_bytes_per_token)
        layers = [layer for index, layer in enumerate(self._layers) if index not in offloaded]
        fixed = self.info.layout.input_bytes
        fixed += sum(layer.weights + layer.state * slots for layer in layers)
        fixed += sum(self._layers[index].experts for index in placement.cpu_experts)
        return Footprint(RESERVE_BYTES + fixed, sum(layer.kv_per_token for layer in layers))


def _usable_cells(tokens: float) -> int:
    # Mapped weights can be paged out, so even a machine short of RAM gets `MIN_CONTEXT`.
    return max(MIN_CONTEXT, int(tokens) // CELL_ALIGNMENT * CELL_ALIGNMENT)


def _initial_cells(limit: int, max_initial: int) -> int:
    """A size that doubles to `limit`, never to just below it, as `GROWTH_COPY_RATIO` assumes."""
    cells = limit
    while cells > max(max_initial, CELL_ALIGNMENT):
        cells = _round_up(math.ceil(cells / 2))
    return cells


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / CELL_ALIGNMENT) * CELL_ALIGNMENT
