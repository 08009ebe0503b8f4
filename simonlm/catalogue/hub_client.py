"""HTTP requests to the Hugging Face Hub: metadata, listings, byte ranges and bounded retries.

huggingface_hub's own download can't resume across runs, checks no hash, waits for as long as any
Retry-After says, and stalls where its Xet protocol is blocked. So it supplies only the endpoint,
the token and the timeouts, and the bytes come over plain HTTP.
"""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send, parse_ratelimit_headers  # type: ignore[attr-defined]

from simonlm import proxies

log = logging.getLogger(__name__)
Result = TypeVar("Result")

BACKOFF_SECONDS = (0.5, 1, 2, 4, 8)
"""The waits between attempts that bring no new bytes. A failure after the last wait is final."""
MAX_WAIT_SECONDS = 330
"""The limit on the total wait between retries. The Hub's rate limits reset every five minutes."""
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_RANGE_BYTES = 16 * 2**30
"""The Hub's CDN refuses to send a very large file in one response."""
MAX_REDIRECTS = 10
MAX_LISTING_PAGES = 100


class HubFailure(Exception):
    """A download has failed for good. The message names the cause and the next step."""


@dataclass(frozen=True)
class HubFile:
    name: str
    url: str
    commit: str
    etag: str
    """The name of the file's blob in the cache."""
    size: int | None

    @property
    def sha256(self) -> str | None:
        """A large file's ETag is its SHA-256. A small file's ETag is its git object id."""
        return self.etag if re.fullmatch("[0-9a-f]{64}", self.etag) else None


