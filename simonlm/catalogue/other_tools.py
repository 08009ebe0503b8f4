"""Finding the GGUFs that Ollama, LM Studio and llama.cpp have downloaded, under their own names."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from simonlm.catalogue.entries import ModelEntry, SamplingKeys
from simonlm.catalogue.fetch import cached_ggufs
from simonlm.catalogue.gguf_selection import is_model, quant_of, stem
from simonlm.catalogue.hub_names import name_of_file
from simonlm.errors import ConfigError
from simonlm.userfiles import expand_home, is_same_file, read_text

OLLAMA, LM_STUDIO, LLAMA_CPP = "Ollama", "LM Studio", "llama.cpp"
OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
OLLAMA_LAYER = "application/vnd.ollama.image."
MAX_MANIFEST_BYTES = 2**20
OLLAMA_PARAMETERS = {
    **{key: key for key in SamplingKeys.model_fields},
    "repeat_penalty": "repetition_penalty",
    "num_ctx": "n_ctx",
    "num_predict": "max_tokens",
}
"""The parameters of a Modelfile that have a key in `models.toml`."""


@dataclass(frozen=True)
class Found:
    name: str
    owner: str
    entry: ModelEntry | None
    problem: str = ""
    """Why there is no `entry`."""


def find_all() -> Iterator[Found]:
    folders = [os.environ.get("OLLAMA_MODELS", ""), *OLLAMA_FOLDERS]
    for folder in dict.fromkeys(expand_home(name).absolute() for name in folders if name):
        yield from _ollama(folder)
    yield from _lm_studio(expand_home("~/.lmstudio/models"))
    for repo, file, _ in cached_ggufs():
        yield Found(name_of_file(repo, file), LLAMA_CPP, ModelEntry(repo=repo, file=file))
    # Before llama.cpp used the Hugging Face cache, it kept loose files.
    loose = expand_home(os.environ.get("LLAMA_CACHE") or user_cache_path("llama.cpp")).absolute()
    for path in _ggufs_in(loose):
        yield Found(stem(path.name), LLAMA_CPP, ModelEntry(path=path))


def other_user(path: Path, name: str) -> str | None:
    """Another tool's model that needs the file, imported or not, apart from the one `name`."""
    for found in find_all():
        other = found.entry and found.entry.path
        if other and other != path and is_same_file(other, path):
            return f"{found.owner}'s {found.name}"
    if path.parent.name != "blobs":
        return None
    # Ollama's models share blobs. Its newer versions keep their names in `manifests-v2`.
    for folder in ("manifests", "manifests-v2"):
        for model, manifest in _manifests(path.parent.parent / folder):
            other_name = f"{model}:{manifest.name}"
            is_own = other_name in (name, f"{name}:latest")
            if not is_own and path in _blobs_of(manifest, path.parent):
                return f"{OLLAMA}'s {other_name}"
    return None


def _blobs_of(manifest: Path, blobs: Path, depth: int = 2) -> set[Path]:
    """The blobs that a manifest names. Those of a manifest list are manifests themselves."""
    with suppress(OSError):
        if depth and manifest.stat().st_size <= MAX_MANIFEST_BYTES:
            digests = re.findall(rb"sha256[:-]([0-9a-f]{64})", manifest.read_bytes())
            named = {blobs / f"sha256-{digest.decode()}" for digest in digests}
            return named.union(*(_blobs_of(blob, blobs, depth - 1) for blob in named))
    return set()


def _manifests(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each of Ollama's manifests, which is at HOST/NAMESPACE/MODEL/TAG, and its model's name."""
    # Unlike `Path.glob`, this skips hidden files and a folder that only `ollama` may read.
    for path in sorted(map(Path, glob.glob("*/*/*/*", root_dir=folder))):  # noqa: PTH207
        model = re.sub(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?", "", str(path.parent))
        yield model, folder / path


def _ollama(folder: Path) -> Iterator[Found]:
    for model, manifest in _manifests(folder / "manifests"):
        name, aliases = f"{model}:{manifest.name}", (model,) if manifest.name == "latest" else ()
        try:
            yield Found(name, OLLAMA, _ollama_entry(manifest, folder / "blobs", aliases))
        except ConfigError as error:
            yield Found(name, OLLAMA, None, str(error))


def _ollama_entry(manifest: Path, blobs: Path, aliases: tuple[str, ...]) -> ModelEntry:
    try:
        layers: dict[str, list[Path]] = {}
        for layer in json.loads(read_text(manifest))["layers"] or ():
            blob = blobs / Path(layer["digest"].replace(":", "-")).name
            layers.setdefault(layer["mediaType"].removeprefix(OLLAMA_LAYER), []).append(blob)
        if "model" not in layers:
            raise ConfigError("it has no GGUF; it may be a cloud or an MLX model")
        keys: dict[str, object] = {"path": layers["model"][0], "aliases": aliases}
        if "adapter" in layers:
            keys["lora"] = layers["adapter"]
        if "projector" in layers:
            keys["mmproj"] = layers["projector"][0]
        for blob in layers.get("system", ()):
            keys["system"] = read_text(blob)
        for blob in layers.get("params", ()):
            for parameter, value in json.loads(read_text(blob)).items():
                # Ollama writes -1 for "no limit", and 0 for a context of the default length.
                is_unset = parameter in ("num_ctx", "num_predict", "top_k") and value <= 0
                if parameter in OLLAMA_PARAMETERS and not is_unset:
                    keys[OLLAMA_PARAMETERS[parameter]] = value
        return ModelEntry.model_validate(keys)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{manifest} or its parameters can't be understood") from None


def _lm_studio(folder: Path) -> Iterator[Found]:
    """LM Studio names a model after its folder, and adds `@quant` if that holds several."""
    for model in sorted(folder.glob("*/*")):
        name = re.sub(r"[-_.]gguf$", "", model.name.lower())
        files = _ggufs_in(model)
        for path in files:
            full_name = f"{name}@{quant_of(path.name) or stem(path.name)}".lower()
            if len(files) == 1:
                yield Found(name, LM_STUDIO, ModelEntry(path=path, aliases=(full_name,)))
            else:
                yield Found(full_name, LM_STUDIO, ModelEntry(path=path))


def _ggufs_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.gguf")) if is_model(path.name)]
