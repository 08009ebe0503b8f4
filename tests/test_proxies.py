"""Proxy variables, through real connections to a proxy on loopback."""

import asyncio
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from simonlm.proxies import AsyncClient, Client, prepare_variables
from tests.support.proxies import VARIABLES, ProxyStandIn, behind_the_proxy
from tests.support.server import free_port


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/slow":
            time.sleep(1.5)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"hi")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["sync", "async"])
def get(request):
    def get_sync(url):
        with Client(follow_redirects=True) as client:
            return client.get(url).text

    async def get_async(url):
        async with AsyncClient(follow_redirects=True) as client:
            return (await client.get(url)).text

    return get_sync if request.param == "sync" else lambda url: asyncio.run(get_async(url))


@pytest.mark.parametrize(
    ("variable", "scheme", "protocol"),
    [
        ("http_proxy", "http://", "http"),
        ("HTTP_PROXY", "", "http"),
        ("ALL_PROXY", "socks5://", "socks"),
        ("all_proxy", "SOCKS5H://", "socks"),
        ("ALL_PROXY", "socks://", "socks"),
    ],
)
def test_a_proxy_carries_all_but_loopback_even_after_a_redirect(
    get, site, monkeypatch, variable, scheme, protocol
):
    with ProxyStandIn("me:p@ss") as proxy:
        monkeypatch.setenv(variable, f"{scheme}me:p%40ss@{proxy.address}/")
        assert get(site) == get(behind_the_proxy(site) + "/moved") == "hi"
    assert proxy.asked == [(protocol, "far.invalid", httpx2.URL(site).port)]


@pytest.mark.parametrize(
    "value", ["socks4://a:1", "ftp://a", "http://", "http://a:port", "me:secret/@a:1"]
)
def test_a_wrong_variable_is_named_and_spares_loopback(get, site, monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    assert get(site) == "hi"
    with pytest.raises(httpx2.ProxyError, match=r"^ALL_PROXY is not a proxy") as caught:
        get(behind_the_proxy(site))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_that_is_down_or_refuses_is_named_without_its_password(
    get, site, monkeypatch, scheme
):
    with ProxyStandIn("me:right") as proxy:
        for address in (proxy.address, f"127.0.0.1:{free_port()}"):
            monkeypatch.setenv("all_proxy", f"{scheme}://me:secret@{address}")
            with pytest.raises(httpx2.ProxyError, match=r"proxy failed .*all_proxy") as caught:
                get(behind_the_proxy(site))
            assert "secret" not in str(caught.value)


def test_a_socks_url_for_something_else_is_a_proxy_error(get, site, monkeypatch):
    def answer_as_http():
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_as_http, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(httpx2.ProxyError, match=r"Malformed reply.*check ALL_PROXY"):
            get(behind_the_proxy(site))


@pytest.mark.heavy
@pytest.mark.parametrize("get", ["async"], indirect=True)
@pytest.mark.parametrize("scheme", ["socks5", "http"])
def test_a_handshake_has_a_deadline_that_a_slow_answer_does_not(get, site, monkeypatch, scheme):
    monkeypatch.setattr("simonlm.proxies.HANDSHAKE_SECONDS", 1.0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(httpx2.ProxyError, match=r"no answer in time.*check ALL_PROXY"):
            get("https://far.invalid")
    with ProxyStandIn() as proxy:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}")
        assert get(f"{behind_the_proxy(site)}/slow") == "hi"


def test_the_schemes_own_variable_is_named_and_lower_case_before_upper(get, monkeypatch):
    for name in ("ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"127.0.0.1:{free_port()}")
        with pytest.raises(httpx2.ProxyError, match=f"check {name},"):
            get("https://far.invalid")


def test_both_spellings_of_a_variable_are_made_to_agree_for_ddgs(monkeypatch):
    monkeypatch.setenv("https_proxy", "socks://a.invalid:1")
    monkeypatch.setenv("HTTPS_PROXY", "b.invalid:2")
    prepare_variables()
    assert os.environ["HTTPS_PROXY"] == os.environ["https_proxy"] == "socks5h://a.invalid:1"


def test_a_direct_connections_failure_is_not_blamed_on_the_proxy(get, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"127.0.0.1:{free_port()}")
    with pytest.raises(httpx2.ConnectError):
        get(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "127.8.0.1", True),
        ("", "[::1]", True),
        ("", "[0:0:0:0:0:0:0:1]", True),
        ("", "[::ffff:127.0.0.1]", True),
        ("", "0.0.0.0", True),
        ("", "LOCALHOST.", True),
        ("", "gpu.localhost", True),
        ("", "localhost.example", False),
        ("*", "a.example", True),
        ("b.example, A.example", "a.example", True),
        ("b.example,a.example", "www.a.example", True),
        ("*.a.example", "www.a.example", True),
        ("a.example", "nota.example", False),
        ("a.example:8080", "a.example:8080", True),
        ("a.example:8080", "a.example", False),
        ("192.0.2.0/24", "192.0.2.77", True),
        ("192.0.2.0/26", "192.0.2.77", False),
        ("2001:db8::/32", "[2001:db8::5]", True),
        ("[2001:db8::5]", "[2001:db8::5]", True),
        ("[,:,.", "a.example", False),
    ],
)
def test_loopback_and_no_proxy_hosts_bypass_the_proxy(monkeypatch, no_proxy, host, direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    with Client() as client:
        assert (
            client._transport_for_url(httpx2.URL(f"http://{host}/")) is client._transport
        ) == direct
