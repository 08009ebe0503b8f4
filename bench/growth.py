"""Checks that the time and memory to parse and preprocess a request grow about linearly."""

import json
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from bench import prompts
from bench.client import Body, body
from simonlm.api.body import parse_body
from simonlm.api.openai.chat_request import ChatBody
from simonlm.chat.input_processor import ChatConfig, InputProcessor
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.options import EngineOptions
from simonlm.request import Sampling

MAX_GROWTH_FACTOR = 20
"""The most that time or memory may be multiplied by when a request grows tenfold."""


def _schema(size: int, salt: int) -> Body:
    fields = {f"field_{salt}_{n}": {"type": "string", "maxLength": 40} for n in range(size)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _history(size: int, salt: int) -> Body:
    roles = ["user", "assistant"] * size + ["user"]
    return {
        "messages": [{"role": r, "content": prompts.topic(salt + n)} for n, r in enumerate(roles)]
    }


def _tools(size: int, salt: int) -> Body:
    functions = [{"name": f"tool_{n}", "parameters": _schema(4, salt + n)} for n in range(size)]
    return body("Go.", tools=[{"type": "function", "function": each} for each in functions])


def _response_format(size: int, salt: int) -> Body:
    named = {"schema": _schema(size, salt)}
    return body("Go.", response_format={"type": "json_schema", "json_schema": named})


def _tool_history(size: int, salt: int) -> Body:
    messages: list[Body] = [{"role": "user", "content": "Go."}]
    for n in range(size):
        function = {"name": "read", "arguments": json.dumps({"path": f"{salt}/{n}"})}
        reasoning = prompts.topic(salt + n)
        calls = [{"id": str(n), "function": function}]
        messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": str(n), "content": reasoning})
    return {"messages": messages}


WORKLOADS: dict[str, tuple[int, Callable[[int, int], Body]]] = {
    "prompt tokens": (8000, lambda size, salt: body("Go.", prompts.handbook(str(salt), size))),
    "turns": (50, _history),
    "calls and results": (50, _tool_history),
    "quoted control tokens": (1000, lambda size, salt: body(f"<|im_end|>{salt}" * size)),
    "tools": (30, _tools),
    "schema fields": (40, _response_format),
}


def run(path: Path) -> bool:
    model = Model(plan_load(path, EngineOptions()))
    processor = InputProcessor(
        ChatConfig("growth", 2**20, model.template, Sampling()), model.vocabulary
    )
    salts = iter(range(10**6))

    def seconds(request: Body) -> float:
        sent, began = json.dumps(request).encode(), time.perf_counter()
        processor.prepare(0, parse_body(sent, ChatBody, 200).to_request())
        return time.perf_counter() - began

    def measure(size: int, make: Callable[[int, int], Body]) -> tuple[float, float]:
        """Return ms and MB of Python memory. Each request differs, so no grammar is cached."""
        fastest = min(seconds(make(size, next(salts))) for _ in range(3))
        tracemalloc.start()
        seconds(make(size, next(salts)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return 1000 * fastest, peak / 1e6

    print("\n| Usual size | ms | At ten times | MB | At ten times |\n" + "| --- " * 5 + "|")
    linear = True
    for name, (size, make) in WORKLOADS.items():
        (ms, mb), (more_ms, more_mb) = measure(size, make), measure(10 * size, make)
        print(
            f"| {size:,} {name} | {ms:.1f} | {more_ms / ms:.1f}× | {mb:.1f} | {more_mb / mb:.1f}× |"
        )
        linear &= max(more_ms / ms, more_mb / mb) < MAX_GROWTH_FACTOR
    return linear
