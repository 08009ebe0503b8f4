"""The engine over a script whose next token depends on every token before it."""

import zlib
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from tests.support.jobs import Results, cheap_drafts, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def engine_with(limit=4096, cells=4096, parallel=4, memory="full", slots=6):
    context = ScriptedContext(lambda tokens: one_hot(next_token(tokens)), cells, slots, memory)
    return Engine(context, ByteVocabulary(), EngineConfig(limit, limit, cells, parallel)), context


prompts = st.builds(
    lambda head, size, tail: [head] * size + tail,
    st.integers(10, 11),
    st.sampled_from([1, 30, 100]),
    st.lists(st.integers(0, 2), max_size=30),
)
arrivals = st.tuples(prompts, st.integers(1, 60), st.integers(0, 8), st.booleans())


@pytest.mark.parametrize("memory", ["full", "recurrent"])
@given(st.lists(arrivals, min_size=1, max_size=12))
def test_each_job_gets_what_it_would_alone_however_tight_the_kv_cache(memory, arrivals):
    engine, context = engine_with(limit=200, cells=50, memory=memory)
    cheap_drafts(engine)
    results, expected = Results(), {}
    for number, (prompt, count, steps, leaves) in enumerate(arrivals):
        engine.submit(job(number, prompt, count, checkpoints=(20,)))
        for _ in range(steps):
            results.add(engine.step())
        if leaves:
            engine.cancel(number)
        else:
            expected[number] = alone(prompt, count)
    run(engine, results=results)
    assert not results.failures
    assert {number: results.tokens[number] for number in expected} == expected
    assert context.cells <= 200
    assert all(slot.tokens == context.tokens(slot.id) for slot in engine.kv_cache.slots)


# How many cells the context takes beyond our accounting, and whether it can grow.
conditions = st.tuples(st.sampled_from([0, 0, 1, 40, 130, 500]), st.booleans())


@pytest.mark.parametrize("memory", ["full", "recurrent"])
@settings(max_examples=60)
@given(st.lists(st.tuples(arrivals, conditions, st.integers(1, 3)), min_size=1, max_size=8))
def test_each_job_ends_though_the_context_disagrees_with_us_and_fails_to_grow(memory, arrivals):
    engine, context = engine_with(limit=200, cells=50, memory=memory)
    cheap_drafts(engine)
    results = Results()
    for number, ((prompt, count, steps, _), condition, choices) in enumerate(arrivals):
        context.uncounted, context.can_grow = condition
        engine.submit(job(number, prompt, count, checkpoints=(20,), choices=choices))
        for _ in range(steps):
            results.add(engine.step())
    run(engine, results=results)
    max_uncounted = max(uncounted for _, (uncounted, _), _ in arrivals)
    cells = 200 if all(can_grow for _, (_, can_grow), _ in arrivals) else 50
    for number, ((prompt, count, _, _), _, choices) in enumerate(arrivals):
        if number in results.failures:
            assert "memory ran out" in str(results.failures[number])
            assert len(prompt) + count + max_uncounted > cells
        else:
            for key in [number, *((number, choice) for choice in range(1, choices))]:
                assert results.tokens[key] == alone(prompt, count) and key in results.all_stats
    context.uncounted, context.can_grow = 0, True
    assert run(engine, job(99, [12] * 190)).tokens[99] == alone([12] * 190, 8)


def test_the_kv_cache_grows_for_cells_that_our_accounting_misses():
    engine, context = engine_with(cells=512)
    context.uncounted = 200
    results = run(engine, job(0, [1] * 100, 150), job(1, [2] * 100, 150))
    assert [results.tokens[n] for n in (0, 1)] == [alone([n] * 100, 150) for n in (1, 2)]
    assert context.cells == 1024 and [results.all_stats[n].evaluated for n in (0, 1)] == [100, 100]


def test_a_failed_growth_is_tried_again_later_but_not_at_every_step(monkeypatch):
    now, tried = [0.0], []
    monkeypatch.setattr("simonlm.engine.kv_cache_manager.time.monotonic", lambda: now[0] + 1)
    engine, context = engine_with(cells=256)
    grow, context.can_grow = context.grow, False
    context.grow = lambda cells: tried.append(cells) or grow(cells)
    engine.submit(job(0, [1] * 100, 150))
    engine.submit(job(1, [2] * 100, 150))
    for _ in range(100):
        engine.step()
    assert tried == [512] and engine.gauges[2] == 1
    now[0], context.can_grow = 60, True
    for _ in range(10):
        engine.step()
    assert context.cells == 512 and engine.gauges[2] == 0


@pytest.mark.parametrize("prompt", [None, 1200])
def test_a_reply_goes_on_while_a_larger_kv_cache_is_allocated(prompt):
    engine, context = engine_with(cells=1024)
    allocation, asked, results = Future(), [], Results()
    engine.kv_cache.prepare_growth = lambda cells: asked.append(cells) or allocation
    engine.submit(job(0, [1] * (10 if prompt else 500), 200))
    results.add(engine.step())
    if prompt:
        engine.submit(job(1, [2] * prompt))
    for _ in range(80):
        results.add(engine.step())
    assert (asked, context.cells) == ([2048], 1024) and len(results.tokens[0]) > 70
    allocation.set_result(None)
    assert not run(engine, results=results).failures and context.cells == 2048


