"""The folder of the prefix cache on disk: its files' headers, and erasing and expiring the files.

Any process may add or remove a file at any time, and a damaged file is a cache miss.
A file is MAGIC, the header's length and checksum, the header as JSON, and the states.
Its mtime is when its prompt was last used.
"""

import json
import os
import struct
import zlib
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from simonlm.engine import erasure_log
from simonlm.errors import ConfigError

MAGIC = b"SimonKV2"
FRAME = struct.Struct("<8sII")
SUFFIX, PARTIAL_SUFFIX = ".kv", ".partial"
STEM = f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 16}"
"""The pattern of our files' names. Anything else in the folder is someone else's."""


@dataclass(frozen=True, eq=False)
class PrefixHeader:
    model: str
    gguf: str
    salt: str
    """A digest, since a salt is its owner's secret."""
    tags: list[str]
    tokens: list[int]
    prompt: int
    """How many of the tokens were a prompt's. The rest are a reply, and seldom asked for again."""
    checkpoints: list[int]
    sizes: list[int]
    """The size in bytes of the whole state, and then of each checkpoint."""
    checksum: int


def folder_in(cache_dir: Path) -> Path:
    return cache_dir / "prefixes"


def files_in(folder: Path, *suffixes: str) -> dict[Path, os.stat_result]:
    files = {}
    for suffix in suffixes or (SUFFIX, PARTIAL_SUFFIX):
        with suppress(OSError):
            for path in folder.glob(STEM + suffix):
                with suppress(OSError):
                    files[path] = path.stat()
    return files


def read_header(path: Path) -> PrefixHeader | None:
    with suppress(OSError, struct.error, ValueError, TypeError), path.open("rb") as file:
        magic, length, checksum = FRAME.unpack(file.read(FRAME.size))
        if magic == MAGIC and zlib.crc32(header := file.read(min(length, 2**25))) == checksum:
            return PrefixHeader(**json.loads(header))
    return None


def erase(cache_dir: Path, keys: Set[str]) -> int:
    """Remove the prefixes with any of `erasure_log`'s keys from the disk and from every engine.

    A file whose header can't be read may hold anyone's text, so it goes too. Returns how many files
    had one of the keys.
    """
    folder, count, failure = folder_in(cache_dir), 0, None
    try:
        erasure_log.append(cache_dir, keys)
    except OSError as error:
        if os.access(folder, os.W_OK):  # Otherwise no engine can save a prefix either.
            failure = error
    # A writer makes its partial file before it reads the log. So it has either seen this erasure,
    # or its file is found here: as a partial one or, if it is renamed meanwhile, a whole one.
    for suffix in (PARTIAL_SUFFIX, SUFFIX):
        for path in files_in(folder, suffix):
            header = read_header(path)
            if not header or keys & erasure_log.keys_of(header.model, header.gguf, header.tags):
                try:
                    path.unlink(missing_ok=True)
                    count += bool(header)
                except OSError as error:
                    failure = error
    if failure:
        raise ConfigError(
            f"can't erase the cached prompts in {cache_dir}: {failure.strerror}; "
            "check its folders' owner and the free space, and try again"
        )
    return count


def remove_expired(cache_dir: Path) -> None:
    """An erasure expires too, since all that was sent before it then has."""
    for path in (*files_in(folder_in(cache_dir)), *erasure_log.log_files(cache_dir)):
        with suppress(OSError):
            if erasure_log.is_expired(path.stat().st_mtime):
                path.unlink()
