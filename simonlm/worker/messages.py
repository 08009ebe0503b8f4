"""What the server and a model's process say to each other."""

from dataclasses import dataclass
from pathlib import Path

from simonlm.engine.sizing import Wishes
from simonlm.errors import SimonError
from simonlm.events import Event
from simonlm.request import ChatRequest, Sampling


@dataclass(frozen=True)
class Load:
    name: str
    path: Path
    wishes: Wishes
    sampling: Sampling
    log_level: str
    tool_loop_limit: int | None = None


@dataclass(frozen=True)
class Loaded:
    n_ctx: int
    parallel: int


@dataclass(frozen=True)
class Submit:
    job: int
    request: ChatRequest


@dataclass(frozen=True)
class Cancel:
    job: int


Step = list[tuple[int, Event | SimonError]]
"""All that one step has for all jobs."""
