"""From a catalogue entry to a GGUF on disk: found, downloaded or converted."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from filelock import FileLock

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.progress import NO_ONE, Progress, Watcher
from simonlm.engine.llama.header import SPLIT, check, parts
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.quantize import QUANTS
from simonlm.errors import ModelError, TooLarge
from simonlm.settings import Settings

log = logging.getLogger(__name__)

PREFERRED = ("Q4_K_M", "Q8_0")
CONVERTED_QUANT = "Q8_0"
SMALL_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "merges.txt"),
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("modules.json", "1_Pooling/config.json", "tokenizer.model", "added_tokens.json"),
)


def fetch(entry: ModelEntry, settings: Settings, watcher: Watcher = NO_ONE) -> Path:
    """Touches the network only for what isn't on this machine."""
    if found := on_disk(entry, settings):
        return found
    if entry.path:
        return _from_path(entry.path, entry, settings, watcher)
    try:
        return _from_hub(entry, settings, watcher)
    except ModelError as error:
        if isinstance(error, TooLarge) or not entry.convert_from:
            raise
        log.warning("%s. Converting %s instead.", error, entry.convert_from)
        return _from_hub(_original(entry), settings, watcher)


def on_disk(entry: ModelEntry, settings: Settings) -> Path | None:
    """The GGUF, if it needs neither a download nor a conversion."""
    if entry.path and not entry.path.is_dir():
        return entry.path if entry.path.exists() else None
    if entry.path:
        file = choose_gguf(_names(entry.path), entry.quant)
        path = entry.path / file if file else converted_path(entry, settings)
    elif entry.repo:
        cached = Repository(entry.repo, None).cached()
        file = entry.file or choose_gguf(cached, entry.quant or PREFERRED[0])
        if file and all(part in cached for part in parts(file)):
            return cached[parts(file)[0]]
        if entry.file:
            return on_disk(_original(entry), settings) if entry.convert_from else None
        path = converted_path(entry, settings)
    else:
        return None
    return path if path.exists() else None


def converted_path(entry: ModelEntry, settings: Settings) -> Path:
    """Where a conversion of it goes. A folder's gets another name each time the folder changes."""
    root, quant = settings.cache_dir / "converted", _quant(entry)
    if not (folder := entry.path):
        return root / str(entry.repo).replace("/", "--") / f"{quant}.gguf"
    inputs = [n for n in _names(folder) if n.endswith(".safetensors") or n in SMALL_FILES]
    version = _digest([(n, (s := (folder / n).stat()).st_size, s.st_mtime_ns) for n in inputs])
    return root / f"{folder.name}-{_digest(str(folder.resolve()))}" / f"{quant}-{version}.gguf"


def choose_gguf(files: Iterable[str], quant: str | None) -> str | None:
    """The file of that quantisation; with none named, of the usual ones, or else the first."""
    models = [f for f in files if f.endswith(".gguf") and not re.search("mmproj|imatrix", f)]
    # Shortest first, so that Q4_K_M is preferred to a variant such as UD-Q4_K_M.
    models.sort(key=lambda name: (len(SPLIT.sub("", name)), name))
    for wanted in [quant] if quant else PREFERRED:
        pattern = rf"(?i)(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])"
        if found := next((name for name in models if re.search(pattern, name)), None):
            return found
    return models[0] if models and not quant else None


def download_safetensors(repository: Repository, files: list[str], quant: str = "F16") -> Path:
    from simonlm.catalogue.convert.convert import read_model

    small = [name for name in files if name in SMALL_FILES]
    if "config.json" not in small:
        raise ModelError(f"{repository.name} has no config.json; name a transformers model")
    folder = repository.download(small, in_memory=0)[0].parents[small[0].count("/")]
    read_model(folder)  # Refuse what we can't convert before fetching gigabytes of it.
    weights = [name for name in files if re.fullmatch(r"model.*\.safetensors", name)]
    repository.download(weights, in_memory=QUANTS[quant] / 16)
    return folder


def _from_hub(entry: ModelEntry, settings: Settings, watcher: Watcher) -> Path:
    repository = Repository(str(entry.repo), settings.hf_token, watcher)
    if entry.file:
        return _download_gguf(repository, entry.file)
    try:
        files = repository.files()
    except ModelError:
        if file := choose_gguf(cached := repository.cached(), entry.quant):
            return cached[file]
        raise
    if file := choose_gguf(files, entry.quant):
        return _download_gguf(repository, file)
    if not any(name.endswith(".safetensors") for name in files):
        raise _nothing_to_run(repository.name, entry.quant, files)
    source = partial(download_safetensors, repository, files, _quant(entry))
    return _convert_once(source, converted_path(entry, settings), _quant(entry), watcher)


def _download_gguf(repository: Repository, file: str) -> Path:
    binding()  # A failure to load llama.cpp is not the download's fault.
    paths = repository.download(parts(file))
    for path in paths:
        try:
            check(path)
        except ModelError:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise
    return paths[0]


def _from_path(path: Path, entry: ModelEntry, settings: Settings, watcher: Watcher) -> Path:
    if not path.is_dir():
        return path
    if not any(name.endswith(".safetensors") for name in _names(path)):
        raise _nothing_to_run(str(path), entry.quant, _names(path))
    converted = _convert_once(lambda: path, converted_path(entry, settings), _quant(entry), watcher)
    for outdated in set(converted.parent.glob(f"{_quant(entry)}-*.gguf")) - {converted}:
        outdated.unlink(missing_ok=True)
    return converted


def _convert_once(source: Callable[[], Path], target: Path, quant: str, watcher: Watcher) -> Path:
    from simonlm.catalogue.convert.convert import check_quant, convert

    check_quant(quant)
    folder = source()
    watcher.on_progress(Progress("converting"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):  # Two servers may share the folder.
            if not target.exists():
                convert(folder, target, quant)
    except OSError as error:
        raise ModelError(
            f"can't write to {target.parent}: {error.strerror}; set SIMONLM_CACHE_DIR to a "
            "folder that you may write to, with room for the model"
        ) from None
    return target


def _original(entry: ModelEntry) -> ModelEntry:
    return ModelEntry(repo=entry.convert_from, quant=entry.quant)


def _quant(entry: ModelEntry) -> str:
    return (entry.quant or CONVERTED_QUANT).upper()


def _names(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*") if file.exists())


def _nothing_to_run(source: str, quant: str | None, files: list[str]) -> ModelError:
    if ggufs := [name for name in files if name.endswith(".gguf")]:
        return ModelError(f"{source} has no {quant} file; choose among {', '.join(ggufs[:30])}")
    return ModelError(f"{source} has neither a GGUF nor safetensors; name another model")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]
