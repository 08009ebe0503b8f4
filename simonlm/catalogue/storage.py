"""The GGUFs that have been downloaded or converted."""

from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from simonlm.catalogue.gguf_names import choose_gguf, quant_of
from simonlm.engine.llama.header import split_files
from simonlm.errors import ModelError
from simonlm.settings import Settings


def fetched_repositories(settings: Settings) -> dict[str, Path]:
    """By the `owner/repo:QUANT` that names each."""
    found = {}
    for path in sorted(settings.cache_dir.glob("converted/*--*/*.gguf")):
        found[f"{path.parent.name.replace('--', '/', 1)}:{path.stem}"] = path
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        for path in sorted(folder.glob("snapshots/**/*.gguf")):
            if (
                choose_gguf([path.name], None)
                and split_files(path.name)[0] == path.name
                and path.exists()
            ):
                quant = quant_of(path.name)
                found[f"{repo}:{quant}" if quant else repo] = path
    return found


def size_of(path: Path) -> int:
    return sum(part.stat().st_size for part in map(Path, split_files(str(path))) if part.exists())


def remove(path: Path) -> int:
    """With all its parts. Returns their size."""
    size, files = size_of(path), set(map(Path, split_files(str(path))))
    try:
        if path.is_relative_to(constants.HF_HUB_CACHE):  # Repositories may share its blobs.
            cache = scan_cache_dir()
            files = {file.parent.resolve() / file.name for file in files}
            cached = (
                f for repo in cache.repos for version in repo.revisions for f in version.files
            )
            cache.delete_files(*(f for f in cached if f.file_path in files)).execute()
        for file in files:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"can't remove {path}: {error.strerror}; check its owner") from None
    return size
