"""A short request starts within a few steps, and pays for that with no one's progress."""

import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.grammar import Compiler
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import Phase
from tests.support.jobs import Results, cheap_guesses, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot

FEW = 4


class Machine:
    """An engine with a CPU's default places, whose model never ends a reply."""

    def __init__(self, cells=16384, slots=32, memory="full", parallel=8):
        self.context = ScriptedContext(lambda _: one_hot(1), cells, slots, memory)
        config = EngineConfig(cells, cells, cells, parallel)
        self.engine = Engine(self.context, ByteVocabulary(), config, EngineOptions(guess=False))
        self.results, self._cells, self._jobs = Results(), cells, 0

    def submit(self, prompt, max_tokens=None, **fields):
        """No two prompts share a prefix."""
        self._jobs += 1
        tokens = [self._jobs % 256] * prompt
        max_tokens = max_tokens or self._cells - prompt
        self.engine.submit(job(self._jobs, tokens, max_tokens, salt=str(self._jobs), **fields))
        return self._jobs

    def step(self, count=1):
        for _ in range(count):
            self.results.add(self.engine.step())

    def steps_until(self, condition):
        for count in range(3000):
            if condition():
                return count
            self.step()
        raise AssertionError("it never happened")

    def steps_to_start(self, number):
        return self.steps_until(lambda: self.results.tokens[number])


@pytest.mark.parametrize("max_tokens", [8, None])
@pytest.mark.parametrize(("memory", "slots"), [("full", 32), ("recurrent", 12)])
@pytest.mark.parametrize(("streams", "choices"), [(1, 8), (1, 16), (8, 1), (3, 16)])
def test_a_short_request_starts_at_once_beside_endless_streams(
    streams, choices, memory, slots, max_tokens
):
    machine = Machine(slots=slots, memory=memory)
    for _ in range(streams):
        machine.submit(10, choices=choices)
    machine.step(10)
    short = machine.submit(20, max_tokens)
    assert machine.steps_to_start(short) <= FEW
    assert machine.steps_until(lambda: len(machine.results.tokens[short]) >= 8) <= 10


def test_with_one_place_only_a_reply_that_is_known_to_be_short_runs_beside_another():
    machine = Machine(parallel=1)
    machine.submit(10)
    machine.step(10)
    endless = machine.submit(10)
    assert machine.steps_to_start(machine.submit(10, 8)) <= FEW
    assert 200 < machine.steps_to_start(endless) < 300


@pytest.mark.parametrize("shortcut", ["draft", "forced"])
def test_a_draft_or_forced_tokens_do_not_pause_another_stream_for_long(shortcut):
    words, context = ByteVocabulary(), ScriptedContext(lambda _: one_hot(1))
    engine = cheap_guesses(Engine(context, words, EngineConfig(4096, 4096, 4096, 4)))
    engine.costs.per_prompt_token, engine.costs.record = 0.012, lambda *_: None
    if shortcut == "draft":
        fields = {"prediction": (1,) * 500}
    else:
        grammar = Compiler(words).compile(f'start: /.../ "{"a" * 400}" /.+/')
        fields = {"phases": {"text": Phase(grammar=grammar)}}
    engine.submit(job(0, [2], 1000, logprobs=0))
    engine.submit(job(1, [3], 1000, **fields))
    config = []
    for _ in range(12):
        before = context.evaluated
        engine.step()
        config.append(context.evaluated - before)
    assert 16 <= max(config) <= 0.5 / 0.012


def test_streams_that_share_the_batch_all_go_on_and_recompute_nothing():
    machine = Machine()
    numbers = [machine.submit(5) for _ in range(12)]
    machine.step(4)
    for _ in range(20):
        before = [len(machine.results.tokens[number]) for number in numbers]
        evaluated = machine.context.evaluated
        machine.step(2)
        gains = [
            len(machine.results.tokens[n]) - had for n, had in zip(numbers, before, strict=True)
        ]
        assert min(gains) >= 1 and sum(gains) == machine.context.evaluated - evaluated == 16


