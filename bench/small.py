"""One stream of a small model, where the time around the kernels counts, and its memory."""

from pathlib import Path

from bench import limits, prompts
from bench.client import ask, body
from bench.parity import KV_TOKENS, print_memory
from bench.race import Workload, race
from bench.servers import Server, ours, peer

REPLY_TOKENS = 128


def run(model: Path, target: float, rounds: int, flags: str) -> None:
    def one_stream(server: Server, number: int) -> float:
        question = f"Write about {prompts.topic(number)}."
        return ask(server, body(question, max_tokens=REPLY_TOKENS, ignore_eos=True)).rate

    def limit(_: Server) -> float:
        return 1000 / limits.decode_ms(model, REPLY_TOKENS // 2)

    # Speculation is off: these models repeat themselves, which would flatter n-gram drafts.
    with (
        ours(model, f"--kv-tokens={KV_TOKENS} --no-speculative {flags}") as us,
        peer(model, f"-c {KV_TOKENS} -cram 0") as them,
    ):
        workload = Workload("One stream", "tok/s", target, one_stream, repeats=5, limit=limit)
        race([us, them], [workload], rounds)
        print_memory(us, them)
