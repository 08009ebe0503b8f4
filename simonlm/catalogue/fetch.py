"""From a catalogue entry to a GGUF on disk: found, downloaded or converted."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.hub import Repository
from simonlm.engine.llama.header import SPLIT, check, parts
from simonlm.engine.llama.library import binding
from simonlm.errors import ModelError
from simonlm.settings import Settings

PREFERRED = ("Q4_K_M", "Q8_0")
CONVERTED_QUANT = "Q8_0"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "merges.txt")
CONFIG_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json")


def fetch(entry: ModelEntry, settings: Settings) -> Path:
    """Touches the network only for what isn't on this machine."""
    if entry.path:
        return _from_path(entry.path, entry.quant, settings)
    assert entry.repo
    repository = Repository(entry.repo, settings.hf_token)
    cached = repository.cached()
    file = entry.file or choose_gguf(cached, entry.quant or PREFERRED[0])
    if file and all(part in cached for part in parts(file)):
        return cached[parts(file)[0]]
    if entry.file:
        return _download_gguf(repository, entry.file)
    quant = (entry.quant or CONVERTED_QUANT).upper()
    converted = settings.cache_dir / "converted" / entry.repo.replace("/", "--") / f"{quant}.gguf"
    if converted.exists():
        return converted
    try:
        files = repository.files()
    except ModelError:
        if file := choose_gguf(cached, entry.quant):
            return cached[file]
        raise
    if file := choose_gguf(files, entry.quant):
        return _download_gguf(repository, file)
    if not any(name.endswith(".safetensors") for name in files):
        raise _nothing_to_run(entry.repo, entry.quant, files)
    return _convert_once(lambda: download_safetensors(repository, files), converted, quant)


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


def download_safetensors(repository: Repository, files: list[str]) -> Path:
    from simonlm.catalogue.convert.convert import read_model

    small = [name for name in files if name in (*TOKENIZER_FILES, *CONFIG_FILES)]
    if "config.json" not in small:
        raise ModelError(f"{repository.name} has no config.json; name a transformers model")
    folder = repository.download(small)[0].parent
    read_model(folder)  # Refuse what we can't convert before fetching gigabytes of it.
    repository.download([name for name in files if re.fullmatch(r"model.*\.safetensors", name)])
    return folder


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


def _from_path(path: Path, quant: str | None, settings: Settings) -> Path:
    if not path.is_dir():
        return path
    names = sorted(file.name for file in path.iterdir())
    if file := choose_gguf(names, quant):
        return path / file
    if not any(name.endswith(".safetensors") for name in names):
        raise _nothing_to_run(str(path), quant, names)
    inputs = [n for n in names if n.endswith(".safetensors") or n in TOKENIZER_FILES + CONFIG_FILES]
    version = _digest([(n, (s := (path / n).stat()).st_size, s.st_mtime_ns) for n in inputs])
    quant = (quant or CONVERTED_QUANT).upper()
    folder = settings.cache_dir / "converted" / f"{path.name}-{_digest(str(path.resolve()))}"
    converted = _convert_once(lambda: path, folder / f"{quant}-{version}.gguf", quant)
    for outdated in set(folder.glob(f"{quant}-*.gguf")) - {converted}:
        outdated.unlink(missing_ok=True)
    return converted


def _convert_once(source: Callable[[], Path], target: Path, quant: str) -> Path:
    if target.exists():
        return target
    from simonlm.catalogue.convert.convert import check_quant, convert

    check_quant(quant)
    folder = source()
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


def _nothing_to_run(source: str, quant: str | None, files: list[str]) -> ModelError:
    if ggufs := [name for name in files if name.endswith(".gguf")]:
        return ModelError(f"{source} has no {quant} file; choose among {', '.join(ggufs[:30])}")
    return ModelError(f"{source} has neither a GGUF nor safetensors; name another model")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]
