import pytest

from simonlm.engine.llama.header import read_shape
from simonlm.engine.sizing import Shape, Wishes, choose_sizes
from simonlm.errors import ConfigError

GB = 10**9
SHAPE = Shape(weight_bytes=2 * GB, layers=36, window=65536, kv_bytes_per_token=73728)


def test_a_roomy_machine_gets_32k_and_a_small_pool_that_may_grow_to_two_of_them():
    sizes = choose_sizes(SHAPE, Wishes(), 16 * GB, 0)
    assert (sizes.n_ctx, sizes.kv_tokens, sizes.first_cells) == (32768, 65536, 4096)
    assert (sizes.parallel, sizes.gpu_layers) == (8, 0)


def test_a_tight_machine_gets_the_window_that_fits():
    sizes = choose_sizes(SHAPE, Wishes(), 4 * GB, 0)
    assert 8192 < sizes.n_ctx == sizes.kv_tokens < 2 * GB // SHAPE.kv_bytes_per_token


def test_a_gpu_takes_as_many_layers_as_fit():
    whole, part = (choose_sizes(SHAPE, Wishes(), 16 * GB, vram * GB) for vram in (24, 2))
    assert (whole.gpu_layers, whole.parallel) == (37, 32)
    assert 10 < part.gpu_layers < 28


def test_the_pool_holds_at_least_one_request():
    assert choose_sizes(SHAPE, Wishes(kv_tokens=1024), 16 * GB, 0).n_ctx == 1024
    assert choose_sizes(SHAPE, Wishes(n_ctx=60000), 4 * GB, 0).kv_tokens == 60000
    with pytest.raises(ConfigError, match="raise kv_tokens or lower n_ctx"):
        choose_sizes(SHAPE, Wishes(n_ctx=2048, kv_tokens=1024), 16 * GB, 0)


def test_the_shape_comes_from_the_header(smollm2):
    assert read_shape(smollm2) == Shape(smollm2.stat().st_size, 30, 8192, 30 * 3 * 128 * 2)
