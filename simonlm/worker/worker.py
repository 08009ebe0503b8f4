"""The server's side: starts child processes, submits jobs to them, and kills any that hang."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, cast

import psutil

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import NO_CALLBACKS, Progress
from simonlm.engine.memory_plan import EngineConfig, ModelInfo
from simonlm.errors import CantFetch, ModelError, SimonError, Unavailable
from simonlm.events import Done, Event, Events
from simonlm.queries import Answer, Query, Result
from simonlm.request import ChatRequest
from simonlm.settings import Settings
from simonlm.worker.ipc import ChildProcess
from simonlm.worker.loaded_files import LoadedFiles
from simonlm.worker.messages import (
    FINAL_OUTPUTS,
    HEARTBEAT_SECONDS,
    Cancel,
    Description,
    Fetch,
    FetchedModel,
    Heartbeat,
    Inspect,
    LoadRequest,
    PrefillHint,
    Request,
    Submit,
    ThreadShare,
)
from simonlm.worker.output_queue import OutputQueue

log = logging.getLogger(__name__)

MAX_IDLE_CPU_FRACTION = 0.05  # A fetch that uses more of a core is busy, such as hashing a file.


class _ChildDied(ModelError):
    """A child exited, or was killed, before it answered."""


class ThreadShareSender:
    """Tells a child what share of its threads to use, on connecting and whenever that changes."""

    def __init__(self) -> None:
        self._share: ThreadShare | None = None
        self._child: ChildProcess | None = None

    def connect(self, child: ChildProcess | None) -> None:
        self._child = child
        if child and self._share:
            child.send(self._share)

    def send(self, share: ThreadShare) -> None:
        if self._child and share != self._share:
            self._child.send(share)
        self._share = share


async def fetch_model(
    entry: ModelEntry,
    settings: Settings,
    report: Callable[[Progress], None],
    shares: ThreadShareSender | None = None,
) -> FetchedModel:
    return cast(FetchedModel, await _fetch(Fetch(entry, settings), report, shares))


async def fetch_mmproj(
    entry: ModelEntry, settings: Settings, report: Callable[[Progress], None]
) -> Path | None:
    """None if the model's repository has no mmproj."""
    (path,) = await _fetch(Fetch(entry, settings, mmproj=True), report, None)
    return cast(Path | None, path)


async def _fetch(
    task: Fetch, report: Callable[[Progress], None], shares: ThreadShareSender | None
) -> Any:
    child = await _spawn("fetch_process")
    try:
        answer = await _ask(child, task, _Watchdog("fetching", task.settings), shares, report)
    except _ChildDied as error:
        raise CantFetch(str(error)) from None
    await child.close()
    return answer


async def inspect_model(
    path: Path, entry: ModelEntry, settings: Settings
) -> tuple[ChildProcess, FetchedModel] | None:
    """Inspect a model on disk in the process that can then load it, which saves a fetch process.

    Returns None if the GGUF has a problem. `fetch_model` then repairs or reports it.
    """
    child = await _spawn("model_process")
    try:
        fetched = await _ask(child, Inspect(path, entry, settings), _Watchdog("loading", settings))
    except _ChildDied as error:
        raise CantFetch(str(error)) from None
    except SimonError:
        return None
    return child, fetched


async def describe_model(path: Path, entry: ModelEntry, settings: Settings) -> Description:
    """Raises a `SimonError` if this llama.cpp can't load the GGUF."""
    child = await _spawn("describe_process")
    task = path, entry.template, entry.kv_type
    description = await _ask(child, task, _Watchdog("loading", settings))
    await child.close()
    return cast(Description, description)


async def read_headers(paths: list[Path], settings: Settings) -> list[ModelInfo | None]:
    """Read GGUFs' headers in one child process. An unreadable one gives None."""
    headers: list[ModelInfo | None] = []
    child = None
    for path in paths:
        try:
            child = child or await _spawn("describe_process")
            headers.append(await _ask(child, path, _Watchdog("loading", settings)))
        except SimonError:
            headers.append(None)
            child = None  # `_ask` has closed it.
    if child:
        await child.close()
    return headers


