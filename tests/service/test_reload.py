"""Changing `models.toml`, and loading and unloading models, while a real server runs."""

import json
import os
import signal
import subprocess
import time

import pexpect
import psutil
import pytest

from scripts import random_models
from tests.support.server import (
    ENDLESS,
    SIMONLM,
    chunks_of,
    first_text,
    free_port,
    is_gone,
    wait_until,
)

pytestmark = pytest.mark.heavy

MINE = "[models.mine]\npath = GGUF\n"


def status(server, name):
    return server.http.get(f"/v1/models/{name}").json()


def change(server, action, model):
    return server.http.post(f"/models/{action}", json={"model": model})


def test_an_edit_takes_effect_without_a_load_and_a_broken_one_changes_nothing(serve, catalogue):
    catalogue(MINE + "max_tokens = 2\ntemperature = 2\ntop_k = 0\ntop_p = 1")
    server = serve("mine").ready()
    before, (process,) = server.chat(max_tokens=None)["usage"], server.children()
    catalogue(MINE + 'aliases = "own"\nsystem = "Be brief."\nhidden = true\nmax_tokens = 3')
    wait_until(lambda: server.post(model="own").is_success)
    after = server.chat(max_tokens=None)["usage"]
    assert (before["completion_tokens"], after["completion_tokens"]) == (2, 3)
    assert server.children() == [process]

    def prompt_tokens(system):
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": "Say hello."},
        ]
        return server.chat(messages=messages)["usage"]["prompt_tokens"]

    assert prompt_tokens("Be brief.") == after["prompt_tokens"] > prompt_tokens("Be")
    assert "mine" not in server.states() and "mine" not in server.post(model="nope").text
    assert server.http.get("/v1/models?hidden=true").json()["data"][0]["id"] == "mine"

    for mistake, words in {
        "top_q = 1": "`top_q`",
        '[models.b]\nurl = "http://a:b"': "`url`",
    }.items():
        catalogue(MINE + mistake)
        wait_until(lambda words=words: words in server.log.partition("stay as they were")[2])
        assert server.chat(model="own")["model"] == "mine"


def test_a_reply_outlives_its_models_entry(serve, catalogue):
    catalogue(MINE + "n_ctx = 2048\n[models.other]\npath = GGUF")
    server = serve("mine").ready()
    (old,) = server.children()
    with server.stream(**ENDLESS | {"max_tokens": 1000}) as response:
        first_text(chunks := chunks_of(response))
        old.suspend()  # The reply can't end before the edit has taken effect.
        catalogue(MINE + "n_ctx = 512")
        wait_until(lambda: "other" not in server.states())
        assert server.chat() and status(server, "mine")["context_length"] == 512
        old.resume()
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
    wait_until(lambda: is_gone(old))
    assert 'simonlm_loads_total{model="mine"} 2' in server.http.get("/metrics").text


def test_sighup_reloads_and_a_closed_terminal_still_ends_the_server(tmp_path, smollm2):
    environment = os.environ | {"SIMONLM_CACHE_DIR": str(tmp_path)}
    terminal = pexpect.spawn(
        f"{SIMONLM} serve {smollm2} --port 0",
        env=environment,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    terminal.expect("is serving")
    terminal.kill(signal.SIGHUP)
    terminal.expect("Reloaded")
    server = psutil.Process(terminal.pid)
    terminal.ptyproc.fileobj.close()
    wait_until(lambda: is_gone(server), 30)


def test_models_load_and_unload_on_request_and_by_their_own_idle_time(serve, catalogue):
    catalogue(MINE + "idle_seconds = 0\n[models.brief]\npath = GGUF\nidle_seconds = 3")
    server = serve("mine", "--idle-seconds=500").ready()
    assert change(server, "load", "brief").json()["state"] == "loaded"
    brief, mine = status(server, "brief"), status(server, "mine")
    assert 0 < brief["seconds_to_unload"] <= 3 and mine["seconds_to_unload"] is None
    assert 145e6 < mine["memory_bytes"] < 1e9
    wait_until(lambda: server.states()["brief"] == "on_disk")

    with server.stream(**ENDLESS) as response:
        first_text(chunks := chunks_of(response))
        reply = change(server, "unload", "default").json()
        assert reply == {"success": True, "model": "mine", "state": "loaded", "requests": 1}
        time.sleep(0.5)
        assert server.states()["mine"] == "loaded" and first_text(chunks)
    wait_until(lambda: not server.children())
    assert server.chat() and change(server, "unload", "mine").json()["state"] == "on_disk"
    assert [change(server, "load", name).status_code for name in ("nope", "", None)] == [
        404,
        400,
        400,
    ]


def test_an_unload_cancels_a_download_and_the_requests_that_wait(
    serve_from_hub, hub, catalogue, tmp_path
):
    gguf = random_models.tiny("qwen3", tmp_path / "tiny.gguf").read_bytes()
    hub.repositories["own/m"] = {"m.gguf": gguf}
    catalogue(MINE + '[models.far]\nrepo = "own/m"\n[models.gone]\nrepo = "own/gone"')
    server = serve_from_hub("mine").ready()
    hub.open.clear()
    assert change(server, "load", "far").json()["state"] == "downloading"
    with server.stream(model="far") as response:
        assert change(server, "unload", "far").json()["state"] == "not_downloaded"
        assert "was stopped before it had loaded" in json.dumps(list(chunks_of(response)))
    assert len(server.children()) == 1
    hub.open.set()
    assert change(server, "load", "far").is_success
    wait_until(lambda: server.states()["far"] == "loaded")
    assert change(server, "load", "gone").json()["error"]["code"] == "model_unavailable"


def test_correcting_an_entry_abandons_its_download_for_the_new_one(
    serve_from_hub, hub, catalogue, smollm2
):
    hub.repositories["own/m"] = {"m.gguf": b"GGUF"}
    hub.open.clear()
    catalogue('[models.mine]\nrepo = "own/m"')
    server = serve_from_hub("mine")
    wait_until(lambda: hub.downloads)
    catalogue(MINE)
    assert server.ready().text() and len(server.children()) == 1


def test_cancelling_the_first_download_leaves_the_server_running(serve_from_hub, hub):
    hub.repositories["own/m"] = {"m.gguf": b"GGUF"}
    hub.open.clear()
    port = free_port()
    server = serve_from_hub("own/m", SIMONLM_PORT=port)
    wait_until(lambda: hub.downloads)
    stop = subprocess.run([SIMONLM, "stop", f"--port={port}"], capture_output=True, text=True)
    assert stop.stdout == "own/m is stopped.\n"
    assert server.ready().states()["own/m"] == "not_downloaded"
