"""Choosing a CPU kernel for each step, on real llama.cpp and small Q4_K_M models."""

import ctypes
import math
import random
from functools import partial
from itertools import accumulate, count, pairwise

import gguf
import numpy as np
import pytest

from scripts import random_models
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.kernels import (
    BANDS,
    Q4_K,
    Q6_K,
    our_bands,
    prefetch_pays,
    tiled_from,
    use_ours,
)
from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.matrices import Tensor, find_matrices
from simonlm.engine.llama.quantize import quantize
from simonlm.engine.llama.stopwatch import multiply

WIDE = random_models.Size(width=256, ffn=512, head=64)
STEPS = [40, 1, 8, 33, 16, 64, 2]
TOKENS = random.Random(0).choices(range(3, 259), k=sum(STEPS))
ROUNDING = 0.25
"""The tolerance for logits that span ±3. Each kernel rounds its 8-bit inputs differently."""


@pytest.fixture
def load(load, avx2_features):
    if "AMX" in avx2_features:
        pytest.skip("this build doesn't have both kernels")
    return partial(load, n_gpu_layers=0)


@pytest.fixture
def quantised(tmp_path):
    def make(architecture="qwen3", quant="Q4_K_M"):
        whole = random_models.tiny(architecture, tmp_path / "whole.gguf", WIDE)
        quantize(whole, tmp_path / f"{quant}.gguf", quant)
        return tmp_path / f"{quant}.gguf"

    return make


def logits(model, threshold=None, bands=()):
    for kind in model.kinds:
        kind.tiled_from, kind.our_bands = threshold, bands
        use_ours(kind.matrices[0].tensor.type, False)
    model.context.rewind(0, 0)
    runs = [SequenceInput(0, a, TOKENS[a:b], 1) for a, b in pairwise(accumulate(STEPS, initial=0))]
    return np.array([model.context.decode([run])[0].copy() for run in runs])


def split(path):
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(path.with_name("part.gguf"), "qwen3", split_max_tensors=16)
    for key, field in reader.fields.items():
        if key.startswith(("qwen3.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob("part-*.gguf"))


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "qwen35", "lfm2", "split"])
def test_every_choice_of_kernels_gives_the_same_logits(quantised, load, architecture):
    path = split(quantised()) if architecture == "split" else quantised(architecture)
    stock, model = logits(load(path, tune_kernels=False)), load(path)
    assert {kind.matrices[0].repacked for kind in model.kinds} == {False, True}
    never, switching, always = (logits(model, threshold) for threshold in (math.inf, 24, 8))
    ours = logits(model, math.inf, BANDS)
    for rows in (never, switching, always, ours):
        assert np.abs(rows - stock).max() < ROUNDING < stock.std()
    # Each setting ran a different kernel: their summation orders give different bits.
    assert len({rows.tobytes() for rows in (never, switching, always, ours)}) == 4


def both_products(matrix, inputs, threads):
    matrix.tile(False)
    for ours in (False, True):
        use_ours(matrix.tensor.type, ours)
        yield multiply(matrix.tensor, inputs, threads)[0]


@pytest.mark.parametrize("number", [Q4_K, Q6_K])
def test_our_kernel_gives_ggmls_products(quantised, load, number):
    (kind,) = (k for k in load(quantised()).kinds if k.matrices[0].tensor.type == number)
    generator = np.random.default_rng(0)
    for tokens in [*range(1, 21), 32, 33, 35, 70]:
        matrix = kind.matrices[tokens % len(kind.matrices)]
        inputs = generator.standard_normal((tokens, matrix.tensor.ne[0]), np.float32)
        for threads in (3, 1):  # With 3, a thread's row count isn't a multiple of four.
            stock, ours = both_products(matrix, inputs, threads)
            assert np.abs(ours - stock).max() < 1e-4 * stock.std()
        if matrix.tensor.ne[1] % 4 == 0:  # Differing bits show that our kernel ran.
            assert (ours.tobytes() != stock.tobytes()) == (tokens > 1)


@pytest.mark.parametrize("number", [Q4_K, Q6_K])
@pytest.mark.parametrize("byte", [0xFF, 0x80, 0x7F])
def test_the_largest_weights_and_inputs_overflow_nothing(quantised, load, number, byte):
    halves = {Q4_K: slice(0, 4), Q6_K: slice(-2, None)}[number]  # A block's float scales.
    for tensor in gguf.GGUFReader(path := quantised(), "r+").tensors:
        if tensor.tensor_type == number:
            blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
            kept = blocks[:, halves].copy()
            blocks[:] = 0xFF
            blocks[:, slice(4, 16) if number == Q4_K else slice(-18, -2)] = byte
            blocks[:, halves] = kept
    (kind,) = (k for k in load(path).kinds if k.matrices[0].tensor.type == number)
    inputs = np.ones((5, kind.matrices[0].tensor.ne[0]), np.float32)
    stock, ours = both_products(kind.matrices[0], inputs, threads=1)
    assert np.abs(ours - stock).max() < 1e-4 * np.abs(stock).max()


def test_our_kernel_is_chosen_band_by_band(monkeypatch):
    switched = []
    monkeypatch.setattr("simonlm.engine.llama.kernels.use_ours", lambda _, on: switched.append(on))
    costs = {2: 1, 4: 0.6, 16: 1.2}
    assert our_bands(lambda tokens, tiled: costs[tokens] if switched[-1] else 1, Q4_K) == [4]


