"""Downloading a model at a client's request, without loading it."""

import asyncio
from collections.abc import AsyncGenerator

from simonlm.catalogue import hub_names, registry
from simonlm.catalogue.catalogue import LATEST
from simonlm.catalogue.progress import Progress
from simonlm.errors import BadRequest, ConfigError, LoadCancelled, UnknownModel
from simonlm.service.model_status import path_on_disk
from simonlm.service.pool import ModelPool
from simonlm.settings import Settings

PROGRESS_SECONDS = 0.25
MAX_NAME_CHARACTERS = 200


async def download(pool: ModelPool, name: str) -> AsyncGenerator[Progress, None]:
    """The download goes on if its client leaves. An unload cancels it."""
    if not (model := pool.models.get(name)):
        raise LoadCancelled(f"{name} has just left the catalogue; use another model")
    loading = pool.start_loading(model)
    while not loading.done():
        if model.progress:
            yield model.progress
        await asyncio.wait([loading], timeout=PROGRESS_SECONDS)
    if loading.cancelled():
        raise LoadCancelled(f"the download of {name} was stopped; try again")
    loading.result()


def record_unlisted(name: str, settings: Settings) -> str:
    """Add a Hub model to the registry, if the operator allows that. Returns its name there."""
    name = name.removesuffix(LATEST)
    if not settings.pull_any_model:
        raise UnknownModel(
            f"{name!r:.200} is not listed here; run `simonlm search` and `simonlm pull --as` on "
            "the server, or let clients pull from Hugging Face with pull_any_model",
            "model",
        )
    try:
        on_hub = hub_names.parse(name) if len(name) <= MAX_NAME_CHARACTERS else None
    except ConfigError as error:
        raise BadRequest(str(error), "model") from None
    if not on_hub:
        problem = f"{name!r:.200} is not on Hugging Face, and Ollama's library isn't offered"
        raise UnknownModel(f"{problem}; write hf.co/OWNER/REPO:QUANT", "model")
    name, entry = on_hub
    owner = registry.UNKNOWN_OWNER if path_on_disk(entry, settings) else None
    with registry.editing() as records:
        records.setdefault(name, registry.Record(entry=entry, owner=owner))
    return name


def forget(name: str) -> None:
    with registry.editing() as records:
        records.pop(name, None)
