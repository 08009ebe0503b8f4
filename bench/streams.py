"""Many streams of a small model: on a GPU, a race of samplers and of all around them."""

from functools import partial
from pathlib import Path

from bench import prompts
from bench.client import ask_together, body, span
from bench.race import Workload, race
from bench.servers import Server, ours, peer

TARGETS = {1: 1.0, 8: 1.1, 32: 1.3}
BEST = "-np 32 -cram 0 -no-kvu -bs"


def run(model: Path, rounds: int, gpu: bool) -> None:
    """Without `gpu` it takes the same path on the CPU, which only shows that the path works."""
    tokens = 256 if gpu else 4

    def rate(count: int, server: Server, number: int) -> float:
        questions = [f"{number}{n}: {prompts.topic(number + n)}?" for n in range(count)]
        replies = ask_together(
            server, [body(text, max_tokens=tokens, ignore_eos=True) for text in questions]
        )
        return sum(reply.written for reply in replies) / span(replies)

    # A random model repeats itself, which would flatter our guesses.
    flags = "--n-gpu-layers=-1" if gpu else "--parallel=32 --device-shortlist"
    with (
        ours(model, f"--no-guess {flags}") as us,
        peer(model, "-c 16384", "defaults", gpu) as plain,
        peer(model, f"-c 16384 {BEST}", "tuned", gpu) as tuned,
    ):
        for server in (us, plain, tuned):
            rate(max(TARGETS), server, -1)
        workloads = [
            Workload(f"{count} at once", "tok/s", target, partial(rate, count))
            for count, target in TARGETS.items()
        ]
        race([us, plain, tuned], workloads, rounds)
