"""Fetching a model and measuring it, unless this machine could never hold it."""

from collections.abc import Callable

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import fetch
from simonlm.catalogue.progress import Progress, Watcher, size_text
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.header import file_stamps, read_shape
from simonlm.engine.sizing import SMALLEST_WINDOW, Shape
from simonlm.errors import CantFetch, ModelError, TooLarge
from simonlm.settings import Settings
from simonlm.worker.messages import Fetched


def ram_for_models(settings: Settings) -> int:
    total = machine.total_memory()
    return min(total, settings.max_memory_bytes or total)


def survey(entry: ModelEntry, settings: Settings, report: Callable[[Progress], None]) -> Fetched:
    layers = entry.gpu_layers_under(settings)

    def gpus() -> list[devices.Gpu]:
        return [] if layers == 0 else [gpu for gpu in devices.gpus() if not gpu.shares_ram]

    vram = sum(gpu.total_bytes for gpu in gpus())

    def require_room(shape: Shape) -> None:
        window = entry.n_ctx_under(settings) or min(shape.window, SMALLEST_WINDOW)
        needed, ram = shape.bytes_with(window), ram_for_models(settings)
        if needed > ram + vram:
            pool = f" and {window:,} tokens of context" if shape.kv_bytes_per_token else ""
            raise TooLarge(
                f"it needs {size_text(needed)} of memory for {size_text(shape.weight_bytes)} of "
                f"weights{pool}, and models may have {size_text(ram)} of RAM and "
                f"{size_text(vram)} of VRAM here; choose a smaller model, quantisation or n_ctx"
            )

    try:
        path = fetch(entry, settings, Watcher(report, lambda n: require_room(Shape(n, 0, 0, 0))))
    except CantFetch:
        raise
    except ModelError as error:
        raise CantFetch(str(error)) from None
    stamps = file_stamps(path)
    try:
        shape = read_shape(path, entry.kv_type)
    except ModelError as error:
        raise (error if path.exists() else CantFetch(str(error))) from None
    require_room(shape)
    return Fetched(path, shape, sum(gpu.free_bytes for gpu in gpus()), vram, stamps)
