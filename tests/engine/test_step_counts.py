"""The counts of steps, graph builds and the host's time."""

from scripts import random_models
from simonlm.engine.backend import SequenceInput
from simonlm.engine.step_counts import StepCounter, StepCounts


def test_the_hosts_time_leaves_out_decoding_and_waiting_for_work(monkeypatch):
    clock = iter([10, 12, 20, 100])
    monkeypatch.setattr("simonlm.engine.step_counts.time.perf_counter", lambda: next(clock))
    counter = StepCounter()
    for built_graph in (True, False):
        counter.begin_decode()
        counter.end_decode(built_graph)
    counter.pause()
    counter.begin_decode()
    counter.end_decode(built_graph=False)
    assert counter.counts == StepCounts(steps=3, graph_builds=1, host_seconds=2)


def test_a_graph_is_built_only_when_the_shape_changes(load, tmp_path):
    context = load(random_models.tiny("llama", tmp_path / "m.gguf"), kv_tokens=256).context
    before, position = context.step_counter.counts, 0
    for size in (5, 1, 1, 1, 2, 1, 1):
        context.decode([SequenceInput(0, position, [9] * size, 1)])
        position += size
    after = context.step_counter.counts
    assert (after.steps - before.steps, after.graph_builds - before.graph_builds) == (7, 4)
