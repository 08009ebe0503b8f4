"""Memory planning: what goes on the GPU, and how large the context and the KV cache may be.

`choose_sizes` is a pure function. When VRAM is short, things give way in the order of llama.cpp's
`common/fit.cpp`: the context length, then a mixture's experts, then whole layers.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from simonlm.engine.options import EngineOptions, KvType
from simonlm.errors import ConfigError, ModelError

DEFAULT_CONTEXT = 32768
FIRST_POOL = 4096
MIN_CONTEXT = 2048
SHORTEST_GPU_CONTEXT = 4096
"""The context shrinks as far as this if the whole model then fits on the GPU."""
SPLIT_CONTEXT = 8192
"""The context that VRAM is kept for once some weights have to stay on the CPU anyway."""
KV_BITS: dict[KvType, float] = {"f16": 16, "bf16": 16, "q8_0": 8.5, "q4_0": 4.5}
CELL_UNIT = 256
"""llama.cpp rounds a pool up to this."""
MAX_BATCH = 512
MASK_BYTES = 2 * MAX_BATCH
"""An attention mask has one F16 value for each KV cell and each token of a batch."""
IDLE_RECURRENT_SLOTS = 4
"""Each slot of a recurrent model holds a whole state, used or not."""
PARALLEL_CHOICES = (32, 16, 8, 4)
CPU_PARALLEL = 8
RESERVE = 512 * 2**20
"""For compute buffers, and on a GPU the driver's own needs."""
SPARE_MARGIN = 512 * 2**20
"""A KV cache that is larger than one request needs leaves this much more VRAM alone."""
GROWTH_COPY = 2 / 3
"""A growing KV cache is copied through RAM. The last copy is a little over half its final size."""


@dataclass(frozen=True)
class Layer:
    """The bytes that go wherever one layer goes."""

    weights: int = 0
    experts: int = 0
    """The part of `weights` that is routed experts, which can stay on the CPU by themselves."""
    kv_per_token: int = 0
    state: int = 0
    """The recurrent state of one sequence."""


@dataclass(frozen=True)
class Layout:
    """How a model's memory divides among its layers."""

    layers: tuple[Layer, ...]
    """The output layer comes last. It includes the token embeddings if they are tied to it."""
    input_bytes: int = 0
    """Embedding tables, which llama.cpp always keeps on the CPU."""
    masks: int = 1
    """A model with sliding-window layers has a second attention mask."""


