"""Two SimonLM servers as the workers of a real sglang-router."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, free_port, user, wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="no wheel")]

TOPICS = ["Ships and harbours", "Bread and ovens", "Glass and sand", "Maps and roads"]


def test_conversations_stay_with_their_worker_and_survive_its_death(serve, smollm2, tmp_path):
    flags = ["--api-model-id=tiny", "--disk-cache-bytes=0", "--n-threads=1", "--api-key=sesame"]
    workers = [serve(smollm2, *flags).ready() for _ in range(2)]
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "cache_aware"]
    command += ["--host", "127.0.0.1", "--port", port, "--api-key", "sesame"]
    command += ["--cb-failure-threshold", 2]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--worker-urls", *(worker.url for worker in workers)]
    with Server(tmp_path, command=command, HF_HUB_OFFLINE=1).answering(port) as router:
        assert router.post(model="tiny").status_code == 401
        router.http.headers["Authorization"] = "Bearer sesame"
        wait_until(lambda: router.http.get("/workers").text.count('"is_healthy":true') == 2)
        histories = [user(f"{topic} matter. " * 12) for topic in TOPICS]

        def take_turn(history):
            reply = router.chat(model="tiny", messages=history)
            history += [reply["choices"][0]["message"], *user("Go on.")]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        # Start all turns at once, since the router gives a new conversation to the idler worker.
        with ThreadPoolExecutor(len(histories)) as clients:
            assert max(clients.map(take_turn, histories)) < 60
        assert all("outcome=ok" in worker.log for worker in workers)
        assert min(map(take_turn, histories + histories[::-1])) > 60

        def cached(**fields):
            reply = router.chat(model="tiny", messages=histories[0], **fields)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached(cache_salt="dropped") > 60
        assert cached(metadata={"simonlm": json.dumps({"cache_salt": "passed"})}) == 0
        workers[0].process.kill()
        assert all(router.text(f"{topic}?", model="tiny") for topic in TOPICS * 2)
