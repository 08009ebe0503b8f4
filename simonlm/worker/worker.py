"""The server's handle on a model's process: a ChatRequest in, events out."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import psutil

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import NO_CALLBACKS, Progress
from simonlm.engine.memory_plan import EngineConfig
from simonlm.errors import CantFetch, ModelError, SimonError, Unavailable
from simonlm.events import Done, Event, Events
from simonlm.queries import Answer, Query
from simonlm.request import ChatRequest
from simonlm.settings import Settings
from simonlm.worker.ipc import ChildProcess
from simonlm.worker.messages import (
    HEARTBEAT_SECONDS,
    Cancel,
    FetchedModel,
    Heartbeat,
    LoadRequest,
    PrefillHint,
    Submit,
    ThreadShare,
)
from simonlm.worker.output_queue import OutputQueue

log = logging.getLogger(__name__)

WORKING_CPU = 0.05
"""A fetch that uses more of a core than this is computing, as when it checks a file's hash."""


class _Died(ModelError):
    pass


class ThreadShareSender:
    """Keeps a child process told of its share of the cores."""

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
    cores: ThreadShareSender | None = None,
) -> FetchedModel:
    watchdog = _Watchdog("fetching", settings, extends=True)
    try:
        child, fetched = await _start("fetch_process", (entry, settings), watchdog, cores, report)
    except _Died as error:
        raise CantFetch(str(error)) from None
    await child.close()
    return cast(FetchedModel, fetched)


class Worker:
    def __init__(self, load: LoadRequest, child: ChildProcess, config: EngineConfig) -> None:
        self.name = load.name
        self.config = config
        self.alive = True
        self.died_at: float | None = None
        self.heartbeat = Heartbeat()
        self.on_idle: Callable[[], None] = lambda: None
        """Called when its last job ends, and when it dies."""
        self._child = child
        self._numbers = itertools.count()
        self._jobs: dict[int, OutputQueue] = {}
        self._cores = ThreadShareSender()
        self._cores.connect(child)
        self._silent_seconds = 0.0
        self._fate = "died"
        self._listening = asyncio.create_task(self._listen())
        self._watching = asyncio.create_task(self._watch(load.settings.hang_seconds))

    @classmethod
    async def start(cls, load: LoadRequest, cores: ThreadShareSender | None = None) -> Self:
        watchdog = _Watchdog("loading", load.settings, extends=False)
        return cls(load, *await _start("model_process", load, watchdog, cores))

    @property
    def private_bytes(self) -> int:
        """What its end would add to the free memory, in which mapped weights count already."""
        try:
            memory = psutil.Process(self._child.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))

    @property
    def jobs(self) -> int:
        """Those running or waiting; not those that are only still being read."""
        return len(self._jobs)

    async def chat(self, request: ChatRequest) -> Events:
        """Closing the generator stops the job."""
        with self._job(request) as mailbox:
            while not isinstance(event := cast(Event, await mailbox.take()), Done):
                yield event
            yield event

    async def ask(self, query: Query) -> Answer:
        with self._job(query) as mailbox:
            return cast(Answer, await mailbox.take())

    def share(self, share: ThreadShare) -> None:
        self._cores.send(share)

    def prefill_when_idle(self, request: ChatRequest) -> None:
        self._child.send(PrefillHint(request))

    async def close(self, reason: SimonError) -> None:
        self._listening.cancel()
        self._watching.cancel()
        self._end_jobs(reason)
        await self._child.close()

    @contextmanager
    def _job(self, request: ChatRequest | Query) -> Iterator[OutputQueue]:
        if not self.alive:
            raise Unavailable(f"{self.name} has just stopped; try again")
        job = next(self._numbers)

        def stop() -> None:
            if self._forget(job):
                self._child.send(Cancel(job))

        self._jobs[job] = mailbox = OutputQueue(on_overflow=stop)
        self._child.send(Submit(job, request))
        try:
            yield mailbox
        finally:
            stop()

    async def _listen(self) -> None:
        while (step := await self._child.receive()) is not None:
            if isinstance(step, Heartbeat):
                self.heartbeat, self._silent_seconds = step, 0
                continue
            for job, item in step:
                if mailbox := self._jobs.get(job):
                    mailbox.put(item)
                    if isinstance(item, Done | Answer | SimonError):
                        self._forget(job)
        self._watching.cancel()
        self.died_at = time.monotonic()
        news = f"the engine of {self.name} {self._fate}; try again, and it restarts"
        self._end_jobs(Unavailable(news))
        log.error("The engine of %s %s (%s)", self.name, self._fate, await self._child.close())

    async def _watch(self, limit: float) -> None:
        """It counts its own ticks, so the time that the server itself was stopped doesn't count."""
        while self._silent_seconds < limit + HEARTBEAT_SECONDS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_seconds += HEARTBEAT_SECONDS
        self._fate = f"hung for {limit:g} s"
        self._child.kill()

    def _forget(self, job: int) -> bool:
        if (known := self._jobs.pop(job, None) is not None) and not self._jobs:
            self.on_idle()
        return known

    def _end_jobs(self, reason: SimonError) -> None:
        self.alive = False
        while self._jobs:
            self._jobs.popitem()[1].put(reason)
        self.on_idle()


