"""What clients are told of a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import on_disk
from simonlm.catalogue.progress import Progress
from simonlm.errors import SimonError
from simonlm.service.local import LocalModel
from simonlm.settings import Settings

ModelState = Literal[
    "not_downloaded",
    "downloading",
    "converting",
    "on_disk",
    "loading",
    "loaded",
    "failed",
    "remote",
    "unreachable",
]


@dataclass(frozen=True)
class ModelStatus:
    name: str
    state: ModelState
    n_ctx: int | None
    """None until the model has been loaded, unless a setting gives it."""
    max_output: int | None
    aliases: tuple[str, ...] = ()
    route: tuple[str, ...] = ()
    """A route's entries. The rest of its card is that of the one likely to answer."""
    progress: Progress | None = None
    problem: str = ""
    jobs: int = 0
    on_gpu: float | None = None
    embeds: bool = False
    """Known once it has been loaded, or if the `embeddings` route names it."""


def path_on_disk(entry: ModelEntry, settings: Settings) -> Path | None:
    try:
        return on_disk(entry, settings)
    except (SimonError, OSError):
        return None


def is_on_disk(entry: ModelEntry, settings: Settings) -> bool:
    return path_on_disk(entry, settings) is not None


def state_of(model: LocalModel, settings: Settings) -> ModelState:
    if model.loaded:
        return "loaded"
    if model.loading:
        return model.progress.stage if model.progress else "loading"
    if model.failure:
        return "failed"
    return "on_disk" if is_on_disk(model.entry, settings) else "not_downloaded"
