"""Images in the engine, on tiny random models: caching and batching never change the logits."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts import random_models
from scripts.random_projectors import tiny_projector
from simonlm.catalogue.gguf_selection import converted_mmproj
from simonlm.engine.backend import SequenceInput
from simonlm.engine.cancellation import Cancelled
from simonlm.engine.disk_cache import PrefixFiles
from simonlm.engine.images import MAX_ROWS, ImageToken
from simonlm.engine.llama.library import binding, mtmd_binding
from simonlm.engine.llama.projector import _Chunks
from simonlm.errors import BadRequest, ModelError
from simonlm.request import Sampling
from tests.support.jobs import Results, cheap_drafts, engine_of, job, run

FAMILIES = {
    "M-RoPE": ("qwen2vl", "qwen2vl_merger"),
    "M-RoPE with a recurrent state": ("qwen35", "qwen2vl_merger"),
    "non-causal with a sliding window": ("gemma3", "gemma3"),
    "tiles": ("llama", "idefics3"),
}
TILE_TOKENS = ["\n", "\n\n", "<fake_token_around_image>", "<global-img>"]
SIZE = (392, 224)


def pixels(seed, size=SIZE):
    return np.random.default_rng(seed).bytes(3 * size[0] * size[1])


def text(seed, count=40):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


@pytest.fixture(params=FAMILIES)
def model(request, load, tmp_path):
    architecture, kind = FAMILIES[request.param]
    path = random_models.tiny(architecture, tmp_path / "model.gguf", controls=TILE_TOKENS)
    return load(path, mmproj=tiny_projector(kind, tmp_path / "mmproj.gguf"))


def picture(model, seed, size=SIZE):
    return model.projector().tokenise(f"noise {seed}", size, lambda: pixels(seed, size))


def asking(number, model, *parts, max_tokens=6, **fields):
    tokens = [token for part in parts for token in getattr(part, "tokens", part)]
    chunks = {chunk.key: chunk for part in parts for chunk in getattr(part, "chunks", ())}
    ends = model.vocabulary.eog_tokens
    return job(number, tokens, max_tokens, ends, logprobs=20, image_chunks=chunks, **fields)


def engine_for(model, **options):
    return engine_of(model, cores=model.cores, **options)


def scores(results, number=0):
    steps = filter(None, results.logprobs[number])  # A control token has no log-probabilities.
    return np.array([[other.logprob for other in step.alternatives] for step in steps])


def assert_as_cold(engine, asked, results):
    cold = run(engine, replace(asked, salt=f"cold {asked.id} {len(asked.prompt)}"))
    assert cold.all_stats[asked.id].cached == 0
    assert results.tokens[asked.id] == cold.tokens[asked.id]
    assert scores(results, asked.id) == pytest.approx(scores(cold, asked.id), abs=0.02)


@given(st.integers(0, 2**128), *[st.integers(0, MAX_ROWS - 1)] * 2, st.booleans())
def test_an_image_token_is_negative_and_holds_its_fields(chunk, row, skipped, joined):
    token = ImageToken(chunk, row, skipped, joined)
    assert token.id < 0 and ImageToken.of(token.id) == token


def test_the_logits_are_those_of_mtmds_own_evaluation(model):
    llama, mtmd, projector = binding(), mtmd_binding(), model.projector()
    context, image = model.context._handle, picture(model, 1)
    before, after, end = text(1), text(2, 5), ctypes.c_int32()
    rows = []

    def decode_text(tokens, start):
        rows[:] = [model.context.decode([SequenceInput(0, start, tokens, 1)])[0].copy()]

    decode_text(before, 0)
    end.value = len(before)
    chunks = _Chunks(projector._handle, SIZE, pixels(1))
    projector._cores = None
    for chunk in chunks.all:
        arguments = projector._handle, context, chunk, end.value, 0, 512, False, ctypes.byref(end)
        assert mtmd.mtmd_helper_eval_chunk_single(*arguments) == 0
    decode_text(after, end.value)
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    expected = np.sort(rows[0] - np.logaddexp.reduce(rows[0]))[::-1][:20]
    ours = run(engine_for(model), asking(0, model, before, image, after))
    assert scores(ours)[0] == pytest.approx(expected, abs=0.01)


def test_a_second_question_encodes_nothing_and_gets_the_logits_of_a_cold_one(model):
    engine, start = engine_for(model), (text(1), picture(model, 1), text(2), picture(model, 2))
    shared = len(asking(0, model, *start).prompt)
    first = run(engine, asking(0, model, *start, text(3), checkpoints=(shared,)))
    second = asking(0, model, *start, text(4))
    warm = run(engine, second)
    assert first.all_stats[0].encoded == sum(token < 0 for token in second.prompt) > 0
    assert (warm.all_stats[0].cached, warm.all_stats[0].encoded) == (shared, 0)
    assert_as_cold(engine, second, warm)


def test_two_pictures_of_one_size_share_only_the_text_before_them(model):
    engine = engine_for(model)
    one, other = (asking(0, model, text(1), picture(model, n), text(2, 3)) for n in (1, 2))
    first, second = run(engine, one), run(engine, other)
    assert second.all_stats[0].cached <= next(i for i, t in enumerate(other.prompt) if t < 0)
    assert np.abs(scores(first)[0] - scores(second)[0]).max() > 0.02
    assert_as_cold(engine, other, second)


def test_a_prompt_that_was_left_inside_an_image_is_no_trap_for_the_next(model):
    engine, asked = engine_for(model), asking(0, model, text(1), picture(model, 1), text(2, 3))
    engine.costs.tokens_in = lambda seconds: 24
    engine.submit(replace(asked, phases={}, max_tokens=0, idle_priority=True))
    while not any(token < 0 for slot in engine.kv_cache.slots for token in slot.tokens):
        engine.step()
    engine.withdraw(asked.id)
    assert_as_cold(engine, asked, run(engine, asked))


def test_after_a_restart_neither_the_same_prefix_nor_another_encodes_again(model, tmp_path):
    def restarted():
        engine = engine_for(model, prefix_files=PrefixFiles(tmp_path, 10**9, "tiny", "key"))
        engine.costs.prefill_token_seconds = 1
        engine.costs.record = lambda *_: None
        return engine

    start = text(1, 130), picture(model, 1)
    shared = len(asking(0, model, *start).prompt)
    engine = restarted()
    run(engine, asking(0, model, *start, text(2), checkpoints=(shared,)))
    engine.close()
    for slot in engine.kv_cache.slots:
        engine.kv_cache.rewind(slot, 0)
    engine = restarted()
    for asked, cached in [
        (asking(0, model, *start, text(3)), shared),
        (asking(1, model, text(4), start[1], text(3)), 0),
    ]:
        warm = run(engine, asked)
        assert (warm.all_stats[asked.id].cached, warm.all_stats[asked.id].encoded) == (cached, 0)
        assert_as_cold(engine, asked, warm)


def test_images_drafts_and_text_in_one_batch_do_not_mix(model):
    engine, sizes = cheap_drafts(engine_for(model)), [SIZE, (120, 300), (900, 700)]
    penalised = Sampling(temperature=0, repetition_penalty=1.1)
    jobs = [
        asking(n, model, text(n), picture(model, n, size), text(9, 4) * 6, sampling=penalised)
        for n, size in enumerate(sizes)
    ]
    jobs.append(asking(3, model, text(3), max_tokens=40))
    together = run(engine, *jobs)
    for asked in jobs:
        assert_as_cold(engine, asked, together)


def test_a_stream_goes_on_while_an_image_is_encoded(model):
    engine, release, image = engine_for(model), threading.Event(), picture(model, 1)
    first = image.chunks[0]
    image.chunks[0] = replace(first, encode=lambda: release.wait() and first.encode())
    engine.submit(asking(0, model, text(1), image, text(2)))
    engine.submit(asking(1, model, text(3), max_tokens=20))
    results = Results()
    while 1 not in results.all_stats:
        results.add(engine.step())
    assert not results.tokens[0]
    release.set()
    assert len(run(engine, results=results).tokens[0]) == 6


def test_the_real_encoder_lets_steps_run_within_one_tile_and_stops_when_cancelled(smolvlm, load):
    model = load(smolvlm, mmproj=converted_mmproj(smolvlm))
    engine, results = engine_for(model), Results()
    engine.submit(asking(0, model, text(1, 4), picture(model, 1), text(2, 4)))
    engine.submit(asking(1, model, text(3, 4), max_tokens=4000))
    projector = model.projector()
    while not projector._nodes:
        results.add(engine.step())
    before = len(results.tokens[1])
    while len(results.tokens[1]) < before + 3:
        results.add(engine.step())
    encoding = engine._sequences.running[0].encoding
    engine.cancel(0)
    assert isinstance(encoding.exception(), Cancelled)


def test_an_image_that_cant_be_encoded_fails_only_its_job(model):
    def broken():
        raise BadRequest("the picture is damaged")

    image = model.projector().tokenise("broken", SIZE, broken)
    results = run(engine_for(model), asking(0, model, image, text(1)), asking(1, model, text(2)))
    assert "damaged" in str(results.failures[0]) and len(results.tokens[1]) == 6


def test_the_mmproj_of_another_model_of_the_same_width_is_refused(smollm2, smolvlm, load):
    model = load(smollm2, mmproj=converted_mmproj(smolvlm))
    with pytest.raises(ModelError, match="needs tokens that this model's vocabulary lacks"):
        picture(model, 1)


def test_a_published_tiled_projector_doesnt_enlarge_a_small_picture(load, tmp_path):
    path = random_models.tiny("llama", tmp_path / "model.gguf", controls=TILE_TOKENS)
    mmproj = tiny_projector("idefics3", tmp_path / "mmproj.gguf")
    published = mmproj.read_bytes()
    assert len(picture(load(path, mmproj=mmproj), 1, (200, 200)).chunks) == 2
    assert mmproj.read_bytes() == published
