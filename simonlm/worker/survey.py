"""Fetching a model and measuring it, unless this machine could never hold it."""

from collections.abc import Callable

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import fetch
from simonlm.catalogue.progress import FetchCallbacks, Progress, format_size
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.header import file_stamps, read_model_info
from simonlm.engine.memory_plan import MIN_CONTEXT, ModelInfo
from simonlm.errors import CantFetch, ModelError, TooLarge
from simonlm.settings import Settings
from simonlm.worker.messages import FetchedModel


def fetch_and_inspect(
    entry: ModelEntry, settings: Settings, report: Callable[[Progress], None]
) -> FetchedModel:
    layers = entry.gpu_layers_under(settings)

    def gpus() -> list[devices.Gpu]:
        return [] if layers == 0 else [gpu for gpu in devices.gpus() if not gpu.shares_ram]

    vram = sum(gpu.total_bytes for gpu in gpus())

    def require_room(info: ModelInfo) -> None:
        window = entry.n_ctx_under(settings) or min(info.n_ctx_train, MIN_CONTEXT)
        needed, ram = info.bytes_with(window), machine.ram_for_models(settings.max_memory_bytes)
        if needed > ram + vram:
            pool = f" and {window:,} tokens of context" if info.kv_bytes_per_token else ""
            raise TooLarge(
                f"it needs {format_size(needed)} of memory for {format_size(info.weight_bytes)} of "
                f"weights{pool}, and models may have {format_size(ram)} of RAM and "
                f"{format_size(vram)} of VRAM here; choose a smaller model, quantisation or n_ctx"
            )

    try:
        path = fetch(
            entry, settings, FetchCallbacks(report, lambda n: require_room(ModelInfo(n, 0, 0, 0)))
        )
    except CantFetch:
        raise
    except ModelError as error:
        raise CantFetch(str(error)) from None
    stamps = file_stamps(path)
    try:
        info = read_model_info(path, entry.kv_type)
    except ModelError as error:
        raise (error if path.exists() else CantFetch(str(error))) from None
    require_room(info)
    return FetchedModel(path, info, sum(gpu.free_bytes for gpu in gpus()), vram, stamps)
