"""Planning a load: the free memory, and what the model, its mmproj and its draft would take."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from simonlm.capabilities import Capability
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.devices import Gpu
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.llama.meter import LlamaMeter, measure_mmproj
from simonlm.engine.memory_plan import (
    Device,
    EngineConfig,
    ModelInfo,
    plan_memory,
    reduced_concurrency,
)
from simonlm.engine.memory_usage import Budget, Usage
from simonlm.engine.options import EngineOptions
from simonlm.engine.placement import Placement
from simonlm.errors import ModelError, SimonError

log = logging.getLogger(__name__)

DRAFT_KV_TOKENS = 2048
"""The draft model sees only the end of each reply, so its KV cache is small and never grows."""


@dataclass(frozen=True)
class LoadPlan:
    path: Path
    info: ModelInfo
    options: EngineOptions
    gpus: Sequence[Gpu]
    """The devices that the indexes of `config.placement` refer to."""
    config: EngineConfig
    draft: "LoadPlan | None" = None
    is_draft: bool = False

    @property
    def mmproj_gpu(self) -> Gpu | None:
        return _preferred_gpu(self.gpus) if self.config.mmproj is Device.GPU else None


def plan_load(path: Path, options: EngineOptions, draft_path: Path | None = None) -> LoadPlan:
    info, gpus = read_model_info(path), _usable_gpus(options)
    budget = Budget(
        ram=min(free := machine.free_memory(), options.ram or free),
        vram=tuple(gpu.usable_bytes(options.vram_margin_bytes) for gpu in gpus),
        unified=tuple(index for index, gpu in enumerate(gpus) if gpu.shares_ram),
    )
    mmproj = None
    if options.mmproj:
        mmproj = measure_mmproj(
            options.mmproj, options.image_max_tokens, gpus, _preferred_gpu(gpus)
        )
    draft = draft_usage = None
    if draft_path and info.task is Capability.CHAT:
        try:
            draft, draft_usage = _plan_draft(draft_path, options, gpus)
        except SimonError as error:
            warn_of_no_draft(path, draft_path, str(error))
    with closing(LlamaMeter(path, info, options, gpus)) as meter:
        config = plan_memory(info, options, budget, meter, mmproj, draft_usage)
    if draft and not config.draft:
        warn_of_no_draft(path, draft.path, "it doesn't fit in memory beside it")
        draft = None
    elif draft and config.draft is Device.CPU:
        draft = replace(draft, config=replace(draft.config, placement=Placement(), on_gpu=0))
    return LoadPlan(path, info, options, gpus, config, draft)


def warn_of_no_draft(target: Path, draft: Path, problem: str) -> None:
    """A draft model only adds speed, so a problem with it is no error."""
    log.warning("%s runs without its draft, %s: %s", target, draft, problem)


def _plan_draft(path: Path, target: EngineOptions, gpus: Sequence[Gpu]) -> tuple[LoadPlan, Usage]:
    """Plan the whole draft model on one GPU, if there is any."""
    info, chosen = read_model_info(path), _preferred_gpu(gpus)
    unset = {"lora": (), "mmproj": None, "kv_type": "f16", "backend_sampling": False}
    options = target.model_copy(update=unset)
    placement = Placement(tuple(len(info.layers) if gpu is chosen else 0 for gpu in gpus))
    concurrency = reduced_concurrency(target.parallel, recurrent=False)
    with closing(LlamaMeter(path, info, options, gpus)) as meter:
        if info.task is not Capability.CHAT or meter.recurrent:
            raise ModelError("it isn't a chat model that can be rewound")
        usage = meter.measure(placement, DRAFT_KV_TOKENS, concurrency)
    config = EngineConfig(
        n_ctx=min(DRAFT_KV_TOKENS, info.n_ctx_train),
        kv_tokens=DRAFT_KV_TOKENS,
        initial_cells=DRAFT_KV_TOKENS,
        parallel=concurrency.parallel,
        slots=concurrency.slots,
        outputs=concurrency.outputs,
        placement=placement,
        on_gpu=placement.fraction_on_gpu(info.layers),
    )
    return LoadPlan(path, info, options, gpus, config, is_draft=True), usage


def _preferred_gpu(gpus: Sequence[Gpu]) -> Gpu | None:
    """An mmproj or a draft model goes on the emptiest GPU, and a local one if there is any."""
    return max(gpus, key=lambda gpu: (not gpu.server, gpu.free_bytes), default=None)


def _usable_gpus(options: EngineOptions) -> list[Gpu]:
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
