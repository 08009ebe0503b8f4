"""Clients that leave or stall, full queues, and processes that die."""

import json
import signal
import socket
from contextlib import ExitStack

import httpx2
import pytest

from tests.support.server import ENDLESS, Server, chunks_of, first_text, is_gone, wait_until

pytestmark = pytest.mark.heavy

LONG_PROMPT = "The keeper counted the ships. " * 1100


@pytest.fixture(scope="module")
def one_slot(smollm2, tmp_path_factory):
    """A server that runs one sequence at a time and has a short queue."""
    flags = ["--parallel=1", "--max-waiting=2", "--heartbeat-seconds=0.1"]
    with Server(tmp_path_factory.mktemp("narrow"), smollm2, *flags).ready() as running:
        running.http.timeout = 30
        yield running


def is_idle(server):
    """A job that was left running would keep the engine's process busy for minutes."""
    (engine,) = server.children()
    return engine.cpu_percent(interval=0.5) < 10


def test_a_streaming_client_that_leaves_stops_its_job(one_slot):
    with one_slot.stream(**ENDLESS) as response:
        first_text(chunks_of(response))
    wait_until(lambda: is_idle(one_slot), 30)
    assert one_slot.text()


def test_a_non_streaming_client_that_leaves_stops_its_job_and_its_retry_is_cached(one_slot):
    with pytest.raises(httpx2.ReadTimeout):
        one_slot.http.post(
            "/v1/chat/completions", json=one_slot.body(LONG_PROMPT, ENDLESS), timeout=1
        )
    wait_until(lambda: is_idle(one_slot), 30)
    usage = one_slot.chat(LONG_PROMPT[:600])["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 60


def test_a_waiting_stream_gets_empty_chunks_and_a_full_queue_gets_429(one_slot):
    with ExitStack() as clients:
        streams = [clients.enter_context(one_slot.stream(**ENDLESS)) for _ in range(3)]
        waiting = chunks_of(streams[-1])
        deltas = [next(waiting)["choices"][0]["delta"] for _ in range(3)]
        assert deltas == [{"role": "assistant", "content": ""}, {}, {}]
        refused = one_slot.post()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: one_slot.post().status_code == 200)


def test_a_client_that_stops_reading_holds_up_no_one(one_slot):
    bulky = {"stream": True, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    body = json.dumps(one_slot.body("Hi", bulky | {"max_tokens": 300}))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", one_slot.http.base_url.port))
        stalled.sendall(f"{head}\r\n\r\n{body}".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert one_slot.text()  # With one slot, this runs only after the whole stalled reply.
        received = b""
        while b"[DONE]" not in received[-100:]:
            received += stalled.recv(2**16)
        assert b'"finish_reason":"length"' in received


def test_a_dead_engine_is_an_error_event_and_the_next_request_gets_a_new_one(one_slot):
    with one_slot.stream(**ENDLESS) as response:
        first_text(chunks := chunks_of(response))
        one_slot.children()[0].kill()
        assert "died" in list(chunks)[-1]["error"]["message"]
    assert one_slot.text()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_shutdown_lets_short_replies_finish_and_ends_the_rest_with_an_error(serve, smollm2, stop):
    server = serve(smollm2, "--grace-seconds=3").ready()
    (engine,) = server.children()
    with server.stream(**ENDLESS) as long, server.stream(max_tokens=20, ignore_eos=True) as short:
        server.process.send_signal(stop)
        assert list(chunks_of(short))[-1]["choices"][0]["finish_reason"] == "length"
        assert "shutting down" in list(chunks_of(long))[-1]["error"]["message"]
    assert server.process.wait(30) == 0
    assert is_gone(engine) and "Traceback" not in server.log


def test_a_killed_server_leaves_no_engine(serve, smollm2):
    server = serve(smollm2).ready()
    (engine,) = server.children()
    server.process.kill()
    wait_until(lambda: is_gone(engine), 30)
