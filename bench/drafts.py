"""What a draft model gains: over none, and over llama-server with the same draft."""

from contextlib import ExitStack
from pathlib import Path

from bench import prompts, shortcuts
from bench.client import ask, body, unshared
from bench.race import Workload, race
from bench.servers import Server, ours, peer
from bench.shortcuts import MS

WITHOUT = "Without its draft"


def greedy_prose(server: Server, number: int) -> float:
    request = body(f"Write about {prompts.topic(number)}.", max_tokens=64, ignore_eos=True)
    return 1000 / ask(server, request | {"temperature": 0} | unshared()).rate


def prose(model: Path, draft: Path, rounds: int) -> None:
    workloads = [
        Workload("New prose, greedy", MS, 1.25, greedy_prose, 2),
        Workload("New prose, sampled", MS, 1.15, shortcuts.prose, 2),
        Workload("Rewrite a function", MS, 0.97, shortcuts.rewrite, 2),
    ]
    _race([ours(model, draft=draft), ours(model, name=WITHOUT)], workloads, rounds)


def useless(model: Path, draft: Path, rounds: int) -> None:
    """`draft` has random weights, so it is always wrong."""
    workload = Workload("New prose, useless draft", MS, 0.97, greedy_prose, 3)
    _race([ours(model, draft=draft), ours(model, name=WITHOUT)], [workload], rounds)


def same_draft(model: Path, draft: Path, rounds: int) -> None:
    """llama-server needs the two models to share a vocabulary."""
    drafting = f"-c 4096 -np 1 --spec-type draft-simple -md {draft}"
    peers = {
        "llama-server, no draft": "-c 4096",
        "3 tokens": drafting,
        "up to 8 likely tokens": f"{drafting} --spec-draft-n-max 8 --spec-draft-p-min 0.6",
    }
    servers = [ours(model, draft=draft), *(peer(model, own, name) for name, own in peers.items())]
    workloads = [
        Workload("New prose, greedy", MS, 1, greedy_prose),
        Workload("New prose, sampled", MS, 1, shortcuts.prose),
    ]
    _race(servers, workloads, rounds)


def _race(servers: list[Server], workloads: list[Workload], rounds: int) -> None:
    with ExitStack() as stack:
        for server in servers:
            ask(stack.enter_context(server), body("Hello.", max_tokens=4))
            server.settle()
        race(servers, workloads, rounds)
