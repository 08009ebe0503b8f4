"""Cached logits equal uncached ones, on real llama.cpp, for each kind of model memory."""

import os
import random
from functools import partial

import pytest

from scripts import random_models
from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.llama.library import binding
from simonlm.engine.options import EngineOptions
from simonlm.request import Sampling
from tests.support.jobs import Results, cheap_drafts, engine_of, job, run

MEMORIES = {"qwen3": "full", "gemma3": "swa", "qwen35": "recurrent", "lfm2": "recurrent"}
SYSTEM_TOKENS = 150
assert SYSTEM_TOKENS > 4 * random_models.SLIDING_WINDOW


@pytest.fixture(params=MEMORIES)
def open_tiny(request, tmp_path, load):
    path = random_models.tiny(request.param, tmp_path / "tiny.gguf")

    def open_model(**options):
        model = load(path, n_threads=1, **options)
        assert model.context.memory_type == MEMORIES[request.param]
        return model

    return open_model


def text(seed, length):
    return random.Random(seed).choices(range(3, 259), k=length)


def ask(number, prompt, count=4, **fields):
    fields["visible"] = frozenset({0, 1})  # Otherwise these control tokens get no logprobs.
    return job(
        number, prompt, count, frozenset({2}), logprobs=20, checkpoints=(SYSTEM_TOKENS,), **fields
    )


def top_logprobs(logprobs):
    return [other.logprob for logprob in logprobs for other in logprob.alternatives]


def assert_matches_uncached(model, results, number, prompt):
    """The reply's logits must be those that the same tokens give in a new context."""
    written, engine = (
        results.tokens[number],
        engine_of(model, options=EngineOptions(speculative=False)),
    )
    cold = run(engine, ask(0, prompt, len(written)))
    assert cold.all_stats[0].cached == 0 and cold.tokens[0] == written
    assert top_logprobs(results.logprobs[number]) == pytest.approx(
        top_logprobs(cold.logprobs[0]), abs=0.02
    )


def test_the_check_would_notice_one_wrong_token_far_back(open_tiny):
    prompt = text(0, 40)
    results = run(engine_of(open_tiny()), ask(0, [*prompt[:34], 7, *prompt[35:]]))
    with pytest.raises(AssertionError):
        assert_matches_uncached(open_tiny(), results, 0, prompt)


def test_a_prompt_that_differs_beyond_the_sliding_window_reuses_what_came_before(open_tiny):
    engine, prompt = engine_of(open_tiny()), text(0, SYSTEM_TOKENS) + text(2, 10)
    run(engine, ask(0, text(0, SYSTEM_TOKENS) + text(1, 300)))
    results = run(engine, ask(1, prompt))
    assert results.all_stats[1].cached == SYSTEM_TOKENS
    assert_matches_uncached(open_tiny(), results, 1, prompt)


def test_jobs_that_arrive_together_share_their_prefix(open_tiny):
    prompts = [text(0, 100) + text(n + 1, 5 + n) for n in range(3)]
    results = run(engine_of(open_tiny()), *(ask(n, prompt) for n, prompt in enumerate(prompts)))
    assert [results.all_stats[n].cached for n in range(3)] == [0, 100, 100]
    for number, prompt in enumerate(prompts):
        assert_matches_uncached(open_tiny(), results, number, prompt)


def test_a_rejected_draft_leaves_no_trace(open_tiny):
    prompt = text(0, SYSTEM_TOKENS + 20)
    reply = run(engine_of(open_tiny()), ask(0, prompt, 40)).tokens[0]
    prediction = [token if at % 9 < 8 else 3 + token % 7 for at, token in enumerate(reply)]
    engine = cheap_drafts(engine_of(open_tiny()))
    results = run(engine, ask(0, prompt, 40, prediction=tuple(prediction)))
    assert results.all_stats[0].drafted > results.all_stats[0].accepted > 5
    assert_matches_uncached(open_tiny(), results, 0, prompt)
    assert (
        run(engine, ask(1, prompt[:SYSTEM_TOKENS] + text(1, 9))).all_stats[1].cached
        == SYSTEM_TOKENS
    )


