"""From a catalogue entry to a GGUF on disk: found, downloaded or converted."""

import hashlib
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.gguf_names import choose_gguf
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.progress import NO_CALLBACKS, FetchCallbacks, Progress
from simonlm.engine.llama.header import Truncated, check, split_files
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.quantize import QUANTS
from simonlm.errors import ModelError, TooLarge
from simonlm.settings import Settings

log = logging.getLogger(__name__)

CONVERTED_QUANT = "Q8_0"
SMALL_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "merges.txt"),
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("modules.json", "1_Pooling/config.json", "tokenizer.model", "added_tokens.json"),
)


def fetch(entry: ModelEntry, settings: Settings, watcher: FetchCallbacks = NO_CALLBACKS) -> Path:
    """Touches the network only for what isn't on this machine."""
    if found := on_disk(entry, settings):
        return _repaired(found, entry, settings, watcher)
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
        cached = _cached_ggufs(entry.repo)
        file = split_files(entry.file)[0] if entry.file else choose_gguf(cached, entry.quant)
        if file in cached:
            return cached[file]
        path = converted_path(entry, settings)
        if entry.file or not path.exists():
            return on_disk(_original(entry), settings) if entry.convert_from else None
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


def download_safetensors(repository: Repository, files: list[str], quant: str = "F16") -> Path:
    from simonlm.catalogue.convert.convert import read_model

    small = [name for name in files if name in SMALL_FILES]
    if "config.json" not in small:
        raise ModelError(f"{repository.name} has no config.json; name a transformers model")
    weights = [name for name in files if re.fullmatch(r"model.*\.safetensors", name)]

    def folder_of(name: str, path: Path) -> Path:
        return path.parents[name.count("/")]

    def refuse_if_unsupported(name: str, path: Path) -> None:
        if name == small[-1]:  # The gigabytes of weights come next.
            read_model(folder_of(name, path))

    paths = repository.download(small + weights, QUANTS[quant] / 16, on_file=refuse_if_unsupported)
    return folder_of(small[0], paths[0])


def _cached_ggufs(repo: str) -> dict[str, Path]:
    """A repository's GGUFs in the cache, by name. A split one counts if a revision has it all."""
    return {
        name: path
        for snapshot in reversed(Repository(repo, None).snapshots())
        for name, path in snapshot.items()
        if all(part in snapshot for part in split_files(name))
    }


def _repaired(path: Path, entry: ModelEntry, settings: Settings, watcher: FetchCallbacks) -> Path:
    """Download a cached GGUF again if llama.cpp can't read it and it differs from the Hub's."""
    cached = _cached_ggufs(entry.repo) if entry.repo else {}
    if not (file := next((name for name in cached if cached[name] == path), None)):
        return path
    binding()  # A failure to load llama.cpp is not the file's fault.
    try:
        for part in split_files(str(path)):
            check(Path(part))
    except ModelError:
        try:
            return _download_gguf(Repository(str(entry.repo), settings.hf_token, watcher), file)
        except ModelError as error:
            log.warning("%s can't be read, or compared with the Hub's copy: %s", path, error)
    return path


def _from_hub(entry: ModelEntry, settings: Settings, watcher: FetchCallbacks) -> Path:
    repository = Repository(str(entry.repo), settings.hf_token, watcher)
    if entry.file:
        return _download_gguf(repository, entry.file)
    files = repository.files()
    if file := choose_gguf(files, entry.quant):
        return _download_gguf(repository, file)
    if not any(name.endswith(".safetensors") for name in files):
        raise _nothing_to_run(repository.name, entry.quant, files)
    source = partial(download_safetensors, repository, files, _quant(entry))
    return _convert_once(source, converted_path(entry, settings), _quant(entry), watcher)


def _download_gguf(repository: Repository, file: str) -> Path:
    binding()  # A failure to load llama.cpp is not the download's fault.

    def admit(name: str, path: Path) -> None:
        """A file that no tool could use stays out of the cache, where it would hide a fixed one."""
        advice = "on the Hub itself; choose another file"
        with path.open("rb") as content:
            if content.read(4) != b"GGUF":
                raise ModelError(f"{repository.name}/{name} is not a GGUF {advice}")
        try:
            check(path)
        except Truncated:
            raise ModelError(f"{repository.name}/{name} is truncated {advice}") from None
        except ModelError:
            pass  # A newer llama.cpp may read it. The load says why ours can't.

    return repository.download(split_files(file), admit=admit)[0]


def _from_path(path: Path, entry: ModelEntry, settings: Settings, watcher: FetchCallbacks) -> Path:
    if not path.is_dir():
        return path
    if not any(name.endswith(".safetensors") for name in _names(path)):
        raise _nothing_to_run(str(path), entry.quant, _names(path))
    converted = _convert_once(lambda: path, converted_path(entry, settings), _quant(entry), watcher)
    for outdated in set(converted.parent.glob(f"{_quant(entry)}-*.gguf")) - {converted}:
        outdated.unlink(missing_ok=True)
    return converted


def _convert_once(
    source: Callable[[], Path], target: Path, quant: str, watcher: FetchCallbacks
) -> Path:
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
        names = ", ".join(ggufs[:30])
        return ModelError(f"{source} has no {quant or 'model'} file; choose among {names}")
    return ModelError(f"{source} has neither a GGUF nor safetensors; name another model")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]