class Worker:
    """The handle on a loaded model's process: a `ChatRequest` goes in, and events come out."""

    def __init__(
        self, load: LoadRequest, files: LoadedFiles, child: ChildProcess, config: EngineConfig
    ) -> None:
        self.name = load.name
        self.config = config
        self.alive = True
        self.died_at: float | None = None
        self.heartbeat = Heartbeat()
        self.on_idle: Callable[[], None] = lambda: None
        """Called when the last job ends, and when the process dies."""
        self._child, self._files = child, files
        self._job_ids = itertools.count()
        self._jobs: dict[int, OutputQueue] = {}
        self._shares = ThreadShareSender()
        self._shares.connect(child)
        self._silent_seconds = 0.0
        self._cause_of_death = "died"
        self._listen_task = asyncio.create_task(self._listen())
        self._watch_task = asyncio.create_task(self._watch(load.settings.hang_seconds))

    @classmethod
    async def start(
        cls,
        load: LoadRequest,
        files: LoadedFiles,
        shares: ThreadShareSender,
        child: ChildProcess | None,
    ) -> Self:
        """`child` is the process from `inspect_model`, if there is one."""
        child = child or await _spawn("model_process")
        config = await _ask(child, load, _Watchdog("loading", load.settings), shares)
        return cls(load, files, child, config)

    @property
    def memory_bytes(self) -> int:
        """The process's resident memory, plus the memory plan's estimate of its VRAM."""
        vram = self.config.vram.at(self.heartbeat.kv_cells)
        try:
            return int(psutil.Process(self._child.pid).memory_info().rss) + vram
        except psutil.Error:
            return vram

    @property
    def private_bytes(self) -> int:
        """The memory that unloading would free. Mapped weights already count as free memory."""
        try:
            memory = psutil.Process(self._child.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))

    @property
    def jobs(self) -> int:
        """The number of running and waiting jobs. A finished job with unread output is left out."""
        return len(self._jobs)

    async def chat(self, request: ChatRequest) -> Events:
        """Closing the generator stops the job."""
        with self._job(request) as outputs:
            while not isinstance(event := cast(Event, await outputs.take()), Done):
                yield event
            yield event

    async def ask(self, query: Query[Result]) -> Answer[Result]:
        with self._job(query) as outputs:
            return cast(Answer[Result], await outputs.take())

    def set_thread_share(self, share: ThreadShare) -> None:
        self._shares.send(share)

    def prefill_when_idle(self, request: ChatRequest) -> None:
        self._child.send(PrefillHint(request))

    async def close(self, reason: SimonError) -> None:
        self._listen_task.cancel()
        self._watch_task.cancel()
        self._end_jobs(reason)
        await self._child.close()

    @contextmanager
    def _job(self, request: Request) -> Iterator[OutputQueue]:
        if not self.alive:
            raise Unavailable(f"{self.name} has just stopped; try again")
        job = next(self._job_ids)

        def stop() -> None:
            if self._forget(job):
                self._child.send(Cancel(job))

        self._jobs[job] = outputs = OutputQueue(on_overflow=stop)
        self._child.send(Submit(job, request))
        try:
            yield outputs
        finally:
            stop()

    async def _listen(self) -> None:
        # An output is checked as it arrives, since it may have come from half-written weights.
        while (message := await self._child.receive()) is not None and not self._files.overwritten:
            if isinstance(message, Heartbeat):
                self.heartbeat, self._silent_seconds = message, 0
                continue
            for job, output in message:
                if outputs := self._jobs.get(job):
                    outputs.put(output)
                    if isinstance(output, FINAL_OUTPUTS):
                        self._forget(job)
        self._watch_task.cancel()
        if self._files.overwritten:
            self._child.kill()
            self._cause_of_death = "stopped, since its GGUF was overwritten"
        else:
            self.died_at = time.monotonic()
        failure = f"engine of {self.name} {self._cause_of_death}"
        self._end_jobs(Unavailable(f"the {failure}; try again, and it restarts"))
        log.error("The %s (%s)", failure, await self._child.close())

    async def _watch(self, hang_seconds: float) -> None:
        """Kill an engine whose heartbeats stop. Count sleeps, as a clock runs on during Ctrl-Z."""
        while self._silent_seconds < hang_seconds + HEARTBEAT_SECONDS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_seconds += HEARTBEAT_SECONDS
        self._cause_of_death = f"hung for {hang_seconds:g} s"
        self._child.kill()

    def _forget(self, job: int) -> bool:
        known = self._jobs.pop(job, None) is not None
        if known and not self._jobs:
            self.on_idle()
        return known

    def _end_jobs(self, reason: SimonError) -> None:
        self.alive = False
        while self._jobs:
            self._jobs.popitem()[1].put(reason)
        self.on_idle()


