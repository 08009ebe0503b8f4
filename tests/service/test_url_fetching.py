"""Fetching a request's URLs, from a server of the test's own on loopback."""

import asyncio

import pytest

from simonlm.attachments import attachments_in, content_of
from simonlm.errors import BadRequest
from simonlm.service import url_fetching
from simonlm.settings import Settings
from tests.api.test_compat_fields import chat
from tests.support.media import image_part, pdf
from tests.support.server import user
from tests.support.upstream import HANG, Reply, UpstreamStandIn


@pytest.fixture
def site():
    with UpstreamStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def public_once(monkeypatch):
    """Loopback counts as public for one connection, or for as many as the test adds."""
    verdicts = [True]
    monkeypatch.setattr(url_fetching, "is_public", lambda _: bool(verdicts and verdicts.pop()))
    return verdicts


def fetched(url, **settings):
    request, settings = chat(messages=user([image_part(url)])), {"fetch_urls": True, **settings}
    request = asyncio.run(url_fetching.with_urls_fetched(request, Settings(**settings)))
    return attachments_in(request)[0]


def test_only_a_global_unicast_address_is_public():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 ::1 :: "
    private += "fe80::1 fd00::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(url_fetching.is_public, private.split()))
    assert all(map(url_fetching.is_public, ["11.0.0.1", "2a00::1", "64:ff9b::b00:1"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_never_connected_to(site, host):
    with pytest.raises(BadRequest, match="private address"):
        fetched(f"http://{host}:{site.server_port}/a.png")
    assert not site.bodies


def test_nothing_is_fetched_unless_the_operator_allows_it(site, public_once):
    with pytest.raises(BadRequest, match="--fetch-urls"):
        fetched(site.url, fetch_urls=False)
    assert not site.bodies


def test_a_file_is_known_by_its_content_after_a_redirect(site, public_once):
    public_once.append(True)
    replies = [Reply([document := pdf("Hi")]), Reply([], 302, {"Location": "/moved"})]
    site.reply = lambda _: replies.pop()
    attachment = fetched(site.url)
    assert (attachment.kind, content_of(attachment)) == ("pdf", document)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply([], 302, {"Location": "/private"}), "private address"),
        (Reply([], 302, {"Location": "file:///picture.png"}), "isn't `http`"),
        (Reply([], 404), "answered 404"),
        (Reply([b"x" * 1001]), "max_body_bytes"),
        (Reply([b"x", HANG]), "wasn't read in"),
    ],
)
def test_a_fetch_is_bounded(site, public_once, monkeypatch, reply, cause):
    monkeypatch.setattr(url_fetching, "TIMEOUT_SECONDS", 2)
    site.reply = reply
    with pytest.raises(BadRequest, match=cause):
        fetched(site.url, max_body_bytes=1000)
    assert len(site.bodies) == 1
