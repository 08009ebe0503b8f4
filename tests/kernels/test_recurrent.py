"""Our delta net and convolution against ggml's, for every instruction set."""

from ctypes import c_int64
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.ggml import compute

ROUNDING = 2e-5


@dataclass
class Case:
    tokens: int = 5
    size: int = 32
    heads: int = 3
    key_heads: int = 3
    sequences: int = 1
    snapshots: int = 1
    gates: int = 1


CASES = {
    "one token of Qwen3.5": Case(tokens=1, size=128, heads=4, key_heads=2),
    "a long prompt": Case(tokens=200, size=16),
    "several sequences": Case(sequences=3, size=48, heads=4, key_heads=1),
    "more tokens than snapshots": Case(tokens=7, sequences=2, snapshots=4),
    "fewer tokens than snapshots": Case(tokens=2, sequences=2, snapshots=4),
}


def delta_inputs(case):
    """Queries, keys, values, gates and betas, by sequence and token, and then the states."""
    rng = np.random.default_rng(0)
    steps = case.sequences, case.tokens
    q, k = rng.standard_normal((2, *steps, case.key_heads, case.size), np.float32)
    return (
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        rng.standard_normal((*steps, case.heads, case.size), np.float32),
        -rng.random((*steps, case.heads, case.gates), np.float32),
        rng.random((*steps, case.heads, 1), np.float32),
        rng.standard_normal((case.sequences, case.heads, case.size, case.size), np.float32),
    )


def delta_net(inputs, snapshots=1):
    return lambda g: g.op("gated_delta_net", *map(g.tensor, inputs), c_int64(snapshots))


def convolution(inputs, weights):
    return lambda g: g.op("ssm_conv", g.tensor(inputs), g.tensor(weights))


@pytest.mark.parametrize("name", CASES)
def test_the_delta_nets_outputs_and_snapshots_match_on_any_number_of_threads(isa, name):
    build = delta_net(delta_inputs(CASES[name]), CASES[name].snapshots)
    stock, ours = compute(build, None, 1), compute(build, isa, 1)
    # A snapshot from before the first token is left as it was, which is NaN here.
    np.testing.assert_allclose(ours, stock, rtol=0, atol=ROUNDING * np.nanmax(np.abs(stock)))
    assert ours.tobytes() != stock.tobytes()  # Our kernel ran.
    for threads in (2, 5, 16):
        assert compute(build, isa, threads).tobytes() == ours.tobytes()


def test_a_delta_net_gives_the_same_bits_a_token_at_a_time(isa):
    case = Case()
    *steps, state = inputs = delta_inputs(case)
    width, outputs = case.heads * case.size, []
    for token in range(case.tokens):
        one = [each[:, token : token + 1] for each in steps]
        result = compute(delta_net([*one, state]), isa, 2)
        outputs.append(result[:width])
        state = result[width:].reshape(state.shape)
    in_steps = np.concatenate([*outputs, state.ravel()])
    assert in_steps.tobytes() == compute(delta_net(inputs), isa, 2).tobytes()


@pytest.mark.parametrize("case", [Case(gates=32), Case(size=24)])
def test_a_gate_for_each_channel_or_an_odd_size_is_left_to_ggml(isa, case):
    build = delta_net(delta_inputs(case))
    assert compute(build, isa, 2).tobytes() == compute(build, None, 2).tobytes()


@pytest.mark.parametrize(("taps", "channels"), [(4, 96), (3, 32), (8, 64), (9, 32), (4, 40)])
def test_a_convolution_matches_for_any_number_of_tokens_and_threads(isa, taps, channels):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((channels, taps), np.float32)
    for tokens, threads in [(1, 1), (2, 16), (7, 2), (64, 3), (131, 16)]:
        inputs = rng.standard_normal((2, channels, taps - 1 + tokens), np.float32)
        build = convolution(inputs, weights)
        stock, ours = compute(build, None, 1), compute(build, isa, threads)
        assert np.abs(ours - stock).max() < ROUNDING * np.abs(stock).max()
