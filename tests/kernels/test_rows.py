"""Our simple operations on rows are exact, in the shapes that we take and in those we leave."""

import numpy as np
import pytest

from tests.support.ggml import compute, graph


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        ((5, 8, 64), (5, 8, 1)),
        ((1, 1, 8), (1, 1, 1)),
        ((5, 8, 64), (5, 1, 1)),
        ((5, 8, 20), (5, 8, 1)),
        ((2, 5, 8, 64), (2, 5, 8, 1)),
    ],
)
def test_rows_are_multiplied_by_their_own_weights(isa, threads, rows, weights):
    def build(g):
        return g.op("mul", g.tensor(normal(*rows)), g.tensor(normal(*weights)))

    assert compute(build, isa, threads).tobytes() == (normal(*rows) * normal(*weights)).tobytes()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_long_rows_are_gathered_whole(isa, threads):
    table, ids = normal(4, 8195), np.int32([3, 0, 3])

    def build(g):
        return g.op("get_rows", g.tensor(table), g.tensor(ids))

    assert compute(build, isa, threads).tobytes() == table[ids].tobytes()


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("width", [3, 8, 9])
def test_short_rows_are_set_in_every_plane_and_the_others_are_left(isa, threads, width):
    rows, ids = normal(2, 11, 2, width), np.int32([3, 1])
    expected = np.full((2, 11, 4, width), np.nan, np.float32)  # A result starts out as NaNs.
    expected[:, :, ids] = rows
    with graph(isa, threads) as g:
        node = g.op("set_rows", g.tensor(np.zeros_like(expected)), g.tensor(rows), g.tensor(ids))
        np.testing.assert_array_equal(g.compute(node), expected.ravel())
