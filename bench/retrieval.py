"""Embedding and reranking 1,000 short passages, against llama-server on the same GGUFs."""

import json
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from bench import prompts
from bench.client import Body
from bench.race import Workload, race
from bench.servers import Server, ours, peer

PASSAGES = 1000
PEERS = {"defaults": "", "-np 16": "-np 16 -c 8192", "-np 64": "-np 64 -c 32768"}


def run(embedder: Path, reranker: Path, rounds: int) -> None:
    def embed(server: Server, number: int) -> float:
        return _seconds(server, "embeddings", {"input": _passages(number)}, "data")

    def rerank(server: Server, number: int) -> float:
        request = {"query": "What do I do about a damaged parcel?", "documents": _passages(number)}
        return _seconds(server, "rerank", request, "results")

    for model, flag, workload in (
        (embedder, "--embedding", Workload("Embed 1,000 passages", "s", 1, embed)),
        (reranker, "--reranking", Workload("Rerank 1,000 passages", "s", 1, rerank)),
    ):
        servers = [
            ours(model),
            *(peer(model, f"{flag} {own}", name) for name, own in PEERS.items()),
        ]
        with ExitStack() as stack:
            race([stack.enter_context(server) for server in servers], [workload], rounds)


def _passages(number: int) -> list[str]:
    """Each is one sentence of about 25 tokens."""
    return prompts.handbook(f"passages {number}", 24 * PASSAGES).splitlines()[1:]


def _seconds(server: Server, route: str, request: Body, key: str) -> float:
    url, began = f"http://127.0.0.1:{server.port}/v1/{route}", time.perf_counter()
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(request).encode(), headers)
    ) as response:
        reply = response.read()
    seconds = time.perf_counter() - began
    if len(json.loads(reply)[key]) != PASSAGES:
        raise RuntimeError(f"{server.name} left passages out")
    return seconds
