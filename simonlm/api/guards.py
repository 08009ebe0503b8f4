"""Who may call us: the Host, the Origin and the key."""

import ipaddress
import re
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from simonlm.api.failures import error_response
from simonlm.errors import ConfigError, Forbidden, SimonError, Unauthorized
from simonlm.settings import Settings

OPEN_PATHS = re.compile(r"/(health|page/[\w-]+\.\w+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def check_exposure(settings: Settings) -> None:
    if not (is_loopback(settings.host) or settings.api_key or settings.allow_no_key):
        raise ConfigError(
            f"on {settings.host} anyone who can reach this machine could use the model; "
            "set SIMONLM_API_KEY, or pass --allow-no-key if that is what you want"
        )


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.api_key
        self._origins = set(allowed_origins(settings))
        self._hosts = {_hostname(host) for host in settings.allowed_hosts}
        self._checks_host = is_loopback(settings.host) and "*" not in self._hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            # A redirect would lose the body with many clients.
            scope["path"] = "/" + "/".join(filter(None, scope["path"].split("/")))
            try:
                self._check(scope["path"], Headers(scope=scope))
            except SimonError as error:
                app = error_response(error, scope["path"])
        await app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "localhost").lower()
        # A web page can point a name of its own at 127.0.0.1, and is then its own origin.
        if self._checks_host and not (is_loopback(name := _hostname(host)) or name in self._hosts):
            raise Forbidden(f"the Host {host!r} is not allowed; add it to SIMONLM_ALLOWED_HOSTS")
        origin = headers.get("origin", "").lower()
        if origin and origin.partition("://")[2] != host and not self._origins & {origin, "*"}:
            raise Forbidden(
                f"the Origin {origin!r} is not allowed; add it to SIMONLM_ALLOWED_ORIGINS"
            )
        if self._key and not OPEN_PATHS.fullmatch(path) and not _has_key(headers, self._key):
            raise Unauthorized("the API key is missing or wrong; send `Authorization: Bearer KEY`")


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(secrets.compare_digest(o.strip().encode("latin-1"), key.encode()) for o in offered)


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
