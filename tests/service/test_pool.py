"""Many models behind one port, with real processes."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import models
from tests.support.hub import Hub
from tests.support.server import ENDLESS, Server, chunks_of, first_text, wait_until

pytestmark = pytest.mark.heavy

TWO = """
[models.a]
path = GGUF
[models.b]
path = GGUF
template = "brief.jinja"
[models.c]
path = GGUF
[routes]
default = "a"
"""
BRIEF = "{% for m in messages %}{{ m.content }}{% endfor %}\nAnswer:"
HANDBOOK = "The keeper counted the ships. " * 40


@pytest.fixture
def several(catalogue, serve, tmp_path):
    catalogue(TWO)
    (tmp_path / "brief.jinja").write_text(BRIEF)
    return serve


def moves(server):
    return re.findall(r"(Loaded|Unloaded) (\w+)", server.log)


def test_twenty_requests_over_two_models_are_each_answered_by_the_one_named(several):
    server = several(SIMONLM_MAX_LOADED=1).ready()
    names = ["a", "b"] * 10
    with ThreadPoolExecutor(10) as clients:
        replies = list(clients.map(lambda name: server.chat(model=name, max_tokens=4), names))
    assert [reply["model"] for reply in replies] == names
    # Only b's template is that short.
    assert [reply["usage"]["prompt_tokens"] < 10 for reply in replies] == [False, True] * 10
    assert {move for move, _ in moves(server)[::2]} == {"Loaded"}
    assert {move for move, _ in moves(server)[1::2]} == {"Unloaded"}
    assert len(server.children()) == 1


def test_a_swap_cuts_no_reply_and_a_stream_of_others_does_not_starve_it(several):
    server = several(SIMONLM_MAX_LOADED=1).ready()
    with ThreadPoolExecutor(3) as clients, server.stream(max_tokens=150, ignore_eos=True) as long:
        first_text(chunks := chunks_of(long))
        other = clients.submit(server.chat, model="b")

        def keep_asking():
            while not other.done():
                server.chat(model="a", max_tokens=30, ignore_eos=True)

        rivals = [clients.submit(keep_asking) for _ in range(2)]
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert other.result(120)["model"] == "b"
        assert [rival.result() for rival in rivals] == [None, None]


def test_models_stay_while_they_fit_and_then_the_least_recently_used_goes(several):
    server = several("--max-memory-bytes=2GB").ready()  # Each claims 0.87 GB.
    with ThreadPoolExecutor(4) as clients:
        assert all(clients.map(lambda _: server.chat(model="b", max_tokens=1), range(4)))
    server.chat(model="a", max_tokens=1)
    server.chat(model="c", max_tokens=1)
    assert moves(server) == [("Loaded", "a"), ("Loaded", "b"), ("Unloaded", "b"), ("Loaded", "c")]
    assert [server.states()[name] for name in "abc"] == ["loaded", "on_disk", "loaded"]


def test_an_idle_model_gives_its_memory_back_and_returns_with_its_prefixes(several):
    server = several("--idle-seconds=1").ready()
    wait_until(lambda: not server.children())
    empty = server.megabytes()
    first = server.chat(HANDBOOK, max_tokens=100, ignore_eos=True)  # It outlasts the idle time.
    assert server.megabytes() > empty + 150
    wait_until(lambda: not server.children())
    assert server.megabytes() < empty + 50
    assert server.http.get("/health").status_code == 200
    assert server.chat(HANDBOOK)["timings"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1


@pytest.fixture(scope="module")
def shop(smollm2, tmp_path_factory):
    """A server, and a Hub that holds two of its models."""
    folder, hub = tmp_path_factory.mktemp("shop"), Hub()
    source = models.safetensors(models.SMOLLM2)
    hub.repositories = {
        "own/far": {"m.gguf": smollm2.read_bytes()},
        "own/closed": 403,
        "own/source": {path.name: path.read_bytes() for path in source.iterdir()},
    }
    (folder / "broken.gguf").write_text("not a model")
    (folder / "models.toml").write_text(f"""