class HubClient:
    def __init__(self, repo: str, token: str | None, on_wait: Callable[[], None]) -> None:
        if constants.is_offline_mode():
            raise HubFailure("it isn't cached and HF_HUB_OFFLINE is set; unset that to download it")
        self._repo, self._on_wait = repo, on_wait
        self._hosts_reached: set[bytes] = set()
        # huggingface_hub renews an expired login itself, and must do so through our proxy rules.
        hf.set_client_factory(_new_client)
        token = get_token_to_send(token)
        if not re.fullmatch("[ -~]*", token or ""):
            raise HubFailure("HF_TOKEN holds a character that no token has; copy it again")
        self._http = _new_client()
        if token:
            # httpx2 drops this header when a redirect leads to another origin.
            self._http.headers["Authorization"] = f"Bearer {token}"
        self._http.event_hooks = {"response": [lambda r: self._hosts_reached.add(r.url.netloc)]}

    def close(self) -> None:
        self._http.close()

    def search(self, words: str, limit: int) -> dict[str, int]:
        """The GGUF repositories whose names match, each with its downloads in the last month."""
        query = {"search": words, "filter": "gguf", "sort": "downloads", "limit": str(limit)}
        url = httpx2.URL(f"{constants.ENDPOINT}/api/models", params=query)
        response = self.retrying(partial(self._get_page, url))
        try:
            found = response.json()[:limit]
            return {str(item["id"]): int(item.get("downloads", 0)) for item in found}
        except (ValueError, TypeError, KeyError):
            raise _not_the_hub() from None

    def list_files(self) -> dict[str, int]:
        """Each file's size in bytes, by its path in the repository."""
        first = httpx2.URL(f"{constants.ENDPOINT}/api/models/{self._repo}/tree/main?recursive=true")
        url, sizes = first, dict[str, int]()
        for _ in range(MAX_LISTING_PAGES):
            response = self.retrying(partial(self._get_page, url))
            try:
                files = [item for item in response.json() if item["type"] == "file"]
                sizes |= {str(file["path"]): int(file.get("size") or 0) for file in files}
            except (ValueError, TypeError, KeyError):
                raise _not_the_hub() from None
            if not (link := response.links.get("next")):
                return sizes
            # A mirror's links may point at the real Hub, which must not get the mirror's token.
            url = response.url.join(link["url"]).copy_with(scheme=first.scheme, netloc=first.netloc)
        raise HubFailure(f"its listing has over {MAX_LISTING_PAGES} pages; name the `file` to use")

    def file_info(self, name: str, revision: str | None) -> HubFile:
        if not all(part.strip(".") and "\\" not in part for part in name.split("/")):
            raise HubFailure("that is no file name; write its path inside the repository")
        return self.retrying(partial(self._get_file_info, name, revision))

    def read(self, file: HubFile, start: int) -> Generator[bytes, None, None]:
        """The file's bytes from `start` on, in one attempt."""
        position = start
        while file.size is None or position < file.size:
            before = position
            headers = {"Accept-Encoding": "identity"}
            if file.size and file.size > MAX_RANGE_BYTES:
                last = min(position + MAX_RANGE_BYTES, file.size) - 1
                headers["Range"] = f"bytes={position}-{last}"
            elif position and file.size:
                headers["Range"] = f"bytes={position}-"
            # Each request starts at the Hub, because the signed URL that it redirects to expires.
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with self._http.stream("GET", file.url, headers=headers, timeout=timeout) as response:
                response.raise_for_status()
                # A server that ignores Range starts again, so skip the bytes that we have.
                skip = position - _first_byte(response, position)
                for chunk in response.iter_bytes():
                    new, skip = chunk[skip:], max(skip - len(chunk), 0)
                    position += len(new)
                    yield new
            if file.size is None:
                return
            if position == before:
                raise httpx2.ReadError("the file ended early", request=response.request)

    def retrying(
        self, attempt: Callable[[], Result], progress: Callable[[], int] = lambda: 0
    ) -> Result:
        """Retry `attempt` after transient failures. The backoff resets when `progress` grows."""
        failures, waited, best = 0, 0.0, progress()
        while True:
            try:
                return attempt()
            except (httpx2.HTTPStatusError, httpx2.RequestError) as error:
                if progress() > best:
                    failures, waited, best = 0, 0.0, progress()
                cause, advice = self._explain(error)
                if not self._is_transient(error) or failures == len(BACKOFF_SECONDS):
                    raise HubFailure(f"{cause}; {advice}") from None
                seconds = max(_retry_after(error), BACKOFF_SECONDS[failures])
                if waited + seconds > MAX_WAIT_SECONDS:
                    raise HubFailure(f"{cause}; try again in {seconds:,.0f} s") from None
            log.warning("Fetching %s: %s. Trying again in %.3g s.", self._repo, cause, seconds)
            self._on_wait()
            time.sleep(seconds)
            failures, waited = failures + 1, waited + seconds

    def _get_page(self, url: httpx2.URL) -> httpx2.Response:
        return self._http.get(url).raise_for_status()

    def _get_file_info(self, name: str, revision: str | None) -> HubFile:
        responses = self._head(hf.hf_hub_url(self._repo, name, revision=revision))
        commit = etag = ""
        for headers in (response.headers for response in responses):
            # The CDN's ETag is not the file's SHA-256, so only the Hub's own responses count.
            if "X-Repo-Commit" in headers:
                commit = headers["X-Repo-Commit"]
                etag = headers.get("X-Linked-Etag") or headers.get("ETag") or etag
        etag = etag.removeprefix("W/").strip('"')
        if not (etag and re.fullmatch(r"\w{1,64}", commit)):
            raise _not_the_hub()
        if not re.fullmatch(r"[\w-]{1,128}", etag):
            etag = hashlib.sha256(etag.encode()).hexdigest()[:32]  # It must be a safe file name.
        last = responses[-1].headers
        size = last.get("X-Linked-Size") or last.get("Content-Length", "")
        url = hf.hf_hub_url(self._repo, name, revision=commit)
        known = re.fullmatch("[0-9]{1,18}", size)
        return HubFile(name, url, commit, etag, int(size) if known else None)

    def _head(self, url: str) -> list[httpx2.Response]:
        """Send HEAD, following redirects until a response gives the size. Returns all responses."""
        headers = {"Accept-Encoding": "identity", constants.X_HF_DOWNLOAD_COUNTER: "1"}
        request, responses = self._http.build_request("HEAD", url, headers=headers), []
        for _ in range(MAX_REDIRECTS):
            responses.append(response := self._http.send(request, follow_redirects=False))
            if not response.next_request:
                response.raise_for_status()
                return responses
            if "X-Linked-Size" in response.headers:
                return responses
            request = response.next_request
        raise httpx2.TooManyRedirects("too many redirects", request=request)

    def _is_transient(self, error: httpx2.HTTPStatusError | httpx2.RequestError) -> bool:
        if isinstance(error, httpx2.HTTPStatusError):
            return error.response.status_code in RETRIED_STATUSES
        if isinstance(error, httpx2.ConnectError | httpx2.ProxyError | httpx2.TimeoutException):
            # Retry only a host that has answered before, so that being offline fails quickly.
            return error.request.url.netloc in self._hosts_reached
        return isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError)

    def _explain(self, error: httpx2.HTTPStatusError | httpx2.RequestError) -> tuple[str, str]:
        """The cause and the next step. Neither shows a URL's query, which may be a signature."""
        host = error.request.url.netloc.decode()
        if isinstance(error, proxies.ProxyFailure):
            return error.cause, error.advice
        if isinstance(error, httpx2.RequestError):
            detail = (str(error) or type(error).__name__).splitlines()[0]
            return f"the connection to {host} failed ({detail})", "check the network"
        status = error.response.status_code
        if error.response.headers.get("X-Error-Code") == "GatedRepo":
            page = f"https://huggingface.co/{self._repo}"
            return f"it is gated ({status})", f"accept its terms at {page} and set HF_TOKEN"
        if error.request.url.netloc != httpx2.URL(constants.ENDPOINT).netloc:
            return f"{host} answered {status}", "check that this network may reach that host"
        advice_by_status = {
            401: "check the name, and for a private repository set a valid HF_TOKEN",
            403: "check that HF_TOKEN and this network may reach it",
            404: "check the names of the repository and the file",
            429: "try again later, or set HF_TOKEN for a higher rate limit",
        }
        return f"the Hub answered {status}", advice_by_status.get(status, "try again later")


def _new_client() -> httpx2.Client:
    return proxies.Client(
        headers={"User-Agent": f"simonlm; hf_hub/{hf.__version__}"},
        follow_redirects=True,
        max_redirects=MAX_REDIRECTS,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
    )


def _first_byte(response: httpx2.Response, requested: int) -> int:
    """The offset in the file at which the response's body begins."""
    if response.status_code != 206:
        return 0
    found = re.match("bytes ([0-9]{1,18})-", response.headers.get("Content-Range", ""))
    if not found or int(found[1]) > requested:
        raise HubFailure("the server sent the wrong part of it; check HF_ENDPOINT and any proxy")
    return int(found[1])


def _retry_after(error: httpx2.HTTPError) -> float:
    """The wait that Retry-After names, in seconds or as a date, or else the Hub's RateLimit."""
    if not isinstance(error, httpx2.HTTPStatusError):
        return 0
    headers = error.response.headers
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        limit = parse_ratelimit_headers(headers)
        return limit.reset_in_seconds if limit and limit.remaining == 0 else 0


def _not_the_hub() -> HubFailure:
    return HubFailure(
        f"{httpx2.URL(constants.ENDPOINT).host} doesn't answer as the Hub does; "
        "check HF_ENDPOINT, and whether the network asks for a login"
    )