@pytest.mark.parametrize("kept", [SYSTEM_TOKENS, SYSTEM_TOKENS + 300])
def test_a_saved_prefix_comes_back_in_another_context(open_tiny, tmp_path, kept):
    def engine():
        return engine_of(open_tiny(), prefix_files=PrefixFiles(tmp_path, 10**9, "tiny", "same"))

    first, old = engine(), text(0, SYSTEM_TOKENS) + text(1, 300)
    first.costs.record = lambda *_: None  # If timed, this tiny model would never be worth saving.
    run(first, ask(0, old, 1))
    first.close()
    prompt = old[:kept] + text(2, 10)
    results = run(engine(), ask(1, prompt))
    assert results.all_stats[1].cached == kept
    assert_matches_uncached(open_tiny(), results, 1, prompt)


def test_a_tight_kv_cache_that_grows_evicts_and_preempts_changes_nothing(open_tiny, monkeypatch):
    monkeypatch.setattr("simonlm.engine.memory_plan.INITIAL_CELLS", 256)
    engine = cheap_drafts(engine_of(open_tiny(kv_tokens=512)))
    prompts = [text(n % 2, SYSTEM_TOKENS) + text(10 + n, 20 * n + 1) for n in range(7)]
    results = run(engine, *(ask(n, prompt, 60) for n, prompt in enumerate(prompts)))
    assert not results.failures
    for number, prompt in enumerate(prompts):
        assert_matches_uncached(open_tiny(), results, number, prompt)


def test_a_kv_cache_that_is_allocated_beside_a_reply_changes_nothing(open_tiny, monkeypatch):
    monkeypatch.setattr("simonlm.engine.memory_plan.INITIAL_CELLS", 256)
    model, results = open_tiny(kv_tokens=1024), Results()
    engine, prompts = engine_of(model), [text(0, 20), text(0, 20) + text(1, 400)]
    engine.kv_cache.prepare_growth = partial(model.context.prepare_growth, bytes_per_token=1024)
    model.context._open = None  # Fail if the KV cache grows synchronously instead.
    engine.submit(ask(0, prompts[0], 60))
    results.add(engine.step())
    run(engine, ask(1, prompts[1]), results=results)
    assert model.context.cells > 256
    for number, prompt in enumerate(prompts):
        assert_matches_uncached(open_tiny(), results, number, prompt)


def test_a_reply_with_backend_sampling_can_still_use_drafts(open_tiny):
    def written(device, prediction=()):
        engine = engine_of(
            open_tiny(backend_sampling=device), options=EngineOptions(speculative=device)
        )
        jobs = [job(n, text(n, 60), 30, frozenset({2}), prediction=prediction) for n in range(3)]
        return run(cheap_drafts(engine), *jobs)

    host = written(False)
    device = written(True, tuple(host.tokens[0][8:]))
    assert device.tokens == host.tokens and device.all_stats[0].accepted > 5


def test_a_saved_state_is_keyed_by_the_file_the_library_and_the_cache_type(
    tmp_path, load, monkeypatch
):
    path = random_models.tiny("qwen3", tmp_path / "tiny.gguf", random_models.Size(head=64))
    first = load(path).identity
    assert load(path, n_threads=1, kv_tokens=512).identity == first
    assert load(path, kv_type="q8_0").identity != first
    with monkeypatch.context() as patch:
        patch.setattr(binding(), "__version__", "0.0.0")
        assert load(path).identity != first
    os.utime(path, (0, 0))
    assert load(path).identity != first


def test_backend_sampling_gives_the_same_tokens(open_tiny, monkeypatch):
    monkeypatch.setattr("simonlm.engine.memory_plan.INITIAL_CELLS", 256)
    kinds = [{"top_k": 20}, {"temperature": 0}, {"top_k": 20, "presence_penalty": 1}, {}]

    def tokens(device):
        model, seen = open_tiny(backend_sampling=device, kv_tokens=1024, parallel=3), set()
        decode = model.context.decode
        model.context.decode = lambda inputs: [
            seen.add(type(r).__name__) or r for r in decode(inputs)
        ]
        jobs = [
            job(n, text(n, 60), 12, frozenset({2}), sampling=Sampling(seed=n, **kinds[n % 4]))
            for n in range(40)
        ]
        return run(engine_of(model, options=EngineOptions(speculative=False)), *jobs).tokens, seen

    (host, _), (device, seen) = tokens(False), tokens(True)
    assert host == device and seen == {"TopCandidates", "ndarray"}