class _Watchdog:
    """Kills a child that is fetching or loading a model and will never finish.

    It counts its own ticks, so the time that the server itself was stopped doesn't count.
    """

    def __init__(self, doing: str, settings: Settings, extends: bool) -> None:
        """With `extends`, the deadline starts again whenever the child makes progress."""
        self.doing = doing
        self.verdict = ""
        """Why it killed the child."""
        self._settings, self._extends = settings, extends
        self._progress: Progress | None = None
        self._waited = 0.0

    def note(self, progress: Progress) -> None:
        if progress != self._progress:
            self._progress, self._waited = progress, 0.0

    async def watch(self, child: ChildProcess) -> None:
        deadline, hang = self._settings.load_seconds, self._settings.hang_seconds
        stopped = cpu_seconds = 0.0
        while not self.verdict:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            before, cpu_seconds = cpu_seconds, child.cpu_seconds
            stopped = stopped + HEARTBEAT_SECONDS if child.stopped else 0.0
            self._waited += HEARTBEAT_SECONDS
            if self._extends and self._is_computing(cpu_seconds - before):
                self._waited = 0.0
            if stopped > hang:
                self.verdict = f"was stopped for {hang:g} s; try again"
            elif self._waited > deadline:
                what = "made no progress for" if self._extends else "took over"
                places = "the network and the disk" if self._extends else "the disk and the memory"
                self.verdict = f"{what} {deadline:g} s; check {places}, or raise load_seconds"
        child.kill()

    def _is_computing(self, cpu_seconds: float) -> bool:
        # A conversion reports nothing until it ends, and may wait for another server's lock.
        converting = self._progress and self._progress.stage == "converting"
        return cpu_seconds > (0 if converting else WORKING_CPU * HEARTBEAT_SECONDS)


async def _start(
    module: str,
    task: object,
    watchdog: _Watchdog,
    cores: ThreadShareSender | None,
    report: Callable[[Progress], None] = NO_CALLBACKS.on_progress,
) -> tuple[ChildProcess, Any]:
    """A child at work on `task`, and its first answer."""
    try:
        child = await ChildProcess.spawn(f"simonlm.worker.{module}")
    except OSError as error:
        raise ModelError(
            f"no process can be started ({error.strerror}); check the limits"
        ) from None
    cores = cores or ThreadShareSender()
    watching = asyncio.create_task(watchdog.watch(child))
    try:
        child.send(task)
        cores.connect(child)
        while isinstance(answer := await child.receive(), Progress):
            watchdog.note(answer)
            report(answer)
        if watchdog.verdict:
            raise _Died(f"the process {watchdog.doing} it {watchdog.verdict}")
        if answer is None:
            raise _Died(
                f"the process {watchdog.doing} it died ({await child.close()}); "
                "check the free memory, or run with --log-level debug to see why"
            )
        if isinstance(answer, SimonError):
            raise answer
    except BaseException:
        await child.close()
        raise
    finally:
        watching.cancel()
        cores.connect(None)
    return child, answer
