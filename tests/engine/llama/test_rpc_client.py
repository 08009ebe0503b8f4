"""Connections to RPC servers. Real servers of SimonLM are in tests/service/test_rpc.py."""

import socket
import threading
from contextlib import suppress

import pytest
from pydantic import ValidationError

from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.llama import devices, rpc_client
from simonlm.errors import ModelError, RpcUnavailable
from simonlm.settings import Settings
from tests.support.server import free_port


def test_a_port_with_no_server_is_an_error_that_names_it():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(RpcUnavailable, match=f"{address} can't be used .Failed to connect"):
        devices.gpus([address])


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "hello exchange with the server failed"),
        ((28).to_bytes(8, "little") + bytes([3, 1, 4]) + bytes(25), "version mismatch: 3.1.4"),
        (b"", "didn't answer in 0.1 s"),
    ],
)
def test_a_server_of_another_kind_or_version_is_refused_and_let_go(monkeypatch, reply, reason):
    monkeypatch.setattr(rpc_client, "CONNECT_SECONDS", 3 if reply else 0.1)

    def answer():
        with suppress(ConnectionResetError), listener.accept()[0] as client:
            client.sendall(reply)
            while client.recv(100):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer, daemon=True)).start()
        with pytest.raises(RpcUnavailable, match=reason):
            devices.gpus([f"127.0.0.1:{listener.getsockname()[1]}"])
        thread.join(5)
    assert not thread.is_alive()


def test_a_build_without_the_backend_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(rpc_client, "find_backend", lambda: None)
    with pytest.raises(ModelError, match="-DGGML_RPC=ON added to CMAKE_ARGS"):
        devices.gpus(["127.0.0.1:9"])


@pytest.mark.parametrize("given", ["a:1,10.0.0.2:65535", '["a:1", "10.0.0.2:65535"]'])
def test_servers_are_listed_as_for_llama_server_or_as_a_list(given):
    assert Settings(rpc=given).rpc == ModelEntry(rpc=given).rpc == ("a:1", "10.0.0.2:65535")


@pytest.mark.parametrize(
    "given",
    ["a", "a:0", "a:65536", "[::1]:1", "tcp://a:1", "a:1,a:1", [f"a:{n}" for n in range(1, 17)]],
)
def test_what_ggml_would_misread_is_refused(given):
    with pytest.raises(ValidationError):
        Settings(rpc=given)
