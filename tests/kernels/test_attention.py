"""Our flash attention against ggml's, for every instruction set."""

from ctypes import c_void_p
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.support.ggml import call, compute

ROUNDING = 2e-5


@dataclass
class Case:
    tokens: int = 3
    cells: int = 200
    kv_heads: int = 2
    group: int = 4
    key_size: int = 64
    value_size: int = 64
    slices: int = 1
    mask: str | None = "causal"
    sinks: bool = False
    softcap: float = 0.0
    alibi: float = 0.0
    cell_lists: bool = False
    key_type: str = "F16"
    value_type: str = "F16"


CASES = {
    "one token in one cell": Case(tokens=1, cells=1),
    "decoding in several spans": Case(tokens=1, cells=1301, key_size=128, value_size=128),
    "a prompt of several blocks": Case(tokens=301, cells=333, kv_heads=7),
    "a crowd on many KV heads": Case(tokens=32, cells=2900, kv_heads=8, group=2, mask="sequences"),
    "decoding on an odd number of KV heads": Case(tokens=2, cells=1100, kv_heads=5, group=1),
    "blocks of unequal length in several spans": Case(tokens=19, cells=900, group=16, kv_heads=6),
    "a short prompt in several spans": Case(tokens=33, cells=900),
    "three heads to a group": Case(tokens=47, group=3),
    "no grouping": Case(tokens=5, group=1, kv_heads=3, key_size=32, value_size=32),
    "a group larger than a block": Case(group=260, kv_heads=1, key_size=16, value_size=16),
    "heads of 80": Case(key_size=80, value_size=80),
    "latent attention": Case(key_size=576, value_size=512, kv_heads=1, group=16),
    "no mask": Case(mask=None, cells=77),
    "a sliding window": Case(tokens=9, cells=700, mask="window"),
    "many sequences": Case(tokens=8, cells=900, mask="sequences"),
    "few cells among many of other sequences": Case(tokens=4, cells=2500, mask="sequences"),
    "visible tiles that make more spans than all tiles would": Case(cells=4200, mask="gap"),
    "sinks": Case(sinks=True, cells=600),
    "a softcap": Case(softcap=2.0),
    "separate streams": Case(slices=3),
    "lists of cells": Case(slices=3, cells=300, cell_lists=True),
    "Q8_0 keys alone": Case(key_type="Q8_0", value_size=80),
    "Q8_0 values alone": Case(value_type="Q8_0", key_size=80, value_size=96),
}
CASES |= {
    f"{name}, on a Q8_0 cache": replace(case, key_type="Q8_0", value_type="Q8_0")
    for name, case in CASES.items()
    if case.key_size % 32 == case.value_size % 32 == 0
}


def make_mask(case, rng):
    cells, positions = np.arange(case.cells), np.arange(case.tokens)[:, None]
    distance = case.cells - case.tokens + positions - cells
    visible = distance >= 0
    if case.mask == "window":
        visible &= distance < 100
    elif case.mask == "sequences":
        visible = (cells < 70) | (cells // 90 == positions)
        visible[-1] = False  # A token that sees nothing gets zeros.
    elif case.mask == "gap":
        visible &= cells >= 128
    elif case.mask == "nothing":
        visible[:] = False
    bias = rng.uniform(-1, 0, (case.slices, 1, case.tokens, case.cells))
    return np.where(visible, bias, -np.inf).astype(np.float16)


def attention(case):
    rng = np.random.default_rng(0)

    def normal(*shape):
        # ggml rounds queries to F16 in some of its kernels, so they start out rounded.
        return rng.standard_normal(shape).astype(np.float16)

    heads, streams = case.kv_heads * case.group, 1 if case.cell_lists else case.slices
    q = normal(case.slices, case.tokens, heads, case.key_size).astype(np.float32)
    k = normal(streams, case.cells, case.kv_heads, case.key_size)
    v = normal(streams, case.cells, case.kv_heads, case.value_size)
    sinks, mask = 3 * normal(heads).astype(np.float32), make_mask(case, rng)
    lists = np.int32([rng.permutation(case.cells) for _ in range(case.slices)])
    if case.cell_lists:
        lists[:, 100:130], mask[..., 100:130] = -1, -np.inf

    def build(g):
        tensors = g.tensor(q), g.tensor(k, case.key_type), g.tensor(v, case.value_type)
        arguments = [g.op("permute", tensor, 0, 2, 1, 3) for tensor in tensors]
        arguments.append(g.tensor(mask) if case.mask else c_void_p())
        if case.cell_lists:
            arguments.append(g.tensor(lists))
        name = "flash_attn_ext_rows" if case.cell_lists else "flash_attn_ext"
        node = g.op(name, *arguments, 2 * case.key_size**-0.5, case.alibi, case.softcap)
        if case.sinks:
            call("flash_attn_ext_add_sinks", node, g.tensor(sinks))
        return node

    return build


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_ggmls_on_any_number_of_threads(isa, name):
    build = attention(CASES[name])
    stock, ours = compute(build, None, 1), compute(build, isa, 1)
    assert np.abs(ours - stock).max() < ROUNDING * np.abs(stock).max()
    assert (ours.tobytes() != stock.tobytes()) == (CASES[name].cells > 1)  # Our kernel ran.
    for threads in (2, 3, 16):
        assert compute(build, isa, threads).tobytes() == ours.tobytes()


@pytest.mark.parametrize("cache_type", ["F16", "Q8_0"])
@pytest.mark.parametrize("length", [0, 30, 62, 254, 766])
def test_a_leaf_of_a_token_tree_gets_exactly_the_result_of_a_plain_step(isa, cache_type, length):
    """The leaves' cells cross the end of a tile or of a span, at all but the first lengths."""
    rng, leaves = np.random.default_rng(0), 4
    k, v = rng.standard_normal((2, 1, length + leaves, 2, 64)).astype(np.float16)
    q = rng.standard_normal((1, leaves, 8, 64), np.float32)

    def step(tokens):
        cells = [*range(length), *(length + token for token in tokens)]
        own = np.where(np.eye(len(tokens)), 0, -np.inf)
        mask = np.hstack([np.zeros((len(tokens), length)), own]).astype(np.float16)

        def build(g):
            caches = (g.tensor(np.take(each, cells, 1), cache_type) for each in (k, v))
            tensors = g.tensor(np.take(q, tokens, 1)), *caches
            arguments = [g.op("permute", tensor, 0, 2, 1, 3) for tensor in tensors]
            return g.op("flash_attn_ext", *arguments, g.tensor(mask), 0.125, 0.0, 0.0)

        return compute(build, isa, 2).tobytes()

    assert step(range(leaves)) == b"".join(step([leaf]) for leaf in range(leaves))


def test_a_step_that_sees_no_cell_gives_zeros(isa):
    assert not compute(attention(Case(mask="nothing")), isa, 3).any()


@pytest.mark.parametrize(
    "case", [Case(alibi=8.0), Case(key_size=20, value_size=20), Case(value_type="Q4_0")]
)
def test_what_our_kernel_does_not_implement_is_left_to_ggml(isa, case):
    build = attention(case)
    assert compute(build, isa, 2).tobytes() == compute(build, None, 2).tobytes()