@pytest.mark.parametrize(("band", "expected"), [(2, [2, 3]), (4, [4, 15]), (16, [15, 16])])
def test_a_step_gets_our_kernel_by_its_size(quantised, load, monkeypatch, band, expected):
    """15 tokens are padded to 16, unless our kernel would take them as they are."""
    calls, chosen = [], []
    monkeypatch.setattr("simonlm.engine.llama.kernels.our_bands", lambda *_: [band])
    monkeypatch.setattr("simonlm.engine.llama.kernels.use_ours", lambda _, on: calls.append(on))
    context = load(quantised()).context
    for size in (1, 2, 3, 4, 15, 16):
        context.rewind(0, 0)
        context.decode([SequenceInput(0, 0, TOKENS[:size], 1)])
        chosen += [size] * calls[-1]
    assert chosen == expected


def test_an_untuned_model_does_not_inherit_our_kernel(quantised, load):
    stock = logits(load(path := quantised(), tune_kernels=False))
    use_ours(Q4_K, True)
    assert logits(load(path, tune_kernels=False)).tobytes() == stock.tobytes()


def test_a_step_is_tiled_from_the_measured_size_on(quantised, load):
    model = load(quantised())
    (kind,) = (kind for kind in model.kinds if kind.matrices[0].repacked)
    kind.tiled_from = 24
    for size, tiled in [(24, True), (23, False), (64, True), (1, False)]:
        model.context.rewind(0, 0)
        model.context.decode([SequenceInput(0, 0, TOKENS[:size], 1)])
        assert {matrix.tensor.data == matrix.in_file for matrix in kind.matrices} == {tiled}


def test_only_a_step_of_one_token_prefetches_and_no_bit_changes(quantised, load, monkeypatch):
    monkeypatch.setattr("simonlm.engine.llama.kernels.prefetch_pays", lambda _: False)
    model = load(quantised())
    plain, calls = logits(model, 24), []
    switch = c_function("simonlm_prefetch", None, ctypes.c_bool)
    monkeypatch.setattr(
        "simonlm.engine.llama.kernels.prefetch", lambda on: (calls.append(on), switch(on))
    )
    (kind,) = (kind for kind in model.kinds if kind.matrices[0].tensor.type == Q6_K)
    kind.prefetches = True
    assert logits(model, 24).tobytes() == plain.tobytes()
    assert calls == [size == 1 for size in STEPS]


@pytest.mark.parametrize(("cost", "expected"), [(0.8, True), (1, False), (1.2, False)])
def test_weights_are_prefetched_only_where_that_is_quicker(monkeypatch, cost, expected):
    switched = []
    monkeypatch.setattr("simonlm.engine.llama.kernels.prefetch", switched.append)

    def seconds(tokens, tiled):
        hiccup = 5 if len(switched) % 7 == 0 else 1
        return (cost if switched[-1] else 1) * hiccup

    assert prefetch_pays(seconds) == expected
    assert not switched[-1]


def test_a_second_layout_is_not_read_where_memory_is_tight(quantised, load, monkeypatch):
    monkeypatch.setattr("simonlm.engine.llama.kernels.tiled_from", lambda *_: 24)
    model = load(quantised(), ram=2**20)
    thresholds = {kind.matrices[0].repacked: kind.tiled_from for kind in model.kinds}
    assert thresholds == {True: math.inf, False: 24}
    assert model.second_layout == 0


@pytest.mark.parametrize("threshold", [24, math.inf])
def test_a_second_layout_is_counted_if_it_is_read(quantised, load, monkeypatch, threshold):
    monkeypatch.setattr("simonlm.engine.llama.kernels.tiled_from", lambda *_: threshold)
    tensors = gguf.GGUFReader(path := quantised()).tensors
    four_bits = sum(t.n_bytes for t in tensors if t.tensor_type.name == "Q4_K" and "blk" in t.name)
    # A matrix at the very end of the file is no longer mapped, so only its repacked copy stays.
    assert load(path).second_layout == pytest.approx(four_bits if threshold == 24 else 0, rel=0.1)


def test_a_file_that_was_replaced_during_the_load_is_not_believed(quantised, load):
    model = load(path := quantised(), tune_kernels=False)
    assert find_matrices(model.handle, path, 1)
    quantised(quant="Q5_K_M").replace(path)
    assert find_matrices(model.handle, path, 1) == []


def test_weights_with_only_one_kernel_are_left_alone(quantised, load):
    assert load(quantised(quant="Q8_0")).kinds == []


def test_our_tensor_is_as_large_as_ggmls():
    ggml_object = 32
    assert (
        ctypes.sizeof(Tensor) + ggml_object == c_function("ggml_tensor_overhead", ctypes.c_size_t)()
    )


@pytest.mark.parametrize(("band", "expected"), [(5, 8), (10, 16), (12, 32), (20, math.inf)])
def test_the_tiled_kernel_starts_where_it_wins_though_the_machine_slows_down(band, expected):
    calls = count()

    def seconds(tokens, tiled):
        call = next(calls)
        hiccup = 5 if call % 7 == 0 else 1
        return (band * math.ceil(tokens / 16) if tiled else tokens) * 1.5 ** (call // 2) * hiccup

    assert tiled_from(seconds, repacked=True) == expected


def test_plain_weights_are_tiled_for_a_prompt_even_if_the_timing_says_nothing():
    assert tiled_from(lambda tokens, tiled: 1, repacked=False) == 64
