"""One file of the Hugging Face cache: its lock, its resumable download and its receipt.

The layout and the locks are huggingface_hub's. A file grows in `blobs/ETAG.incomplete`, becomes
`blobs/ETAG` once its size and hash are right, and is linked from `snapshots/COMMIT/NAME`.
A receipt beside its lock shows that the download was ours, so that `simonlm rm` may delete it.
"""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from simonlm.catalogue.hub_client import HubClient, HubFailure, HubFile
from simonlm.catalogue.progress import FetchCallbacks, Progress
from simonlm.engine.llama.header import split_files
from simonlm.errors import ModelError
from simonlm.userfiles import is_same_file
from simonlm.waits import Wait

log = logging.getLogger(__name__)

MAX_STALL_SECONDS = 600
"""How long to wait for another process that holds a lock but makes no progress."""
OURS, TEMPORARY = "simonlm", "simonlm-temporary"
"""The suffixes of receipts. A temporary file is deleted once it has been converted."""
START_BYTES = 2**16


@dataclass(frozen=True)
class Checks:
    """Each of these may raise ModelError to end a download."""

    start: Callable[[str, bytes], None] = lambda name, content: None
    """Gets a new file's name and its first `START_BYTES`, as soon as they have come."""
    whole: Callable[[str, Path], None] = lambda name, path: None
    """Gets a new file's name and path before it enters the cache."""
    metadata: Callable[[Path], None] = lambda folder: None
    """Gets the revision's folder once the metadata is there."""


NO_CHECKS = Checks()


class Reporter:
    """Reports a download's progress to the callback and the terminal."""

    def __init__(self, repo: str, callbacks: FetchCallbacks, wait: Wait) -> None:
        self._repo, self._callbacks, self._wait = repo, callbacks, wait
        self._total = 0
        self._done: dict[str, int] = {}

    def start(self, total: int, present: dict[str, int]) -> None:
        self._total, self._done = total, present
        self.report()

    def advance_to(self, file: HubFile, count: int) -> None:
        """Record that `count` bytes of the file are on disk. Its progress never goes backwards."""
        if (gain := min(count, file.size or 0) - self._done[file.name]) > 0:
            self._done[file.name] += gain
            self.report()

    def report(self) -> None:
        self.report_bytes(sum(self._done.values()))

    def report_bytes(self, count: int) -> None:
        """Before `start`, the total is unknown."""
        progress = Progress("downloading", count, self._total)
        progress.show(self._wait, self._repo)
        self._callbacks.on_progress(progress)


