"""The commands for the running server's models: `simonlm ps` and `stop`."""

import math
from typing import Any

from simonlm.catalogue.progress import format_size
from simonlm.cli.server_client import base_url, served_models, unload
from simonlm.cli.terminal import print_table, say
from simonlm.errors import ConfigError
from simonlm.settings import Settings

ACTIVE_STATES = ("loaded", "loading", "downloading", "converting")


def show(settings: Settings, as_json: bool) -> None:
    rows = _active_models(settings)
    for row in rows:
        row["name"], row["context"], row["device"] = row["id"], row["context_length"], None
        if row["on_gpu"] is not None:
            row["device"] = f"{row['on_gpu']:.0%} GPU" if row["on_gpu"] else "CPU"
        if as_json:
            continue
        if row["on_gpu"] and row.get("devices"):
            row["device"] += f" ({', '.join(device['name'] for device in row['devices'])})"
        row["unloads"] = _time_to_unload(row)
        row["memory"] = format_size(size) if (size := row.get("memory_bytes")) else None
        if (progress := row["progress"]) and progress["total"]:
            if progress.get("part") == "mmproj":
                row["state"] += ", mmproj"
            row["state"] += f" {progress['done'] / progress['total']:.0%}"
    columns = ["name", "state", "device", "context", "requests", "memory", "unloads"]
    print_table(rows, columns, as_json)


def stop(settings: Settings, name: str | None) -> None:
    """Unload one model, or by default all of them."""
    active = [model["id"] for model in _active_models(settings)]
    if name is None and not active:
        say("No model is loaded.")
    for each in active if name is None else [name]:
        result = unload(settings, each)
        if result["state"] == "loaded":
            say(f"{result['model']} will stop when its replies have ended.")
        else:
            say(f"{each} is stopped.")


def _active_models(settings: Settings) -> list[dict[str, Any]]:
    if (served := served_models(settings)) is None:
        raise ConfigError(
            f"no server answers at {base_url(settings)}; start one, or give its --port"
        )
    active = (model for model in served if model["state"] in ACTIVE_STATES or model["progress"])
    return [model for model in active if not model["route"]]


def _time_to_unload(model: dict[str, Any]) -> str | None:
    if model["state"] != "loaded":
        return None
    if (seconds := model.get("seconds_to_unload")) is None:
        return "not while in use" if model["requests"] else "never"
    return f"in {math.ceil(seconds)} s" if seconds < 120 else f"in {seconds / 60:.0f} min"
