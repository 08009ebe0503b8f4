"""Scoring an echoed prompt, on each kind of memory and with too small a KV cache for all."""

import random

import pytest

from scripts import random_models
from simonlm.engine.backend import SequenceInput
from simonlm.engine.sampling import log_softmax
from simonlm.engine.scheduler import Scheduler
from tests.support.jobs import engine_of, job, run


def one_at_a_time(model, prompt):
    expected = []
    for position, token in enumerate(prompt[:-1]):
        (row,) = model.context.decode([SequenceInput(0, position, [token], 1)])
        expected.append(float(log_softmax(row)[prompt[position + 1]]))
    return expected


@pytest.mark.heavy
@pytest.mark.parametrize("backend_sampling", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35", "mamba2"])
def test_scores_do_not_depend_on_the_cache_the_chunks_or_preemption(
    load, tmp_path, monkeypatch, architecture, backend_sampling
):
    path = random_models.tiny(architecture, tmp_path / "tiny.gguf")
    model = load(path, kv_tokens=256, backend_sampling=backend_sampling)
    prompt = random.Random(0).choices(range(3, 259), k=200)
    expected = one_at_a_time(load(path), prompt)
    engine, ends = engine_of(model), model.vocabulary.eog_tokens
    run(engine, job(0, prompt))

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(1) or preempt(*args))
    engine.submit(job(1, prompt, 50, ends, echo_from=0, logprobs=0))
    assert not engine.step()  # The prompt takes several steps.
    short = job(2, prompt[::-1][:80], 2, ends)
    results = run(engine, short, job(3, prompt[:100], 0, echo_from=0, logprobs=0))
    assert preempted and len(results.tokens[1]) == 50
    assert results.echoes[1] == pytest.approx(expected, abs=0.02)
    assert results.echoes[3] == pytest.approx(expected[:99], abs=0.02)
