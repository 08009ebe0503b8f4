"""The model pool in a real server with several models: swaps, idle unloading and downloads."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import models
from tests.support.hub import Hub
from tests.support.server import ENDLESS, Server, chunks_of, first_text, wait_until

pytestmark = pytest.mark.heavy

MODELS_TOML = """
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
BRIEF_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}\nAnswer:"
LONG_PROMPT = "The sailor counted the ships. " * 40


@pytest.fixture
def serve_models(catalogue, serve, tmp_path):
    catalogue(MODELS_TOML)
    (tmp_path / "brief.jinja").write_text(BRIEF_TEMPLATE)
    return serve


def loads_and_unloads(server):
    return re.findall(r"(Loaded|Unloaded) (\w+)", server.log)


def test_twenty_requests_over_two_models_are_each_answered_by_the_one_named(serve_models):
    server = serve_models(SIMONLM_MAX_LOADED=1).ready()
    names = ["a", "b"] * 10
    with ThreadPoolExecutor(10) as clients:
        replies = list(clients.map(lambda name: server.chat(model=name, max_tokens=4), names))
    assert [reply["model"] for reply in replies] == names
    # Model b has `BRIEF_TEMPLATE`, so a prompt of under 10 tokens shows that b really answered.
    assert [reply["usage"]["prompt_tokens"] < 10 for reply in replies] == [False, True] * 10
    assert {verb for verb, _ in loads_and_unloads(server)[::2]} == {"Loaded"}
    assert {verb for verb, _ in loads_and_unloads(server)[1::2]} == {"Unloaded"}
    assert len(server.children()) == 1


def test_a_swap_cuts_off_no_reply_and_is_not_starved_by_other_requests(serve_models):
    server = serve_models(SIMONLM_MAX_LOADED=1).ready()
    with ThreadPoolExecutor(3) as clients, server.stream(max_tokens=150, ignore_eos=True) as long:
        first_text(chunks := chunks_of(long))
        other = clients.submit(server.chat, model="b")

        def keep_asking():
            while not other.done():
                server.chat(model="a", max_tokens=30, ignore_eos=True)

        competitors = [clients.submit(keep_asking) for _ in range(2)]
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert other.result(120)["model"] == "b"
        assert [competitor.result() for competitor in competitors] == [None, None]


def test_models_stay_while_they_fit_and_then_the_least_recently_used_is_unloaded(serve_models):
    server = serve_models("--max-memory-bytes=1.5GB").ready()  # Each reserves about 0.63 GB.
    with ThreadPoolExecutor(4) as clients:
        assert all(clients.map(lambda _: server.chat(model="b", max_tokens=1), range(4)))
    server.chat(model="a", max_tokens=1)
    server.chat(model="c", max_tokens=1)
    assert loads_and_unloads(server) == [
        ("Loaded", "a"),
        ("Loaded", "b"),
        ("Unloaded", "b"),
        ("Loaded", "c"),
    ]
    assert [server.states()[name] for name in "abc"] == ["loaded", "on_disk", "loaded"]


def test_an_idle_model_frees_its_memory_and_reloads_with_its_prefix_cache(serve_models):
    server = serve_models("--idle-seconds=1").ready()
    wait_until(lambda: not server.children())
    empty = server.megabytes()
    first = server.chat(LONG_PROMPT, max_tokens=100, ignore_eos=True)  # This outlasts idle_seconds.
    assert server.megabytes() > empty + 150
    wait_until(lambda: not server.children())
    assert server.megabytes() < empty + 50
    assert server.http.get("/health").status_code == 200
    assert (
        server.chat(LONG_PROMPT)["timings"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1
    )


@pytest.fixture(scope="module")
def hub_server(smollm2, tmp_path_factory):
    """A server whose remote models come from a fake Hugging Face Hub, which is its `hub`."""
    folder, hub = tmp_path_factory.mktemp("hub_server"), Hub()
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


def test_a_model_that_cannot_fit_is_refused_with_the_numbers(hub_server):
    hub_server.hub.claimed_size = 10**14
    unfetched, unloaded = (hub_server.post(model=name).json()["error"] for name in ("huge", "wide"))
    hub_server.hub.claimed_size = None
    assert unfetched["code"] == unloaded["code"] == "model_too_large"
    assert re.search(r"100000.0 GB of weights, and models may have [\d.]+ GB", unfetched["message"])
    assert "needs 2413.2 GB" in unloaded["message"] and "100,000,000 tokens" in unloaded["message"]
    assert not hub_server.hub.downloads and "Loaded wide" not in hub_server.log


def test_a_stream_waits_for_a_download_and_any_other_request_is_told_its_progress(hub_server):
    assert hub_server.states()["far"] == "not_downloaded"
    hub_server.hub.open.clear()
    with hub_server.stream(model="far") as waiting:
        deltas = (chunk["choices"][0]["delta"] for chunk in (chunks_of(waiting)))
        assert [next(deltas) for _ in range(3)][1:] == [{}, {}]
        refused = hub_server.post(model="far")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "10")
        assert "downloading, 0% of 145 MB" in refused.json()["error"]["message"]
        assert hub_server.http.get("/v1/models/far").json()["progress"]["total"] > 10**8
        fallback = hub_server.post(model="best")
        assert fallback.json()["model"] == "near"
        assert "far is downloading" in fallback.headers["X-SimonLM-Skipped"]
        hub_server.hub.open.set()
        assert any(delta.get("content") for delta in deltas)
    assert hub_server.chat(model="best")["model"] == "far" and hub_server.hub.downloads == [
        "m.gguf"
    ]


def test_a_failed_model_leaves_the_others_serving(hub_server):
    assert "not a GGUF" in hub_server.post(model="broken").json()["error"]["message"]
    assert hub_server.states()["broken"] == "failed" and hub_server.text(model="near")


def test_a_gguf_that_cannot_be_fetched_is_converted_from_its_original(hub_server):
    assert hub_server.chunks(model="converted")[-1]["model"] == "converted"
    assert "Converting own/source instead" in hub_server.log


def test_an_unknown_name_can_go_to_the_default_route_and_caps_hold(hub_server):
    replies = [
        hub_server.chat(model="gpt-4o", temperature=2, max_tokens=99, ignore_eos=True) for _ in "12"
    ]
    assert replies[0]["model"] == "near" and replies[0]["usage"]["completion_tokens"] == 9
    assert replies[0]["choices"] == replies[1]["choices"]
    unknown, lowered = replies[0]["warnings"]
    assert "no model 'gpt-4o'" in unknown and "`temperature` was lowered to 0" in lowered


def test_two_busy_models_divide_the_cores(serve_models):
    def busy_threads(engine):
        before = {thread.id: thread.user_time for thread in engine.threads()}
        time.sleep(1)
        return sum(t.user_time - before.get(t.id, 0) > 0.1 for t in engine.threads())

    server = serve_models("--n-threads=2").ready()
    (engine,) = server.children()
    with server.stream(model="a", **ENDLESS):
        with server.stream(model="b", **ENDLESS):
            wait_until(lambda: busy_threads(engine) == 1, 20)
        wait_until(lambda: busy_threads(engine) == 2, 20)


def test_a_client_that_retries_learns_why_the_download_failed(hub_server):
    hub_server.hub.repositories["own/junk"] = {"m.gguf": b"<html>"}
    wait_until(lambda: "not a GGUF" in hub_server.post(model="junk").text)
    before = hub_server.hub.requests
    assert "not a GGUF" in hub_server.post(model="junk").text and hub_server.hub.requests == before
