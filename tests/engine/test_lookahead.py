"""Guesses from a model's own logits: they change no reply, and are made only where they pay."""

import gc
import weakref
from itertools import pairwise

import numpy as np
import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.request import Sampling
from tests.support.jobs import cheap_drafts, engine_of, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot

VOCABULARY, LENGTH = 1000, 600
# No token of this text repeats, so no n-gram predicts it.
TEXT = np.random.default_rng(0).permutation(np.arange(257, VOCABULARY)).tolist()


def by_position(tokens):
    """This model writes TEXT whatever came before, so a wrong guess's logits are right."""
    return one_hot(TEXT[len(tokens)], VOCABULARY)


def unguessable(tokens):
    """After a wrong guess, this model's logits say nothing about the text."""
    is_right = tokens == TEXT[: len(tokens)]
    logits = one_hot(TEXT[len(tokens)] if is_right else 0, VOCABULARY)
    logits[1:100] += 1  # Otherwise a token of the text could be a runner-up by a tie.
    return logits


def scripted_engine(script, token_cost=0.02):
    context = ScriptedContext(script)
    context.max_alternatives = 3
    vocabulary = ByteVocabulary(*(f"<{token}>" for token in range(257, VOCABULARY)))
    engine = Engine(context, vocabulary, EngineConfig(4096, 4096, 4096, 4))
    engine._lookahead._clock = lambda: 0.0  # A busy machine would make guesses look too slow.
    return cheap_drafts(engine, token_cost), context


def recite(engine, number=0):
    results = run(engine, job(number, TEXT[:20], LENGTH, salt=str(number)))
    assert results.tokens[number] == TEXT[20 : 20 + LENGTH]
    return results.all_stats[number]


def test_a_wrong_guess_foretells_the_token_after_the_right_one():
    engine, context = scripted_engine(by_position)
    stats = recite(engine)
    # A step that misses is followed by one that hits, so two steps write three tokens.
    assert context.steps == pytest.approx(LENGTH * 2 / 3, abs=3)
    assert context.steps + stats.accepted == LENGTH


def test_the_logits_of_a_guess_are_recycled_when_that_token_is_written_later():
    def by_last_token(tokens):
        return one_hot(dict(pairwise(TEXT)).get(tokens[-1], 0), VOCABULARY)

    # The guesses start from the prompt's first token, and so run ten tokens ahead of the reply.
    engine, _ = scripted_engine(by_last_token)
    results = run(engine, job(0, [TEXT[10], TEXT[0]], 30))
    assert results.tokens[0] == TEXT[1:31] and results.all_stats[0].accepted >= 5


def test_guesses_that_never_hit_cost_under_two_percent_and_return_when_they_do():
    engine, context = scripted_engine(unguessable)
    stats = recite(engine)
    assert stats.accepted == 0 and stats.drafted < LENGTH  # A token costs 2% of a step.
    context.script = by_position
    assert recite(engine, 1).accepted > LENGTH / 5


def test_a_pause_while_the_first_logits_are_read_does_not_end_the_guesses():
    engine, _ = scripted_engine(by_position)
    times = iter([0.0])
    engine._lookahead._clock = lambda: next(times, 10.0)
    assert recite(engine).accepted > LENGTH / 4


def test_nothing_is_guessed_where_a_wider_step_costs_more_than_it_would_give():
    engine, _ = scripted_engine(by_position, token_cost=0.15)
    assert recite(engine).drafted == 0


def test_nothing_of_a_reply_outlives_it():
    engine, _ = scripted_engine(by_position)
    engine.submit(generations := engine.prepare(job(0, TEXT[:20], 50)))
    generation = weakref.ref(generations.pop())
    assert run(engine).all_stats[0].accepted > 10
    gc.collect()
    assert generation() is None and not engine._lookahead._replies


@pytest.mark.heavy
@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(0.7, top_k=20, seed=1)])
def test_on_our_kernels_guesses_change_no_bit_of_a_real_reply(smollm2, load, our_kernels, sampling):
    model = load(smollm2, n_gpu_layers=0)
    prompt = model.vocabulary.encode("The old bridge over the river")
    request = job(0, prompt, 400, model.vocabulary.eog_tokens, sampling=sampling, logprobs=0)
    replies = []
    for speculative in (False, True):
        engine = cheap_drafts(engine_of(model, options=EngineOptions(speculative=speculative)))
        replies.append(run(engine, request))
        for slot in engine.kv_cache.slots:
            engine.kv_cache.rewind(slot, 0)
    plain, guessed = replies
    assert guessed.logprobs == plain.logprobs
    assert guessed.all_stats[0].accepted > 60
