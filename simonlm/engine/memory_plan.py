"""Memory planning: what goes on the GPUs, and how large the context and the KV cache may be.

This is the policy. The sizes come from a `Meter`, which asks llama.cpp. When VRAM is short, the
plan gives way as llama.cpp's `--fit` does: first the context, then a mixture's experts, then whole
layers. The KV cache starts at `initial_cells` and doubles up to `kv_tokens`.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from enum import Enum

from simonlm.capabilities import Capability
from simonlm.engine.memory_usage import Budget, Concurrency, Footprint, Meter, Usage
from simonlm.engine.options import EngineOptions
from simonlm.engine.placement import Layer, Placement, Placer, largest
from simonlm.errors import ConfigError, ModelError

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768
DEFAULT_ENCODER_CONTEXT = 2048
"""An encoder's input must fit in one batch, whose buffers are large."""
INITIAL_CELLS = 4096
"""A KV cache in RAM starts with up to this many cells."""
MIN_CONTEXT = 2048
MIN_OFFLOAD_CONTEXT = 4096
"""The context length shrinks to this many tokens before any weights stay on the CPU."""
CPU_EXPERTS_CONTEXT = 8192
"""The context length to keep, if the price is only more of a mixture's experts on the CPU."""
CELL_ALIGNMENT = 256  # llama.cpp rounds the KV cache's size up to a multiple of this.
MAX_MEASURED_CELLS = 2**20
"""Even a context that is only measured allocates a record for each cell."""
MAX_BATCH_TOKENS = 512
PARALLEL_CANDIDATES = (32, 16, 8, 4)
MAX_CPU_PARALLEL = 8
MAX_CHECKPOINTS = 8
"""A slot keeps this many copies of its recurrent state or window in RAM, to resume prompts from."""
MAX_SNAPSHOTS = 3
"""A hybrid keeps its states after this many of a step's last tokens, to roll a draft back.

Each prefill step writes them all. This is also llama-server's longest draft by default.
"""
SNAPSHOT_ARCHITECTURES = ("qwen35", "qwen35moe", "lfm2", "nemotron_h")
"""llama.cpp's rollback is experimental, so it serves only the hybrids that our tests run it on."""
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")
"""Those whose MTP head has been compared with llama-server's. Heads differ in how they are run."""
MAX_ALTERNATIVES = 3
"""How many `Alternative`s a step may verify. Each takes one of the slots."""
ALTERNATIVE_ARCHITECTURES = ("llama", "smollm3", "qwen3", "granite")
"""Only tested architectures get alternatives, since some abort on a token with several seq_ids."""
PROCESS_BYTES = 256 * 2**20
"""What a model's process takes outside llama.cpp's figures: Python, vocabularies and logits."""
GROWTH_COPY_RATIO = 2 / 3
"""A growing KV cache is copied through RAM. The last copy is a little over half its final size."""


@dataclass(frozen=True)
class ModelInfo:
    """The facts in a GGUF's header that memory planning and the lists of models need."""

    weight_bytes: int
    n_ctx_train: int
    task: Capability = Capability.CHAT
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    """The output layer comes last."""
    input_bytes: int = 0
    """Embedding tables, which llama.cpp always keeps on the CPU."""
    architecture: str = ""
    parameters: int = 0
    width: int = 0
    quantisation: str = ""
    """The type that holds the most weights, such as Q4_K."""
    has_mtp_head: bool = False

    def default_n_ctx(self, kv_tokens: int | None) -> int:
        """The context length if no setting gives one, and if the memory allows it."""
        if self.task is not Capability.CHAT:
            return min(self.n_ctx_train, DEFAULT_ENCODER_CONTEXT)
        return min(self.n_ctx_train, DEFAULT_CONTEXT, kv_tokens or DEFAULT_CONTEXT)


class Device(Enum):
    """Where an mmproj or a draft model runs."""

    CPU = "CPU"
    GPU = "GPU"


