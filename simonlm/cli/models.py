"""`simonlm pull`, `list`, `ps` and `rm`."""

from pathlib import Path

import typer

from simonlm.catalogue.catalogue import DEFAULT, Catalogue
from simonlm.catalogue.fetch import on_disk
from simonlm.catalogue.progress import format_size
from simonlm.catalogue.storage import fetched_repositories, remove, size_of
from simonlm.cli import tables
from simonlm.cli.running import base_url, served_models
from simonlm.engine.disk_cache import files_in, folder_in, read_header
from simonlm.errors import CantFetch, ConfigError, ModelError
from simonlm.settings import Settings
from simonlm.worker.survey import fetch_and_inspect


def pull(settings: Settings) -> tuple[str, Path]:
    """For a route, its first entry that can be fetched."""
    catalogue = Catalogue.load(settings)
    names = [name for name in catalogue.resolve(DEFAULT) if not catalogue.models[name].url]
    for name in names:
        try:
            return name, fetch_and_inspect(
                catalogue.models[name], settings, lambda progress: None
            ).path
        except CantFetch as error:
            if name == names[-1]:
                raise
            typer.echo(f"{name} is unavailable: {error}", err=True)
    raise ConfigError(f"{settings.model or DEFAULT} runs on another server; name a local model")


def show_all(settings: Settings, as_json: bool) -> None:
    catalogue = Catalogue.load(settings)
    paths = {name: on_disk(entry, settings) for name, entry in catalogue.models.items()}
    others = fetched_repositories(settings)
    paths |= {name: path for name, path in others.items() if path not in paths.values()}
    rows = []
    for name, path in paths.items():
        entry = catalogue.models.get(name)
        absent = "remote" if entry and entry.url else "not_downloaded"
        about = {"bytes": size_of(path) if path else None, "path": path and str(path)}
        aliases = entry.aliases if entry else ()
        rows.append(
            {"name": name, "state": "on_disk" if path else absent, "aliases": aliases, **about}
        )
    tables.show(rows, ["name", "state", "bytes", "aliases"], as_json)


def show_running(settings: Settings, as_json: bool) -> None:
    if (cards := served_models(settings)) is None:
        raise ConfigError(
            f"no server answers at {base_url(settings)}; start one, or give its --port"
        )
    active = ("loaded", "loading", "downloading", "converting")
    rows = [card for card in cards if card["state"] in active and not card["route"]]
    for row in rows:
        share, progress = row["on_gpu"], row["progress"]
        row["name"], row["context"] = row["id"], row["context_length"]
        row["device"] = share if share is None else f"{share:.0%} GPU" if share else "CPU"
        if progress and progress["total"] and not as_json:
            row["state"] += f" {progress['done'] / progress['total']:.0%}"
    tables.show(rows, ["name", "state", "device", "context", "requests"], as_json)


def remove_model(settings: Settings) -> None:
    catalogue = Catalogue.load(settings)
    name, *more = catalogue.resolve(DEFAULT)
    if more:
        raise ConfigError(f"{settings.model} is a route; name one of {', '.join([name, *more])}")
    entry = catalogue.models[name]
    if not (path := fetched_repositories(settings).get(name) or on_disk(entry, settings)):
        raise ModelError(f"{name} is not on this machine; `simonlm list` shows what is")
    converted = path.is_relative_to(settings.cache_dir / "converted")
    if entry.path and not converted:
        raise ModelError(f"{path} is your own file, which we never remove; delete it yourself")
    freed = remove(path)
    for prefix in files_in(folder_in(settings.cache_dir)):
        if (saved := read_header(prefix)) and saved.model == name:
            prefix.unlink(missing_ok=True)
    typer.echo(f"Removed {name} ({format_size(freed)}).")
    if converted and (source := entry.convert_from or entry.repo):
        typer.echo(f"Other tools may use its original; `hf cache rm model/{source}` removes that.")
