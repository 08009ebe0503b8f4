"""deploy/space/app.py, with the real gradio and spaces packages."""

import base64
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest
from playwright.sync_api import expect

from scripts.install import ROOT
from tests.support.server import Server, free_port, user
from tests.support.zero_gpu import DeviceApi

pytestmark = pytest.mark.heavy

TOKEN = f"a.{base64.urlsafe_b64encode(b'{ }').decode()}.c"


@contextmanager
def space(folder, model, **environment):
    variables = {"MODEL_FILE": model, "API_MODEL_ID": "tiny", "N_CTX": 1024, "MAX_TOKENS": 30}
    port = {"SIMONLM_PORT": "", "PORT": free_port(), "GRADIO_ANALYTICS_ENABLED": "False"}
    command = [sys.executable, ROOT / "deploy/space/app.py"]
    with Server(folder, command=command, **variables, **port, **environment) as server:
        server.answering(port["PORT"])
        app = psutil.Process(server.process.pid)
        try:
            yield server
        finally:
            # ZeroGPU's forked workers outlive the app. On a Space they end with the container.
            for worker in app.children():
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


@pytest.mark.timeout(180)
def test_the_api_streams_beside_a_chat_with_a_history_for_each_visitor(smollm2, tmp_path, browser):
    def say(page, text):
        page.get_by_role("textbox").fill(text)
        page.wait_for_timeout(1500)  # Gradio ignores Enter while it finishes the last turn.
        page.keyboard.press("Enter")

    with space(tmp_path, smollm2) as server:
        assert len(server.chunks(max_tokens=99, ignore_eos=True)) > 4
        assert (
            server.http.post("/v1/messages", json={"messages": user("Hi")}).json()["model"]
            == "tiny"
        )
        first, second = browser.new_page(), browser.new_page()
        for page in (first, second):
            page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
            page.goto(server.url)
        for turn, text in enumerate(["My name is Odile.", "What is my name?"], 1):
            say(first, text)
            while f'outcome="ok"}} {2 + turn}' not in server.http.get("/metrics").text:
                first.wait_for_timeout(100)  # Unlike time.sleep, this lets Playwright run.
            expect(first.get_by_test_id("bot")).to_have_count(turn)
        say(second, "What is the capital of France?")
        expect(second.get_by_test_id("bot")).to_contain_text("Paris", timeout=60_000)
        expect(second.get_by_test_id("user")).to_have_count(1)


def test_the_apps_own_routes_are_served_and_their_reference_opens(smollm2, tmp_path, browser):
    with space(tmp_path, smollm2) as server:
        assert server.http.post("/models/load", json={"model": "tiny"}).json()["success"]
        assert server.http.get("/v1/wrong").json()["error"]["code"] == "unknown_route"
        page = browser.new_page()
        page.goto(f"{server.url}/docs")
        expect(page.get_by_text("/v1/chat/completions").first).to_be_visible(timeout=60_000)


def test_each_gpu_call_runs_in_a_forked_worker_and_a_spent_quota_is_429(smollm2, tmp_path):
    api = DeviceApi()
    zero_gpu = {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": api.url}
    with space(tmp_path, smollm2, **zero_gpu, SIMONLM_API_KEY="sesame") as server:
        assert server.post().status_code == httpx2.get(f"{server.url}/config").status_code == 401
        server.http.headers.update({"Authorization": "Bearer sesame", "X-IP-Token": TOKEN})
        assert len(server.chunks(max_tokens=30, ignore_eos=True)) > 4
        assert server.post("ship " * 9000).json()["error"]["code"] == "context_length_exceeded"
        assert "Paris" in server.text("What is the capital of France?")
        wrong_task = server.http.post("/v1/embeddings", json={"model": "tiny", "input": "Hi"})
        assert "makes no embeddings" in wrong_task.text  # It is refused without a GPU call.
        workers = set(map(int, api.values("/allow", "pid")))
        assert len(workers) == 3 and server.process.pid not in workers
        assert "libllama" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert set(api.values("/schedule", "token")) == {TOKEN}
        _, long, short = map(int, api.values("/schedule", "durationSeconds"))
        assert long > short >= 10
        api.reuses_workers = True
        assert server.chat("What is the capital of France?")["timings"]["evaluated_tokens"] == 1
        api.quota_spent = True
        refused = server.post(stream=True)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "90")
    api.shutdown()
