"""Fetching a request's images and files from their URLs, if the operator allows that.

A client must not reach the server's own network this way. So a name is resolved once, each of its
addresses must be public, and the connection goes to that address. No proxy is used, since it would
resolve the name again.
"""

import asyncio
import base64
import ipaddress
import socket
from dataclasses import replace

from simonlm.attachments import attach, attachments_in, replace_attachments
from simonlm.errors import BadRequest
from simonlm.request import Attachment, ChatRequest
from simonlm.service.file_reading import with_files_read
from simonlm.settings import Settings

TIMEOUT_SECONDS = 20
"""The time for all of a request's URLs."""
MAX_REDIRECTS = 3
MAX_CONCURRENT = 4
NAT64 = ipaddress.ip_network("64:ff9b::/96")
GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
NOT_ALLOWED = (
    "this server fetches no URLs; send the content as a `data:` URL, "
    "or start the server with --fetch-urls"
)


async def with_urls_fetched(request: ChatRequest, settings: Settings) -> ChatRequest:
    remote = [each for each in attachments_in(request) if not each.url.startswith("data:")]
    if not remote:
        return request
    results: dict[str, Attachment | BadRequest] = {}
    if settings.fetch_urls:
        urls = list(dict.fromkeys(each.url for each in reversed(remote)))[: settings.max_images]
        fetcher = _Fetcher(settings.max_body_bytes)
        results = dict(zip(urls, await asyncio.gather(*map(fetcher.fetch, urls)), strict=True))

    def fetched(attachment: Attachment) -> list[Attachment]:
        if attachment.url.startswith("data:"):
            return [attachment]
        if not settings.fetch_urls:
            raise BadRequest(NOT_ALLOWED)
        if not (result := results.get(attachment.url)):
            raise BadRequest(f"the limit is {settings.max_images:,} URLs; send fewer")
        if isinstance(result, BadRequest):
            raise result
        return [replace(attachment, url=result.url, charset=result.charset)]

    return await with_files_read(await asyncio.to_thread(replace_attachments, request, fetched))


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, which a gateway would connect to.
        if inner := ipaddress.IPv4Address(int(ip) % 2**32) if ip in NAT64 else ip.sixtofour:
            return is_public(str(inner))
        return ip in GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast


class _Fetcher:
    """Fetches one request's URLs, which share a deadline and a limit on their bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._bytes_left = max_bytes
        self._deadline = asyncio.get_running_loop().time() + TIMEOUT_SECONDS
        self._permits = asyncio.Semaphore(MAX_CONCURRENT)

    async def fetch(self, url: str) -> Attachment | BadRequest:
        import httpx2

        try:
            async with asyncio.timeout_at(self._deadline), self._permits:
                data, media_type = await self._download(url)
        except BadRequest as error:
            return error
        except TimeoutError:
            return BadRequest(f"its URL wasn't read in {TIMEOUT_SECONDS} s; send the content")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            return BadRequest("its URL can't be reached; check it, or send the content")
        return await asyncio.to_thread(lambda: attach(base64.b64encode(data).decode(), media_type))

    async def _download(self, address: str) -> tuple[bytes, str]:
        import httpx2

        url = httpx2.URL(address)
        for _ in range(1 + MAX_REDIRECTS):
            if url.scheme not in ("http", "https"):
                raise BadRequest("its URL leads to one that isn't `http`; send the content")
            host = url.raw_host.decode()
            target = url.copy_with(host=await _public_address(host))
            headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity"}
            async with (
                httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(), timeout=None) as client,
                client.stream(
                    "GET", target, headers=headers, extensions={"sni_hostname": host}
                ) as response,
            ):
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise BadRequest(f"its URL answered {response.status_code}; check it")
                pieces = [self._counted(piece) async for piece in response.aiter_raw()]
                return b"".join(pieces), response.headers.get("content-type", "")
        raise BadRequest(f"its URL redirects over {MAX_REDIRECTS} times; give the final one")

    def _counted(self, piece: bytes) -> bytes:
        self._bytes_left -= len(piece)
        if self._bytes_left < 0:
            raise BadRequest(
                f"the URLs hold over {self._max_bytes:,} bytes; send less or raise max_body_bytes"
            )
        return piece


async def _public_address(host: str) -> str:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(address[0]) for *_, address in found]
    if not all(map(is_public, addresses)):
        raise BadRequest("its URL has a private address, which is never fetched; send the content")
    return addresses[0]
