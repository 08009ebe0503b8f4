"""What the pool knows of one model that runs on this machine."""

import asyncio
import time
from dataclasses import dataclass, field

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import Progress
from simonlm.errors import CantFetch, SimonError
from simonlm.service.backoff import Backoff
from simonlm.service.room import Claim
from simonlm.worker.messages import FetchedModel
from simonlm.worker.worker import ThreadShareSender, Worker

HEALTHY = 300
"""Seconds. An engine that lived this long has not been dying over and over."""
Ticket = asyncio.Future[None]
"""A request's place until the engine has its job. It is done once a download stands in the way."""


@dataclass(eq=False)
class LocalModel:
    name: str
    entry: ModelEntry
    fetched: FetchedModel | None = None
    vram: int = 0
    """What it could have with no other model loaded."""
    n_ctx: int | None = None
    """As of its last load."""
    worker: Worker | None = None
    loading: asyncio.Task[Worker | None] | None = None
    starting: bool = False
    """Its process is loading it, so it has had its turn."""
    cores: ThreadShareSender = field(default_factory=ThreadShareSender)
    """This reaches the process that is fetching or loading it."""
    progress: Progress | None = None
    failure: SimonError | None = None
    failed_at: float = 0.0
    queued: set[Ticket] = field(default_factory=set)
    admitted: set[Ticket] = field(default_factory=set)
    leaving: bool = False
    """It takes no new request, so that it can make way once its replies are done."""
    last_used: float = 0.0
    loads: int = 0
    restarts: int = 0
    loaded_at: float = 0.0
    deaths: Backoff = field(default_factory=lambda: Backoff(forgiven=2))

    @property
    def loaded(self) -> bool:
        return bool(self.worker and self.worker.alive)

    @property
    def busy(self) -> bool:
        return bool(self.admitted or (self.worker and self.worker.jobs))

    @property
    def claim(self) -> Claim:
        assert self.worker
        loaded = self.worker.config
        tokens = max(loaded.n_ctx, self.worker.heartbeat.kv_cells)
        ram, vram = loaded.ram.at(tokens), loaded.vram.at(tokens)
        return Claim(ram + vram, vram / (ram + vram), self.worker.private_bytes)

    @property
    def preparing(self) -> bool:
        """Whether it is being converted or loaded, which takes cores."""
        return self.starting or bool(self.progress and self.progress.stage == "converting")

    def fetch_failure(self, within: float) -> SimonError | None:
        recent = time.monotonic() < self.failed_at + within and not self.loading
        return self.failure if recent and isinstance(self.failure, CantFetch) else None

    def started(self, worker: Worker) -> None:
        self.restarts += bool(self.worker)
        self.loads += 1
        self.worker, self.n_ctx, self.loaded_at = worker, worker.config.n_ctx, time.monotonic()

    def died(self, reason: str) -> None:
        if self.worker and self.worker.died_at and self.worker.died_at > self.loaded_at + HEALTHY:
            self.deaths.succeeded()
        self.deaths.failed(reason)

    def report(self, progress: Progress) -> None:
        self.progress = progress
        for ticket in self.queued:
            if not ticket.done():
                ticket.set_result(None)
