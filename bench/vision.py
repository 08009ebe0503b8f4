"""Questions about a picture, against llama-server on the same GGUF, mmproj and image."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from bench.client import Body, Reply, ask, body
from bench.race import Workload, print_table, race
from bench.servers import Server, ours, peer
from scripts.pictures import data_url, drawn, saved
from simonlm.catalogue.gguf_selection import converted_mmproj

WORDS = ["ORANGE", "CASTLE", "WINTER", "GARDEN", "PLANET", "SILVER", "BRIDGE"]
SIZE = (1024, 768)
"""SmolVLM encodes this as four tiles and an overview."""
FIRST_QUESTION, SECOND_QUESTION = "What word is written here?", "What colour is the text?"


def run(model: Path, rounds: int) -> None:
    replies: dict[int, list[Reply]] = {}

    def first(server: Server, number: int) -> float:
        reply = ask(server, _question(number, FIRST_QUESTION))
        replies.setdefault(number, []).append(reply)
        return reply.ended - reply.sent

    def restarted(server: Server, number: int) -> float:
        server.restart()
        return ask(server, _question(number, SECOND_QUESTION)).wait

    workloads = [
        Workload("First question about a picture", "s", 1, first),
        Workload("Another question, restarted", "s to first token", 10, restarted),
    ]
    servers = [ours(model), peer(model, f"--mmproj {converted_mmproj(model)}")]
    with ExitStack() as stack:
        race([stack.enter_context(server) for server in servers], workloads, rounds)
        pauses = [f"{_longest_pause(server, rounds):.2f}" for server in servers]
    print_table(
        ["Workload", *(s.name for s in servers)], [["A stream's longest pause (s)", *pauses]]
    )
    for number, pair in replies.items():
        answers = {
            (reply.last_chunk["usage"]["prompt_tokens"], reply.text.strip()) for reply in pair
        }
        verdict = "agree on" if len(answers) == 1 else "DIFFER in"
        print(
            f"  Round {number}: the servers {verdict} the prompt's length and the answer:", *answers
        )


def _question(number: int, text: str) -> Body:
    image = drawn(WORDS[number % len(WORDS)], SIZE, 150 + number)
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(saved(image))}},
        {"type": "text", "text": text},
    ]
    return {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 24}


def _longest_pause(server: Server, number: int) -> float:
    """The longest wait for a stream's next token while another request's picture is encoded."""
    with ThreadPoolExecutor(1) as client:
        stream = client.submit(ask, server, body("Tell a story.", max_tokens=400, ignore_eos=True))
        time.sleep(1)
        ask(server, _question(number, FIRST_QUESTION))
        return max(later - earlier for earlier, later in pairwise(stream.result().arrivals))
