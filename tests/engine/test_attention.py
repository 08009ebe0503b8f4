"""Our patch to ggml's CPU attention matches stock ggml. It needs the build from `make install`."""

import random
from itertools import accumulate, pairwise

import numpy as np
import pytest

from scripts import random_models
from simonlm.engine.backend import SequenceInput

TOKENS = random.Random(0).choices(range(3, 259), k=512)
ROUNDING = 0.01
MOST_OUTPUTS = 64


@pytest.fixture
def both(load, tmp_path, avx2_features):
    """The logits of the same steps with the patch on, and with it off."""

    def evaluate(steps, architecture="qwen3", head=64, threads=2, **options):
        size = random_models.Size(head=head)
        path = random_models.tiny(architecture, tmp_path / "tiny.gguf", size)
        for on in (True, False):
            model = load(path, tune_kernels=on, n_gpu_layers=0, n_threads=threads, **options)
            yield np.array([row.copy() for runs in steps for row in model.context.decode(runs)])

    return evaluate


def one_sequence(*sizes):
    spans = pairwise(accumulate(sizes, initial=0))
    return [[SequenceInput(0, a, TOKENS[a:b], min(b - a, MOST_OUTPUTS))] for a, b in spans]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("architecture", "head"),
    [("qwen3", 128), ("qwen3", 20), ("gemma3", 64), ("qwen35", 64), ("lfm2", 16)],
)
def test_tiles_give_the_same_logits_at_every_size_of_step(both, architecture, head, threads):
    on, off = both(one_sequence(131, 16, 1, 4, 7, 2, 33, 63, 65, 13), architecture, head, threads)
    assert np.abs(on - off).max() < ROUNDING < off.std() / 10
    assert on.tobytes() != off.tobytes()  # Differing bits show that the tiled kernel ran.


def test_our_transposition_changes_no_bit_of_a_step_that_ggml_tiles_anyway(both):
    on, off = both(one_sequence(64, 67, 128))
    assert on.tobytes() == off.tobytes()


def test_a_quantised_cache_is_left_to_ggml(both):
    on, off = both(one_sequence(131, 16), kv_type="q8_0")
    assert on.tobytes() == off.tobytes()


@pytest.mark.parametrize(
    ("sizes", "tiled"), [([30, 2], True), ([8, 8, 8], True), ([2, 2, 2, 2, 2, 3], False)]
)
def test_a_step_of_several_sequences_is_tiled_only_if_few_pairs_are_masked(both, sizes, tiled):
    prompts = [[SequenceInput(slot, 0, TOKENS[slot : slot + 128], 0)] for slot in range(len(sizes))]
    step = [SequenceInput(slot, 128, TOKENS[:size], size) for slot, size in enumerate(sizes)]
    on, off = both([*prompts, step])
    assert np.abs(on - off).max() < ROUNDING
    assert (on.tobytes() != off.tobytes()) == tiled
