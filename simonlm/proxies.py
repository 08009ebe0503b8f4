"""httpx2's clients, which read the proxy variables, with loopback exempt.

A proxy that is misspelt, down or refusing raises `ProxyFailure`, whose message names the
variable and the next step. It never quotes the variable's value, which may hold a password.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

LOOPBACK = (
    *("*localhost", "*localhost.", "127.0.0.0/8", "0.0.0.0"),
    *("[::1]/128", "[::]", "[::ffff:127.0.0.0]/104"),
)
HANDSHAKE_SECONDS = 15.0


class ProxyFailure(httpx2.ProxyError):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}; {advice}")
        self.cause, self.advice = cause, advice


class Client(httpx2.Client):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, **_routing())

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        with _naming_the_proxy(self):
            response = super().send(request, **options)
            if response.status_code == 407:
                response.close()
                raise httpx2.ProxyError("it wants a login", request=response.request)
            return response


class AsyncClient(httpx2.AsyncClient):
    """This has no read timeout once a request is being sent, since each caller sets its own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, **_routing(), event_hooks={"request": [_limit_handshake]})

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        with _naming_the_proxy(self):
            response = await super().send(request, **options)
            if response.status_code == 407:
                await response.aclose()
                raise httpx2.ProxyError("it wants a login", request=response.request)
            return response


def prepare_variables() -> None:
    """Make every SOCKS proxy one that resolves names, and raise for a variable that is no proxy."""
    for name in filter(None, map(_variable, ("http", "https", "all"))):
        # GNOME writes socks://, which httpx2 refuses. Under socks5://, ddgs resolves names itself.
        os.environ[name] = url = re.sub("(?i)^socks5?:", "socks5h:", os.environ[name].strip())
        if name.upper() in os.environ:  # ddgs prefers upper case, and httpx2 lower.
            os.environ[name.upper()] = url
        with suppress(ValueError, httpx2.InvalidURL):
            if httpx2.Proxy(url if "://" in url else f"http://{url}").url.host or not url:
                continue
        raise ProxyFailure(
            f"{name} is not a proxy that we can use",
            "write it as http://HOST:PORT, https://HOST:PORT or socks5://HOST:PORT, or unset it",
        )


def _routing() -> dict[str, Any]:
    """A client's options. With an invalid variable, httpx2 wouldn't make even a loopback client."""
    direct = dict.fromkeys(f"all://{host}" for host in LOOPBACK)
    try:
        prepare_variables()
    except ProxyFailure as error:
        cause, advice = error.cause, error.advice

        def refuse(request: httpx2.Request) -> httpx2.Response:
            raise ProxyFailure(cause, advice)

        return {"mounts": direct | {"all://": httpx2.MockTransport(refuse)}, "trust_env": False}
    return {"mounts": direct}


async def _limit_handshake(request: httpx2.Request) -> None:
    """httpx2 gives a SOCKS or CONNECT handshake the read timeout, so set one for that long only."""
    timeouts = request.extensions["timeout"]

    async def trace(event: str, info: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started") and info["request"].method != b"CONNECT":
            timeouts["read"] = None

    timeouts["read"] = HANDSHAKE_SECONDS
    request.extensions["trace"] = trace


@contextmanager
def _naming_the_proxy(client: httpx2.Client | httpx2.AsyncClient) -> Iterator[None]:
    try:
        yield
    except ProxyFailure:
        raise
    except (httpx2.ProxyError, httpx2.ConnectError, httpx2.TimeoutException) as error:
        url = error.request.url
        if client._transport_for_url(url) is client._transport:  # httpx2 has no public way to ask.
            raise
        variable = _variable(url.scheme) or _variable("all") or "the system's proxy setting"
        detail = str(error).rstrip(".") or "no answer in time"
        cause = f"the connection through the proxy failed ({detail:.200})"
        failure = ProxyFailure(cause, f"check {variable}, or name the host in NO_PROXY")
        failure.request = error.request
        raise failure from None


def _variable(scheme: str) -> str | None:
    """The variable that httpx2 reads for a scheme. Lower case wins, even if it is empty."""
    names = (f"{scheme}_proxy", f"{scheme}_proxy".upper())
    name = next((name for name in names if name in os.environ), "")
    return name if os.environ.get(name) else None
