"""The engine and the llama.cpp context, with SmolLM2."""

import sys

import numpy as np
import pytest

from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.llama import devices
from simonlm.engine.llama.library import binding, import_binding
from simonlm.engine.options import EngineOptions
from simonlm.errors import ModelError
from tests.support.jobs import engine_of, job, run

TOPICS = ["cats", "Rome", "the moon", "tea", "chess", "rivers", "Python", "winter"]
STORY = "The lighthouse keeper counted %d ships that night, and wrote each of them down. "


def ask(model, question):
    return model.vocabulary.encode(
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    )


def story(model, sentences):
    return model.vocabulary.encode("".join(STORY % number for number in range(sentences)))


def assert_same_probabilities(one, other):
    for a, b in zip(one, other, strict=True):
        theirs = {logprob.token: logprob.logprob for logprob in b.alternatives}
        for logprob in a.alternatives[:5]:
            assert logprob.logprob == pytest.approx(theirs[logprob.token], abs=0.1)


@pytest.mark.parametrize("topic", TOPICS[:3])
def test_greedy_output_is_that_of_create_completion(smollm2, load, topic, monkeypatch):
    if devices.gpus():
        # With `kv_rows`, CUDA reads our unified KV cache through a different attention kernel from
        # the reference's. Its rounding then changes the greedy text.
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    model = load(smollm2)
    prompt = ask(model, f"Tell me about {topic}.")
    # Q8_0's rounding differs between devices, so the reference runs where the model does.
    reference = binding().Llama(
        str(smollm2),
        n_gpu_layers=model.config.gpu_layers,
        flash_attn=True,
        n_threads=2,
        verbose=False,
    )
    expected = reference.create_completion(prompt, max_tokens=32, temperature=0)
    reference.close()
    # On a GPU, a step with a draft may round differently from a step of one token.
    engine = engine_of(model, options=EngineOptions(speculative=not model.config.gpu_layers))
    tokens = run(engine, job(0, prompt, 32)).tokens[0]
    assert b"".join(map(model.vocabulary.piece, tokens)).decode() == expected["choices"][0]["text"]


@pytest.mark.heavy
def test_eight_jobs_at_once_do_not_mix(exact, load):
    model = load(exact)
    engine, prompts = engine_of(model), [ask(model, f"Tell me about {t}.") for t in TOPICS]
    together = run(engine, *(job(n, p, 12, logprobs=20) for n, p in enumerate(prompts)))
    assert len({tuple(tokens) for tokens in together.tokens.values()}) == 8
    for n, prompt in enumerate(prompts):
        single = run(engine, job(n, prompt, 12, logprobs=20, salt=f"alone {n}"))
        assert together.tokens[n] == single.tokens[n]
        assert_same_probabilities(together.logprobs[n], single.logprobs[n])


def test_a_reused_prefix_gives_the_logits_of_a_cold_one(exact, load):
    model = load(exact, backend_sampling=False)
    decode, rows = model.context.decode, []
    model.context.decode = lambda inputs: (
        rows.append([r.copy() for r in decode(inputs)]) or rows[-1]
    )
    engine, shared = engine_of(model), story(model, 8)

    def logits_after(prompt, salt):
        return run(engine, job(0, prompt, 1, salt=salt)).all_stats[0].cached, rows[-1][0]

    _, other = logits_after(shared + ask(model, "How many ships?"), "")
    cached, warm = logits_after(shared + ask(model, "Who counted?"), "")
    uncached, cold = logits_after(shared + ask(model, "Who counted?"), "elsewhere")
    assert cached > len(shared) and uncached == 0
    assert np.abs(warm - cold).max() < 0.15 < 1 < np.abs(other - cold).max()


@pytest.mark.heavy
def test_growing_the_kv_cache_keeps_what_it_holds(exact, load, monkeypatch):
    monkeypatch.setattr("simonlm.engine.memory_plan._initial_cells", lambda *_: 256)
    model = load(exact)
    engine, prompt = engine_of(model), story(model, 13)
    assert 200 < len(prompt) < 250 and model.context.cells == 256
    grown = run(engine, job(0, prompt, 40, logprobs=20, choices=2))
    assert model.context.cells == 512
    cold = run(engine, job(0, prompt, 40, logprobs=20, salt="cold"))
    assert_same_probabilities(grown.logprobs[0, 1], cold.logprobs[0])


@pytest.mark.heavy
def test_a_prefix_from_disk_gives_the_probabilities_of_a_cold_one(exact, load, tmp_path):
    def reply():
        model = load(exact)
        engine = engine_of(model, prefix_files=PrefixFiles(tmp_path, 10**9, "exact", "same"))
        engine.costs.record = lambda *_: None  # If timed, a GPU might find it not worth saving.
        results = run(engine, job(0, story(model, 13), 8, logprobs=20))
        engine.close()
        return results

    cold, restored = reply(), reply()
    assert cold.all_stats[0].cached == 0 and restored.all_stats[0].cached > 200
    assert_same_probabilities(restored.logprobs[0], cold.logprobs[0])


def test_jobs_that_overfill_the_kv_cache_are_preempted_and_finish(smollm2, load):
    model = load(smollm2, kv_tokens=256)
    jobs = [
        job(n, ask(model, t), 100, model.vocabulary.eog_tokens) for n, t in enumerate(TOPICS[:4])
    ]
    results = run(engine_of(model), *jobs)
    assert [len(results.tokens[n]) for n in range(4)] == [100] * 4
    assert model.context.cells == 256


@pytest.mark.parametrize(
    ("missing", "advice"), [("libcuda.so.1", "--gpus all"), ("libcudart.so.13", "cuBLAS wheels")]
)
def test_a_missing_driver_and_a_missing_toolkit_get_their_own_advice(
    missing, advice, tmp_path, monkeypatch
):
    (tmp_path / "llama_cpp.py").write_text(f"raise RuntimeError('{missing}: cannot open it')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    with pytest.raises(ModelError, match=advice):
        import_binding.__wrapped__()


def test_asking_for_a_gpu_where_there_is_none_is_an_error(smollm2, load, monkeypatch):
    monkeypatch.setattr("simonlm.engine.llama.devices.gpus", lambda *_: [])
    with pytest.raises(ModelError, match=r"n_gpu_layers is -1, but llama\.cpp was built for"):
        load(smollm2, n_gpu_layers=-1)
