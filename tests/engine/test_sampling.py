"""Sampling parameters, penalties and seeds."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.sampling import Sampler, top_tokens
from simonlm.request import Sampling

LOGITS = np.log(np.array([0.15, 0.5, 0.05, 0.3], np.float32))


@given(st.integers(1, 60_000), st.integers(1, 100), st.integers(0, 99), st.booleans())
def test_top_tokens_agrees_with_a_full_sort(size, k, seed, with_ties):
    scores = np.random.default_rng(seed).normal(size=size).astype(np.float32)
    scores, k = scores.round() if with_ties else scores, min(k, size)
    ids = top_tokens(scores, k)
    assert len(set(ids)) == k
    assert scores[ids].tolist() == sorted(scores.tolist(), reverse=True)[:k]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": -1, "top_p": 0.9}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.82}, [0, 0.5, 0, 0.3]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
        ({"logit_bias": {1: -100, 2: np.log(4)}}, [0.15, 0, 0.2, 0.3]),
    ],
)
def test_tokens_are_sampled_as_often_as_the_settings_say(settings, weights):
    sampler = Sampler(Sampling(seed=1, **settings), [], 0)
    counts = Counter(sampler.sample(LOGITS) for _ in range(4000))
    assert set(counts) == set(np.flatnonzero(weights))
    frequencies = [counts[token] / 4000 for token in range(4)]
    assert frequencies == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"top_k": 399}])
def test_unlikely_tokens_keep_their_probabilities(settings):
    weights = np.array([0, *[0.001] * 299, *[0.003] * 99, 0.404], np.float32)
    with np.errstate(divide="ignore"):
        logits = np.log(weights)
    sampler = Sampler(Sampling(seed=1, **settings), [], 0)
    counts, _ = np.histogram([sampler.sample(logits) for _ in range(4000)], [0, 1, 300, 399, 400])
    assert counts[0] == 0
    assert counts[1:] / 4000 == pytest.approx([0.299, 0.297, 0.404], abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"temperature": 0}])
def test_the_noise_of_later_draws_is_known_in_advance(settings):
    sampler = Sampler(Sampling(**({"temperature": 0.6} | settings)), [], 0)
    tokens = [1, 3, 0, 2][: settings.get("top_k")]
    expected = [
        max(tokens, key=lambda token: LOGITS[token] + sampler.logit_noise(depth, token))
        for depth in range(100)
    ]
    with patch("simonlm.engine.sampling.MIN_LIKELY_PROBABILITY", 0):
        assert [sampler.sample(LOGITS) for _ in range(100)] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [0, 2, 0, 0, 0]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(settings, expected):
    sampler, generated = Sampler(Sampling(temperature=0, **settings), [1], 0), []
    for _ in expected:
        generated.append(sampler.sample(np.array([4, 3, 2.1], np.float32)))
        sampler.accept(generated[-1])
    assert generated == expected


@given(
    st.integers(0, 99),
    st.sampled_from([80, 3000]),
    st.builds(
        Sampling,
        temperature=st.floats(0.001, 2),
        top_k=st.integers(1, 79),
        top_p=st.none() | st.floats(0, 1),
        min_p=st.none() | st.floats(0, 1),
        seed=st.integers(0, 99),
    ),
)
def test_a_shortlist_gives_the_tokens_that_numpy_does(seed, size, settings):
    rows = np.random.default_rng(seed).normal(scale=3, size=(10, size)).astype(np.float32)

    def samples():
        sampler = Sampler(settings, [], 0)
        return [sampler.sample(row, frozenset({int(row.argmax())})) for row in rows]

    with patch.multiple("simonlm.engine.sampling", MAX_SHORTLIST=0, MIN_LIKELY_PROBABILITY=0):
        expected = samples()
    assert samples() == expected


def test_a_seed_repeats_and_choices_differ():
    def samples(seed, choice):
        sampler = Sampler(Sampling(seed=seed), [], choice)
        return [sampler.sample(LOGITS) for _ in range(40)]

    assert samples(-7, 0) == samples(-7, 0)
    assert samples(-7, 1) != samples(-7, 0) != samples(7, 0)