@dataclass(frozen=True)
class ModelInfo:
    """What sizing needs to know of a GGUF."""

    weight_bytes: int
    layers: int
    n_ctx_train: int
    kv_bytes_per_token: int
    embeds: bool = False
    """Whether it makes vectors, and not text."""
    known_layout: Layout | None = field(default=None, compare=False, repr=False)

    @property
    def layout(self) -> Layout:
        """Where the tensors are not known, all layers are taken to be alike."""
        if self.known_layout:
            return self.known_layout
        weights = self.weight_bytes // (self.layers + 1)
        layer = Layer(weights, kv_per_token=self.kv_bytes_per_token // max(self.layers, 1))
        return Layout((*[layer] * self.layers, Layer(weights)))

    @property
    def state_bytes(self) -> int:
        """The recurrent state of one sequence."""
        return sum(layer.state for layer in self.layout.layers)

    def bytes_with(self, tokens: int) -> int:
        """The least memory that it takes with that many tokens in its pool."""
        states = self.state_bytes * (PARALLEL_CHOICES[-1] + IDLE_RECURRENT_SLOTS)
        return self.weight_bytes + states + tokens * self.kv_bytes_per_token + RESERVE


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes in one kind of memory."""

    fixed: int = 0
    per_token: int = 0

    def at(self, tokens: int) -> int:
        return self.fixed + tokens * self.per_token

    def tokens_in(self, free: int) -> float:
        """The result is negative if the fixed part alone is too large."""
        return (free - self.fixed) / max(self.per_token, 1)


@dataclass(frozen=True)
class EngineConfig:
    n_ctx: int
    kv_tokens: int
    first_cells: int
    parallel: int
    gpu_layers: int = 0
    gpu_split: tuple[int, ...] = ()
    """How many of `gpu_layers` each GPU takes."""
    cpu_experts: tuple[int, ...] = ()
    """The offloaded layers whose experts stay on the CPU."""
    on_gpu: float = 0.0
    """The fraction of the layers on the GPU. A layer without its experts counts by its bytes."""
    ram: Footprint = Footprint()
    vram: Footprint = Footprint()
    """Dedicated VRAM only: on a GPU that shares the RAM, everything is counted in `ram`."""


def plan_memory(
    info: ModelInfo,
    options: EngineOptions,
    free_ram: int,
    free_vram: int | Sequence[int],
    shares_ram: bool = False,
) -> EngineConfig:
    """`free_vram` has a number for each GPU, and is 0 or empty where there is none.

    With `shares_ram`, as on a Mac, `free_vram` only caps the part of the RAM that the GPU may use.
    """
    if options.n_ctx and options.kv_tokens and options.n_ctx > options.kv_tokens:
        raise ConfigError(
            f"n_ctx is {options.n_ctx:,} but kv_tokens is only {options.kv_tokens:,}; "
            "the pool must hold one whole request, so raise kv_tokens or lower n_ctx"
        )
    gpus = [free_vram] if isinstance(free_vram, int) else list(free_vram)
    if options.n_gpu_layers and not any(gpus):
        raise ModelError("n_gpu_layers asks for a GPU, but it has no free memory; free some")
    return _Planner(info, options, free_ram, gpus, shares_ram).plan()


@dataclass(frozen=True)
class _Placement:
    by_gpu: tuple[tuple[int, ...], ...] = ()
    """The indexes of each GPU's layers."""
    cpu_experts: frozenset[int] = frozenset()

    @property
    def offloaded(self) -> set[int]:
        return {index for indexes in self.by_gpu for index in indexes}


class _Planner:
    def __init__(
        self,
        info: ModelInfo,
        options: EngineOptions,
        free_ram: int,
        gpus: list[int],
        shares_ram: bool,
    ) -> None:
        self._info, self._options, self._layout = info, options, info.layout
        self._layers = self._layout.layers
        self._free_ram, self._gpus, self._shares_ram = free_ram, gpus, shares_ram
        self._least_parallel = options.parallel or PARALLEL_CHOICES[-1]

    def plan(self) -> EngineConfig:
        options = self._options
        longest = min(self._info.n_ctx_train, DEFAULT_CONTEXT)
        given = options.n_ctx or (min(longest, options.kv_tokens) if options.kv_tokens else None)
        placement = self._place(given)
        on_gpu = self._fraction_on_gpu(placement)
        parallel = options.parallel or self._parallel(placement, given or longest, on_gpu)
        ram = self._ram(placement, parallel)
        held = _usable_cells(self._tokens_held(placement, parallel))
        n_ctx = given or min(longest, held)

        # Spare VRAM is of no use to anyone else, and growing costs a GPU its captured graphs.
        all_in_vram = on_gpu == 1 and not self._shares_ram
        preferred = n_ctx * (8 if all_in_vram else 2)
        copy = GROWTH_COPY * self._info.kv_bytes_per_token
        grows_to = _usable_cells((self._free_ram - ram.fixed) / max(ram.per_token + copy, 1))
        spare = _usable_cells(min(held, self._tokens_in_vram(placement, parallel, SPARE_MARGIN)))
        kv_tokens = options.kv_tokens or max(n_ctx, min(preferred, spare, grows_to))
        first_cells = _first_cells(kv_tokens, 4 * FIRST_POOL if all_in_vram else FIRST_POOL)
        vram = []
        if placement.offloaded and not self._shares_ram:
            vram = self._vram(placement, parallel)
            if kv_tokens > grows_to:
                # RAM has no room for the copy, so the cache starts at a size that needs none.
                first_cells = min(kv_tokens, held)
        return EngineConfig(
            n_ctx,
            kv_tokens,
            first_cells,
            parallel,
            gpu_layers=len(placement.offloaded),
            gpu_split=tuple(map(len, placement.by_gpu)),
            cpu_experts=tuple(sorted(placement.cpu_experts)),
            on_gpu=on_gpu,
            ram=ram,
            vram=Footprint(sum(gpu.fixed for gpu in vram), sum(gpu.per_token for gpu in vram)),
        )

    def _place(self, n_ctx: int | None) -> _Placement:
        every, asked = len(self._layers), self._options.n_gpu_layers
        if asked == 0 or not any(self._gpus):
            return _Placement()
        cells = _round_up(n_ctx or min(self._info.n_ctx_train, SHORTEST_GPU_CONTEXT))
        if asked is not None:
            return self._spread(every if asked < 0 else min(asked, every), cells)
        whole = self._spread(every, cells)
        if self._tokens_in_vram(whole, self._least_parallel) >= cells:
            return whole
        cells = _round_up(n_ctx or min(self._info.n_ctx_train, SPLIT_CONTEXT))
        for count in range(every, 0, -1):
            placement = self._move_experts(self._spread(count, cells), cells)
            if self._tokens_in_vram(placement, self._least_parallel) >= cells:
                return placement
        return _Placement()

    def _spread(self, count: int, cells: int) -> _Placement:
        """Divide the last `count` layers among the GPUs, in proportion to their free memory."""
        first = len(self._layers) - count
        sizes = [layer.weights + cells * layer.kv_per_token for layer in self._layers[first:]]
        limits = list(accumulate(max(free - RESERVE, 1) for free in self._gpus))
        scale = limits[-1] / max(sum(sizes), 1)
        by_gpu: list[list[int]] = [[] for _ in limits]
        for offset, end in enumerate(accumulate(sizes)):
            middle = (end - sizes[offset] / 2) * scale
            by_gpu[bisect_right(limits[:-1], middle)].append(first + offset)
        return _Placement(tuple(map(tuple, by_gpu)))

    def _move_experts(self, placement: _Placement, cells: int) -> _Placement:
        """Keep on the CPU the experts of as few layers as make each GPU's part fit, or all."""
        moved = set()
        for gpu, indexes in enumerate(placement.by_gpu):
            use = self._gpu_footprint(indexes, frozenset(), self._least_parallel, uploads=gpu == 0)
            excess = use.at(cells) - self._gpus[gpu]
            for index in indexes:
                if excess > 0 and self._layers[index].experts:
                    moved.add(index)
                    excess -= self._layers[index].experts
        return _Placement(placement.by_gpu, frozenset(moved))

    def _parallel(self, placement: _Placement, n_ctx: int, on_gpu: float) -> int:
        """The most sequences whose recurrent states don't shorten the context."""
        most = PARALLEL_CHOICES[0] if on_gpu == 1 else CPU_PARALLEL
        wanted = min(n_ctx, self._tokens_held(placement, self._least_parallel))
        return next(
            count
            for count in PARALLEL_CHOICES
            if count <= most and self._tokens_held(placement, count) >= wanted
        )

    def _fraction_on_gpu(self, placement: _Placement) -> float:
        split = (self._layers[index] for index in placement.cpu_experts)
        left_behind = sum(layer.experts / layer.weights for layer in split)
        return (len(placement.offloaded) - left_behind) / len(self._layers)

    def _tokens_held(self, placement: _Placement, parallel: int) -> float:
        """The largest KV cache that both VRAM and RAM have room for."""
        tokens = self._tokens_in_vram(placement, parallel)
        ram = self._ram(placement, parallel)
        if ram.per_token or self._shares_ram or not placement.offloaded:
            tokens = min(tokens, ram.tokens_in(self._free_ram) / (1 + GROWTH_COPY))
        return tokens

    def _tokens_in_vram(self, placement: _Placement, parallel: int, margin: int = 0) -> float:
        uses = zip(self._vram(placement, parallel), self._gpus, strict=False)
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
        """For prefill, llama.cpp `uploads` the CPU's weights to the first GPU, one by one."""
        if not indexes:
            return Footprint()
        layers = [self._layers[index] for index in indexes]
        weights = sum(layer.weights for layer in layers)
        weights -= sum(self._layers[index].experts for index in cpu_experts.intersection(indexes))
        if uploads:
            # The largest tensor, a merged gate and up projection, is up to two thirds of a layer.
            weights += max((layer.weights for layer in self._layers[:-1]), default=0) * 2 // 3
        states = sum(layer.state for layer in layers) * (parallel + IDLE_RECURRENT_SLOTS)
        per_token = sum(layer.kv_per_token for layer in layers) + self._layout.masks * MASK_BYTES
        if (bits := KV_BITS[self._options.kv_type]) < 16:
            # CUDA's flash attention widens one layer's quantised cache to F16 at a time.
            per_token += int(max(layer.kv_per_token for layer in layers) * 16 / bits)
        return Footprint(RESERVE + weights + states, per_token)

    def _ram(self, placement: _Placement, parallel: int) -> Footprint:
        slots, offloaded = parallel + IDLE_RECURRENT_SLOTS, placement.offloaded
        if self._shares_ram or not offloaded:
            fixed = self._info.weight_bytes + self._info.state_bytes * slots
            return Footprint(RESERVE + fixed, self._info.kv_bytes_per_token)
        layers = [layer for index, layer in enumerate(self._layers) if index not in offloaded]
        fixed = self._layout.input_bytes
        fixed += sum(layer.weights + layer.state * slots for layer in layers)
        fixed += sum(self._layers[index].experts for index in placement.cpu_experts)
        return Footprint(RESERVE + fixed, sum(layer.kv_per_token for layer in layers))


def _usable_cells(tokens: float) -> int:
    # Mapped weights can be paged out, so a tight machine still gets a context of some use.
    return max(MIN_CONTEXT, int(tokens) // CELL_UNIT * CELL_UNIT)


def _first_cells(limit: int, most: int) -> int:
    """A size from which doubling arrives at `limit`, and never just below it: see `GROWTH_COPY`."""
    cells = limit
    while cells > max(most, CELL_UNIT):
        cells = _round_up(math.ceil(cells / 2))
    return cells


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / CELL_UNIT) * CELL_UNIT