def test_a_kv_cache_that_cannot_double_takes_what_a_job_needs():
    engine, context = engine_with(cells=1024)
    grow = context.grow
    context.grow = lambda cells: cells < 1500 and grow(cells)
    assert not run(engine, job(0, [1] * 1100)).failures


@pytest.mark.parametrize("memory", ["full", "recurrent"])
def test_an_uncached_prefix_is_evaluated_once_for_jobs_that_arrive_together(memory):
    engine, _ = engine_with(memory=memory)
    results = run(engine, *(job(n, [9] * 300 + [n] * 5, 2) for n in range(4)))
    assert [results.all_stats[n].evaluated for n in range(4)] == [305, 5, 5, 5]
    assert engine.kv_cache.used < 400


def test_the_choices_of_a_job_share_its_prompt():
    engine, context = engine_with()
    results = run(engine, job(0, [9] * 300, 1, choices=9))
    assert len(results.all_stats) == 9
    assert context.evaluated == 300 + 8


def test_nothing_is_shared_across_salts():
    engine, _ = engine_with()
    results = run(engine, *(job(n, [9] * 100, salt=salt) for n, salt in enumerate("aba")))
    assert [results.all_stats[n].cached for n in range(3)] == [0, 0, 99]


def test_a_cancelled_job_stops_at_once_and_its_retry_finds_its_work():
    engine, context = engine_with()
    engine.submit(job(0, range(200)))
    engine.step()
    engine.cancel(0)
    assert not engine.busy
    done = context.evaluated
    assert run(engine, job(1, range(200))).all_stats[1].cached == done > 0


def test_the_kv_cache_grows_for_a_job_but_not_for_old_prefixes():
    engine, context = engine_with(limit=4096, cells=256)
    for number in range(10):
        run(engine, job(number, [number] * 100))
    assert context.cells == 256
    run(engine, job(10, [10] * 700))
    assert context.cells == 1024


def test_side_requests_do_not_cost_a_long_conversation_its_prefix():
    engine, _ = engine_with(limit=1024, cells=256)
    run(engine, job(0, [99] * 700))
    for number in range(1, 12):
        run(engine, job(number, [number] * 200))
    assert run(engine, job(20, [99] * 750)).all_stats[20].cached == 700


def test_the_kv_cache_grows_for_the_latest_conversation_though_an_old_one_is_longer():
    engine, _ = engine_with(cells=1024)
    for number, length in enumerate([700, 250, 220]):
        run(engine, job(number, [10 + number] * length))
    assert run(engine, job(3, [11] * 260)).all_stats[3].cached == 250


def test_a_long_system_prompt_keeps_the_checkpoint_at_its_end():
    engine, _ = engine_with(limit=8192, cells=8192, memory="recurrent")
    for number in range(3):
        prompt = [7] * 4200 + [10 + number] * 40
        stats = run(engine, job(number, prompt, checkpoints=(4200, 4230))).all_stats[number]
        assert stats.cached == (4200 if number else 0)


def test_when_the_kv_cache_cannot_grow_only_the_job_that_needs_more_fails():
    engine, context = engine_with(limit=4096, cells=256)
    context.can_grow = False
    results = run(engine, job(0, [1] * 50), job(1, [2] * 500), job(2, [3] * 50))
    assert list(results.failures) == [1]
    assert "memory ran out" in str(results.failures[1])
    assert results.tokens[2] == alone([3] * 50, 8)


def test_a_job_with_no_phase_only_fills_the_prefix_cache():
    engine, _ = engine_with()
    assert not run(engine, job(0, [7] * 90, 0, phases={})).tokens
    assert run(engine, job(1, [7] * 100)).all_stats[1].cached == 90


@pytest.mark.parametrize(("per_token", "size"), [(0.001, 250), (0.006, 41), (0.012, 20), (0.2, 16)])
def test_a_prompt_pauses_a_reply_for_about_a_quarter_of_a_second(per_token, size):
    engine, context = engine_with()
    context.max_batch = 512
    engine.costs.prefill_token_seconds, engine.costs.record = per_token, lambda *_: None
    engine.submit(job(0, [1], 9))
    engine.step()
    engine.submit(job(1, [2] * 500))
    before = context.evaluated
    engine.step()
    assert context.evaluated - before == size


def test_a_chunk_beside_a_stream_shrinks_as_prefill_slows_and_then_recovers():
    engine, context = engine_with()
    record, per_token = engine.costs.record, 0.0
    engine.costs.record = lambda size, _, prefill: record(size, size * per_token, prefill)
    engine.submit(job(0, [1], 100))
    engine.step()
    engine.submit(job(1, [2] * 500))
    sizes = []
    for per_token in (0.02, 0.04, 0.1, 0.02):  # noqa: B007 - the lambda reads it
        for _ in range(4):
            before = context.evaluated
            engine.step()
        sizes.append(context.evaluated - before)
    assert sizes == [16, 11, 4, 16]


def test_a_large_fixed_cost_of_each_step_does_not_shrink_a_lone_prompts_chunks():
    engine, context = engine_with()
    context.max_batch, record = 512, engine.costs.record
    engine.costs.record = lambda size, _, prefill: record(size, 10.0, prefill)
    engine.submit(job(0, [2] * 1000))
    for _ in range(5):
        engine.step()
    assert context.evaluated == 5 * 64
