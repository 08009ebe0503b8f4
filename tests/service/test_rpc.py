"""Models on RPC servers, through a real `simonlm serve`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from scripts import models, random_models
from simonlm.cli.main import app
from simonlm.engine.llama import devices
from tests.support.devices import StandInDevice
from tests.support.server import Server, chunks_of, free_port, wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """`both` spans the setting's two servers, `one` has the second, and `here` has none."""
    folder = tmp_path_factory.mktemp("rpc")
    tiny = random_models.tiny("qwen3", folder / "tiny.gguf")
    with ExitStack() as stack:
        first, second = (stack.enter_context(StandInDevice(2000)) for _ in range(2))
        (folder / "models.toml").write_text(
            f"[models.both]\npath = '{tiny}'\n"
            f"[models.one]\npath = '{tiny}'\nrpc = ['{second.address}']\n"
            f"[models.here]\npath = '{tiny}'\nrpc = []\n"
            f"[models.encoder]\npath = '{models.gguf(models.MINILM)}'\n"
        )
        flags = f"--rpc={first.address},{second.address}", "--hang-seconds=4"
        server = stack.enter_context(Server(folder, "both", *flags).ready())
        yield SimpleNamespace(server=server, first=first, second=second, folder=folder)


def tokens(server, model, **fields):
    return server.chat(model=model, ignore_eos=True, **fields)["usage"]["completion_tokens"]


def loaded(server):
    return {name for name, state in server.states().items() if state == "loaded"}


def refusal(server, model):
    response = server.post(model=model)
    assert response.status_code == 503
    return response.json()["error"]


def test_a_model_spans_the_servers_that_the_setting_lists(cluster):
    first, second = cluster.first, cluster.second
    assert tokens(cluster.server, "both") == 12
    assert first.address in cluster.server.log and second.address in cluster.server.log
    assert first.used_bytes and second.used_bytes and not first.refused + second.refused


def test_ps_and_doctor_name_each_device_while_a_model_has_them(cluster, monkeypatch):
    addresses = [cluster.first.address, cluster.second.address]
    assert tokens(cluster.server, "both") == 12
    monkeypatch.setenv("SIMONLM_PORT", cluster.server.url.rpartition(":")[2])
    monkeypatch.setenv("SIMONLM_RPC", ",".join(addresses))
    monkeypatch.setenv("COLUMNS", "250")
    assert f"(RPC {addresses[0]}, RPC {addresses[1]}" in CliRunner().invoke(app, ["ps"]).stdout
    checked = CliRunner().invoke(app, ["doctor"]).stdout
    assert all(f"RPC {address}, in use by both" in checked for address in addresses)


def test_an_encoder_and_a_model_with_no_servers_run_here_beside_it(cluster):
    server = cluster.server
    assert tokens(server, "both") == 12
    before = cluster.first.used_bytes, cluster.second.used_bytes
    assert server.openai.embeddings.create(model="encoder", input="Hello").data
    # A request can't name a server, so this one isn't tried.
    assert tokens(server, "here", rpc=cluster.first.address) == 12
    assert loaded(server) >= {"both", "encoder", "here"}
    assert (cluster.first.used_bytes, cluster.second.used_bytes) == before


def test_models_that_share_a_server_take_turns(cluster):
    with ThreadPoolExecutor() as threads:
        names = ["both", "one"]
        counts = threads.map(lambda name: tokens(cluster.server, name, max_tokens=200), names)
        assert list(counts) == [200, 200]
    assert len(loaded(cluster.server) & {"both", "one"}) == 1


def test_a_lost_server_is_named_and_the_model_is_back_as_soon_as_it_is(cluster):
    server, device = cluster.server, cluster.second
    with server.stream(model="one", ignore_eos=True, max_tokens=100_000) as response:
        next(chunks := chunks_of(response))
        device.stop()
        assert f"RPC server {device.address} was lost" in list(chunks)[-1]["error"]["message"]
    for _ in range(3):  # A model that had failed this often would have to rest.
        error = refusal(server, "one")
        assert error["code"] == "rpc_unavailable" and device.address in error["message"]
    device.start()
    assert tokens(server, "one") == 12


def test_an_idle_model_that_loses_one_server_gives_the_other_up(cluster):
    assert tokens(cluster.server, "both") == 12
    cluster.first.stop()
    wait_until(lambda: "both" not in loaded(cluster.server) and not cluster.second.used_bytes, 10)
    assert f"RPC server {cluster.first.address} was lost" in cluster.server.log
    cluster.first.start()


def test_a_server_that_another_program_has_is_a_503_until_that_leaves(cluster):
    server, device = cluster.server, cluster.second
    for name in ("both", "one"):
        server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
    wait_until(lambda: not device.used_bytes)
    devices.gpus([device.address])
    assert f"{device.address} didn't answer in 3 s" in refusal(server, "one")["message"]
    device.release()
    assert tokens(server, "one") == 12


def test_a_frozen_server_is_named_after_hang_seconds(cluster):
    device = cluster.second
    assert tokens(cluster.server, "one") == 12
    device.process.send_signal(signal.SIGSTOP)
    try:
        with cluster.server.stream("Something new.", model="one") as response:
            assert f"waiting for the RPC server {device.address}" in response.read().decode()
    finally:
        device.process.send_signal(signal.SIGCONT)


def test_at_start_up_the_default_route_falls_back_from_an_unreachable_server(serve, tmp_path):
    tiny, address = random_models.tiny("qwen3", tmp_path / "tiny.gguf"), f"127.0.0.1:{free_port()}"
    (tmp_path / "models.toml").write_text(
        f"[models.far]\npath = '{tiny}'\nrpc = '{address}'\n[models.near]\npath = '{tiny}'\n"
        "[routes]\ndefault = ['far', 'near']"
    )
    server = serve().ready()
    assert address in server.log and server.chat()["model"] == "near"
