"""SimonLM's defaults against three llama-servers, where caching, drafts and grammars save work."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from bench import material, prompts
from bench.client import Body, ask, ask_together, body, span
from bench.race import Workload, race
from bench.servers import OURS, Server, ours, peer

TUNED = "--spec-type ngram-simple --cache-reuse 64 -kvu"
PEERS = {"defaults": "", "tuned, -np 8": f"{TUNED} -np 8", "tuned, -np 1": f"{TUNED} -np 1"}
PEER_KV_TOKENS = 16384
"""Three llama-servers wouldn't fit in memory together with the model's full context length each."""
SMALL_KV_TOKENS = 1024
READING_WORDS_PER_SECOND = 6
"""The user reads the first answer at this speed before sending the second turn."""
THINKING: Body = {
    "chat_template_kwargs": {"enable_thinking": True},
    "thinking_budget_tokens": 32,
    # llama-server forces `</think>` at the budget. Without a newline first, SmolLM3 then babbles.
    "reasoning_budget_message": "\n",
}


def prose(server: Server, number: int) -> float:
    question = f"Write about {prompts.topic(number)}."
    return 1000 / ask(server, body(question, max_tokens=64, ignore_eos=True)).rate


def rewrite(server: Server, number: int) -> float:
    change, code = material.REWRITES[number % len(material.REWRITES)]
    question = f"```\n{code}\n```\nIn this function, {change}. Reply with the whole function only."
    # Greedy sampling makes all servers write the same text, so they can draft the same share of it.
    return 1000 / ask(server, body(question, max_tokens=256, temperature=0)).rate


def extract(server: Server, number: int) -> float:
    def request(text: str) -> Body:
        system = "Extract the order in the message as JSON."
        return body(text, system, response_format=material.ORDER_FORMAT, max_tokens=200)

    if number == 0:
        ask(server, request(material.order(-1)))
        server.settle()
    return span([ask(server, request(material.order(number)))])


def second_turn(server: Server, number: int) -> float:
    question, follow_up = material.QUESTIONS[number % len(material.QUESTIONS)]
    # There is no system prompt, because SmolLM3 seldom reasons under one.
    request = body(question, max_tokens=200, **THINKING)
    with server.at_full_size():  # The time of `--cache-reuse` grows with the KV cache's size.
        answer = ask(server, request).text
        time.sleep(len(answer.split()) / READING_WORDS_PER_SECOND)
        more = [{"role": "assistant", "content": answer}, {"role": "user", "content": follow_up}]
        return ask(
            server, request | {"messages": request["messages"] + more, "max_tokens": 16}
        ).wait


def crowd(server: Server, number: int) -> float:
    system = prompts.handbook(f"crowd {number}", 700)
    questions = [f"Write about {prompts.topic(number + n)}." for n in range(8)]
    requests = [body(text, system, max_tokens=32, ignore_eos=True) for text in questions]
    return span(ask_together(server, requests))


def restart(server: Server, number: int) -> float:
    system = prompts.handbook(f"restart {number}", 1500)
    if server.name == OURS:  # Only SimonLM saves prefixes to disk unasked, so only it is primed.
        ask(server, body("Hello.", system, max_tokens=1))
    server.restart()
    return ask(server, body(f"Write about {prompts.topic(number)}.", system, max_tokens=2)).wait


def mixed(server: Server, number: int) -> float:
    if number == 0:
        ask(server, body("Hello.", prompts.handbook("filler", SMALL_KV_TOKENS - 200), max_tokens=1))
        server.settle()
    systems = [prompts.handbook(f"mixed {number} {n}", 120) for n in range(4)]
    requests = [
        body(f"Write about {prompts.topic(number + n)}.", system, max_tokens=40, ignore_eos=True)
        for n, system in enumerate(systems)
    ]
    return span(ask_together(server, requests, apart=3))


WORKLOADS = {
    "prose": Workload("New prose", "ms a token", 0.97, prose, repeats=3),
    "rewrite": Workload("Rewrite a function", "ms a token", 1.1, rewrite, repeats=2),
    "extract": Workload("Extract 8 fields", "s", 1.4, extract, repeats=2),
    "second-turn": Workload("Second turn", "s to first token", 3, second_turn),
    "crowd": Workload("8 clients, one cold prompt", "s", 1.3, crowd, over_defaults=2.5),
    "restart": Workload("Known prompt, restarted", "s to first token", 20, restart),
}


def run(model: Path, rounds: int, names: Sequence[str]) -> dict[str, float]:
    return _race(model, "", PEER_KV_TOKENS, [WORKLOADS[name] for name in names], rounds)


def run_mixed(model: Path, rounds: int) -> dict[str, float]:
    workload = Workload("Mixed load, full KV cache", "s", 1, mixed)
    return _race(model, f"--kv-tokens={SMALL_KV_TOKENS}", SMALL_KV_TOKENS, [workload], rounds)


def _race(
    model: Path, flags: str, kv_tokens: int, workloads: list[Workload], rounds: int
) -> dict[str, float]:
    peers = [peer(model, own, name, memory_flags=f"-c {kv_tokens}") for name, own in PEERS.items()]
    with ExitStack() as stack:
        servers = [stack.enter_context(server) for server in (ours(model, flags), *peers)]
        for server in servers:
            ask(server, body("Hello.", max_tokens=4))
            server.settle()
        return race(servers, workloads, rounds)
