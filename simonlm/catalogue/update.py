"""Bringing a model on disk up to date with the Hub. The old files serve until the new are whole."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from simonlm.catalogue import fetch, mmproj, other_tools
from simonlm.catalogue.catalogue import Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.gguf_selection import choose_mmproj
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.hub_blobs import is_our_download
from simonlm.catalogue.progress import FetchCallbacks
from simonlm.engine.llama.header import split_files
from simonlm.errors import ModelError
from simonlm.settings import Settings
from simonlm.userfiles import is_same_file

UP_TO_DATE, UPDATED = "is up to date", "is updated"
FIND_ANOTHER = "`simonlm search` may find a newer file"


def update(entry: ModelEntry, settings: Settings, callbacks: FetchCallbacks) -> str | None:
    """Returns the outcome, as words to follow the model's name, or None if the model isn't on disk.

    A Hub that can't be asked is no error, since the model is here. A failed download is one.
    """
    if constants.is_offline_mode():
        return _unchecked("HF_HUB_OFFLINE is set")
    # Another process's update deletes the old files, so they are looked up under the lock.
    with Repository(str(entry.repo), None, callbacks).update_lock():
        if not (path := fetch.on_disk(entry, settings)):
            return None
        if entry.convert_from and path == fetch.on_disk(fetch.conversion_source(entry), settings):
            entry = fetch.conversion_source(entry)
        if not fetch.is_conversion(path, entry, settings):
            return _update_download(entry, path, settings, callbacks)
    return _update_conversion(entry, path, settings, callbacks)  # A conversion has its own lock.


def _update_download(
    entry: ModelEntry, path: Path, settings: Settings, callbacks: FetchCallbacks
) -> str:
    repository = Repository(str(entry.repo), settings.hf_token, callbacks)
    names = {cached: name for name, cached in repository.cached_files().items()}
    old = {names[path]: path}  # Each file to be replaced, by the name of what replaces it.
    try:
        listed = repository.files()
        if names[path] not in listed:
            return _unchecked(f"{entry.repo} no longer has {names[path]}; {FIND_ANOTHER}")
        # An mmproj that isn't here yet comes with the first image, as for a new model.
        if (projector := mmproj.on_disk(entry, settings)) and projector in names:
            name = str(entry.mmproj or choose_mmproj(listed, path.name) or "")
            if name in listed:
                old[name] = projector
        parts = [part for name in old for part in split_files(name)]
        if repository.is_current(parts):
            return UP_TO_DATE
    except ModelError as error:
        return _unchecked(str(error))
    ours = set(filter(is_our_download, old.values()))  # A new file may take an old one's receipt.
    new = fetch.download_ggufs(repository, parts, must_be_readable=True)
    for link in new:  # `cached_files` takes the newest link, and these may have been made before.
        if link.is_symlink():
            os.utime(link, follow_symlinks=False)
    with suppress(ModelError):
        mmproj.look_up(entry, settings)
    kept = []
    for file in old.values():
        if file in new:
            continue
        if file in ours and not repository.is_pinned(file) and not _is_still_used(file, settings):
            fetch.remove(file)
        elif not any(is_same_file(file, each) for each in new):
            kept.append(f". The old {file} stays, since another tool or model may use it")
    return UPDATED + "".join(kept)


def _update_conversion(
    entry: ModelEntry, path: Path, settings: Settings, callbacks: FetchCallbacks
) -> str:
    repository = Repository(str(entry.repo), settings.hf_token, callbacks)
    try:
        files = fetch.original_files(repository.files())
        if not any(name.endswith(".safetensors") for name in files):
            return _unchecked(f"{entry.repo} no longer has safetensors; {FIND_ANOTHER}")
        if fetch.source_note(path).exists():
            is_current = fetch.is_converted_from(path, repository.version(files))
        else:
            is_current = _is_made_from_cached_originals(path, repository, files)
    except ModelError as error:
        return _unchecked(str(error))
    if is_current:
        return UP_TO_DATE
    fetch.convert_repository(repository, files, entry, settings, callbacks)
    return UPDATED


def _is_made_from_cached_originals(path: Path, repository: Repository, files: list[str]) -> bool:
    """Earlier releases wrote no note of a conversion's source, but left its originals cached."""
    cached, converted_at = repository.cached_files(), path.stat().st_mtime
    # Those releases fetched fewer of the small files.
    files = [name for name in files if name in cached or name.endswith(".safetensors")]
    if not all(name in cached and cached[name].stat().st_mtime <= converted_at for name in files):
        return False
    return repository.is_current(files)


def _is_still_used(file: Path, settings: Settings) -> bool:
    """Whether a model needs this very copy, and hasn't followed the repository to the new one."""
    for entry in Catalogue.load_ignoring_errors(settings).models.values():
        paths = filter(None, [entry.path, entry.mmproj, *(adapter.path for adapter in entry.lora)])
        if any(is_same_file(path, file) or is_same_file(path, file.parent) for path in paths):
            return True
        used = mmproj.on_disk(entry, settings)
        if used and used.name == file.name and is_same_file(used.parent, file.parent):
            return True
    return bool(other_tools.other_user(file, ""))


def _unchecked(reason: str) -> str:
    return f"is here, but was not checked for an update: {reason}"
