"""Graphs whose nodes we fuse give ggml's results, however their tensors share memory."""

from ctypes import c_int64, c_size_t

import numpy as np
import pytest

from tests.support.ggml import graph, random_blocks

ROUNDING = 2e-5
WIDTH = 256
THREADS = 1, 3, 16


def run(build, isa, threads):
    """`build` gets a graph and a generator of the same numbers each time, and gives the outputs."""
    with graph(isa, threads) as g:
        return g.compute_in_shared_memory(*build(g, np.random.default_rng(0)))


def assert_matches_ggml(build, isa):
    stock = run(build, None, 1)
    first, *others = (run(build, isa, threads) for threads in THREADS)
    assert np.abs(first - stock).max() < ROUNDING * np.abs(stock).max()
    assert all(other.tobytes() == first.tobytes() for other in others)


def normal(g, rng, *shape):
    return g.tensor(rng.standard_normal(shape, np.float32))


def temporary(g, rng, *shape):
    """A tensor whose memory the allocator gives to another after its last use."""
    return g.op("cont", normal(g, rng, *shape))


def weights(g, rng, kind, *shape):
    return g.weights(kind, shape, random_blocks(rng, kind, shape))


@pytest.mark.parametrize("tokens", [1, 5, 70, 300])
@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K"), ("Q8_0", "Q6_K"), ("Q4_0", "F16")])
@pytest.mark.parametrize("rows", [41, 4500])
def test_a_gated_layer_matches(isa, tokens, kinds, rows):
    def build(g, rng):
        x = temporary(g, rng, tokens, WIDTH)
        gate, up = (g.op("mul_mat", weights(g, rng, kind, rows, WIDTH), x) for kind in kinds)
        return [g.op("swiglu_split", gate, up)]

    assert_matches_ggml(build, isa)


@pytest.mark.parametrize("tokens", [1, 7, 400])
def test_a_mixtures_gated_experts_match_and_a_missing_expert_gives_zeros(isa, tokens):
    def build(g, rng):
        x = temporary(g, rng, tokens, 1, WIDTH)
        ids = g.tensor(np.int32([rng.permutation([-1, 0, 1, 3])[:3] for _ in range(tokens)]))
        gate, up = (
            g.op("mul_mat_id", weights(g, rng, "MXFP4", 4, 64, WIDTH), x, ids) for _ in range(2)
        )
        return [g.op("swiglu_split", gate, up)]

    assert_matches_ggml(build, isa)


@pytest.mark.parametrize("case", ["fused", "gate is an output", "up is used again", "reglu"])
def test_a_glu_is_fused_only_if_it_is_swiglu_and_nothing_else_needs_its_products(isa, case):
    def build(g, rng, apart=False):
        x = temporary(g, rng, 3, WIDTH)
        gate, up = (g.op("mul_mat", weights(g, rng, "Q4_K", 64, WIDTH), x) for _ in range(2))
        if apart:
            up = g.op("cont", up)
        glu = g.op("reglu_split" if case == "reglu" else "swiglu_split", gate, up)
        if case == "up is used again":
            return [glu, g.op("cont", up)]
        return [glu, gate] if case == "gate is an output" else [glu]

    assert_matches_ggml(build, isa)
    # Our sigmoid rounds differently from ggml's, which shows whose ran.
    unfused = run(lambda g, rng: build(g, rng, apart=True), isa, 1)
    assert (run(build, isa, 1).tobytes() != unfused.tobytes()) == (case == "fused")


@pytest.mark.parametrize("tokens", [1, 6, 150])
@pytest.mark.parametrize("between", [None, "cont", "concat", "scale", "change the input"])
def test_products_of_one_input_match_whatever_lies_between_them(isa, tokens, between):
    """A copy frees its source, whose memory the next product then takes."""

    def build(g, rng):
        x, outputs = temporary(g, rng, tokens, WIDTH), []
        for kind, rows in [("Q4_K", 128), ("Q6_K", 33), ("Q4_K", 64), ("Q8_0", 7), ("Q4_K", 32)]:
            product = g.op("mul_mat", weights(g, rng, kind, rows, WIDTH), x)
            if between == "cont":
                product = g.op("cont", g.op("cont", product))
            elif between == "concat":
                product = g.op("concat", temporary(g, rng, tokens, WIDTH), product, 0)
            elif between == "scale":
                product = g.op("scale", product, 0.5)
            outputs.append(product)
            if between == "change the input":
                outputs.append(g.op("sum", g.op("scale_inplace", x, 2.0)))
        return outputs

    assert_matches_ggml(build, isa)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_row_operations_give_ggmls_bits(isa, seed):
    def build(g, _):
        rng = np.random.default_rng(seed)
        tokens, width, experts = rng.choice([1, 2, 37]), rng.choice([16, 48, 72]), 3
        stack = temporary(g, rng, tokens, experts, width)
        shape = c_int64(width), c_int64(tokens), c_size_t(4 * width * experts)
        values = [g.op("view_2d", stack, *shape, c_size_t(4 * width * i)) for i in range(experts)]
        x, outputs = values.pop(), []
        for name in rng.choice(["add", "mul", "scale", "rms_norm", "scale_bias"], 40):
            if name in ("add", "mul"):
                second = values.pop() if values else normal(g, rng, rng.choice([1, tokens]), width)
                x = g.op(name, x, second)
            else:
                x = g.op(name, x, *((0.5, 0.25) if name == "scale_bias" else (0.3,)))
            if rng.random() < 0.2:
                (values if rng.random() < 0.5 else outputs).append(x)
        return [*outputs, x]

    stock = run(build, None, 1)
    for threads in THREADS:
        assert run(build, isa, threads).tobytes() == stock.tobytes()


@pytest.mark.parametrize("threads", THREADS)
def test_a_chain_waits_for_a_row_that_another_row_needs(isa, threads):
    rows = np.random.default_rng(0).standard_normal((20, 64), np.float32)

    def build(g, _):
        doubled = g.op("scale", g.tensor(rows), 2.0)
        last = g.op("view_1d", doubled, c_int64(64), c_size_t(rows[:-1].nbytes))
        return [g.op("add", doubled, last)]

    assert run(build, isa, threads).tobytes() == (2 * rows + 2 * rows[-1]).tobytes()
