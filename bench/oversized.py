"""Sends the largest and most awkward inputs, each while a stream and a health probe are running.

An input fails if it stalls either for over half a second, or takes more than 200 MB plus ten times
its size. The server runs under a memory cap, so that a failure can't exhaust the machine.
"""

import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.client import Body, body
from bench.servers import Server, ours

MEMORY_CAP_BYTES = 3 * 2**30
MAX_STALL_SECONDS = 0.5
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
MEGABYTE = 10**6
PROSE = "The tide came in, and the boats rose with it. "
# The search goes to a loopback port that this benchmark holds and never listens on.
FLAGS = "--disk-cache-bytes=0 --searxng-url=http://127.0.0.1:{port}"


@dataclass(frozen=True)
class Input:
    path: str
    make: Callable[[Server], Body]
    clients: int = 1
    disconnects: bool = False
    """Whether each client disconnects as soon as it has sent its request."""


def _chat(**fields: Callable[[], object]) -> Input:
    def make(_: Server) -> Body:
        return body("Hi", max_tokens=1) | {name: value() for name, value in fields.items()}

    return Input(CHAT, make)


def _turns(count: int, text: str) -> list[Body]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(count - 1)]


def _references(server: Server) -> Body:
    items = [*_turns(3000, PROSE), {"role": "user", "content": "Hi"}]
    asked = {"input": items, "truncation": "auto", "max_output_tokens": 1, "model": "default"}
    stored = json.loads(_post(server, RESPONSES, json.dumps(asked).encode())[1])
    return {"input": [{"type": "item_reference", "id": stored["id"]}] * 1000}


def _calls_with_dense_arguments() -> list[Body]:
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [{}] * 100_000})}}
    return [{"role": "assistant", "tool_calls": [call] * 70}]


INPUTS = {
    "1,000,000 invalid messages": _chat(messages=lambda: [1] * 1_000_000),
    "3,000,000 invalid messages": _chat(messages=lambda: [1] * 3_000_000),
    "100,000 short messages": _chat(messages=lambda: _turns(100_000, "Hi")),
    "20,000 short messages": _chat(messages=lambda: _turns(20_000, "Hi")),
    "a 30 MB history, truncated": _chat(
        messages=lambda: _turns(20_000, PROSE * 32), truncation=lambda: "auto"
    ),
    "a 30 MB history with a search": _chat(
        messages=lambda: _turns(1000, PROSE * 650), web_search=lambda: True
    ),
    "one 30 MB message with an emoji": Input(CHAT, lambda _: body(PROSE * 650_000 + "🌊")),
    "1,000,000 parts of one message": _chat(
        messages=lambda: [{"role": "user", "content": ["a"] * 1_000_000}]
    ),
    "99,000 parts of one message": _chat(
        messages=lambda: [{"role": "user", "content": ["a"] * 99_000}]
    ),
    "28 MB of JSON inside arguments": _chat(messages=_calls_with_dense_arguments),
    "490,000 unknown fields": Input(
        CHAT, lambda _: body("Hi", max_tokens=1) | dict.fromkeys(map(str, range(490_000)), 1)
    ),
    "7,000 integers of 4,000 digits": _chat(user=lambda: [10**4000] * 7000),
    "a bias for every token, 16 choices": _chat(
        logit_bias=lambda: dict.fromkeys(range(49_152), 1), n=lambda: 16
    ),
    "40,000 assistant items": Input(
        RESPONSES, lambda _: {"input": [{"role": "assistant", "content": "Hi"}] * 40_000}
    ),
    "20,000 assistant items": Input(
        RESPONSES, lambda _: {"input": [{"role": "assistant", "content": PROSE}] * 20_000}
    ),
    "1,000 references to a long response": Input(RESPONSES, _references),
    "8 MB of metadata, streamed back": Input(
        RESPONSES,
        lambda _: (
            {"input": "Hi", "max_output_tokens": 1, "stream": True}
            | {"metadata": {"note": PROSE * 175_000}}
        ),
    ),
    "180,000 control tokens to tokenise": Input(
        "/tokenize", lambda _: {"content": "<|im_end|>a" * 180_000}
    ),
    "the same from 4 clients that leave": Input(
        "/tokenize", lambda _: {"content": "<|im_end|>a" * 180_000}, clients=4, disconnects=True
    ),
    "1,900,000 ids to detokenise": Input("/detokenize", lambda _: {"tokens": [504] * 1_900_000}),
    "a link definition used 10,000 times": Input(
        "/page/markdown", lambda _: {"text": f"[a]: http://a/{'b' * 40_000}\n\n{'[a] ' * 10_000}"}
    ),
    "65,000 brackets of Markdown": Input(
        "/page/markdown", lambda _: {"text": "[" * 65_000}, clients=4
    ),
}


