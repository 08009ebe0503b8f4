"""On a GPU, a crowd's steps keep their shape, and each reply is what it would be otherwise."""

import random
import zlib
from itertools import pairwise

import pytest

from scripts import random_models
from simonlm.engine import steady_batches
from simonlm.engine.engine import Engine
from simonlm.engine.job import FinishOutput
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.request import Sampling
from tests.support.devices import StandInDevice
from tests.support.jobs import Results, cheap_drafts, engine_of, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot


@pytest.fixture(autouse=True)
def fast_steps(monkeypatch):
    """Only counts of steps decide, so a busy machine changes no result."""
    monkeypatch.setattr(steady_batches, "MAX_STEP_SECONDS", 1e9)
    monkeypatch.setattr(steady_batches, "MAX_HOLD_SECONDS", 1e9)


class ShapedContext(ScriptedContext):
    """Records what llama.cpp compares, to decide whether it can reuse its graph."""

    max_batch = 512

    def __init__(self, cells=2**15, memory="full"):
        super().__init__(lambda t: one_hot(zlib.crc32(bytes(t)) % 3), cells, 56, memory)
        self.shapes = []

    def decode(self, inputs):
        rows = super().decode(inputs)
        self.shapes.append([(seq.slot, len(seq.tokens), seq.n_outputs) for seq in inputs])
        return rows


def scripted(on_gpu=1.0, parallel=32, **context_options):
    context = ShapedContext(**context_options)
    config = EngineConfig(500, context.cells, context.cells, parallel, on_gpu=on_gpu)
    return Engine(context, ByteVocabulary(), config), context


def serve_crowd(engine, clients, requests, lengths, **fields):
    """Each client's next request arrives two steps after its last reply has ended.

    Return the results, and the most steps that a request waited for its first token.
    """
    rng, results = random.Random(0), Results()
    unsent = [job(n, [9, 3 + n, 9], rng.choice(lengths), **fields) for n in range(requests)]
    due, sent_at, longest_wait, step = [0] * clients, {}, 0, 0
    while unsent or engine.busy:
        while unsent and due and due[0] <= step:
            due.pop(0)
            sent_at[unsent[0].id] = step
            engine.submit(unsent.pop(0))
        outputs = engine.step()
        results.add(outputs)
        for output in outputs:
            longest_wait = max(longest_wait, step - sent_at.pop(output.job, step))
        due += [step + 2 for output in outputs if isinstance(output, FinishOutput)]
        step += 1
    assert not results.failures
    return results, longest_wait


def share_changed(shapes):
    return sum(a != b for a, b in pairwise(shapes)) / len(shapes)


@pytest.mark.heavy
@pytest.mark.parametrize("clients", [32, 48])
def test_under_one_step_in_ten_changes_shape_in_a_steady_crowd(clients):
    def serve(on_gpu):
        engine, context = scripted(on_gpu)
        results, wait = serve_crowd(cheap_drafts(engine), clients, 160, range(30, 200))
        assert all(slot.tokens == context.tokens(slot.id) for slot in engine.kv_cache.slots)
        # The start and the end, when the crowd gathers and leaves, are left out.
        return results.tokens, share_changed(context.shapes[100:-200]), wait

    tokens, changed, wait = serve(on_gpu=1.0)
    tokens_on_cpu, changed_on_cpu, _ = serve(on_gpu=0.0)
    assert tokens == tokens_on_cpu
    assert changed < 0.1 and changed_on_cpu > 0.4
    assert wait <= steady_batches.MAX_HOLD_STEPS + 1


@pytest.mark.parametrize(("cells", "memory"), [(200, "full"), (4096, "recurrent")])
def test_replies_are_the_same_in_a_full_kv_cache_and_with_a_recurrent_state(cells, memory):
    def tokens(on_gpu):
        engine, _ = scripted(on_gpu, cells=cells, memory=memory)
        return serve_crowd(engine, 12, 30, range(2, 30))[0].tokens

    assert tokens(1.0) == tokens(0.0)


def test_a_request_waits_a_bounded_time_even_if_nothing_can_be_padded():
    engine, _ = scripted(memory="recurrent")
    _, wait = serve_crowd(engine, 16, 50, range(40, 100))
    assert 0 < wait <= steady_batches.MAX_HOLD_STEPS + 1


def test_the_setting_turns_padding_off_on_a_gpu():
    context, config = ShapedContext(), EngineConfig(500, 4096, 4096, 32, on_gpu=1.0)
    engine = Engine(context, ByteVocabulary(), config, EngineOptions(steady_batches=False))
    run(engine, job(0, [9], 2), *(job(n, [10 + n], 3) for n in range(1, 9)))
    assert [len(shape) for shape in context.shapes] == [9, 9, 8]


def test_padding_ends_when_no_request_comes():
    engine, context = scripted()
    run(engine, job(0, [9], 5), *(job(n, [10 + n], 60) for n in range(1, 9)))
    sizes = [len(shape) for shape in context.shapes]
    assert sizes == [9] * (5 + steady_batches.MAX_HOLD_STEPS) + [8] * 23


@pytest.mark.parametrize(
    ("clients", "limit"), [(7, None), (12, "MAX_STEP_SECONDS"), (12, "MAX_HOLD_SECONDS")]
)
def test_no_request_waits_in_a_small_crowd_beside_slow_steps_or_past_the_time_limit(
    monkeypatch, clients, limit
):
    if limit:
        monkeypatch.setattr(steady_batches, limit, 0)
    assert serve_crowd(scripted()[0], clients, 40, range(2, 20))[1] == 0


def test_a_crowd_that_seldom_changes_admits_a_request_at_once():
    engine, _ = scripted()
    for n in range(10):
        engine.submit(job(n, [10 + n], 100))
    for _ in range(10):
        engine.step()
    engine.submit(job(10, [9], 5))
    assert 10 in {output.job for output in engine.step()}


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_padding_leaves_no_trace_in_the_prefixes_that_llama_cpp_holds(load, tmp_path, architecture):
    path = random_models.tiny(architecture, tmp_path / "m.gguf")

    def tokens(steady):
        model = load(path, parallel=12, kv_tokens=2048, n_threads=1, backend_sampling=True)
        engine = engine_of(model, options=EngineOptions(steady_batches=steady, speculative=False))
        first = [job(n, [9, 20 + n], 40 + 2 * n, frozenset({2})) for n in range(12)]
        replies = run(engine, *first).tokens
        second = [job(j.id, [*j.prompt, *replies[j.id], 9], 4, frozenset({2})) for j in first]
        results = run(engine, *second)
        assert all(stats.cached > 40 for stats in results.all_stats.values())
        return replies, results.tokens

    assert tokens(steady=True) == tokens(steady=False)


@pytest.mark.heavy
def test_llama_cpp_reuses_its_graph_for_nine_steps_in_ten_on_a_stand_in_gpu(load, tmp_path):
    path = random_models.tiny_talker(tmp_path / "m.gguf")
    with StandInDevice(2000) as device:
        model = load(path, rpc=[device.address], n_gpu_layers=-1, n_ctx=4096, n_threads=1)
        engine, counts = engine_of(model), []
        step = engine.step
        engine.step = lambda: counts.append(model.context.step_counter.counts) or step()
        sampling = Sampling(temperature=1, top_k=20, seed=0)
        serve_crowd(engine, 32, 160, range(50, 150), banned=frozenset({2}), sampling=sampling)
        model.close()
    # Until the KV cache has filled, the graph also changes with each 256 cells in use.
    first, last = counts[200], counts[-150]
    assert (last.graph_builds - first.graph_builds) / (last.steps - first.steps) < 0.1
