"""Connections to RPC servers. Real servers of SimonLM are in tests/service/test_rpc.py."""

import socket
import threading
from contextlib import suppress

import pytest

from simonlm.engine.llama import devices, rpc_client
from simonlm.errors import RpcUnavailable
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
