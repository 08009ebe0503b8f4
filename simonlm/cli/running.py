"""Finding the server that these settings would have started, if it is running."""

import json
from itertools import islice
from typing import Any

import httpx2

from simonlm.errors import ConfigError
from simonlm.settings import Settings

FIRST_READS = 4
"""Reads of a socket within which our reply to `GET /` has come whole."""


def base_url(settings: Settings, port: int | None = None) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port or settings.port}"


def is_running(settings: Settings) -> bool:
    """Whether a SimonLM listens there. Another program's page may be endless, so little is read."""
    with _client(settings) as client:
        try:
            with client.stream("GET", "/") as response:
                start = b"".join(islice(response.iter_bytes(), FIRST_READS))
            return bool(json.loads(start).keys() == {"status", "role"})
        except (httpx2.HTTPError, ValueError, AttributeError, RecursionError):
            return False


def served_models(settings: Settings) -> list[dict[str, Any]] | None:
    """None if no SimonLM listens there. Another program on the port is never sent our key."""
    if not is_running(settings):
        return None
    with _client(settings) as client:
        try:
            key = {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
            response = client.get("/v1/models", headers=key)
            body = response.json()
        except (httpx2.HTTPError, ValueError):
            return None
    if response.status_code == 401:
        raise ConfigError(f"the server at {client.base_url} wants its key; set SIMONLM_API_KEY")
    if response.status_code != 200:
        raise ConfigError(f"the server at {client.base_url} says: {body['error']['message']}")
    return list(body["data"])


def relayed_names(cards: list[dict[str, Any]]) -> set[str]:
    """The names, in lower case, for which the server may pass a request to an upstream."""
    remote = {card["id"] for card in cards if card["state"] in ("remote", "unreachable")}
    return {
        name.lower()
        for card in cards
        if remote & {card["id"], *card["route"]}
        for name in (card["id"], *card["aliases"])
    }


def _client(settings: Settings) -> httpx2.Client:
    try:
        return httpx2.Client(base_url=base_url(settings), timeout=5, trust_env=False)
    except httpx2.InvalidURL:
        raise ConfigError(
            f"`host` is {settings.host!r}; give a name or an address alone, and the port as `port`"
        ) from None