@dataclass(frozen=True)
class EngineConfig:
    n_ctx: int  # The context length of one request.
    kv_tokens: int  # The maximum size of the KV cache, which all requests share.
    initial_cells: int
    parallel: int
    slots: int = 0
    outputs: int = 0
    placement: Placement = Placement()
    on_gpu: float = 0.0
    """The fraction of the layers on the GPU."""
    ram: Footprint = Footprint()
    vram: Footprint = Footprint()
    """Dedicated VRAM only: on a GPU that shares the RAM, everything is counted in `ram`."""
    kv_bytes_per_token: int = 0
    mmproj: Device | None = None
    draft: Device | None = None
    window_cells: int = 0
    snapshots: int = 0
    state_bytes: int = 0
    """What the KV cache takes at any size: recurrent states and their snapshots, or windows."""
    mtp: bool = False
    alternatives: int = 0

    @property
    def gpu_layers(self) -> int:
        return self.placement.gpu_layers

    @property
    def concurrency(self) -> Concurrency:
        return Concurrency(
            self.parallel, self.slots, self.outputs, self.window_cells, self.snapshots, self.mtp
        )


def plan_memory(
    info: ModelInfo,
    options: EngineOptions,
    budget: Budget,
    meter: Meter,
    mmproj: Usage | None = None,
    draft: Usage | None = None,
) -> EngineConfig:
    """`mmproj` and `draft` are what those would take on a GPU, if there is one.

    An mmproj goes on the GPU if all the layers fit beside it, and else in RAM. A draft model takes
    only what a request of the full length leaves, on the GPU or else in RAM, or is left out.
    With no draft model, an MTP head takes that room. A hybrid's snapshots take what then remains.
    """
    if options.n_ctx and options.kv_tokens and options.n_ctx > options.kv_tokens:
        raise ConfigError(
            f"n_ctx is {options.n_ctx:,} but kv_tokens is only {options.kv_tokens:,}; "
            "the KV cache must hold one whole request, so raise kv_tokens or lower n_ctx"
        )
    planner = _Planner(info, options, budget, meter, Usage(0, (0,) * len(budget.vram)))
    planner = planner.beside(Usage(PROCESS_BYTES), Device.CPU)
    mmproj_device = None
    if mmproj:
        fits = budget.vram and planner.beside(mmproj, Device.GPU).offloads_everything()
        mmproj_device = Device.GPU if fits else Device.CPU
        planner = planner.beside(mmproj, mmproj_device)
    config, draft_device = planner.plan(), None
    for device in (Device.GPU, Device.CPU) if config.gpu_layers else (Device.CPU,):
        if draft and (with_draft := planner.beside(draft, device)).holds(config, config.n_ctx):
            planner, draft_device = with_draft, device
            config = planner.size_kv_cache(config.placement, config.concurrency, config.n_ctx)
            break
    if not draft_device:
        config = planner.add_mtp_head(config)
    drafts_on_cpu = options.speculative and not config.gpu_layers
    if drafts_on_cpu and info.architecture in ALTERNATIVE_ARCHITECTURES:
        spare_slots = (config.slots - config.parallel) // 4  # The rest keep cached prefixes.
        config = replace(config, alternatives=min(MAX_ALTERNATIVES, spare_slots))
    return replace(planner.add_snapshots(config), mmproj=mmproj_device, draft=draft_device)


def footprint_on_cpu(info: ModelInfo, options: EngineOptions, meter: Meter) -> Footprint:
    """The least memory that a model needs, wherever it goes."""
    concurrency = reduced_concurrency(options.parallel, meter.recurrent)
    if info.task is not Capability.CHAT:
        cells = _fixed_context(info, options)
        return Footprint(PROCESS_BYTES + meter.measure(Placement(), cells, concurrency).ram)
    ends = MIN_CONTEXT, DEFAULT_CONTEXT
    small, large = (meter.measure(Placement(), cells, concurrency) for cells in ends)
    return Footprint.through(ends, small.ram, large.ram).plus(PROCESS_BYTES)


