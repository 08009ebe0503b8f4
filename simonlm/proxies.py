"""Proxy variables, read as curl reads them, for every HTTP client of ours.

Give an httpx2 client `transport=Transport()` or `transport=AsyncTransport()`. The proxy is chosen
for each request, so the target of a redirect gets its own choice. A proxy that is misspelt, down or
refusing raises `httpx2.ProxyError`, whose message names the variable and the next step.
"""

import asyncio
import ipaddress
import os
import socket
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx2

# GNOME writes socks:// for a SOCKS5 proxy. httpx2 lets the proxy resolve names under either scheme.
SCHEMES = {
    "http": "http",
    "https": "https",
    "socks": "socks5h",
    "socks5": "socks5h",
    "socks5h": "socks5h",
}
HANDSHAKE_SECONDS = 15.0
DEFAULT_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20)

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Proxy:
    variable: str
    address: str
    """The host and port, which are safe to show."""
    url: str = field(repr=False)
    """The whole URL, which may hold a password."""

    def failure(self, detail: str) -> httpx2.ProxyError:
        return httpx2.ProxyError(
            f"the proxy at {self.address} failed ({detail.rstrip('.'):.200}); "
            f"check {self.variable}, or name the host in NO_PROXY"
        )


def proxy_for(url: httpx2.URL | str) -> Proxy | None:
    """The proxy that a request to `url` goes through, if any."""
    url = httpx2.URL(url)
    if _is_loopback(url.host) or _in_no_proxy(url):
        return None
    variable, value = _first_set(f"{url.scheme}_proxy", "all_proxy")
    if not value:
        # With no variables set, this gives the system's settings on macOS and Windows.
        variable = "the system's proxy setting"
        value = urllib.request.getproxies().get(url.scheme, "").strip()
    return _parse(variable, value) if value else None


def _is_loopback(host: str) -> bool:
    """Whether a connection to `host` stays on this machine, which a proxy may not reach."""
    if address := _as_address(host):
        return address.is_loopback or address.is_unspecified
    name = host.lower().removesuffix(".")
    return name == "localhost" or name.endswith(".localhost")


class Transport(httpx2.BaseTransport):
    def __init__(self, limits: httpx2.Limits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._transports: dict[Proxy | None, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = proxy_for(request.url)
        with _as_proxy_error(proxy):
            if proxy not in self._transports:
                url = proxy.url if proxy else None
                self._transports[proxy] = httpx2.HTTPTransport(proxy=url, limits=self._limits)
            response = self._transports[proxy].handle_request(request)
        if proxy and response.status_code == 407:
            response.close()
            raise proxy.failure("407 Proxy Authentication Required")
        return response

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, limits: httpx2.Limits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._transports: dict[Proxy | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = proxy_for(request.url)
        with _as_proxy_error(proxy):
            if proxy not in self._transports:
                url = proxy.url if proxy else None
                self._transports[proxy] = httpx2.AsyncHTTPTransport(proxy=url, limits=self._limits)
            async with _handshake_deadline(request) if proxy else nullcontext():
                response = await self._transports[proxy].handle_async_request(request)
        if proxy and response.status_code == 407:
            await response.aclose()
            raise proxy.failure("407 Proxy Authentication Required")
        return response

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


@asynccontextmanager
async def _handshake_deadline(request: httpx2.Request) -> AsyncIterator[None]:
    """Time out the proxy's handshake. The deadline is lifted once the request starts to be sent.

    httpx2 applies only the read timeout to a SOCKS or CONNECT handshake, and our client for
    upstream model servers has no read timeout.
    """

    async def trace(event: str, info: dict[str, Any]) -> None:
        sending = event.endswith("send_request_headers.started")
        if sending and info["request"].method != b"CONNECT" and not deadline.expired():
            deadline.reschedule(None)

    request.extensions["trace"] = trace
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS) as deadline:
            yield
    except TimeoutError:
        raise httpx2.ProxyError(f"it made no connection in {HANDSHAKE_SECONDS:g} s") from None
    finally:
        del request.extensions["trace"]  # A redirect's request would inherit the hook.


@contextmanager
def _as_proxy_error(proxy: Proxy | None) -> Iterator[None]:
    """Turn a failure to connect through `proxy` into a ProxyError that names the proxy."""
    try:
        yield
    except (httpx2.ProxyError, httpx2.ConnectError, httpx2.ConnectTimeout) as error:
        if not proxy:
            raise
        if str(error) == "Malformed reply":  # httpx2 keeps only the text of socksio's error.
            raise proxy.failure("it doesn't speak SOCKS5") from None
        raise proxy.failure(str(error) or "it didn't answer in time") from None


def _first_set(*names: str) -> tuple[str, str]:
    """The first of the variables that has a value, and that value. Lower case wins over upper."""
    for name in names:
        for spelling in (name, name.upper()):
            if value := os.environ.get(spelling, "").strip():
                return spelling, value
    return "", ""


def _parse(variable: str, value: str) -> Proxy:
    # The value is never quoted in an error, since it may hold a password.
    with suppress(ValueError, httpx2.InvalidURL):
        parts = urlsplit(value if "://" in value else f"http://{value}")
        host, scheme = parts.hostname or "", SCHEMES.get(parts.scheme)
        if scheme and host and " " not in host and "@" not in parts.path + parts.fragment:
            port = parts.port or (443 if scheme == "https" else 1080)  # These are curl's defaults.
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            login, at, _ = parts.netloc.rpartition("@")
            url = f"{scheme}://{login}{at}{address}"
            httpx2.Proxy(url)
            return Proxy(variable, address, url)
    raise httpx2.ProxyError(
        f"{variable} is not a proxy that we can use; write it as http://HOST:PORT, "
        "https://HOST:PORT or socks5://HOST:PORT, or unset it"
    )


def _in_no_proxy(url: httpx2.URL) -> bool:
    _, patterns = _first_set("no_proxy")
    return any(_matches(pattern, url) for pattern in patterns.lower().replace(",", " ").split())


def _matches(pattern: str, url: httpx2.URL) -> bool:
    """Whether one pattern in NO_PROXY covers `url`: `*`, a domain, an address or a network."""
    if pattern == "*":
        return True
    address = _as_address(url.host)
    with suppress(ValueError):
        network = ipaddress.ip_network(pattern, strict=False)
        return address is not None and address in network
    try:
        parts = urlsplit(pattern if "://" in pattern else f"//{pattern}")
        name, port = (parts.hostname or "").lstrip("*").strip("."), parts.port
    except ValueError:
        return False  # curl also ignores a pattern that it can't parse.
    if port and port != (url.port or (443 if url.scheme == "https" else 80)):
        return False
    if address:
        return address == _as_address(name)
    host = url.host.removesuffix(".")
    return bool(name) and (host == name or host.endswith(f".{name}"))


def _as_address(host: str) -> Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
            return address.ipv4_mapped
        return address
    with suppress(OSError, ValueError):
        return ipaddress.IPv4Address(socket.inet_aton(host))  # This accepts forms such as 127.1.
    return None