class _Watchdog:
    """Kills a child that is suspended, loads for too long, or fetches without making progress."""

    def __init__(self, activity: Literal["fetching", "loading"], settings: Settings) -> None:
        self.activity, self._settings = activity, settings
        self.kill_reason = ""
        self._progress: Progress | None = None
        self._waited_seconds = 0.0

    def on_progress(self, progress: Progress) -> None:
        if progress != self._progress:
            self._progress, self._waited_seconds = progress, 0.0

    async def watch(self, child: ChildProcess) -> None:
        """Time is counted in sleeps, so that suspending the server doesn't get the child killed."""
        fetching = self.activity == "fetching"
        deadline, hang = self._settings.load_seconds, self._settings.hang_seconds
        suspended_seconds = cpu_seconds = 0.0
        while not self.kill_reason:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            before, cpu_seconds = cpu_seconds, child.cpu_seconds
            suspended_seconds = suspended_seconds + HEARTBEAT_SECONDS if child.suspended else 0.0
            self._waited_seconds += HEARTBEAT_SECONDS
            if fetching and self._is_computing(cpu_seconds - before):
                self._waited_seconds = 0.0
            if suspended_seconds > hang:
                self.kill_reason = f"was stopped for {hang:g} s; try again"
            elif self._waited_seconds > deadline:
                what = "made no progress for" if fetching else "took over"
                places = "the network and the disk" if fetching else "the disk and the memory"
                self.kill_reason = f"{what} {deadline:g} s; check {places}, or raise load_seconds"
        child.kill()

    def _is_computing(self, cpu_seconds: float) -> bool:
        # Any CPU use counts for a conversion: it reports no progress, and may be waiting on a lock.
        converting = self._progress and self._progress.stage == "converting"
        return cpu_seconds > (0 if converting else MAX_IDLE_CPU_FRACTION * HEARTBEAT_SECONDS)


async def _spawn(module: str) -> ChildProcess:
    try:
        return await ChildProcess.spawn(f"simonlm.worker.{module}")
    except OSError as error:
        problem = f"no process can be started ({error.strerror}); check the limits"
        raise ModelError(problem) from None


async def _ask(
    child: ChildProcess,
    task: object,
    watchdog: _Watchdog,
    shares: ThreadShareSender | None = None,
    report: Callable[[Progress], None] = NO_CALLBACKS.on_progress,
) -> Any:
    """Send `task` to a child, and return its answer. If that fails, the child is closed."""
    shares = shares or ThreadShareSender()
    watch_task = asyncio.create_task(watchdog.watch(child))
    try:
        child.send(task)
        shares.connect(child)
        while isinstance(answer := await child.receive(), Progress):
            watchdog.on_progress(answer)
            report(answer)
        if watchdog.kill_reason:
            raise _ChildDied(f"the process {watchdog.activity} it {watchdog.kill_reason}")
        if answer is None:
            raise _ChildDied(
                f"the process {watchdog.activity} it died ({await child.close()}); "
                "check the free memory, or run with --log-level debug to see why"
            )
        if isinstance(answer, SimonError):
            raise answer
    except BaseException:
        await child.close()
        raise
    finally:
        watch_task.cancel()
        shares.connect(None)
    return answer
