"""`simonlm rpc-server`."""

import re
import signal
import socket

import pytest

from simonlm.cli.rpc_server import _address_to_bind
from simonlm.engine.llama import devices, rpc_client
from simonlm.errors import ConfigError
from tests.support.server import SIMONLM, wait_until


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "203.0.113.1"])
def test_an_address_beyond_loopback_needs_the_opt_out(host):
    with pytest.raises(ConfigError, match=r"no authentication.*SSH tunnel.*--allow-no-auth"):
        _address_to_bind(host, allow_no_auth=False)
    assert _address_to_bind(host, allow_no_auth=True) in ("0.0.0.0", "203.0.113.1")


@pytest.mark.heavy
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_loopback_until_a_signal_even_with_a_client(serve, stop_signal):
    command = [SIMONLM, "rpc-server", "--port=0", "--max-memory-bytes=900MB"]
    server = serve(command=command, SIMONLM_HOST="0.0.0.0")
    address = wait_until(lambda: re.search(r"over RPC at (\S+)", server.log), 30)[1]
    assert address.startswith("127.0.0.1:")
    try:
        remote = devices.gpus([address])[0]
        assert remote.server == address and not remote.shares_ram
        if not devices.gpus():
            assert 800e6 < remote.free_bytes <= remote.total_bytes == 900e6
        server.process.send_signal(stop_signal)
        assert server.process.wait(10) == 0
    finally:
        rpc_client.disconnect(address)


@pytest.mark.heavy
def test_a_port_in_use_is_an_error(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = serve(command=[SIMONLM, "rpc-server", f"--port={taken.getsockname()[1]}"])
        assert "check that the port is free" in server.failure()