class Monitor:
    """Records the longest stalls of a stream and of /health, and the peak growth in memory."""

    def __init__(self, server: Server) -> None:
        self.stream_seconds = self.health_seconds = self.megabytes = 0.0
        self._server = server
        self._streaming, self._done = threading.Event(), threading.Event()
        self._threads = ThreadPoolExecutor(2)

    def __enter__(self) -> "Monitor":
        self._work = [self._threads.submit(self._stream)]
        self._streaming.wait()
        self._before = self._server.megabytes()
        self._work.append(self._threads.submit(self._probe))
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for work in self._work:
            work.result()

    def _stream(self) -> None:
        request = body("Count.", stream=True, ignore_eos=True, logit_bias={"33": 100})
        with closing(_connect(self._server)) as connection:
            connection.request("POST", CHAT, json.dumps(request))
            last = None
            for line in connection.getresponse():
                if b'"content":"1' in line:
                    now = time.perf_counter()
                    self.stream_seconds = max(self.stream_seconds, now - (last or now))
                    last = now
                    self._streaming.set()
                    if self._done.is_set():
                        return
        self._streaming.set()
        raise RuntimeError("the stream ended before the input had been dealt with")

    def _probe(self) -> None:
        while not self._done.wait(0.02):
            began = time.perf_counter()
            with closing(_connect(self._server)) as connection:
                connection.request("GET", "/health")
                connection.getresponse().read()
            self.health_seconds = max(self.health_seconds, time.perf_counter() - began)
            self.megabytes = max(self.megabytes, self._server.megabytes() - self._before)


def run(model: Path, only: str = "") -> bool:
    """Run the inputs whose names contain `only`, and return whether all passed."""
    print(f"\nOversized inputs, with each process capped at {MEMORY_CAP_BYTES / 2**30:.0f} GB:\n")
    print("| Input | MB | Outcome | s | /health held, s | Stream held, s | Memory, MB |")
    print("|---|---|---|---|---|---|---|")
    with socket.socket() as unused_port:
        unused_port.bind(("127.0.0.1", 0))
        with ours(model, FLAGS.format(port=unused_port.getsockname()[1])) as server:
            server.cap_memory(MEMORY_CAP_BYTES)
            results = [_send(server, name, each) for name, each in INPUTS.items() if only in name]
            results += [
                _report(server, name, size, work)
                for name, (size, work) in MISBEHAVING_CLIENTS.items()
                if only in name
            ]
    return all(results)


def _send(server: Server, name: str, given: Input) -> bool:
    data = json.dumps(given.make(server), ensure_ascii=False, separators=(",", ":")).encode()

    def send(server: Server) -> str:
        if given.disconnects:
            for _ in range(given.clients):
                with closing(_connect(server)) as connection:
                    connection.request("POST", given.path, data)
                    time.sleep(0.1)
            return _short_chat(server)
        with ThreadPoolExecutor(given.clients) as clients:
            replies = clients.map(lambda _: _post(server, given.path, data), range(given.clients))
            return str(max(status for status, _ in replies))

    return _report(server, name, len(data) * given.clients, send)


def _report(server: Server, name: str, size: int, work: Callable[[Server], str]) -> bool:
    server.settle()
    with Monitor(server) as peak:
        began = time.perf_counter()
        outcome = work(server)
        seconds = time.perf_counter() - began
    stall_seconds = max(peak.health_seconds, peak.stream_seconds)
    passed = stall_seconds <= MAX_STALL_SECONDS and peak.megabytes <= 200 + 10 * size / MEGABYTE
    passed = passed and not re.search(r"\b5\d\d\b", outcome)
    print(
        f"| {name} | {size / MEGABYTE:.1f} | {outcome} | {seconds:.1f} | {peak.health_seconds:.2f} "
        f"| {peak.stream_seconds:.2f} | {peak.megabytes:.0f} |{'' if passed else ' FAILED'}",
        flush=True,
    )
    return passed


def _unread_choices(server: Server) -> str:
    with closing(_connect(server)) as connection:
        request = body("Go.", stream=True, n=16, ignore_eos=True, logprobs=True, top_logprobs=20)
        connection.request("POST", CHAT, json.dumps(request))
        time.sleep(2)
        return _short_chat(server)


def _stalled_bodies(server: Server) -> str:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {31 * MEGABYTE}\r\n\r\n"
    start = head.encode() + b" " * 30 * MEGABYTE
    with ExitStack() as sockets:
        for _ in range(30):
            sending = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            with suppress(ConnectionError):
                sending.sendall(start)
        return _short_chat(server)


MISBEHAVING_CLIENTS = {
    "an unread stream of 16 choices": (0, _unread_choices),
    "30 bodies of 30 MB that stall": (30 * MEGABYTE, _stalled_bodies),
}


def _short_chat(server: Server) -> str:
    began = time.perf_counter()
    status, _ = _post(server, CHAT, json.dumps(body("Hi", max_tokens=1)).encode())
    return f"next chat {status} in {time.perf_counter() - began:.1f} s"


def _post(server: Server, path: str, data: bytes) -> tuple[int, bytes]:
    with closing(_connect(server)) as connection:
        connection.request("POST", path, data)
        response = connection.getresponse()
        return response.status, response.read()


def _connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)
