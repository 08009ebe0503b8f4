"""`simonlm list`: the models, routes and routers, from this machine's files alone."""

import asyncio
import json
from pathlib import Path
from typing import Any

from simonlm.capabilities import Capability
from simonlm.catalogue import fetch, mmproj
from simonlm.catalogue.catalogue import Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.cli.sizing import Fit, Memory
from simonlm.cli.terminal import print_table, say
from simonlm.service.descriptions import Descriptions
from simonlm.service.model_status import state_at_rest
from simonlm.settings import Settings

Row = dict[str, Any]

# The table has short words for the JSON's values, so that a row fits in 80 columns.
KINDS = {
    Capability.EMBEDDINGS: "embed",
    Capability.RERANKING: "rerank",
    Capability.TRANSCRIPTION: "hear",
    Capability.SPEECH: "speak",
}
FITS = {Fit.GPU: "GPU", Fit.PARTLY_GPU: "part"}
HERE = {"on_disk": "yes", "not_downloaded": "no", "failed": "missing"}


def show_all(settings: Settings, with_hidden: bool, as_json: bool) -> None:
    catalogue = Catalogue.load(settings)
    rows = _models(catalogue, settings, with_hidden)
    if as_json:
        say(json.dumps(rows))
        return
    columns = ["name", "kind", "bytes", "fits", "here"]
    cells = [_as_cells(row) for row in rows]
    # The models with no purpose tend to have long names, so they get a table of their own.
    tables = [
        ([row for row in cells if row["purpose"]], [*columns, "purpose"]),
        ([row for row in cells if not row["purpose"]], columns),
    ]
    for table, its_columns in tables:
        if table:
            print_table(table, its_columns, as_json=False)
            say("")
    print_table(_routes(catalogue), ["name", "kind", "models"], as_json=False)


def _models(catalogue: Catalogue, settings: Settings, with_hidden: bool) -> list[Row]:
    entries = dict(catalogue.models)
    paths = {name: fetch.on_disk(entry, settings) for name, entry in entries.items()}
    named = set(paths.values())
    for name, stored in fetch.stored_models(settings).items():
        if stored not in named:
            paths[name] = stored
            entries.setdefault(name, ModelEntry(path=stored))
    entries = {name: entry for name, entry in entries.items() if with_hidden or not entry.hidden}
    unknown = [path for name, e in entries.items() if not e.about.kind and (path := paths[name])]
    tasks = asyncio.run(_read_tasks(unknown, settings))
    memory = Memory.here(settings)
    rows = []
    for name, entry in entries.items():
        path = paths[name]
        found = tasks.get(path) if path else min(catalogue.presumed_tasks(name))
        kind = Capability(entry.about.kind) if entry.about.kind else found
        size = fetch.size_of(path) if path else entry.about.size_bytes
        rows.append(
            {
                "name": name,
                "kind": kind,
                "vision": entry.vision if entry.url else mmproj.has_vision(entry, settings),
                "purpose": entry.about.purpose,
                "size_bytes": size,
                "fits": memory.fit(size, kind or Capability.CHAT),
                "state": state_at_rest(entry, settings),
                "aliases": entry.aliases,
                "routes": [route for route, models in catalogue.routes.items() if name in models],
                "bytes": path and size,
                "path": path and str(path),
            }
        )
    return rows


async def _read_tasks(paths: list[Path], settings: Settings) -> dict[Path, Capability]:
    """Leaves out a GGUF that is damaged, or that isn't reached within a few seconds."""
    descriptions = Descriptions(settings)
    await descriptions.read_headers(paths)
    await descriptions.close()
    return {path: header.task for path in paths if (header := descriptions.header(path))}


def _as_cells(row: Row) -> Row:
    return row | {
        "kind": "vision" if row["vision"] else KINDS.get(row["kind"], row["kind"]),
        "bytes": row["size_bytes"],
        "fits": FITS.get(row["fits"], row["fits"]),
        "here": HERE.get(row["state"], row["state"]),
    }


def _routes(catalogue: Catalogue) -> list[Row]:
    rows: list[Row] = [
        {"name": name, "kind": "route", "models": models}
        for name, models in catalogue.routes.items()
        if name not in catalogue.routers
    ]
    for name, router in catalogue.routers.items():
        branches = (f"{key}: {', '.join(branch.members)}" for key, branch in router.items())
        rows.append({"name": name, "kind": "router", "models": "\n".join(branches)})
    return rows
