"""How many questions SimonLM and llama-server get right, with the same GGUF and greedy sampling."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bench import forms, questions, servers
from bench.questions import Question
from bench.race import print_table
from bench.servers import Server
from scripts import models
from simonlm.catalogue.entries import ModelEntry

CLIENTS = 4
GREEDY = {"temperature": 0, "max_tokens": 256}
TOLERANCE = 0.01
"""Two engines round differently, which decides a near tie now and then."""
DIFFERENCES = Path("build/accuracy.jsonl")


def run(entries: list[ModelEntry]) -> None:
    suites = {
        "Tool calls": questions.tool_calls(),
        "JSON mode": questions.json_mode(),
        "Extraction": questions.extraction(),
    }
    _run(entries, suites)


def run_forms(entries: list[ModelEntry]) -> None:
    suites = {
        "Plain keys": questions.filled_forms(forms.PLAIN),
        "Described keys": questions.filled_forms(forms.DESCRIBED),
    }
    _run(entries, suites)


def _run(entries: list[ModelEntry], suites: dict[str, list[Question]]) -> None:
    rows = []
    DIFFERENCES.parent.mkdir(exist_ok=True)
    DIFFERENCES.write_text("")
    for entry in entries:
        model, name = models.gguf(entry), str(entry.repo).rpartition("/")[2]
        peer = servers.peer(model, f"-np {CLIENTS} -c {4096 * CLIENTS}")
        with servers.ours(model) as us, peer as them:
            for suite, asked in suites.items():
                rows.append([name, suite, *_compare(name, asked, us, them)])
                print(" ", *rows[-1], flush=True)
    head = ["Model", "Questions", "Asked", servers.OURS, "llama-server", "Differ", "Target"]
    print_table(head, rows)
    print(f"\nThe replies that differ are in {DIFFERENCES}.")


def _compare(model: str, asked: list[Question], us: Server, them: Server) -> list[str]:
    with ThreadPoolExecutor(CLIENTS) as clients:
        ours, theirs = (list(clients.map(partial(_ask, server), asked)) for server in (us, them))
    our_score = their_score = differing = 0
    with DIFFERENCES.open("a") as file:
        for question, our_value, their_value in zip(asked, ours, theirs, strict=True):
            right = [question.is_right(value) for value in (our_value, their_value)]
            our_score, their_score = our_score + right[0], their_score + right[1]
            if our_value != their_value:
                differing += 1
                record = {"model": model, "id": question.id, "right": right}
                record |= {"question": question.fields["messages"][-1]["content"]}
                record |= {us.name: our_value, them.name: their_value}
                print(json.dumps(record, ensure_ascii=False), file=file)
    verdict = "met" if our_score >= their_score - TOLERANCE * len(asked) else "missed"
    return [*map(str, (len(asked), our_score, their_score, differing)), verdict]


def _ask(server: Server, question: Question) -> Any:
    """The reply's calls if the question has tools, and otherwise its JSON."""
    url = f"http://127.0.0.1:{server.port}/v1/chat/completions"
    data = json.dumps(question.fields | GREEDY).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            message = json.load(reply)["choices"][0]["message"]
    except urllib.error.HTTPError as error:
        return [("error", error.read().decode()[:300])]
    if "tools" not in question.fields:
        return _parsed(message["content"])
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], _parsed(function["arguments"])) for function in functions]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
