"""A Hub repository, and its files in the Hugging Face cache, which other tools share."""

import errno
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from simonlm.catalogue.hub_blobs import (
    NO_CHECKS,
    OURS,
    TEMPORARY,
    Blob,
    Checks,
    Reporter,
    download_lock,
    has_receipt,
    sha256_of,
    size_or_zero,
)
from simonlm.catalogue.hub_client import HubClient, HubFailure, HubFile
from simonlm.catalogue.progress import NO_CALLBACKS, FetchCallbacks, format_size
from simonlm.engine.llama.header import split_files
from simonlm.errors import ModelError
from simonlm.waits import waiting

log = logging.getLogger(__name__)


class Repository:
    def __init__(
        self, name: str, token: str | None, callbacks: FetchCallbacks = NO_CALLBACKS
    ) -> None:
        self.name = name
        self._callbacks = callbacks
        self._token = token
        try:
            folder = repo_folder_name(repo_id=name, repo_type="model")
        except errors.HFValidationError:
            raise ModelError(f"{name!r} is no repository name; write owner/repo") from None
        self._folder = Path(constants.HF_HUB_CACHE, folder)

    @property
    def cached_revisions(self) -> int:
        return len(list(self._folder.glob("snapshots/*")))

    def cached_files(self) -> dict[str, Path]:
        """The newest cached copy of each file, omitting a split GGUF that lacks a part."""
        whole = []
        for folder in self._folder.glob("snapshots/*"):
            files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
            whole += [(n, files[n]) for n in files if files.keys() >= set(split_files(n))]
        return dict(sorted(whole, key=lambda item: _linked_at(item[1])))

    @contextmanager
    def update_lock(self) -> Iterator[None]:
        """Let one process at a time update the repository's files."""
        with ExitStack() as held:
            # A read-only cache is checked without the lock.
            with waiting(f"Locking {self.name}") as wait, self._as_model_error(), suppress(OSError):
                report = Reporter(self.name, self._callbacks, wait).report_bytes
                held.enter_context(download_lock(self._folder, "update", "*", report))
            yield

    def temporary_files(self) -> list[Path]:
        """The files, of any revision, that we have downloaded only in order to convert them."""
        files = self._folder.glob("snapshots/*/**/*")
        return [path for path in files if has_receipt(path, TEMPORARY)]

    def is_pinned(self, path: Path) -> bool:
        """Whether a tool has asked for the file's revision by a tag or by another branch."""
        refs = set(self._folder.glob("refs/**/*")) - {self._folder / "refs" / "main"}
        return any(ref.is_file() and ref.read_text(errors="replace") in path.parts for ref in refs)

    def files(self) -> list[str]:
        with self._as_model_error(), self._connect() as (client, _):
            return list(client.list_files())

    def size(self, files: list[str]) -> int:
        return sum(file.size or 0 for file in self._look_up(files))

    def version(self, files: list[str]) -> str:
        """A value that changes with these files' content on the Hub, and not with other commits."""
        etags = sorted((file.name, file.etag) for file in self._look_up(files))
        return hashlib.sha256(json.dumps(etags).encode()).hexdigest()

    def is_current(self, files: list[str]) -> bool:
        """Whether the cached copy of each file is the one that the Hub has now."""
        cached = self.cached_files()
        return all(
            f.name in cached and _is_copy_of(cached[f.name], f) for f in self._look_up(files)
        )

    def download(
        self,
        files: Sequence[str],
        in_memory: float = 1,
        checks: Checks = NO_CHECKS,
        metadata: Sequence[str] = (),
        receipt: str = OURS,
    ) -> list[Path]:
        """Fetch files of one revision into one folder, where none appears before all are whole.

        `in_memory` is the loaded model's size as a fraction of the files' size. The small files of
        `metadata` come before the rest, so that `checks` can refuse the model by them.
        """
        with ExitStack() as stack:
            with self._as_model_error():
                client, reporter = stack.enter_context(self._connect())
            found = self._look_up_with(client, [*metadata, *files])
            blobs = [Blob(self._folder, file, client, reporter, receipt) for file in found]
            total = sum(file.size or 0 for file in found)
            self._callbacks.on_weights(int(total * in_memory))
            with self._as_model_error():
                present = {blob.file.name: blob.bytes_present() for blob in blobs}
                missing = total - sum(present.values())
                require_space(self._folder.parent, missing, f"downloading {self.name}", "HF_HOME")
            reporter.start(total, present)
            if metadata:
                self._fetch(blobs[: len(metadata)], checks)
                checks.metadata(self._folder / "snapshots" / found[0].commit)
            if missing:
                kept = (
                    f", of which {format_size(total - missing)} is here" if missing < total else ""
                )
                log.info("Downloading %s (%s%s)", self.name, format_size(total), kept)
            self._fetch(blobs[len(metadata) :], checks)
            return [blob.link for blob in blobs]

    def _fetch(self, blobs: list[Blob], checks: Checks) -> None:
        for blob in blobs:
            with self._as_model_error(blob.file.name):
                blob.fetch(checks)
        for blob in blobs:
            with self._as_model_error(blob.file.name):
                blob.publish()

    def _look_up(self, files: list[str]) -> list[HubFile]:
        with self._as_model_error(), self._connect() as (client, _):
            return self._look_up_with(client, files)

    def _look_up_with(self, client: HubClient, files: list[str]) -> list[HubFile]:
        found: list[HubFile] = []
        for name in files:
            with self._as_model_error(name):
                found.append(client.file_info(name, found[0].commit if found else None))
        return found

    @contextmanager
    def _connect(self) -> Iterator[tuple[HubClient, Reporter]]:
        with waiting(f"Asking the Hub for {self.name}") as wait:
            reporter = Reporter(self.name, self._callbacks, wait)
            with closing(HubClient(self.name, self._token, reporter.report)) as client:
                yield client, reporter

    @contextmanager
    def _as_model_error(self, file: str = "") -> Iterator[None]:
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


def _is_copy_of(path: Path, file: HubFile) -> bool:
    """A blob is named after its content. Only a cache with no symlinks has to be read."""
    if path.resolve().name == file.etag:
        return True
    if file.size not in (None, size_or_zero(path)) or path.resolve().parent.name == "blobs":
        return False
    return file.commit in path.parts or file.sha256 == sha256_of(path)


def _linked_at(path: Path) -> int:
    """A folder's own time can't order revisions, since it changes when a file is removed."""
    try:
        return path.lstat().st_mtime_ns
    except FileNotFoundError:
        return 0


def require_space(folder: Path, size: int, purpose: str, variable: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise ModelError(
            f"{purpose} needs {format_size(size)} of disk space and {folder} has "
            f"{format_size(free)}; free some space or point {variable} at another disk"
        )
