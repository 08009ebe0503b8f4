"""The host's own ceiling: 32 streams of a model whose arithmetic is next to nothing.

What a server spends around `llama_decode` is added to every step of a GPU, however fast that is.
"""

import os
import random
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench import prompts
from bench.client import Body, body
from bench.crowd import run_crowd
from bench.race import Workload, print_table, race
from bench.servers import Server, ours, peer
from scripts import random_models
from simonlm.engine.machine import usable_cores
from simonlm.worker.messages import HEARTBEAT_SECONDS

TARGET = 1.5
CLIENTS, REQUESTS = 32, 256
REPLY_TOKENS = range(128, 385)
# With this model a second compute thread would only wait at barriers, on a core that HTTP needs.
PEER_FLAGS = "--threads 1 -c 16384 -np 32 -cram 0"
PEERS = ("-no-kvu", "-no-kvu -bs", "-kvu", "-kvu -bs")
# The CPU takes a GPU's path, without our kernels or drafts of a random model's repeats.
OUR_FLAGS = (
    "--n-gpu-layers=0 --n-threads=1 --parallel=32 --backend-sampling --no-speculative "
    "--no-tune-kernels --steady-batches"
)
STEP_METRICS = ("steps", "graph_builds", "host_seconds")


def run(rounds: int, flags: str) -> None:
    totals: dict[Server, Counter[str]] = defaultdict(Counter)

    def rate(server: Server, number: int) -> float:
        before = server.cpu_seconds()
        result = run_crowd(server, requests(number), CLIENTS)
        totals[server].update(vars(result), cpu_seconds=server.cpu_seconds() - before)
        return result.tokens / result.seconds

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = random_models.tiny_talker(Path(folder, "talker.gguf"))
        # llama-server sends each token as it comes, so in the race we buffer none either.
        us = ours(model, f"{OUR_FLAGS} --no-buffer-tokens {flags}")
        buffered = ours(model, f"{OUR_FLAGS} {flags}", "SimonLM, buffered")
        peers = [peer(model, f"{PEER_FLAGS} {more}", more) for more in PEERS]
        for server in (us, buffered, *peers):
            stack.enter_context(server)
            run_crowd(server, requests(-1)[: 2 * CLIENTS], CLIENTS)
        before = {server: step_counts(server) for server in (us, buffered)}

        def measure(server: Server, number: int) -> float:
            if server is us:  # Our default is reported beside the race, from the same rounds.
                rate(buffered, number)
                buffered.settle()
            return rate(server, number)

        race([us, *peers], [Workload(f"{CLIENTS} streams", "tok/s", TARGET, measure, 2)], rounds)
        for server, counts in before.items():
            totals[server].update(step_counts(server) - counts)
    _print_costs(totals)
    print(f"\nThe load average is {os.getloadavg()[0]:.1f}.")


def requests(number: int) -> list[Body]:
    lengths = random.Random(number).choices(REPLY_TOKENS, k=REQUESTS)
    return [
        body(f"{number}.{n}: {prompts.topic(n)}?", max_tokens=length, ignore_eos=True, seed=n)
        for n, length in enumerate(lengths)
    ]


def step_counts(server: Server) -> Counter[str]:
    time.sleep(2 * HEARTBEAT_SECONDS)  # The counts reach the server with a heartbeat.
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    counts: Counter[str] = Counter()
    for family in families:
        if (name := family.name.removeprefix("simonlm_")) in STEP_METRICS:
            counts.update({name: sum(sample.value for sample in family.samples)})
    return counts


def _print_costs(totals: dict[Server, Counter[str]]) -> None:
    head = ["Server", "tok/s, all rounds", "CPU µs a token", "Chunks a token", "Client's CPU share"]
    head += ["ms between decodes", "Steps that change shape"]
    rows = []
    for server, total in totals.items():
        tokens, seconds, steps = total["tokens"], total["seconds"], total["steps"]
        row = [
            server.name,
            f"{tokens / seconds:,.0f}",
            f"{1e6 * total['cpu_seconds'] / tokens:.1f}",
            f"{total['chunks'] / tokens:.2f}",
            f"{total['client_cpu_seconds'] / seconds / usable_cores():.1%}",
        ]
        if steps:
            row += [f"{1000 * total['host_seconds'] / steps:.2f}"]
            row += [f"{total['graph_builds'] / steps:.1%}"]
        rows.append(row + [""] * (len(head) - len(row)))
    print_table(head, rows)
