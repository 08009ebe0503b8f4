"""The GGUFs that have been downloaded or converted."""

import re
from pathlib import Path

from huggingface_hub import constants

from simonlm.catalogue.fetch import choose_gguf
from simonlm.engine.llama.header import SPLIT, parts
from simonlm.errors import ModelError
from simonlm.settings import Settings

QUANT = re.compile(r"(?i)(?<![a-z0-9])(?:UD-)?(?:I?Q\d\w*|B?F16|F32|MXFP4)(?![a-z0-9])")


def fetched_repositories(settings: Settings) -> dict[str, Path]:
    """By the `owner/repo:QUANT` that names each."""
    found = {}
    for path in sorted(settings.cache_dir.glob("converted/*--*/*.gguf")):
        found[f"{path.parent.name.replace('--', '/', 1)}:{path.stem}"] = path
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        for path in sorted(folder.glob("snapshots/**/*.gguf")):
            if choose_gguf([path.name], None) and parts(path.name)[0] == path.name and path.exists():
                found[":".join([repo, *QUANT.findall(SPLIT.sub("", path.name))[-1:]])] = path
    return found


def size_of(path: Path) -> int:
    return sum(part.stat().st_size for part in map(Path, parts(str(path))) if part.exists())


def remove(path: Path) -> int:
    """With all its parts, and the Hub cache's blobs that they link to. Returns the bytes freed."""
    size = size_of(path)
    try:
        for part in map(Path, parts(str(path))):
            part.resolve().unlink(missing_ok=True)
            part.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"can't remove {path}: {error.strerror}; check its owner") from None
    return size
