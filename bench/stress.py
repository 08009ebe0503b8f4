"""`make stress`: many clients, some of them misbehaving, against one real server on loopback."""

import argparse
import http.client
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench import growth, oversized
from bench.client import Body, body
from bench.servers import Server, ours
from scripts import models

CLIENTS = 64
KINDS = ["text"] * 6 + ["tool"] * 4 + ["schema"] * 5 + ["leaves"] * 4 + ["never reads"]
MAX_MEMORY_GROWTH_MEGABYTES = 30
# Small caps, so that the caches are full long before the end, and some requests get 429.
FLAGS = "--kv-tokens=2048 --max-waiting=52 --disk-cache-bytes=20MB"


def make_request(kind: str, mark: str, rng: random.Random) -> Body:
    """Each request forces its own `mark` into the reply, so text from another request shows."""
    schema = {"type": "object", "properties": {"m": {"const": mark}}, "required": ["m"]}
    fields: Body = {"max_tokens": 3}
    if kind == "tool":
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        fields = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    elif kind == "schema":
        fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    elif kind == "leaves":
        fields = {"max_tokens": 1000, "ignore_eos": True}
    else:
        fields["logit_bias"] = {digit_token(mark): 100}
    return body("Go.", stream=kind in ("leaves", "never reads") or rng.random() < 0.7, **fields)


def digit_token(mark: str) -> int:
    return 32 + int(mark[-1])  # The digit "0" is token 32 in SmolLM2.


def run_client(server: Server, number: int, stalled: list[http.client.HTTPConnection]) -> str:
    rng = random.Random(number)
    kind, mark = rng.choice(KINDS), str(rng.randrange(100))
    request = make_request(kind, mark, rng)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    connection.request("POST", "/v1/chat/completions", json.dumps(request))
    if kind == "never reads":
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.append(connection)
        return kind
    try:
        response = connection.getresponse()
        if response.status == 429:
            time.sleep(int(response.headers["Retry-After"]))
            return "429"
        if kind == "leaves" and response.status == 200:
            time.sleep(rng.random())
            response.close()
            return "left early"
        reply = response.read().decode()
    finally:
        connection.close()
    if response.status != 200 or (request["stream"] and not reply.endswith("data: [DONE]\n\n")):
        return f"FAILED: {response.status} {reply[-200:]}"
    pieces = re.findall(r'"(?:content|arguments)":("(?:[^"\\]|\\.)*")', reply)
    text = "".join(map(json.loads, pieces))
    expected = mark[-1] * 3 if kind == "text" else json.dumps({"m": mark})
    return f"whole {kind}" if text == expected else f"FAILED: {text!r} for {expected!r}"


def run_clients(server: Server, count: int) -> bool:
    stalled: list[http.client.HTTPConnection] = []
    outcomes: Counter[str] = Counter()
    memory, began = [], time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as clients:
        for outcome in clients.map(lambda n: run_client(server, n, stalled), range(count)):
            outcomes[outcome] += 1
            if outcomes.total() % max(1, count // 40) == 0:
                memory.append(server.megabytes())
    print(f"{count:,} requests from {CLIENTS} clients in {time.monotonic() - began:.0f} s")
    print("", *(f"  {n:5} {outcome}" for outcome, n in outcomes.most_common()), sep="\n")
    quarters = [median(memory[at : at + 10]) for at in range(0, len(memory), 10)]
    print("\nMemory in each quarter (MB):", ", ".join(f"{each:.0f}" for each in quarters))
    flat = quarters[-1] - quarters[1] < MAX_MEMORY_GROWTH_MEGABYTES
    return flat and not any(outcome.startswith("FAILED") for outcome in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make stress ARGS=")
    parser.add_argument("--requests", type=int, default=2000, choices=range(40, 10**5), metavar="N")
    parser.add_argument("--input", help="run only the oversized inputs whose names contain this")
    arguments = parser.parse_args()
    model = models.gguf(models.SMOLLM2)
    if arguments.input is not None:
        sys.exit(not oversized.run(model, arguments.input))
    with ours(model, FLAGS) as running:
        passed = run_clients(running, arguments.requests)
    sys.exit(not all([passed, oversized.run(model), growth.run(model)]))
