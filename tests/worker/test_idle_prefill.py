"""Idle prefill: which prompt is built, and how the idle queue runs it."""

import pytest

from simonlm.engine import prefix_folder
from simonlm.engine.engine import Engine
from simonlm.engine.erasure_log import EVERYTHING, ErasureLog
from simonlm.engine.memory_plan import EngineConfig
from simonlm.request import Retention
from simonlm.worker.executors import Executors
from simonlm.worker.idle_queue import IdleQueue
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


class InlineExecutors(Executors):
    def submit(self, kind, job, work, fail):
        work()


class Idle(IdleQueue):
    """An idle queue with its engine. A job is prepared within the step that asks for it."""

    def __init__(self, size=8, **options):
        self.context = ScriptedContext(lambda tokens: one_hot(1))
        self.engine = Engine(self.context, BYTES, EngineConfig(4096, 4096, 4096, 1), **options)
        super().__init__(self.engine, InlineExecutors(), lambda call: call(), size)

    def add_prompt(self, token, length=500):
        prompt = [token] * length
        self.add(lambda number: job(number, prompt, 0, phases={}, idle_priority=True), Retention())

    def prefill_a_chunk(self):
        before = self.context.evaluated
        while self.context.evaluated == before:
            self.step()

    def run(self):
        while self.has_work:
            self.step()


def test_a_request_preempts_an_idle_job_which_then_resumes_where_it_was():
    idle = Idle()
    idle.add_prompt(7)
    idle.prefill_a_chunk()
    before = idle.context.evaluated
    assert not idle.engine.busy
    idle.interrupt()
    run(idle.engine, job(0, [8] * 10, 1))
    assert 0 < before < 500 and idle.context.evaluated == before + 10
    idle.run()
    assert idle.context.evaluated == 510


def test_an_idle_job_waits_for_every_request_and_is_not_counted_as_queued():
    idle = Idle()
    idle.engine.submit(job(0, [8] * 10, 5))
    idle.add_prompt(7)
    assert idle.engine.gauges[2] == 1
    run(idle.engine)
    assert idle.context.evaluated == 14 and idle.engine.gauges[2] == 0 and idle.has_work


def test_idle_jobs_run_newest_first_and_the_oldest_are_dropped():
    idle = Idle(size=3)
    for number in range(1, 6):
        idle.add_prompt(number, 1)
    idle.run()
    assert [idle.context.tokens(slot) for slot in range(4)] == [[5], [4], [3], []]


def test_a_newer_idle_job_goes_before_one_that_has_begun():
    idle = Idle()
    idle.add_prompt(7)
    idle.prefill_a_chunk()
    idle.add_prompt(8, 10)
    idle.prefill_a_chunk()
    assert idle.context.tokens(1) == [8] * 10 and len(idle.context.tokens(0)) < 500
    idle.run()
    assert idle.context.evaluated == 510


def test_an_idle_job_takes_short_steps():
    idle = Idle()
    idle.engine.costs.prefill_token_seconds = 0.012
    idle.add_prompt(7)
    idle.prefill_a_chunk()
    assert idle.context.evaluated == 20


def test_an_idle_job_that_does_not_fit_is_only_logged(caplog):
    caplog.set_level("INFO", "simonlm")
    idle = Idle()
    idle.context.cells, idle.context.can_grow = 256, False
    idle.add_prompt(7)
    idle.run()
    assert "An idle prefill failed: memory ran out" in caplog.text


@pytest.mark.parametrize("steps", [0, 1, 2], ids=["queued", "prepared", "running"])
def test_an_erased_idle_prefill_is_dropped(tmp_path, steps):
    idle = Idle(erasures=ErasureLog(tmp_path, "name"))
    idle.add_prompt(7)
    for _ in range(steps):
        idle.step()
    prefix_folder.erase(tmp_path, {EVERYTHING})
    idle.engine.drop_erased()
    idle.drop_erased()
    assert not idle.has_work
