import asyncio
import threading

import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from simonlm.events import CallArguments, CallStarted, Reasoning, Text
from simonlm.worker.ahead import Ahead
from simonlm.worker.executors import Executors
from simonlm.worker.output_queue import OutputQueue
from tests.support.conversation import answer, called, chat_for, prepare, result, saying, tool
from tests.support.jobs import job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.server import user
from tests.support.vocabularies import template

BYTES = ByteVocabulary()
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("output", "later"),
    [
        ("Yes.", [{"role": "assistant", "content": "Yes."}, *user("NEXT")]),
        (
            CALL * 2,
            [called(("a", "now", ""), ("b", "now", "")), result("a", "NEXT"), result("b", "")],
        ),
    ],
)
def test_the_next_turn_is_rendered_as_it_will_come_without_the_thoughts(output, later):
    chat = chat_for(template("Qwen-Qwen3-0.6B"), BYTES)
    reply = prepare(chat, tools=[tool("now")], cache_salt="mine")
    answer(reply, BYTES, saying(f"<think>Hm.</think>{output}", BYTES))
    ahead = chat.next_turn_prefill(1, reply)
    real = bytes(prepare(chat, [*user("Hi"), *later], tools=[tool("now")]).job.prompt)
    assert bytes(ahead.prompt) == real[: real.index(b"NEXT") - 1] and ahead.salt == "mine"


def test_work_ahead_gives_way_and_goes_on_from_where_it_was():
    context = ScriptedContext(lambda tokens: one_hot(1))
    engine = Engine(context, BYTES, EngineConfig(4096, 4096, 4096, 1))
    made = threading.Semaphore(0)
    ahead = Ahead(engine, Executors(), made.release)
    ahead.add(lambda: job(-1, [7] * 500, 0, phases={}, idle_priority=True))
    ahead.work()
    assert made.acquire(timeout=10)
    ahead.work()
    ahead.work()
    ahead.interrupt()
    before = context.evaluated
    run(engine, job(0, [8] * 10, 1))
    assert 0 < before < 500 and context.evaluated == before + 10
    ahead.work()
    assert made.acquire(timeout=10)
    while ahead.pending:
        ahead.work()
    assert context.evaluated == 510


def test_what_waits_for_a_client_is_joined_but_never_across_kinds_or_choices():
    start = CallStarted(0, 0, "id", "f")
    mailbox = OutputQueue()
    for kind in (
        lambda text: Reasoning(0, text),
        lambda text: Text(0, text),
        lambda text: Text(1, text),
    ):
        mailbox.put(kind("a"))
        mailbox.put(kind("b"))
    for event in (start, CallArguments(0, 0, "{"), CallArguments(0, 0, "}")):
        mailbox.put(event)
    taken = [asyncio.run(mailbox.take()) for _ in range(5)]
    assert taken == [
        Reasoning(0, "ab"),
        Text(0, "ab"),
        Text(1, "ab"),
        start,
        CallArguments(0, 0, "{}"),
    ]
