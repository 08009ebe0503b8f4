"""One model on several machines, each of which is a network namespace."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from scripts import random_models
from tests.support.devices import StandInDevice
from tests.support.namespaces import network
from tests.support.server import SIMONLM, Server, wait_until

pytestmark = pytest.mark.heavy

POST = """
import sys, httpx2
url = "http://127.0.0.1:8000/v1/chat/completions"
print(httpx2.post(url, content=sys.argv[1], timeout=120, trust_env=False).text)
"""


def start(machine, folder, *arguments):
    """Run a command of `simonlm` until it says that it serves."""
    server = Server(folder, command=[*machine.launcher, SIMONLM, *arguments])
    wait_until(lambda: "serving" in server.log.lower() or server.process.poll() is not None)
    assert server.process.poll() is None, server.log
    return server


def ask(head, prompt):
    body = Server.body(prompt, {"think": False})
    command = [*head.launcher, sys.executable, "-c", POST, json.dumps(body)]
    return json.loads(subprocess.check_output(command))


def test_smollm3_answers_across_two_machines_neither_of_which_could_hold_it(smollm3, tmp_path):
    megabytes = 1700
    assert smollm3.stat().st_size > megabytes * 1e6
    with network(peers=2) as (head, *peers), ExitStack() as stack:
        devices = [
            stack.enter_context(StandInDevice(megabytes, host=peer.ip, launcher=peer.launcher))
            for peer in peers
        ]
        rpc = ",".join(device.address for device in devices)
        flags = "--port=8000", f"--rpc={rpc}", "--n-ctx=2048"
        server = stack.enter_context(start(head, tmp_path, "serve", smollm3, *flags))
        reply = ask(head, "What is the capital of Peru?")
        assert "Lima" in reply["choices"][0]["message"]["content"]
        assert "37 of 37 layers offloaded" in server.log
        assert sum(device.used_bytes for device in devices) > smollm3.stat().st_size
        assert not any(device.refused for device in devices)


def test_a_pulled_cable_is_an_error_that_names_the_server_until_it_is_back(tmp_path):
    tiny = random_models.tiny("qwen3", tmp_path / "tiny.gguf")
    with (
        network(peers=1) as (head, peer),
        start(peer, tmp_path, "rpc-server", f"--host={peer.ip}", "--allow-no-auth"),
        start(head, tmp_path, "serve", tiny, "--port=8000", f"--rpc={peer.ip}:50052"),
    ):
        peer.set_cable(plugged=False)
        assert f"RPC server {peer.ip}:50052 was lost" in ask(head, "Hi")["error"]["message"]
        peer.set_cable(plugged=True)
        # The server never saw its client leave, and has to find that out.
        wait_until(lambda: "choices" in ask(head, "Hi"), 30)
