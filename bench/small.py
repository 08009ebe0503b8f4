"""One stream of a small model, where the time around the kernels counts, and its memory."""

from functools import partial
from pathlib import Path

from bench import limits
from bench.parity import KV_TOKENS, one_stream, print_memory
from bench.race import Workload, race
from bench.servers import Server, ours, peer

REPLY_TOKENS = 128


def run(model: Path, target: float, rounds: int, flags: str) -> None:
    def limit(_: Server) -> float:
        return 1000 / limits.decode_ms(model, REPLY_TOKENS // 2)

    # Speculation is off: these models repeat themselves, which would flatter n-gram drafts.
    with (
        ours(model, f"--kv-tokens={KV_TOKENS} --no-speculative {flags}") as us,
        peer(model, f"-c {KV_TOKENS} -cram 0") as them,
    ):
        measure = partial(one_stream, REPLY_TOKENS)
        workload = Workload("One stream", "tok/s", target, measure, repeats=5, limit=limit)
        race([us, them], [workload], rounds)
        print_memory(us, them)
