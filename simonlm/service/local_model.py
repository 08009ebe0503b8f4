"""The state of one local model, which pool.py changes."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.llama.header import file_stamps
from simonlm.errors import CantFetch, SimonError
from simonlm.service.downloads import Downloads, Failure
from simonlm.service.memory_budget import Reservation
from simonlm.service.model_status import ModelState, path_on_disk
from simonlm.service.target import Backoff
from simonlm.settings import Settings
from simonlm.worker.ipc import ChildProcess
from simonlm.worker.loaded_files import LoadedFiles
from simonlm.worker.messages import FetchedModel
from simonlm.worker.worker import ThreadShareSender, Worker


class Stage(Enum):
    """The steps of a load, in order. Its success, failure or cancellation leads back to `IDLE`."""

    IDLE = auto()
    INSPECTING = auto()
    FETCHING = auto()
    """The GGUF is missing or can't be read, so `Downloads` fetches it or says why it can't."""
    WAITING_FOR_MEMORY = auto()
    STARTING = auto()


@dataclass(eq=False)
class LocalModel:
    downloads: Downloads
    stage: Stage = Stage.IDLE
    fetched: FetchedModel | None = None
    files: LoadedFiles | None = None
    """The files of the last load, even if it failed."""
    changing: list[Path] = field(default_factory=list)
    """Files that have just changed. The next load waits until they are still."""
    max_vram: int = 0
    """The bytes of VRAM that the model could use if no other model were loaded."""
    n_ctx: int | None = None
    """The context length of the model's last load."""
    worker: Worker | None = None
    loading: asyncio.Task[Worker | None] | None = None
    """The task that fetches the model, waits for memory and starts the worker."""
    inspector: ChildProcess | None = None
    """The process that has inspected the GGUF, until it is given the model to load."""
    thread_share: ThreadShareSender = field(default_factory=ThreadShareSender)
    """Tells the process that is loading the model what share of the cores to use."""
    load_failure: Failure | None = None
    queued: set[object] = field(default_factory=set)
    admitted: set[object] = field(default_factory=set)
    """The requests that may use the worker now. Those that wait for a load are in `queued`."""
    draining: bool = False
    """Whether new requests are held back, so that the model can unload when its replies end."""
    stop_reason: str = ""
    """If set, the model unloads as soon as it is idle, and the log gives this reason."""
    keep_alive: float | None = None
    """The idle time that a request has asked for."""
    last_used: float = 0.0
    loads: int = 0
    restarts: int = 0
    restart_backoff: Backoff = field(default_factory=lambda: Backoff(failures_without_delay=2))

    @property
    def name(self) -> str:
        return self.downloads.name

    @property
    def entry(self) -> ModelEntry:
        return self.downloads.entry

    @property
    def state(self) -> ModelState:
        if self.loaded:
            return "loaded"
        if self.downloads.running == "weights":
            return progress.stage if (progress := self.downloads.running_progress) else "loading"
        if self.stage is not Stage.IDLE:
            return "loading"
        if self.problem:
            return "failed"
        return "on_disk" if self.downloads.stamps else "not_downloaded"

    @property
    def failure(self) -> Failure | None:
        """Why the last download or load failed, unless the GGUF has come or changed since."""
        failures = filter(None, (self.downloads.failures.get("weights"), self.load_failure))
        return next((each for each in failures if each.stamps == self.downloads.stamps), None)

    @property
    def problem(self) -> str:
        if failure := self.failure:
            return str(failure.error)
        if not self.loaded and (path := self.entry.path) and not file_stamps(path):
            return f"{self.name} is unavailable: its file is missing; restore it or correct `path`"
        return ""

    @property
    def mmproj_problem(self) -> str:
        failure = self.downloads.failures.get("mmproj")
        return str(failure.error) if failure and "mmproj" in self.downloads.needs else ""

    @property
    def loaded(self) -> bool:
        return bool(self.worker and self.worker.alive)

    @property
    def busy(self) -> bool:
        return bool(self.admitted or (self.worker and self.worker.jobs))

    @property
    def preparing(self) -> bool:
        """Whether the model is being converted or loaded, both of which use CPU cores."""
        stages = [progress.stage for progress in self.downloads.progress.values()]
        return self.stage is Stage.STARTING or "converting" in stages

    @property
    def reservation(self) -> Reservation:
        assert self.worker
        config = self.worker.config
        tokens = max(config.n_ctx, self.worker.heartbeat.kv_cells)
        ram, vram = config.ram.at(tokens), config.vram.at(tokens)
        return Reservation(ram + vram, vram / (ram + vram), self.worker.private_bytes)

    def changed_files(self, settings: Settings) -> list[Path]:
        """All of the model's files, if any has changed since they were loaded."""
        folder, fetched = self.entry.path, self.fetched
        # A folder may now hold another GGUF, or new safetensors to convert.
        if (
            fetched
            and folder
            and folder.is_dir()
            and path_on_disk(self.entry, settings) != fetched.path
        ):
            return list(folder.glob("*"))
        return self.files.paths if self.files and self.files.changed else []

    def idle_seconds(self, settings: Settings) -> float:
        if self.keep_alive is not None:
            return self.keep_alive
        return self.entry.idle_seconds_under(settings) or math.inf

    def seconds_to_unload(self, settings: Settings) -> float | None:
        """None while the model is busy or not loaded, and if it never unloads."""
        if self.busy or not self.loaded:
            return None
        if self.stop_reason:
            return 0.0
        if (seconds := self.idle_seconds(settings)) == math.inf:
            return None
        return max(0.0, self.last_used + seconds - time.monotonic())

    def recent_fetch_failure(self, seconds: float) -> SimonError | None:
        if not (failure := self.failure) or not failure.is_within(seconds):
            return None
        return failure.error if isinstance(failure.error, CantFetch) else None
