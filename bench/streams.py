"""Throughput at 1, 8 and 32 streams. On a GPU, a small model is bound by sampling and I/O."""

from functools import partial
from pathlib import Path

from bench import host, prompts
from bench.client import ask_together, body, span
from bench.crowd import run_crowd
from bench.race import Workload, race
from bench.servers import Server, ours, peer

TARGETS = {1: 1.0, 8: 1.1, 32: 1.3}
CROWD_REQUESTS = 96
TUNED_PEER_FLAGS = "-np 32 -cram 0 -bs"


def run(model: Path, rounds: int, gpu: bool) -> None:
    """Without `gpu`, the same code runs on the CPU, which only shows that it works."""
    tokens = 256 if gpu else 4

    def rate(count: int, server: Server, number: int) -> float:
        questions = [f"{number}{n}: {prompts.topic(number + n)}?" for n in range(count)]
        replies = ask_together(
            server, [body(text, max_tokens=tokens, ignore_eos=True) for text in questions]
        )
        return sum(reply.written for reply in replies) / span(replies)

    def crowd_rate(server: Server, number: int) -> float:
        """Replies of unequal lengths, each followed by its client's next, as on a busy server."""
        asked = host.requests(number)[:CROWD_REQUESTS]
        if not gpu:
            asked = [request | {"max_tokens": tokens} for request in asked]
        result = run_crowd(server, asked, host.CLIENTS)
        return result.tokens / result.seconds

    # Speculation is off: a random-weight model repeats itself, which would flatter n-gram drafts.
    flags = "--n-gpu-layers=-1" if gpu else "--parallel=32 --backend-sampling"
    with (
        ours(model, f"--no-speculative {flags}") as us,
        peer(model, "-c 16384", "defaults", gpu) as plain,
        peer(model, f"-c 16384 {TUNED_PEER_FLAGS} -no-kvu", "tuned, -no-kvu", gpu) as separate,
        peer(model, f"-c 16384 {TUNED_PEER_FLAGS} -kvu", "tuned, -kvu", gpu) as unified,
    ):
        servers = [us, plain, separate, unified]
        for server in servers:
            rate(max(TARGETS), server, -1)
        workloads = [
            Workload(f"{count} at once", "tok/s", target, partial(rate, count))
            for count, target in TARGETS.items()
        ]
        name, target = f"{host.CLIENTS} that come and go", TARGETS[host.CLIENTS]
        workloads.append(Workload(name, "tok/s", target, crowd_rate))
        race(servers, workloads, rounds)
