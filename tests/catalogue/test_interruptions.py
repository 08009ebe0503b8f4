"""Kills in the middle of a fetch, and two servers on one cache."""

import psutil
import pytest

from scripts import models
from tests.support.server import wait_until

pytestmark = pytest.mark.heavy


def kill(server):
    for process in [*server.children(), psutil.Process(server.process.pid)]:
        process.kill()


def test_a_start_after_a_kill_in_a_download_works(hub, serve_from_hub, smollm2, tmp_path):
    hub.repositories["own/m"] = {"m.gguf": smollm2.read_bytes()}
    hub.open.clear()
    server = serve_from_hub("own/m")
    wait_until(lambda: hub.downloads)
    kill(server)
    hub.open.set()
    assert "Paris" in serve_from_hub("own/m").ready().text("What is the capital of France?")


def test_two_servers_convert_once_after_a_kill_in_a_conversion_and_share_prefixes(serve, tmp_path):
    source, long = models.safetensors(models.SMOLLM2), "The keeper counted the ships. " * 40
    server = serve(source)
    wait_until(lambda: list(tmp_path.glob("cache/converted/*/.*.partial/F16.gguf")))
    kill(server)
    first, second = (started.ready() for started in [serve(source), serve(source)])
    assert (first.log + second.log).count("Converting") == 1
    assert not list(tmp_path.glob("cache/converted/*/.*.partial"))
    first.chat(long)
    wait_until(lambda: list(tmp_path.glob("cache/prefixes/*.kv")))
    assert second.chat(long)["timings"]["evaluated_tokens"] == 1
