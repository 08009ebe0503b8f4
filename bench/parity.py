"""Our overhead: both servers do the same work, with the same kernels and KV cache size."""

from functools import partial
from pathlib import Path

from bench import prompts
from bench.client import ask, ask_together, body, span
from bench.race import Workload, race
from bench.servers import Server, ours, peer

KV_TOKENS = 4096
TARGET = 0.95
MEMORY_TARGET_MB = 200
NO_SHORTCUTS = "--no-speculative --no-idle-prefill --no-tune-kernels --disk-cache-bytes=0"


def one_stream(tokens: int, server: Server, number: int) -> float:
    question = f"Write about {prompts.topic(number)}."
    return ask(server, body(question, max_tokens=tokens, ignore_eos=True)).rate


def run(model: Path, rounds: int, tokens: int) -> None:
    """`tokens` is the reply length for one stream. A faster model needs more to be timed well."""

    def eight_streams(server: Server, number: int) -> float:
        questions = [f"{number}{n}: {prompts.topic(number + n)}?" for n in range(8)]
        requests = [body(text, max_tokens=tokens // 2, ignore_eos=True) for text in questions]
        replies = ask_together(server, requests)
        return sum(reply.written for reply in replies) / span(replies)

    def prefill(server: Server, number: int) -> float:
        reply = ask(
            server, body("Hello.", prompts.handbook(f"prefill {number}", 400), max_tokens=1)
        )
        return reply.evaluated / (reply.ended - reply.sent)

    workloads = [
        Workload("One stream", "tok/s", TARGET, partial(one_stream, tokens), repeats=3),
        Workload("Eight streams", "tok/s", TARGET, eight_streams),
        Workload("Prefill", "tok/s", TARGET, prefill),
    ]
    # `-cram 0` turns off llama-server's prompt cache, which would inflate its memory figure.
    with (
        ours(model, f"--kv-tokens={KV_TOKENS} {NO_SHORTCUTS}") as us,
        peer(model, f"-c {KV_TOKENS} -np 8 -kvu -cram 0") as them,
    ):
        for server in (us, them):
            ask_together(server, [body(f"{n}", max_tokens=1) for n in range(8)])
        race([us, them], workloads, rounds)
        print_memory(us, them)


def print_memory(us: Server, them: Server) -> None:
    extra = us.megabytes() - them.megabytes()
    verdict = f"+{MEMORY_TARGET_MB}" + ("" if extra <= MEMORY_TARGET_MB else ", missed")
    figures = f"{us.megabytes():.0f} | {them.megabytes():.0f} | {extra:+.0f}"
    print(f"| Memory (MB) | {figures} | {verdict} |\n", flush=True)
