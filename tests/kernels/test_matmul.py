"""Our matrix products against ggml's, for every type and instruction set."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support.ggml import F16_OFFSETS, FLOAT_TYPES, compute, graph, random_blocks

ROUNDING = 2e-5
"""Relative to the largest result. One input quantised differently would be ten times this."""

quantised_only = pytest.mark.parametrize("kind", F16_OFFSETS)


@pytest.fixture(params=[*F16_OFFSETS, *FLOAT_TYPES])
def kind(request):
    if request.param == "BF16" and "avx512_bf16" in cpu_flags():
        pytest.skip("ggml multiplies BF16 on this CPU")
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def cpu_flags():
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.read_text() if cpuinfo.exists() else ""


def block_size(kind):
    return max(16, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def product(kind, shape, blocks, inputs):
    return lambda g: g.op("mul_mat", g.weights(kind, shape, blocks), g.tensor(inputs))


def assert_matches_ggml(build, isa, threads):
    ours, stock = compute(build, isa, threads), compute(build, None, 1)
    assert np.abs(ours - stock).max() < ROUNDING * np.abs(stock).max()


def test_every_batch_size_matches_on_odd_shapes_and_thread_counts(kind, isa, rng):
    for tokens in [*range(1, 20), 25, 132, 133, 300]:
        shape = int(rng.choice([1, 15, 16, 33, 64, 101])), block_size(kind) * rng.integers(1, 20)
        inputs = rng.standard_normal((tokens, shape[1]), np.float32)
        build = product(kind, shape, random_blocks(rng, kind, shape), inputs)
        assert_matches_ggml(build, isa, threads=int(rng.choice([1, 2, 3, 7, 16])))


def test_a_tokens_result_depends_on_neither_its_batch_nor_the_threads(kind, isa, rng):
    shape = 70, 768
    blocks, inputs = random_blocks(rng, kind, shape), rng.standard_normal((150, 768), np.float32)
    results = {
        compute(product(kind, shape, blocks, inputs[:tokens]), isa, threads)[:70].tobytes()
        for tokens, threads in [(1, 1), (3, 2), (8, 3), (13, 16), (150, 2)]
    }
    assert len(results) == 1


@pytest.mark.parametrize("fill", [None, 0xFF])
def test_a_batch_equals_lone_tokens_where_a_weight_plus_an_input_overflows(isa, rng, fill):
    """Winograd's inner product adds bytes, and a batch takes it on AMD's CPUs with AVX-512."""
    kind, shape = "Q4_K", (32, 512)
    blocks = random_blocks(rng, kind, shape, fill)
    inputs = rng.integers(-60, 60, (64, 512)).astype(np.float32)
    # Each slab has an extreme, so that its inputs are their own quants, and one input near a limit.
    for slab in inputs.reshape(-1, 256):
        sign, limit = rng.choice([-1, 1]), rng.choice([112, 113, 127])
        slab[rng.choice(256, 2, replace=False)] = sign * 127, -sign * limit
    inputs[-3:] = [[127], [-127], [0]]
    batch = compute(product(kind, shape, blocks, inputs), isa, 2)
    lone = [compute(product(kind, shape, blocks, row[None]), isa, 1) for row in inputs]
    assert np.array_equal(batch, np.concatenate(lone))


@quantised_only
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_weights_and_inputs_overflow_nothing(kind, isa, rng, fill):
    shape = 16, 512
    blocks = random_blocks(rng, kind, shape, fill)
    if kind == "Q6_K":
        blocks[:, 192:208] = 0x80  # The largest scales.
    elif kind in ("Q4_K", "Q5_K"):
        blocks[:, 4:16] = 0xFF
    inputs = np.repeat(np.float32([[1], [-1], [0], [1e4]]), 512, axis=1)
    ours = compute(product(kind, shape, blocks, inputs), isa, 1).reshape(4, 16)
    weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind]).reshape(shape)
    # Constant inputs are quantised exactly, but for the F16 rounding of their scale.
    exact = inputs.astype(np.float64) @ weights.T
    assert ours == pytest.approx(exact, rel=1e-3, abs=1e-3)


def test_every_exponent_of_mxfp4_gives_ggmls_scale(isa, rng):
    blocks = random_blocks(rng, "MXFP4", (256, 32), fill=0x11)
    blocks[:, 0] = range(256)
    inputs = np.zeros((1, 32), np.float32)
    inputs[0, 0] = 127 / 256  # This is quantised exactly, and keeps the largest result finite.
    build = product("MXFP4", (256, 32), blocks, inputs)
    assert compute(build, isa, 1).tolist() == [127 * 2.0 ** (e - 136) for e in range(256)]


@pytest.mark.parametrize(("columns", "permuted"), [(64, False), (72, False), (64, True)])
def test_f16_weights_are_left_to_ggml_if_a_view_or_of_odd_width(isa, rng, columns, permuted):
    weights = rng.standard_normal((8, 8, columns)).astype(np.float16)
    inputs = rng.standard_normal((8, 1, columns), np.float32)

    def build(g):
        matrices = g.op("permute", g.tensor(weights), 0, 2, 1, 3) if permuted else g.tensor(weights)
        return g.op("mul_mat", matrices, g.tensor(inputs))

    left_to_ggml = compute(build, isa, 2).tobytes() == compute(build, None, 2).tobytes()
    assert left_to_ggml == (permuted or columns == 72)


def test_inputs_may_be_a_permuted_view_and_weights_a_stack_of_matrices(kind, isa, rng):
    shape = 3, 32, 256
    blocks = random_blocks(rng, kind, shape)
    inputs = rng.standard_normal((2, 5, 6, 256), np.float32)

    def build(g):
        heads_first = g.op("permute", g.tensor(inputs), 0, 2, 1, 3)
        return g.op("mul_mat", g.weights(kind, shape, blocks), heads_first)

    assert_matches_ggml(build, isa, threads=3)


@pytest.mark.parametrize("shared_input", [True, False])
@pytest.mark.parametrize("tokens", [1, 7, 400])
def test_a_mixtures_experts_match(kind, isa, rng, tokens, shared_input):
    shape, used = (6, 64, 512), 3
    blocks = random_blocks(rng, kind, shape)
    inputs = rng.standard_normal((tokens, 1 if shared_input else used, 512), np.float32)
    ids = np.int32([rng.permutation([-1, 0, 1, 3, 4, 5])[:used] for _ in range(tokens)])

    def build(g):
        return g.op("mul_mat_id", g.weights(kind, shape, blocks), g.tensor(inputs), g.tensor(ids))

    assert_matches_ggml(build, isa, threads=3)


def test_an_expert_that_few_tokens_of_a_large_batch_use_matches(kind, isa, rng):
    shape = 3, 32, 512
    blocks = random_blocks(rng, kind, shape)
    inputs = rng.standard_normal((60, 1, 512), np.float32)
    ids = rng.permutation(np.int32([0] * 52 + [1] * 7 + [2])).reshape(60, 1)

    def build(g):
        return g.op("mul_mat_id", g.weights(kind, shape, blocks), g.tensor(inputs), g.tensor(ids))

    assert_matches_ggml(build, isa, threads=2)


@quantised_only
def test_repacked_weights_read_back_unchanged_and_serve_as_embeddings(kind, isa, rng):
    shape = 2051, 1024  # Large enough for several threads to repack it.
    blocks, ids = random_blocks(rng, kind, shape), np.int32([0, 2050, 17, 2047, 17])

    def build(g):
        return g.op("get_rows", g.weights(kind, shape, blocks), g.tensor(ids))

    assert compute(build, isa, 3).tobytes() == compute(build, None, 1).tobytes()
    with graph(isa, 3) as g:
        assert g.read(g.weights(kind, shape, blocks), np.uint8).tobytes() == blocks.tobytes()
