"""Idle prefill: which prompt is built, and how the scheduler treats it."""

import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from tests.support.conversation import answer, called, chat_for, prepare, result, saying, tool
from tests.support.jobs import job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.server import user
from tests.support.vocabularies import template

BYTES = ByteVocabulary()
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("output", "next_messages"),
    [
        ("Yes.", [{"role": "assistant", "content": "Yes."}, *user("NEXT")]),
        (
            CALL * 2,
            [called(("a", "now", ""), ("b", "now", "")), result("a", "NEXT"), result("b", "")],
        ),
    ],
)
def test_the_next_turn_is_rendered_as_it_will_come_without_the_reasoning(output, next_messages):
    chat = chat_for(template("Qwen-Qwen3-0.6B"), BYTES)
    reply = prepare(chat, tools=[tool("now")], cache_salt="mine")
    answer(reply, BYTES, saying(f"<think>Hm.</think>{output}", BYTES))
    idle = chat.next_turn_prefill(1, reply)
    real = bytes(prepare(chat, [*user("Hi"), *next_messages], tools=[tool("now")]).job.prompt)
    assert bytes(idle.prompt) == real[: real.index(b"NEXT") - 1] and idle.salt == "mine"


def new_engine(**options):
    context = ScriptedContext(lambda tokens: one_hot(1))
    return Engine(context, BYTES, EngineConfig(4096, 4096, 4096, 1), **options), context


def idle_job(number, length=500):
    return job(-number, [number] * length, 0, phases={}, idle_priority=True)


def run_idle(engine):
    while engine.has_idle_work:
        engine.step_idle()


def test_a_request_preempts_an_idle_job_which_then_resumes_where_it_was():
    engine, context = new_engine()
    engine.submit(idle_job(7))
    engine.step_idle()
    before = context.evaluated
    assert not engine.busy
    run(engine, job(0, [8] * 10, 1))
    assert 0 < before < 500 and context.evaluated == before + 10
    run_idle(engine)
    assert context.evaluated == 510


def test_an_idle_job_waits_for_every_request_and_is_not_counted_as_queued():
    engine, context = new_engine()
    engine.submit(job(0, [8] * 10, 5))
    engine.submit(idle_job(7))
    assert engine.gauges[2] == 1
    engine.step_idle()
    run(engine)
    assert context.evaluated == 14 and engine.gauges[2] == 0 and engine.has_idle_work


def test_idle_jobs_run_newest_first_and_the_oldest_are_dropped():
    engine, context = new_engine(max_idle_jobs=3)
    for number in range(1, 6):
        engine.submit(idle_job(number, 1))
    run_idle(engine)
    assert [context.tokens(slot) for slot in range(4)] == [[5], [4], [3], []]


def test_an_idle_job_takes_short_steps():
    engine, context = new_engine()
    engine.costs.prefill_token_seconds = 0.012
    engine.submit(idle_job(7))
    engine.step_idle()
    assert context.evaluated == 20


def test_an_idle_job_that_does_not_fit_is_only_logged(caplog):
    caplog.set_level("INFO", "simonlm")
    engine, context = new_engine()
    context.cells, context.can_grow = 256, False
    engine.submit(idle_job(7))
    run_idle(engine)
    assert "An idle prefill failed: memory ran out" in caplog.text
