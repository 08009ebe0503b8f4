"""A short request starts within a few steps, and no other request is starved for it."""

import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.grammar import GrammarCompiler
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import Phase
from tests.support.jobs import Results, cheap_drafts, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot

FEW_STEPS = 4


class Harness:
    """An engine with a CPU's default slots and batch width, whose model never ends a reply."""

    def __init__(self, cells=16384, slots=32, memory="full", parallel=8):
        self.context = ScriptedContext(lambda _: one_hot(1), cells, slots, memory)
        config = EngineConfig(cells, cells, cells, parallel)
        self.engine = Engine(
            self.context, ByteVocabulary(), config, EngineOptions(speculative=False)
        )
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
    harness = Harness(slots=slots, memory=memory)
    for _ in range(streams):
        harness.submit(10, choices=choices)
    harness.step(10)
    short = harness.submit(20, max_tokens)
    assert harness.steps_to_start(short) <= FEW_STEPS
    assert harness.steps_until(lambda: len(harness.results.tokens[short]) >= 8) <= 10


def test_with_parallel_1_only_a_reply_that_is_known_to_be_short_runs_beside_another():
    harness = Harness(parallel=1)
    harness.submit(10)
    harness.step(10)
    endless = harness.submit(10)
    assert harness.steps_to_start(harness.submit(10, 8)) <= FEW_STEPS
    assert 200 < harness.steps_to_start(endless) < 300


@pytest.mark.parametrize("extra_tokens", ["draft", "forced"])
def test_a_draft_or_forced_tokens_do_not_pause_another_stream_for_long(extra_tokens):
    words, context = ByteVocabulary(), ScriptedContext(lambda _: one_hot(1))
    engine = cheap_drafts(Engine(context, words, EngineConfig(4096, 4096, 4096, 4)))
    engine.costs.prefill_token_seconds, engine.costs.record = 0.012, lambda *_: None
    if extra_tokens == "draft":
        fields = {"prediction": (1,) * 500}
    else:
        grammar = GrammarCompiler(words).compile(f'start: /.../ "{"a" * 400}" /.+/')
        fields = {"phases": {"text": Phase(grammar=grammar)}}
    engine.submit(job(0, [2], 1000, logprobs=0))
    engine.submit(job(1, [3], 1000, **fields))
    sizes = []
    for _ in range(12):
        before = context.evaluated
        engine.step()
        sizes.append(context.evaluated - before)
    assert 16 <= max(sizes) <= 0.5 / 0.012


def test_streams_that_share_the_batch_all_go_on_and_recompute_nothing():
    harness = Harness()
    numbers = [harness.submit(5) for _ in range(12)]
    harness.step(4)
    for _ in range(20):
        before = [len(harness.results.tokens[number]) for number in numbers]
        evaluated = harness.context.evaluated
        harness.step(2)
        gains = [
            len(harness.results.tokens[n]) - had for n, had in zip(numbers, before, strict=True)
        ]
        assert min(gains) >= 1 and sum(gains) == harness.context.evaluated - evaluated == 16


@pytest.mark.parametrize(("memory", "slots"), [("full", 32), ("recurrent", 12)])
def test_a_short_request_starts_though_endless_streams_hold_every_slot(memory, slots):
    harness = Harness(slots=slots, memory=memory)
    for _ in range(60):
        harness.submit(5)
    harness.step(10)
    assert harness.steps_to_start(harness.submit(20, 8)) <= FEW_STEPS


def test_a_short_request_overtakes_a_long_prompt_that_does_not_fit():
    harness = Harness(cells=2048)
    harness.submit(900, 300)
    harness.step(20)
    long = harness.submit(1500, 8)
    harness.step(5)
    assert harness.steps_to_start(harness.submit(20)) <= FEW_STEPS
    assert not harness.results.tokens[long]
    assert harness.steps_to_start(long) < 400


@pytest.mark.parametrize("max_tokens", [8, None])
def test_a_short_request_starts_in_a_full_kv_cache(max_tokens):
    harness = Harness(cells=1024)
    for _ in range(4):
        harness.submit(150)
    harness.steps_until(lambda: harness.engine.kv_cache.used > 1000)
    short = harness.submit(30, max_tokens)
    assert harness.steps_to_start(short) <= FEW_STEPS
    assert harness.steps_until(lambda: len(harness.results.tokens[short]) >= 8) <= 10


def test_a_short_request_starts_while_a_prompt_that_fills_the_kv_cache_is_prefilled():
    harness = Harness(cells=4096)
    long = harness.submit(4080, 8)
    harness.step(3)
    assert harness.steps_to_start(harness.submit(20, 8)) <= FEW_STEPS
    assert run(harness.engine, results=harness.results).all_stats[long].evaluated == 4080


@pytest.mark.parametrize("memory", ["full", "recurrent"])
@pytest.mark.parametrize("max_tokens", [20, None])
@pytest.mark.parametrize("size", [600, 1990])
def test_a_long_prompt_is_not_starved_by_short_requests_that_never_stop_coming(
    memory, max_tokens, size
):
    harness = Harness(cells=2048, memory=memory)
    long = None
    for turn in range(600):
        if turn == 10:
            long = harness.submit(size, 40)
        if harness.engine.gauges[2] < 20:
            harness.submit(10, max_tokens or 300)
        harness.step(2)
        if long in harness.results.all_stats:
            break
    assert len(harness.results.tokens[long]) == 40
    assert harness.results.all_stats[long].evaluated <= 2 * size


def test_a_long_prompt_does_not_wait_for_endless_streams_to_end():
    harness = Harness()
    for _ in range(8):
        harness.submit(5)
    harness.step(3)
    assert harness.steps_to_start(harness.submit(600, 8)) < 300


@pytest.mark.parametrize(("cells", "prompt"), [(16384, 30), (16384, 600), (1024, 100)])
def test_many_equal_requests_are_served_with_full_batches_and_no_token_twice(cells, prompt):
    harness, count, reply = Harness(cells), 48, 24
    for _ in range(count):
        harness.submit(prompt, reply)
    steps = harness.steps_until(lambda: not harness.engine.busy)
    assert harness.context.evaluated == count * (prompt + reply - 1)
    assert steps < 1.3 * count * (prompt / harness.context.max_batch + reply / 8)


@pytest.mark.parametrize(("cells", "slots", "max_overhead"), [(16384, 10, 1.2), (2048, 32, 1.6)])
def test_an_overload_of_short_prompts_with_long_replies_does_not_thrash(cells, slots, max_overhead):
    harness, count, reply = Harness(cells, slots), 24, 300
    for _ in range(count):
        harness.submit(50, reply)
    harness.steps_until(lambda: not harness.engine.busy)
    assert not harness.results.failures
    assert harness.context.evaluated < max_overhead * count * (50 + reply)
