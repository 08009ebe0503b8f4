"""The commands that manage models: `simonlm pull`, `list`, `ps`, `rm` and `convert`."""

from pathlib import Path

import typer

from simonlm.catalogue import fetch
from simonlm.catalogue.catalogue import DEFAULT, HUB_NAME, Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.progress import format_size
from simonlm.cli import prefix_cache
from simonlm.cli.server_client import base_url, served_models
from simonlm.cli.terminal import print_table
from simonlm.errors import CantFetch, ConfigError, ModelError
from simonlm.settings import Settings
from simonlm.worker.fetch_process import fetch_and_inspect


def pull(settings: Settings) -> tuple[str, Path]:
    """Fetch the chosen model. For a route (a fallback list), fetch the first local one we can."""
    catalogue = Catalogue.load(settings)
    names = [name for name in catalogue.resolve(DEFAULT) if not catalogue.models[name].url]
    for name in names:
        try:
            return name, fetch_and_inspect(catalogue.models[name], settings, lambda _: None).path
        except CantFetch as error:
            if name == names[-1]:
                raise
            typer.echo(f"{name} is unavailable: {error}", err=True)
    raise ConfigError(f"{settings.model or DEFAULT} runs on another server; name a local model")


def show_all(settings: Settings, as_json: bool) -> None:
    catalogue = Catalogue.load(settings)
    paths = {name: fetch.on_disk(entry, settings) for name, entry in catalogue.models.items()}
    stored = fetch.stored_models(settings)
    paths |= {name: path for name, path in stored.items() if path not in paths.values()}
    rows = []
    for name, path in paths.items():
        entry = catalogue.models.get(name, ModelEntry())
        state = "remote" if entry.url else "not_downloaded"
        row = {"name": name, "state": "on_disk" if path else state, "aliases": entry.aliases}
        rows.append({**row, "bytes": path and fetch.size_of(path), "path": path and str(path)})
    print_table(rows, ["name", "state", "bytes", "aliases"], as_json)


def show_running(settings: Settings, as_json: bool) -> None:
    if (served := served_models(settings)) is None:
        url = base_url(settings)
        raise ConfigError(f"no server answers at {url}; start one, or give its --port")
    active = ("loaded", "loading", "downloading", "converting")
    rows = [model for model in served if model["state"] in active and not model["route"]]
    for row in rows:
        row["name"], row["context"], row["device"] = row["id"], row["context_length"], None
        if row["on_gpu"] is not None:
            row["device"] = f"{row['on_gpu']:.0%} GPU" if row["on_gpu"] else "CPU"
        progress = row["progress"]
        if progress and progress["total"] and not as_json:
            row["state"] += f" {progress['done'] / progress['total']:.0%}"
    print_table(rows, ["name", "state", "device", "context", "requests"], as_json)


def remove(settings: Settings) -> None:
    catalogue = Catalogue.load(settings)
    name, *more = catalogue.resolve(DEFAULT)
    if more:
        raise ConfigError(f"{settings.model} is a route; name one of {', '.join([name, *more])}")
    entry = catalogue.models[name]
    if not (path := fetch.stored_models(settings).get(name) or fetch.on_disk(entry, settings)):
        raise ModelError(f"{name} is not on this machine; `simonlm list` shows what is")
    converted = path.is_relative_to(settings.cache_dir / "converted")
    if entry.path and not converted:
        raise ModelError(f"{path} is your own file, which we never remove; delete it yourself")
    freed = fetch.remove(path)
    prefix_cache.clear(settings.cache_dir, name)
    typer.echo(f"Removed {name} ({format_size(freed)}).")
    if converted and (source := entry.convert_from or entry.repo):
        typer.echo(f"Other tools may use its original; `hf cache rm model/{source}` removes that.")


def convert(settings: Settings, source: str, out: Path, quant: str) -> None:
    from simonlm.catalogue.convert import convert as converter

    converter.check_quant(quant)
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise ModelError(f"can't write {out}; name a file in a folder that exists")
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not HUB_NAME.fullmatch(source):
            raise ModelError(f"{source} is neither a folder nor an owner/repo; check the name")
        repository = Repository(source, settings.hf_token)
        folder = fetch.download_safetensors(repository, repository.files())
    converter.convert(folder, out, quant)