class Blob:
    """One file in the cache, and the code that locks, downloads, verifies and links it."""

    def __init__(
        self, folder: Path, file: HubFile, client: HubClient, reporter: Reporter, receipt: str
    ) -> None:
        self.file = file
        self.link = folder / "snapshots" / file.commit / file.name
        self._folder, self._client, self._reporter = folder, client, reporter
        self._path = folder / "blobs" / file.etag
        self._partial = self._path.with_name(f"{file.etag}.incomplete")
        self._digest, self._hashed_bytes = hashlib.sha256(), 0
        self._receipt, self._is_published = receipt, False

    def bytes_present(self) -> int:
        if self.file.size in (size_or_zero(self.link), size_or_zero(self._path)):
            return self.file.size or 0
        partial = size_or_zero(self._partial)
        return partial if partial <= (self.file.size or 0) else 0

    def fetch(self, checks: Checks) -> None:
        # Take no lock for a file that is already complete, so that a read-only cache works.
        self._is_published = self._is_complete(self.link)
        if not self._is_published:
            with self._locked():
                self._is_published = self._is_complete(self.link)
                if not self._is_published and not self._is_complete(self._path):
                    self._download(checks)
                    _receipt(self._path, self._receipt).write_text(_stamp(self._path))
        self._reporter.advance_to(
            self.file, size_or_zero(self.link if self._is_published else self._path)
        )

    def publish(self) -> None:
        """Link the fetched file from its revision's folder, unless another process just has."""
        if not self._is_published:
            with self._locked():
                if self._path.exists() and not is_same_file(self.link, self._path):
                    self._make_link()

    def _is_complete(self, path: Path) -> bool:
        if not path.is_file() or self.file.size not in (None, size_or_zero(path)):
            return False
        return not self.file.sha256 or sha256_of(path) == self.file.sha256

    def _locked(self) -> AbstractContextManager[None]:
        """Hold the file's lock. While another process has it, show that process's progress."""
        on_growth = functools.partial(self._reporter.advance_to, self.file)
        # huggingface_hub's own partial files have a random part in their names.
        return download_lock(self._folder, self.file.etag, f"{self.file.etag}*", on_growth)

    def _download(self, checks: Checks) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A second try from the start recovers from a damaged partial file or a bad transfer.
            for _ in range(2):
                if self._client.retrying(
                    lambda: self._append(checks), lambda: size_or_zero(self._partial)
                ):
                    checks.whole(self.file.name, self._partial)
                    self._partial.replace(self._path)
                    return
                log.warning("%s doesn't match the Hub's size and SHA-256", self.file.name)
                self._partial.unlink(missing_ok=True)
                self._digest, self._hashed_bytes = hashlib.sha256(), 0
        except (OSError, ModelError):
            # Don't keep a partial file that failed validation or that has filled the disk.
            self._partial.unlink(missing_ok=True)
            raise
        raise HubFailure(
            "twice, what arrived didn't match the Hub's size and SHA-256; "
            "check HF_ENDPOINT and any proxy"
        )

    def _append(self, checks: Checks) -> bool:
        """Download the rest of the partial file. Returns whether its size and hash are right."""
        size = self.file.size
        unchecked = True
        with self._partial.open("a+b") as partial:
            partial.seek(self._hashed_bytes)
            while chunk := partial.read(2**20):
                self._hash(chunk)
            with closing(self._client.read(self.file, self._hashed_bytes)) as chunks:
                for chunk in chunks:
                    if size is not None and self._hashed_bytes + len(chunk) > size:
                        return False
                    partial.write(chunk)
                    partial.flush()
                    self._hash(chunk)
                    if unchecked and self._hashed_bytes >= min(START_BYTES, size or START_BYTES):
                        checks.start(self.file.name, os.pread(partial.fileno(), START_BYTES, 0))
                        unchecked = False
                    self._reporter.advance_to(self.file, self._hashed_bytes)
            os.fsync(partial.fileno())
        size_matches = size in (None, self._hashed_bytes)
        return size_matches and self.file.sha256 in (None, self._digest.hexdigest())

    def _hash(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._hashed_bytes += len(chunk)

    def _make_link(self) -> None:
        self.link.parent.mkdir(parents=True, exist_ok=True)
        self.link.unlink(missing_ok=True)
        if are_symlinks_supported(self._folder):
            self.link.symlink_to(os.path.relpath(self._path, self.link.parent))
        else:
            with suppress(FileNotFoundError):
                _receipt(self._path, self._receipt).replace(_receipt(self.link, self._receipt))
            self._path.replace(self.link)
        if self._receipt == TEMPORARY:
            return
        # Other tools find the revision through refs/main when they are offline, so it must not
        # lead to files that we are about to delete.
        (self._folder / "refs").mkdir(exist_ok=True)
        temporary = self._folder / f"main.{os.getpid()}.tmp"
        temporary.write_text(self.file.commit)
        temporary.replace(self._folder / "refs" / "main")


@contextmanager
def download_lock(
    folder: Path, name: str, etag_pattern: str, on_growth: Callable[[int], None]
) -> Iterator[None]:
    """Hold the lock `name` of the repository in `folder`, or fail if its holder's download stalls.

    The holder's partial files match `etag_pattern`, and `on_growth` gets their total size.
    """
    lock = folder.parent / ".locks" / folder.name / f"{name}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    last_count, changed_at = -1, time.monotonic()
    with ExitStack() as stack:
        while True:
            with suppress(filelock.Timeout):
                stack.enter_context(WeakFileLock(lock, timeout=0.25))
                break
            if last_count < 0:
                log.info("Waiting for another process that is downloading this model")
            count = sum(map(size_or_zero, folder.glob(f"blobs/{etag_pattern}.incomplete")))
            if count != last_count:
                last_count, changed_at = count, time.monotonic()
                on_growth(count)
            elif time.monotonic() - changed_at > MAX_STALL_SECONDS:
                raise HubFailure(
                    f"the process that holds {lock} has downloaded nothing for "
                    f"{MAX_STALL_SECONDS} s; end it and try again"
                )
        yield


def is_our_download(path: Path) -> bool:
    """Whether we downloaded this file of the cache, with all its parts, and it hasn't changed."""
    return all(has_receipt(Path(part), OURS) for part in split_files(str(path)))


def has_receipt(path: Path, suffix: str) -> bool:
    try:
        return _receipt(path, suffix).read_text() == _stamp(path)
    except (OSError, ValueError):
        return False


def _receipt(path: Path, suffix: str) -> Path:
    """huggingface_hub warns of an unknown file anywhere in its cache but among the locks."""
    repository = path.relative_to(constants.HF_HUB_CACHE).parts[0]
    return Path(constants.HF_HUB_CACHE, ".locks", repository, f"{path.resolve().name}.{suffix}")


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def sha256_of(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def size_or_zero(path: Path) -> int:
    """The file's size, or 0 if it is missing, as when another process has just renamed it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