@dataclass(frozen=True)
class _Planner:
    info: ModelInfo
    options: EngineOptions
    budget: Budget
    meter: Meter
    others: Usage
    """What the process, the mmproj and the draft model take of the budget."""

    def beside(self, other: Usage, device: Device) -> "_Planner":
        ram, vram = self.others.ram + other.ram, self.others.vram
        if device is Device.CPU:
            return replace(self, others=Usage(ram + sum(other.vram), vram))
        return replace(self, others=Usage(ram, tuple(map(sum, zip(vram, other.vram, strict=True)))))

    def offloads_everything(self) -> bool:
        placer, n_layers = self._placer(self._min_cells), len(self.info.layers)
        if self._requested_layers not in (None, n_layers) or min(placer.free) < 0:
            return False
        return placer.fits(placer.whole_layers(n_layers))

    def holds(self, config: EngineConfig, tokens: int) -> bool:
        cells = _round_up(tokens)
        placement, concurrency = config.placement, config.concurrency
        in_ram = self.budget.in_ram(self._usage(placement, cells, concurrency))
        return in_ram <= self.budget.ram and self._max_cells(placement, concurrency, cells) >= cells

    def first_that_fits(self, config: EngineConfig, richer: list[EngineConfig]) -> EngineConfig:
        """The first of `richer` that keeps the context length and any `kv_tokens`, or `config`."""
        tokens = min(self.options.kv_tokens or config.n_ctx, MAX_MEASURED_CELLS)
        for each in richer:
            if self.holds(each, tokens):
                return self.size_kv_cache(each.placement, each.concurrency, each.n_ctx)
        return config

    def add_mtp_head(self, config: EngineConfig) -> EngineConfig:
        info, options = self.info, self.options
        is_usable = info.has_mtp_head and info.architecture in MTP_ARCHITECTURES
        if not (is_usable and info.task is Capability.CHAT and options.speculative and options.mtp):
            return config
        try:
            return self.first_that_fits(config, [replace(config, mtp=True)])
        except ModelError as error:
            log.warning("The model runs without its MTP head: %s", error)
            return config

    def add_snapshots(self, config: EngineConfig) -> EngineConfig:
        """A snapshot is as large as all slots' states. Together they never exceed the weights."""
        has_drafts = self.options.speculative or self.options.force_tokens
        is_chat = self.info.task is Capability.CHAT
        if not (has_drafts and is_chat and self.info.architecture in SNAPSHOT_ARCHITECTURES):
            return config
        most = min(MAX_SNAPSHOTS, self.info.weight_bytes // max(config.state_bytes, 1))
        richer = [replace(config, snapshots=count) for count in range(most, 0, -1)]
        budget = self.budget
        if budget.unified or config.gpu_layers < len(self.info.layers):
            # No plan counts the checkpoints, or the copy of the states that a growth or a redone
            # step makes. They use the spare RAM, so snapshots must leave them that much.
            budget = replace(budget, ram=budget.ram - (MAX_CHECKPOINTS + 1) * config.state_bytes)
        return replace(self, budget=budget).first_that_fits(config, richer)

    def plan(self) -> EngineConfig:
        placement, fixed = self._place(), _fixed_context(self.info, self.options)
        if self.info.task is not Capability.CHAT:
            usage = self._usage(placement, fixed, self._least)
            ram, vram = self.budget.in_ram(usage), self.budget.in_dedicated_vram(usage)
            config = EngineConfig(fixed, fixed, fixed, 1, ram=Footprint(ram), vram=Footprint(vram))
            on_gpu = placement.fraction_on_gpu(self.info.layers)
            return replace(config, placement=placement, on_gpu=on_gpu)
        wanted = fixed or self.info.default_n_ctx(None)
        concurrency = self._concurrency(placement, _round_up(wanted))
        # Mapped weights can be paged out, so even a machine short of RAM gets `MIN_CONTEXT`.
        cells = max(MIN_CONTEXT, self._max_cells(placement, concurrency, _round_up(wanted)))
        return self.size_kv_cache(placement, concurrency, fixed or min(wanted, cells))

    def size_kv_cache(
        self, placement: Placement, concurrency: Concurrency, n_ctx: int
    ) -> EngineConfig:
        on_gpu = placement.fraction_on_gpu(self.info.layers)
        # Be generous with VRAM: nothing else uses it, and growth discards a GPU's captured graphs.
        all_in_vram = on_gpu == 1 and not self.budget.unified
        wanted = self.options.kv_tokens or n_ctx * (8 if all_in_vram else 2)
        measured = _round_up(max(n_ctx, min(wanted, MAX_MEASURED_CELLS)))
        max_cells = max(_round_up(n_ctx), self._max_cells(placement, concurrency, measured))
        ram, vram, kv_cache = self._footprints(placement, concurrency, max_cells)
        growth_per_token = ram.per_token + GROWTH_COPY_RATIO * kv_cache.per_token
        growth_limit = _round_down((self.budget.ram - ram.fixed) / max(growth_per_token, 1))
        kv_tokens = self.options.kv_tokens or max(n_ctx, min(wanted, max_cells, growth_limit))
        least_cells = INITIAL_CELLS // 2 + 1  # Halving then stops at or below `INITIAL_CELLS`.
        if vram.fixed:
            # VRAM for a whole request is taken at once, or another model might take it first. So is
            # all of the KV cache, if RAM can't hold the copy that growth makes.
            least_cells = kv_tokens if kv_tokens > growth_limit else n_ctx
        return EngineConfig(
            n_ctx,
            kv_tokens,
            min(_initial_cells(kv_tokens, least_cells), max_cells),
            concurrency.parallel,
            concurrency.slots,
            concurrency.outputs,
            placement,
            on_gpu,
            ram,
            vram,
            kv_cache.per_token,
            window_cells=concurrency.window_cells,
            snapshots=concurrency.snapshots,
            state_bytes=kv_cache.fixed,
            mtp=concurrency.mtp,
        )

    @property
    def _least(self) -> Concurrency:
        """By default this is llama-server's: four slots and outputs, and a small SWA cache."""
        parallel = self.options.parallel or 2
        slots = parallel + 2
        least = Concurrency(parallel, slots, outputs=slots)
        window = 0 if self.meter.recurrent else self.meter.sliding_window
        window_cells = _round_up(window * slots + MAX_BATCH_TOKENS)
        if window and window_cells < self._min_cells:
            return replace(least, window_cells=window_cells)
        return least

    @property
    def _requested_layers(self) -> int | None:
        requested, n_layers = self.options.n_gpu_layers, len(self.info.layers)
        if requested is None:
            return None
        return n_layers if requested < 0 else min(requested, n_layers)

    @property
    def _min_cells(self) -> int:
        return self._cells_for(MIN_OFFLOAD_CONTEXT)

    def _cells_for(self, context: int) -> int:
        fixed = _fixed_context(self.info, self.options)
        if self.info.task is not Capability.CHAT:
            return fixed
        return _round_up(fixed or min(self.info.n_ctx_train, context))

    def _place(self) -> Placement:
        if not self.budget.vram:
            return Placement()
        layers, placer = self.info.layers, self._placer(self._min_cells)
        if (requested := self._requested_layers) is not None:
            return placer.whole_layers(requested)
        if self.offloads_everything():
            return placer.whole_layers(len(layers))
        if any(layer.experts for layer in layers):
            placement = self._placer(self._cells_for(CPU_EXPERTS_CONTEXT)).most_layers()
            if placement.gpu_layers == len(layers):
                return placement
        return placer.most_layers()

    def _placer(self, cells: int) -> Placer:
        free = self.budget.less(self.others).vram
        return Placer(self.info.layers, free, lambda trial: self._room(trial, cells, self._least))

    def _concurrency(self, placement: Placement, wanted: int) -> Concurrency:
        """The most sequences that leave as long a context as four would."""
        recurrent, requested = self.meter.recurrent, self.options.parallel
        on_gpu = placement.fraction_on_gpu(self.info.layers)
        limit = PARALLEL_CANDIDATES[0] if on_gpu == 1 else MAX_CPU_PARALLEL
        counts = [requested] if requested else [n for n in PARALLEL_CANDIDATES if n <= limit]
        choices = [_usual_concurrency(count, recurrent) for count in counts]
        choice = choices[0]
        if recurrent:  # Each sequence has a state, which takes memory from the context.
            cells = max(MIN_CONTEXT, self._max_cells(placement, choices[-1], wanted))
            holds = (each for each in choices if self._max_cells(placement, each, cells) >= cells)
            choice = next(holds, choices[-1])
        # The placement was found with the least concurrency, and must keep its context with more.
        cells = self._min_cells
        if placement.cpu_experts and placement.gpu_layers == len(self.info.layers):
            cells = self._cells_for(CPU_EXPERTS_CONTEXT)
        for each in (choice, reduced_concurrency(requested, recurrent)):
            if not placement.gpu_layers or min(self._room(placement, cells, each)) >= 0:
                return each
        return self._least

    def _max_cells(self, placement: Placement, concurrency: Concurrency, wanted: int) -> int:
        """The largest KV cache, up to `wanted`, that fits VRAM, and RAM even as it grows."""
        ram, _, _ = self._footprints(placement, concurrency, wanted)
        all_layers = placement.gpu_layers == len(self.info.layers)
        if ram.per_token and (self.budget.unified or not all_layers):
            tokens = (self.budget.ram - ram.fixed) / ram.per_token / (1 + GROWTH_COPY_RATIO)
            wanted = min(wanted, _round_down(tokens))
        if not placement.gpu_layers:
            return wanted

        def room(blocks: int) -> int:
            return min(self._room(placement, blocks * CELL_ALIGNMENT, concurrency))

        return largest(1, wanted // CELL_ALIGNMENT, room) * CELL_ALIGNMENT

    def _footprints(
        self, placement: Placement, concurrency: Concurrency, cells: int
    ) -> tuple[Footprint, Footprint, Footprint]:
        """Those in RAM and in dedicated VRAM, and that of the KV cache alone."""
        ends = MIN_CONTEXT, max(cells, 2 * MIN_CONTEXT)
        small, large = (self._usage(placement, end, concurrency) for end in ends)
        in_ram, in_vram = self.budget.in_ram, self.budget.in_dedicated_vram
        return (
            Footprint.through(ends, in_ram(small), in_ram(large)),
            Footprint.through(ends, in_vram(small), in_vram(large)),
            Footprint.through(ends, small.kv_cache, large.kv_cache),
        )

    def _room(self, placement: Placement, cells: int, concurrency: Concurrency) -> list[int]:
        used = self._usage(placement, cells, concurrency).vram
        # A GPU that holds nothing is never too full, however little it has free.
        return [
            free - size if size else max(free, 0)
            for free, size in zip(self.budget.vram, used, strict=True)
        ]

    def _usage(self, placement: Placement, cells: int, concurrency: Concurrency) -> Usage:
        usage = self.meter.measure(placement, cells, concurrency)
        return replace(self.beside(usage, Device.GPU).others, kv_cache=usage.kv_cache)


def reduced_concurrency(parallel: int | None, recurrent: bool) -> Concurrency:
    """The concurrency for when the usual one would leave more weights on the CPU."""
    parallel = parallel or (2 if recurrent else MAX_CPU_PARALLEL)
    slots = parallel + (2 if recurrent else 8)
    return Concurrency(parallel, slots, max(slots, 16))


def _usual_concurrency(parallel: int, recurrent: bool) -> Concurrency:
    slots = parallel + (4 if recurrent else 24)
    return Concurrency(parallel, slots, max(slots, 64))


def _fixed_context(info: ModelInfo, options: EngineOptions) -> int:
    """The context length, or 0 if it is left to the memory."""
    if info.task is not Capability.CHAT:
        return min(options.n_ctx or DEFAULT_ENCODER_CONTEXT, info.n_ctx_train)
    return options.n_ctx or (info.default_n_ctx(options.kv_tokens) if options.kv_tokens else 0)


def _initial_cells(limit: int, least: int) -> int:
    """A size that doubles to `limit`, never to just below it, as `GROWTH_COPY_RATIO` assumes."""
    cells = limit
    while least <= (half := _round_up(math.ceil(cells / 2))) < cells:
        cells = half
    return cells


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / CELL_ALIGNMENT) * CELL_ALIGNMENT


def _round_down(tokens: float) -> int:
    return max(0, int(tokens) // CELL_ALIGNMENT * CELL_ALIGNMENT)
