"""Resumable, verified downloads into the Hugging Face cache, which other tools share.

The layout and the locks are huggingface_hub's. A file grows in `blobs/ETAG.incomplete`, becomes
`blobs/ETAG` once its size and hash are right, and is linked from `snapshots/COMMIT/NAME`.
"""

import errno
import hashlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import filelock
import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from simonlm.catalogue.hub_client import HubClient, HubFailure, HubFile
from simonlm.catalogue.progress import NO_CALLBACKS, FetchCallbacks, Progress, format_size
from simonlm.errors import ModelError

log = logging.getLogger(__name__)

STALLED_PEER_SECONDS = 600
"""The longest wait for another process that holds a file's lock and adds nothing to the file."""


class Repository:
    def __init__(
        self, name: str, token: str | None, watcher: FetchCallbacks = NO_CALLBACKS
    ) -> None:
        self.name = name
        self._watcher = watcher
        self._token = token
        try:
            folder = repo_folder_name(repo_id=name, repo_type="model")
        except errors.HFValidationError:
            raise ModelError(f"{name!r} is no repository name; write owner/repo") from None
        self._folder = Path(constants.HF_HUB_CACHE, folder)

    def snapshots(self) -> list[dict[str, Path]]:
        """The cached files of each revision by name, newest revision first. Needs no network."""
        folders = sorted(self._folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        return [
            {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
            for folder in folders
        ]

    def files(self) -> list[str]:
        meter = _Meter(self.name, self._watcher)
        with self._explained(), closing(HubClient(self.name, self._token, meter.report)) as client:
            return client.list_files()

    def download(
        self,
        files: list[str],
        in_memory: float = 1,
        admit: Callable[[str, Path], None] = lambda name, path: None,
        on_file: Callable[[str, Path], None] = lambda name, path: None,
    ) -> list[Path]:
        """Fetch files of one revision into one folder, in order, with one progress bar.

        `in_memory` is the fraction of their size that the loaded model will take. `admit` sees each
        new file before it enters the cache, and `on_file` each file once it is there. Either may
        raise ModelError to end the download.
        """
        with ExitStack() as stack:
            meter = stack.enter_context(closing(_Meter(self.name, self._watcher)))
            with self._explained():
                client = stack.enter_context(
                    closing(HubClient(self.name, self._token, meter.report))
                )
            blobs: list[_Blob] = []
            for name in files:
                with self._explained(name):
                    file = client.describe(name, blobs[0].file.commit if blobs else None)
                blobs.append(_Blob(self._folder, file, client, meter))
            total = sum(blob.file.size or 0 for blob in blobs)
            self._watcher.on_weights(int(total * in_memory))
            with self._explained():
                present = {blob.file.name: blob.bytes_present() for blob in blobs}
                missing = total - sum(present.values())
                require_space(self._folder.parent, missing, f"downloading {self.name}", "HF_HOME")
            meter.start(total, present)
            for blob in blobs:
                with self._explained(blob.file.name):
                    blob.fetch(admit)
                on_file(blob.file.name, blob.link)
            return [blob.link for blob in blobs]

    @contextmanager
    def _explained(self, file: str = "") -> Iterator[None]:
        what = f"{self.name}/{file}" if file else self.name
        try:
            yield
        except HubFailure as error:
            raise ModelError(f"can't fetch {what}: {error}") from None
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise ModelError(f"can't fetch {what}: {error}; check HF_ENDPOINT") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                reason = "the disk is full; free some space or point HF_HOME at another disk"
            else:
                reason = f"{error}; check the disk, or point HF_HOME at another folder"
            raise ModelError(f"can't fetch {what}: {reason}") from None


class _Meter:
    """The progress of one download, for the watcher and for a bar. It never goes backwards."""

    def __init__(self, repo: str, watcher: FetchCallbacks) -> None:
        self._repo, self._watcher = repo, watcher
        self._total = 0
        self._done: dict[str, int] = {}
        self._bar: tqdm | None = None

    def start(self, total: int, present: dict[str, int]) -> None:
        self._total, self._done = total, present
        if (done := sum(present.values())) < total:
            kept = f", of which {format_size(done)} is here" if done else ""
            log.info("Downloading %s (%s%s)", self._repo, format_size(total), kept)
            # The bar shows in a container's log too, where a silent download looks like a hang.
            self._bar = tqdm(
                desc=self._repo,
                total=total,
                initial=done,
                unit="B",
                unit_scale=True,
                mininterval=0.1 if sys.stderr.isatty() else 10,
            )
        self.report()

    def reach(self, file: HubFile, count: int) -> None:
        """Record that `count` bytes of the file are on disk."""
        if (gain := min(count, file.size or 0) - self._done[file.name]) > 0:
            self._done[file.name] += gain
            if self._bar is not None:
                self._bar.update(gain)
            self.report()

    def report(self) -> None:
        self._watcher.on_progress(Progress("downloading", sum(self._done.values()), self._total))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Blob:
    """One file's place in the cache, and the work of filling it."""

    def __init__(self, folder: Path, file: HubFile, client: HubClient, meter: _Meter) -> None:
        self.file = file
        self.link = folder / "snapshots" / file.commit / file.name
        self._folder, self._client, self._meter = folder, client, meter
        self._path = folder / "blobs" / file.etag
        self._partial = self._path.with_name(f"{file.etag}.incomplete")
        self._digest, self._hashed = hashlib.sha256(), 0

    def bytes_present(self) -> int:
        if self.file.size in (_size(self.link), _size(self._path)):
            return self.file.size or 0
        partial = _size(self._partial)
        return partial if partial <= (self.file.size or 0) else 0

    def fetch(self, admit: Callable[[str, Path], None]) -> None:
        # A file that is already whole needs no lock, so a read-only cache serves it.
        if not self._is_whole(self.link):
            with self._locked():
                if not self._is_whole(self.link):
                    if not self._is_whole(self._path):
                        self._download(admit)
                    self._make_link()
        self._meter.reach(self.file, _size(self.link))

    def _is_whole(self, path: Path) -> bool:
        if not path.is_file() or self.file.size not in (None, _size(path)):
            return False
        if not self.file.sha256:
            return True
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest() == self.file.sha256

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the file's lock. While another process has it, show that process's progress."""
        lock = self._folder.parent / ".locks" / self._folder.name / f"{self.file.etag}.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        seen, changed_at = -1, time.monotonic()
        with ExitStack() as stack:
            while True:
                with suppress(filelock.Timeout):
                    stack.enter_context(WeakFileLock(lock, timeout=0.25))
                    break
                if seen < 0:
                    log.info("Waiting for another process that is downloading %s", self.file.name)
                # huggingface_hub's own partial files have a random part in their names.
                partials = self._path.parent.glob(f"{self.file.etag}*.incomplete")
                if (count := sum(map(_size, partials))) != seen:
                    seen, changed_at = count, time.monotonic()
                    self._meter.reach(self.file, count)
                elif time.monotonic() - changed_at > STALLED_PEER_SECONDS:
                    raise HubFailure(
                        f"the process that holds {lock} has downloaded nothing for "
                        f"{STALLED_PEER_SECONDS} s; end it and try again"
                    )
            yield

    def _download(self, admit: Callable[[str, Path], None]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A second pass from the start mends a damaged partial file or a fault in transit.
            for _ in range(2):
                if self._client.retrying(self._append, lambda: _size(self._partial)):
                    admit(self.file.name, self._partial)
                    self._partial.replace(self._path)
                    return
                log.warning("%s doesn't match the Hub's size and SHA-256", self.file.name)
                self._partial.unlink(missing_ok=True)
                self._digest, self._hashed = hashlib.sha256(), 0
        except (OSError, ModelError):
            # Nothing is kept of a file that was refused, or that has filled the disk.
            self._partial.unlink(missing_ok=True)
            raise
        raise HubFailure(
            "twice, what arrived didn't match the Hub's size and SHA-256; "
            "check HF_ENDPOINT and any proxy"
        )

    def _append(self) -> bool:
        """Add the rest to the partial file. Returns whether the result is the Hub's file."""
        size = self.file.size
        with self._partial.open("a+b") as partial:
            partial.seek(self._hashed)
            while earlier := partial.read(2**20):
                self._hash(earlier)
            with closing(self._client.read(self.file, self._hashed)) as chunks:
                for chunk in chunks:
                    if size is not None and self._hashed + len(chunk) > size:
                        return False
                    partial.write(chunk)
                    partial.flush()
                    self._hash(chunk)
                    self._meter.reach(self.file, self._hashed)
            os.fsync(partial.fileno())
        return size in (None, self._hashed) and self.file.sha256 in (None, self._digest.hexdigest())

    def _hash(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._hashed += len(chunk)

    def _make_link(self) -> None:
        self.link.parent.mkdir(parents=True, exist_ok=True)
        self.link.unlink(missing_ok=True)
        if are_symlinks_supported(self._folder):
            self.link.symlink_to(os.path.relpath(self._path, self.link.parent))
        else:
            self._path.replace(self.link)
        # Other tools find the revision through this file when they are offline.
        (refs := self._folder / "refs").mkdir(exist_ok=True)
        (draft := self._folder / f"main.{os.getpid()}.tmp").write_text(self.file.commit)
        draft.replace(refs / "main")


def require_space(folder: Path, size: int, purpose: str, variable: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise ModelError(
            f"{purpose} needs {format_size(size)} of disk space and {folder} has "
            f"{format_size(free)}; free some space or point {variable} at another disk"
        )


def _size(path: Path) -> int:
    """The size is 0 if there is no such file, as when another process has just renamed it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
