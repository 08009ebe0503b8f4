"""Files from the Hugging Face Hub, and what its failures mean."""

import errno
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from simonlm.catalogue.progress import NO_ONE, Progress, Watcher, size_text
from simonlm.errors import ModelError

log = logging.getLogger(__name__)


def _bar(on_bytes: Callable[[int], None]) -> type[tqdm]:
    class Bar(tqdm):
        """Shown in a container's log too, where a silent download looks like a hang."""

        def __init__(self, *args: Any, **options: Any) -> None:
            if not sys.stderr.isatty():
                options |= {"disable": False, "mininterval": 10}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            self._bytes = 0.0

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self._bytes += n or 0
            on_bytes(int(self._bytes))

    return Bar


class Repository:
    def __init__(self, name: str, token: str | None, watcher: Watcher = NO_ONE) -> None:
        self.name = name
        self._watcher = watcher
        self._token = token
        hf.utils.logging.set_verbosity_error()  # Its retries would bury our one line.

    def cached(self) -> dict[str, Path]:
        """The files already on this machine, by name. Needs no network."""
        with self._explained():
            folder = repo_folder_name(repo_id=self.name, repo_type="model")
        snapshots = Path(constants.HF_HUB_CACHE, folder).glob("snapshots/*")
        return {
            path.relative_to(snapshot).as_posix(): path
            for snapshot in sorted(snapshots, key=lambda path: path.stat().st_mtime)
            for path in snapshot.rglob("*")
            if path.is_file()
        }

    def files(self) -> list[str]:
        with self._explained():
            # With no network the listing retries for half a minute; this fails at once.
            with suppress(errors.HfHubHTTPError, errors.FileMetadataError):
                self._ask_about("config.json")
            return hf.list_repo_files(self.name, token=self._token)

    def download(self, files: list[str], in_memory: float = 1) -> list[Path]:
        """Fetch files of one revision into one folder, with a progress bar.

        `in_memory` is the part of their size that the loaded model will take.
        """
        cached = self.cached()
        sizes, revision = {}, None
        for file in files:
            with self._explained(file):
                about = self._ask_about(file)
            sizes[file], revision = about.size or 0, revision or about.commit_hash
        total = sum(sizes.values())
        self._watcher.on_weights(int(total * in_memory))
        missing = sum(size for file, size in sizes.items() if file not in cached)
        require_space(Path(constants.HF_HUB_CACHE), missing, f"downloading {self.name}", "HF_HOME")
        if missing:
            log.info("Downloading %s (%s)", self.name, size_text(missing))
        paths: list[Path] = []

        def report(count: int) -> None:
            done = count + sum(sizes[file] for file in files[: len(paths)])
            self._watcher.on_progress(Progress("downloading", min(done, total), total))

        for file in files:
            report(0)
            with self._explained(file):
                path = hf.hf_hub_download(
                    self.name, file, revision=revision, token=self._token, tqdm_class=_bar(report)
                )
            paths.append(Path(path))
        return paths

    def _ask_about(self, file: str) -> hf.HfFileMetadata:
        """Unlike a download, this asks once and keeps the status, so a failure is quick."""
        url = hf.hf_hub_url(self.name, file)
        return hf.get_hf_file_metadata(url, self._token, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    @contextmanager
    def _explained(self, file: str = "") -> Iterator[None]:
        what = f"{self.name}/{file}" if file else self.name
        try:
            yield
        except errors.HFValidationError:
            raise ModelError(f"{self.name!r} is no repository name; write owner/repo") from None
        except (OSError, httpx2.HTTPError, httpx2.InvalidURL, RuntimeError) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            raise ModelError(f"can't fetch {what}: {self._reason(cause or error)}") from None

    def _reason(self, error: BaseException) -> str:
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if isinstance(error, errors.GatedRepoError):
                page = f"https://huggingface.co/{self.name}"
                return f"it is gated ({status}); accept its terms at {page} and set HF_TOKEN"
            advice = {
                401: "check the name, and for a private repository set a valid HF_TOKEN",
                403: "check that HF_TOKEN and this network may reach it",
                404: "check the names of the repository and the file",
            }
            return f"the Hub answered {status}; {advice.get(status, 'try again later')}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "it isn't cached and HF_HUB_OFFLINE is set; unset that to download it"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return "the disk is full; free some space or point HF_HOME at another disk"
        detail = (str(error) or type(error).__name__).splitlines()[0]
        if isinstance(error, httpx2.HTTPError):
            return f"the connection to {constants.ENDPOINT} failed ({detail}); check the network"
        return f"{detail}; check the disk and the network, and try again"


def require_space(folder: Path, size: int, purpose: str, variable: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise ModelError(
            f"{purpose} needs {size_text(size)} of disk space and {folder} has {size_text(free)}; "
            f"free some space or point {variable} at another disk"
        )