[models.near]
path = '{smollm2}'
kv_type = "Q8_0"
temperature_cap = 0
max_tokens_cap = 9
[models.wide]
path = '{smollm2}'
n_ctx = 100_000_000
[models.broken]
path = "broken.gguf"
[models.far]
repo = "own/far"
file = "m.gguf"
[models.junk]
repo = "own/junk"
[models.huge]
repo = "own/far"
file = "m.gguf"
[models.converted]
repo = "own/closed"
file = "m.gguf"
convert_from = "own/source"
[routes]
default = "near"
best = ["far", "near"]
""")
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": folder / "hub", "HF_HOME": folder}
    flags = ["--heartbeat-seconds=0.1", "--unknown-model=default"]
    with Server(folder, *flags, **environment).ready() as running:
        running.hub = hub
        yield running
    hub.stop()


def test_a_model_that_cannot_fit_is_refused_with_the_numbers(shop):
    shop.hub.claimed_size = 10**14
    unfetched, unloaded = (shop.post(model=name).json()["error"] for name in ("huge", "wide"))
    shop.hub.claimed_size = None
    assert unfetched["code"] == unloaded["code"] == "model_too_large"
    assert re.search(r"100000.0 GB of weights, and models may have [\d.]+ GB", unfetched["message"])
    assert "needs 2304.7 GB" in unloaded["message"] and "100,000,000 tokens" in unloaded["message"]
    assert not shop.hub.downloads and "Loaded wide" not in shop.log


def test_a_download_holds_a_stream_and_gives_any_other_request_its_progress(shop):
    assert shop.states()["far"] == "not_downloaded"
    shop.hub.open.clear()
    with shop.stream(model="far") as held:
        deltas = (chunk["choices"][0]["delta"] for chunk in (chunks_of(held)))
        assert [next(deltas) for _ in range(3)][1:] == [{}, {}]
        refused = shop.post(model="far")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "10")
        assert "downloading, 0% of 145 MB" in refused.json()["error"]["message"]
        assert shop.http.get("/v1/models/far").json()["progress"]["total"] > 10**8
        spare = shop.post(model="best")
        assert spare.json()["model"] == "near"
        assert "far is downloading" in spare.headers["X-SimonLM-Skipped"]
        shop.hub.open.set()
        assert any(delta.get("content") for delta in deltas)
    assert shop.chat(model="best")["model"] == "far" and shop.hub.downloads == ["m.gguf"]


def test_a_failed_model_leaves_the_others_serving(shop):
    assert "not a GGUF" in shop.post(model="broken").json()["error"]["message"]
    assert shop.states()["broken"] == "failed" and shop.text(model="near")


def test_a_gguf_that_cannot_be_fetched_is_converted_from_its_original(shop):
    assert shop.chunks(model="converted")[-1]["model"] == "converted"
    assert "Converting own/source instead" in shop.log


def test_an_unknown_name_can_go_to_the_default_route_and_caps_hold(shop):
    replies = [
        shop.chat(model="gpt-4o", temperature=2, max_tokens=99, ignore_eos=True) for _ in "12"
    ]
    assert replies[0]["model"] == "near" and replies[0]["usage"]["completion_tokens"] == 9
    assert replies[0]["choices"] == replies[1]["choices"]
    assert "`temperature` was lowered to 0" in replies[0]["warnings"][0]


def test_two_busy_models_divide_the_cores(several):
    def threads_at_work(engine):
        before = {thread.id: thread.user_time for thread in engine.threads()}
        time.sleep(1)
        return sum(t.user_time - before.get(t.id, 0) > 0.1 for t in engine.threads())

    server = several("--n-threads=2").ready()
    (engine,) = server.children()
    with server.stream(model="a", **ENDLESS):
        with server.stream(model="b", **ENDLESS):
            wait_until(lambda: threads_at_work(engine) == 1, 20)
        wait_until(lambda: threads_at_work(engine) == 2, 20)


def test_a_client_that_comes_back_learns_why_the_download_failed(shop):
    shop.hub.repositories["own/junk"] = {"m.gguf": b"<html>"}
    wait_until(lambda: "not a GGUF" in shop.post(model="junk").text)
    before = shop.hub.requests
    assert "not a GGUF" in shop.post(model="junk").text and shop.hub.requests == before