@pytest.mark.parametrize(("memory", "slots"), [("full", 32), ("recurrent", 12)])
def test_a_short_request_starts_though_endless_streams_hold_every_slot(memory, slots):
    machine = Machine(slots=slots, memory=memory)
    for _ in range(60):
        machine.submit(5)
    machine.step(10)
    assert machine.steps_to_start(machine.submit(20, 8)) <= FEW


def test_a_short_request_overtakes_a_long_prompt_that_does_not_fit():
    machine = Machine(cells=2048)
    machine.submit(900, 300)
    machine.step(20)
    long = machine.submit(1500, 8)
    machine.step(5)
    assert machine.steps_to_start(machine.submit(20)) <= FEW
    assert not machine.results.tokens[long]
    assert machine.steps_to_start(long) < 400


@pytest.mark.parametrize("max_tokens", [8, None])
def test_a_short_request_starts_in_a_full_kv_cache(max_tokens):
    machine = Machine(cells=1024)
    for _ in range(4):
        machine.submit(150)
    machine.steps_until(lambda: machine.engine.pool.used > 1000)
    short = machine.submit(30, max_tokens)
    assert machine.steps_to_start(short) <= FEW
    assert machine.steps_until(lambda: len(machine.results.tokens[short]) >= 8) <= 10


def test_a_short_request_starts_while_a_prompt_that_fills_the_kv_cache_is_prefilled():
    machine = Machine(cells=4096)
    long = machine.submit(4080, 8)
    machine.step(3)
    assert machine.steps_to_start(machine.submit(20, 8)) <= FEW
    assert run(machine.engine, results=machine.results).all_stats[long].evaluated == 4080


@pytest.mark.parametrize("memory", ["full", "recurrent"])
@pytest.mark.parametrize("max_tokens", [20, None])
@pytest.mark.parametrize("size", [600, 1990])
def test_a_long_prompt_is_not_starved_by_short_requests_that_never_stop_coming(
    memory, max_tokens, size
):
    machine = Machine(cells=2048, memory=memory)
    long = None
    for turn in range(600):
        if turn == 10:
            long = machine.submit(size, 40)
        if machine.engine.load[2] < 20:
            machine.submit(10, max_tokens or 300)
        machine.step(2)
        if long in machine.results.all_stats:
            break
    assert len(machine.results.tokens[long]) == 40
    assert machine.results.all_stats[long].evaluated <= 2 * size


def test_a_long_prompt_does_not_wait_for_endless_streams_to_end():
    machine = Machine()
    for _ in range(8):
        machine.submit(5)
    machine.step(3)
    assert machine.steps_to_start(machine.submit(600, 8)) < 300


@pytest.mark.parametrize(("cells", "prompt"), [(16384, 30), (16384, 600), (1024, 100)])
def test_a_crowd_of_equal_requests_is_served_with_full_batches_and_no_token_twice(cells, prompt):
    machine, count, reply = Machine(cells), 48, 24
    for _ in range(count):
        machine.submit(prompt, reply)
    steps = machine.steps_until(lambda: not machine.engine.busy)
    assert machine.context.evaluated == count * (prompt + reply - 1)
    assert steps < 1.3 * count * (prompt / machine.context.max_batch + reply / 8)


@pytest.mark.parametrize(("cells", "slots", "most"), [(16384, 10, 1.2), (2048, 32, 1.6)])
def test_an_overload_of_short_prompts_with_long_replies_does_not_thrash(cells, slots, most):
    machine, count, reply = Machine(cells, slots), 24, 300
    for _ in range(count):
        machine.submit(50, reply)
    machine.steps_until(lambda: not machine.engine.busy)
    assert not machine.results.failures
    assert machine.context.evaluated < most * count * (50 + reply)
