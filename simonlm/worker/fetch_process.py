"""The child process that downloads or converts a model, and inspects its GGUF header.

In a child, the work can be stopped at any moment, and its memory is freed when it ends.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from simonlm import logs
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import fetch
from simonlm.catalogue.progress import FetchCallbacks, Progress, format_size
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.header import file_stamps, read_model_info
from simonlm.engine.memory_plan import MIN_CONTEXT, ModelInfo
from simonlm.errors import CantFetch, ModelError, SimonError, TooLarge
from simonlm.settings import Settings
from simonlm.worker.ipc import ParentConnection
from simonlm.worker.messages import FetchedModel

PROGRESS_INTERVAL_SECONDS = 0.25
CONVERSION_NICENESS = 10


def fetch_and_inspect(
    entry: ModelEntry, settings: Settings, report: Callable[[Progress], None]
) -> FetchedModel:
    """Raises `TooLarge`, before the download if possible, when the model can never fit here."""
    gpu_layers = entry.gpu_layers_under(settings)

    def gpus() -> list[devices.Gpu]:
        return [] if gpu_layers == 0 else [gpu for gpu in devices.gpus() if not gpu.shares_ram]

    vram = sum(gpu.total_bytes for gpu in gpus())

    def check_fits(info: ModelInfo) -> None:
        n_ctx = entry.n_ctx_under(settings) or min(info.n_ctx_train, MIN_CONTEXT)
        needed, ram = info.min_bytes(n_ctx), machine.ram_for_models(settings.max_memory_bytes)
        if needed > ram + vram:
            context = f" and {n_ctx:,} tokens of context" if info.kv_bytes_per_token else ""
            raise TooLarge(
                f"it needs {format_size(needed)} of memory for {format_size(info.weight_bytes)} of "
                f"weights{context}, and models may have {format_size(ram)} of RAM and "
                f"{format_size(vram)} of VRAM here; choose a smaller model, quantisation or n_ctx"
            )

    callbacks = FetchCallbacks(report, lambda size: check_fits(ModelInfo(size, 0, 0, 0)))
    try:
        path = fetch(entry, settings, callbacks)
    except CantFetch:
        raise
    except ModelError as error:
        raise CantFetch(str(error)) from None
    stamps = file_stamps(path)
    try:
        info = read_model_info(path, entry.kv_type)
    except ModelError as error:
        raise (error if path.exists() else CantFetch(str(error))) from None
    check_fits(info)
    return FetchedModel(path, info, sum(gpu.free_bytes for gpu in gpus()), vram, stamps)


def main() -> None:
    parent = ParentConnection()
    if (task := parent.receive()) is None:
        return
    entry, settings = task
    logs.configure(settings.log_level, settings.log_json)
    # An exception, unlike a kill, lets the download and the converter remove their scratch files.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=_listen, args=(parent,), daemon=True).start()
    stage, next_report_at = "", 0.0

    def report(progress: Progress) -> None:
        nonlocal stage, next_report_at
        if progress.stage == "converting" and stage != "converting":
            _lower_priority()
        if progress.stage != stage or not progress.done or time.monotonic() > next_report_at:
            stage, next_report_at = progress.stage, time.monotonic() + PROGRESS_INTERVAL_SECONDS
            parent.send(progress)

    try:
        parent.send(fetch_and_inspect(entry, settings, report))
    except SimonError as error:
        parent.send(error)


def _lower_priority() -> None:
    """Quantisation can't release threads once it has begun, so it runs at a low priority."""
    with suppress(OSError):
        os.nice(CONVERSION_NICENESS)
        # With Linux's autogroups, `nice` counts only within a session, and we have our own session.
        Path("/proc/self/autogroup").write_text(str(CONVERSION_NICENESS))


def _listen(parent: ParentConnection) -> None:
    """Apply each `ThreadShare`, and interrupt the fetch when the server closes the connection."""
    while (share := parent.receive()) is not None:
        machine.core_share.parts = share.parts
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
        os._exit(0)  # The interrupt from `_listen` can still arrive after `main` has returned.
    os._exit(0)
