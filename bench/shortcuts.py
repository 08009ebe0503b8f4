"""SimonLM's defaults against three llama-servers and any other engines, workload by workload."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from bench import day, limits, material, prompts
from bench.client import Body, ask, ask_together, body, span, unshared
from bench.race import Workload, race
from bench.servers import OURS, Server, other, ours, peer

TUNED = "--spec-type ngram-simple --cache-reuse 64 -kvu"
PEERS = {"defaults": "", "tuned, -np 8": f"{TUNED} -np 8", "tuned, -np 1": f"{TUNED} -np 1"}
PEER_KV_TOKENS = 16384
"""Three llama-servers wouldn't fit in memory together with the model's full context length each."""
SMALL_KV_TOKENS = 1024
DEEP_TOKENS = 2000
OTHER_PROMPT_TOKENS = (200, 800, 1500, 1500)
PREFILL_TOKENS = 1000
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
    return 1000 / ask(server, body(question, max_tokens=64, ignore_eos=True) | unshared()).rate


def deep(server: Server, number: int, seed: str = "deep") -> float:
    question = f"Write about {prompts.topic(number)}."
    system = prompts.handbook(seed, DEEP_TOKENS)
    return 1000 / ask(server, body(question, system, max_tokens=32, ignore_eos=True)).rate


def deep_among_others(server: Server, number: int) -> float:
    """In a shared KV cache, other prompts lie before the deep one, and between it and the reply."""
    for index, tokens in enumerate(OTHER_PROMPT_TOKENS if number == 0 else OTHER_PROMPT_TOKENS[:1]):
        system = prompts.handbook(f"other {number} {index}", tokens)
        ask(server, body("Hello.", system, max_tokens=1))
        server.settle()
    return deep(server, number, "deep among others")


def prefill(server: Server, number: int) -> float:
    system = prompts.handbook(f"prefill {number}", PREFILL_TOKENS)
    reply = ask(server, body("Hello.", system, max_tokens=1))
    return 1000 * span([reply]) / reply.evaluated


def rewrite(server: Server, number: int) -> float:
    change, code = material.REWRITES[number % len(material.REWRITES)]
    question = f"```\n{code}\n```\nIn this function, {change}. Reply with the whole function only."
    # Greedy sampling makes all servers write the same text, so they can draft the same share of it.
    return 1000 / ask(server, body(question, max_tokens=256, temperature=0) | unshared()).rate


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


def decode_limit(server: Server) -> float:
    return limits.decode_ms(server.model)


def deep_limit(server: Server) -> float:
    return limits.decode_ms(server.model, DEEP_TOKENS)


def prefill_limit(server: Server) -> float:
    return limits.prefill_ms(server.model)


MS = "ms a token"
DAY = day.Day()
WORKLOADS = {
    "prose": Workload("New prose", MS, 1.4, prose, 3, over_others=1.15, limit=decode_limit),
    "deep": Workload(
        "Prose, 2,000 tokens deep", MS, 1.7, deep, 3, over_others=1.4, limit=deep_limit
    ),
    "deep-among-others": Workload(
        "The same, among other prompts",
        MS,
        1.7,
        deep_among_others,
        3,
        over_others=1.15,
        limit=deep_limit,
    ),
    "prefill": Workload(
        "Prefill 1,000 tokens", MS, 2, prefill, over_others=1.5, limit=prefill_limit
    ),
    "rewrite": Workload("Rewrite a function", MS, 2.2, rewrite, 2, over_others=2.2),
    "day": Workload("An assistant's day", "s", 2.5, DAY.measure, over_others=2, limit=DAY.limit),
    "extract": Workload("Extract 8 fields", "s", 1.4, extract, repeats=2),
    "second-turn": Workload("Second turn", "s to first token", 3, second_turn),
    "crowd": Workload("8 clients, one cold prompt", "s", 1.3, crowd, over_defaults=2.5),
    "restart": Workload("Known prompt, restarted", "s to first token", 20, restart),
}


def run(
    model: Path, rounds: int, names: Sequence[str], flags: str, others: Mapping[str, str]
) -> dict[str, float]:
    """`flags` are for SimonLM. `others` has the name and command line of each other engine."""
    workloads = [WORKLOADS[name] for name in names]
    return race_all(model, flags, others, workloads, rounds)


def run_mixed(model: Path, rounds: int, flags: str, others: Mapping[str, str]) -> dict[str, float]:
    workload = Workload("Mixed load, full KV cache", "s", 1, mixed)
    flags = f"--kv-tokens={SMALL_KV_TOKENS} {flags}"
    return race_all(model, flags, others, [workload], rounds, SMALL_KV_TOKENS)


def race_all(
    model: Path,
    flags: str,
    others: Mapping[str, str],
    workloads: list[Workload],
    rounds: int,
    kv_tokens: int = PEER_KV_TOKENS,
    draft: Path | None = None,
) -> dict[str, float]:
    memory_flags = f"-c {kv_tokens}"
    peers = [peer(model, own, name, memory_flags=memory_flags) for name, own in PEERS.items()]
    servers = [ours(model, flags, draft=draft), *peers]
    engines = [other(model, name, command, memory_flags) for name, command in others.items()]
    with ExitStack() as stack:
        for server in (*servers, *engines):
            ask(stack.enter_context(server), body("Hello.", max_tokens=4))
            server.settle()
            print(f"  {server.name} holds {server.megabytes():.0f} MB", flush=True)
        return race(servers, workloads, rounds, engines)
