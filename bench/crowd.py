"""A crowd of streaming clients on one thread. It parses nothing until the last reply has ended."""

import json
import selectors
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from bench.client import Body
from bench.servers import Server

LAST_EVENT = b"data: [DONE]"


@dataclass(frozen=True)
class CrowdResult:
    seconds: float
    client_cpu_seconds: float
    tokens: int
    """The sum of the replies' `completion_tokens`."""
    chunks: int
    """The events that had text."""


def run_crowd(server: Server, requests: Sequence[Body], clients: int) -> CrowdResult:
    """Each client sends the next of `requests` as soon as its last reply has ended."""
    unsent = [_encode(request) for request in reversed(requests)]
    replies: list[bytearray] = []
    selector = selectors.DefaultSelector()

    def send_next() -> None:
        if unsent:
            connection = socket.create_connection(("127.0.0.1", server.port))
            connection.sendall(unsent.pop())
            replies.append(bytearray())
            selector.register(connection, selectors.EVENT_READ, (connection, replies[-1]))

    began, cpu_began = time.perf_counter(), time.thread_time()
    for _ in range(clients):
        send_next()
    with selector:
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                reply += (data := connection.recv(2**16))
                if not data or LAST_EVENT in reply[-32:]:
                    selector.unregister(connection)
                    connection.close()
                    send_next()
    seconds, cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
    tokens, chunks = map(sum, zip(*(_count(server, reply) for reply in replies), strict=True))
    return CrowdResult(seconds, cpu_seconds, tokens, chunks)


def _encode(request: Body) -> bytes:
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
    return (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def _count(server: Server, reply: bytearray) -> tuple[int, int]:
    """Both servers put whole events in each HTTP chunk, so an event's line is never cut."""
    events = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
    if not events or "usage" not in events[-1]:
        raise RuntimeError(f"{server.name} failed: {bytes(reply[-500:])!r}")
    deltas = (choice["delta"] for event in events for choice in event["choices"])
    return events[-1]["usage"]["completion_tokens"], sum(bool(d.get("content")) for d in deltas)
