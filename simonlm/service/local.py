"""What the pool knows of one model that runs on this machine."""

import asyncio
from dataclasses import dataclass, field

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import Progress
from simonlm.errors import SimonError
from simonlm.service.room import Claim
from simonlm.worker.messages import Fetched
from simonlm.worker.worker import Worker

Ticket = asyncio.Future[None]
"""A request's place until the engine has its job. It is done once a download stands in the way."""


@dataclass(eq=False)
class LocalModel:
    name: str
    entry: ModelEntry
    fetched: Fetched | None = None
    vram: int = 0
    """What it could have with no other model loaded."""
    n_ctx: int | None = None
    """As of its last load."""
    worker: Worker | None = None
    loading: asyncio.Task[Worker | None] | None = None
    progress: Progress | None = None
    failure: SimonError | None = None
    queued: set[Ticket] = field(default_factory=set)
    admitted: set[Ticket] = field(default_factory=set)
    leaving: bool = False
    """It takes no new request, so that it can make way once its replies are done."""
    last_used: float = 0.0

    @property
    def loaded(self) -> bool:
        return bool(self.worker and self.worker.alive)

    @property
    def busy(self) -> bool:
        return bool(self.admitted or (self.worker and self.worker.jobs))

    @property
    def claim(self) -> Claim:
        assert self.worker and self.fetched
        loaded = self.worker.loaded
        size = self.fetched.shape.bytes_with(loaded.n_ctx)
        return Claim(size, loaded.on_gpu, self.worker.private_bytes)

    def report(self, progress: Progress) -> None:
        self.progress = progress
        for ticket in self.queued:
            if not ticket.done():
                ticket.set_result(None)
