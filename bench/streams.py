"""Throughput at 1, 8 and 32 streams. On a GPU, a small model is bound by sampling and I/O."""

from functools import partial
from pathlib import Path

from bench import prompts
from bench.client import ask_together, body, span
from bench.race import Workload, race
from bench.servers import Server, ours, peer

TARGETS = {1: 1.0, 8: 1.1, 32: 1.3}
TUNED_PEER_FLAGS = "-np 32 -cram 0 -no-kvu -bs"


def run(model: Path, rounds: int, gpu: bool) -> None:
    """Without `gpu`, the same code runs on the CPU, which only shows that it works."""
    tokens = 256 if gpu else 4

    def rate(count: int, server: Server, number: int) -> float:
        questions = [f"{number}{n}: {prompts.topic(number + n)}?" for n in range(count)]
        replies = ask_together(
            server, [body(text, max_tokens=tokens, ignore_eos=True) for text in questions]
        )
        return sum(reply.written for reply in replies) / span(replies)

    # Speculation is off: a random-weight model repeats itself, which would flatter n-gram drafts.
    flags = "--n-gpu-layers=-1" if gpu else "--parallel=32 --backend-sampling"
    with (
        ours(model, f"--no-speculative {flags}") as us,
        peer(model, "-c 16384", "defaults", gpu) as plain,
        peer(model, f"-c 16384 {TUNED_PEER_FLAGS}", "tuned", gpu) as tuned,
    ):
        for server in (us, plain, tuned):
            rate(max(TARGETS), server, -1)
        workloads = [
            Workload(f"{count} at once", "tok/s", target, partial(rate, count))
            for count, target in TARGETS.items()
        ]
        race([us, plain, tuned], workloads, rounds)
