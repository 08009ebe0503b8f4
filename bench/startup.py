"""The time from starting a server's process to the end of its first, short answer."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench import prompts
from bench.client import ask, body
from bench.race import print_table
from bench.servers import OURS, Server, ours, peer

ANSWER_TOKENS = 8


def run(model: Path, allowed_lag: float, rounds: int) -> None:
    """The target is to take at most `allowed_lag` seconds more than the quicker llama-server."""
    # Each start gets a new `Server`, and so an empty disk cache.
    makers: dict[str, Callable[[], Server]] = {
        OURS: partial(ours, model),
        "defaults": partial(peer, model),
        "-c 4096": partial(peer, model, "-c 4096"),
    }
    _first_answer(makers[OURS](), 0)  # This brings the GGUF into the file cache, for all alike.
    times: dict[str, list[float]] = {name: [] for name in makers}
    for number in range(rounds):
        for name, make in makers.items():
            times[name].append(_first_answer(make(), number))
    us, *peers = map(median, times.values())
    lag = us - min(peers)
    verdict = f"{allowed_lag:+g} s" + ("" if lag <= allowed_lag else ", missed")
    figures = [f"{seconds:.2f}" for seconds in (us, *peers)]
    print_table(
        ["Workload", *makers, "Ours less the best", "Target"],
        [["Start to first answer (s)", *figures, f"{lag:+.2f} s", verdict]],
    )


def _first_answer(server: Server, number: int) -> float:
    request = body(
        f"Write about {prompts.topic(number)}.", max_tokens=ANSWER_TOKENS, ignore_eos=True
    )
    began = time.perf_counter()
    with server:
        return ask(server, request).ended - began
