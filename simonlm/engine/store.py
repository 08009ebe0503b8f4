"""Prefixes on disk. Any process may add or remove a file at any time, and a bad one is a miss.

A file is MAGIC, the header's length and checksum, the header as JSON, and the states.
"""

import hashlib
import json
import logging
import os
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from simonlm.engine.backend import State, new_state

log = logging.getLogger(__name__)

MAGIC = b"SimonKV1"
FRAME = struct.Struct("<8sII")
SUFFIX = ".kv"
SPARE_DISK = 2**30
ABANDONED_SECONDS = 600


@dataclass(frozen=True, eq=False)
class Saved:
    model: str
    salt: str
    """A digest, since a salt is its owner's secret."""
    tokens: list[int]
    prompt: int
    """How many of the tokens were a prompt's. The rest are a reply, and seldom asked for again."""
    checkpoints: list[int]
    sizes: list[int]
    """Of the whole state, and then of each checkpoint."""
    checksum: int


class Store:
    def __init__(self, cache_dir: Path, limit: int, model: str, identity: object) -> None:
        """`identity` is all that a state depends on. Files made under another are never read."""
        self.limit = limit
        self._folder = folder_in(cache_dir)
        self._model = model
        self._key = digest(identity)
        self._headers: dict[str, Saved | None] = {}

    def saved(self, salt: str) -> dict[Path, Saved]:
        try:
            names = [name for name in os.listdir(self._folder) if name.startswith(self._key)]  # noqa: PTH208
        except OSError:
            return {}
        known = self._headers
        self._headers = headers = {
            name: known[name] if name in known else read_header(self._folder / name)
            for name in names
            if name.endswith(SUFFIX)
        }
        wanted = digest(salt)
        return {self._folder / n: s for n, s in headers.items() if s and s.salt == wanted}

    def read(self, path: Path, saved: Saved) -> list[State] | None:
        """The state and its checkpoints."""
        with suppress(OSError), path.open("rb") as file:
            file.seek(-sum(saved.sizes), os.SEEK_END)
            states: list[State] = [new_state(size) for size in saved.sizes]
            for state in states:
                file.readinto(state)
            if _checksum(states) == saved.checksum:
                return states
        self.remove(path)
        return None

    def write(
        self,
        salt: str,
        tokens: list[int],
        prompt: int,
        state: State,
        checkpoints: dict[int, State],
    ) -> bool:
        states = [state, *checkpoints.values()]
        sizes = [len(each) for each in states]
        saved = Saved(
            self._model, digest(salt), tokens, prompt, list(checkpoints), sizes, _checksum(states)
        )
        header = json.dumps(vars(saved), separators=(",", ":")).encode()
        parts: list[bytes | State] = [
            FRAME.pack(MAGIC, len(header), zlib.crc32(header)),
            header,
            *states,
        ]
        scratch = self._folder / f"{self._key}-{secrets.token_hex(8)}.partial"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self._make_room(sum(map(len, parts))):
                return False
            scratch.touch(0o600)
            with scratch.open("wb") as file:
                file.writelines(parts)
            scratch.rename(scratch.with_suffix(SUFFIX))
        except OSError as error:
            log.warning("A prefix was not saved in %s: %s", self._folder, error.strerror)
            self.remove(scratch)
            return False
        return True

    def touch(self, path: Path) -> None:
        """Mark it as used. The least recently used go first."""
        with suppress(OSError):
            os.utime(path, (time.time(),) * 2)

    def remove(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()

    def _make_room(self, size: int) -> bool:
        files = files_in(self._folder)
        total = sum(status.st_size for status in files.values())
        limit = min(self.limit, total + shutil.disk_usage(self._folder).free - SPARE_DISK)
        if size > limit:
            return False
        for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime):
            abandoned = path.suffix != SUFFIX and status.st_mtime < time.time() - ABANDONED_SECONDS
            if abandoned or total + size > limit:
                self.remove(path)
                total -= status.st_size
        return True


def folder_in(cache_dir: Path) -> Path:
    return cache_dir / "prefixes"


def files_in(folder: Path) -> dict[Path, os.stat_result]:
    files = {}
    for path in [*folder.glob(f"*{SUFFIX}"), *folder.glob("*.partial")]:
        with suppress(OSError):
            files[path] = path.stat()
    return files


def read_header(path: Path) -> Saved | None:
    with suppress(OSError, struct.error, ValueError, TypeError), path.open("rb") as file:
        magic, length, checksum = FRAME.unpack(file.read(FRAME.size))
        if magic == MAGIC and zlib.crc32(header := file.read(min(length, 2**25))) == checksum:
            return Saved(**json.loads(header))
    return None


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _checksum(states: Sequence[State]) -> int:
    checksum = 0
    for state in states:
        checksum = zlib.crc32(state, checksum)
    return checksum
