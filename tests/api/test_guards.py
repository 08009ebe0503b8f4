import socket

import pytest

from tests.support.server import Server

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def guarded(smollm2, tmp_path_factory):
    settings = {
        "SIMONLM_API_KEY": "sesame",
        "SIMONLM_ALLOWED_ORIGINS": "https://app.example/, app://notes",
        "SIMONLM_ALLOWED_HOSTS": "laptop.example",
        "SIMONLM_MAX_BODY_BYTES": 1000,
    }
    with Server(tmp_path_factory.mktemp("guarded"), smollm2, **settings).ready() as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_foreign_origins_and_hosts_are_refused(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_settings_let_an_origin_and_a_host_in(guarded):
    origin = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert guarded.http.options("/v1/chat/completions", headers=origin).status_code == 200
    response = guarded.http.get("/v1/models", headers=KEY | origin | {"Host": "laptop.example:80"})
    assert response.status_code == 200
    assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {}, 200),
        ("/", {}, 200),
        ("/v1/models", {}, 401),
        ("/nowhere", {}, 401),
        ("/v1/models", {"Authorization": "Bearer sésame".encode()}, 401),
        ("/v1/models", KEY, 200),
        ("/v1/models", {"x-api-key": "sesame"}, 200),
    ],
)
def test_the_key_guards_all_but_health_and_the_root(guarded, path, headers, status):
    assert guarded.http.get(path, headers=headers).status_code == status
    assert "sesame" not in guarded.log


def test_too_large_a_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 30) as connection:
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 40000000"
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_is_held_to_the_limit_too(guarded):
    body = iter([b" " * 600] * 2)
    assert guarded.http.post("/v1/chat/completions", content=body, headers=KEY).status_code == 413


def test_listening_beyond_loopback_needs_a_key_or_an_opt_out(serve, smollm2):
    assert "SIMONLM_API_KEY, or pass --allow-no-key" in serve(smollm2, "--host=0.0.0.0").failure()


def test_a_taken_port_is_one_line(serve, server, smollm2):
    assert "is in use" in serve(smollm2, "--port", server.http.base_url.port).failure()
