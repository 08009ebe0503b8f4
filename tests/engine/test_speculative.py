"""The n-gram drafter, the choice of draft lengths, and the verification of drafts."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.ngram_lookup import NgramLookup
from simonlm.engine.options import EngineOptions
from simonlm.engine.speculative import draft_lengths
from simonlm.engine.step_costs import StepCosts
from simonlm.request import Sampling
from tests.support.conversation import chat_for, json_format, prepare
from tests.support.jobs import cheap_drafts, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.vocabularies import template

CPU_STEP_SECONDS = [1, 1.6, 2.4, 2.8, 3.6, 4.3, 5, 5.2]
MARKOV_CHAIN = np.array([[0.1, 0.8, 0.1], [0.2, 0.1, 0.7], [0.6, 0.3, 0.1]])


def draft_after(drafter, text):
    for token in text:
        drafter.add(token, chosen=True)
    return bytes(drafter.draft(6, 0.01)[0])


def test_a_copy_is_followed_and_found_again_just_after_an_edit():
    drafter = NgramLookup(b"x = one(a); y = two(b); z = two(c)|", ())
    assert draft_after(drafter, b"x = on") == b"e(a); "
    assert draft_after(drafter, b"e(a); Q = tw") == b"o(b); "


def test_a_copy_that_resumes_after_an_edit_is_trusted_sooner_than_a_new_match():
    def acceptance_after(reply):
        drafter = NgramLookup(b"abcdefghijklmnopqrstuvwxyz", ())
        assert draft_after(drafter, reply) == b"stuvwx"
        return drafter.draft(1, 0)[1][0]

    assert acceptance_after(b"abcdefghijklmno123qr") > 0.6 > acceptance_after(b"123qr")


@pytest.mark.parametrize(("old", "new"), [(b"N", b"M"), (b"N", b"SUM"), (b"SUM", b"N")])
def test_a_name_that_was_replaced_once_is_drafted_replaced_again(old, new):
    drafter = NgramLookup(b"let @ = 0; for x: @ += x; put(@)|".replace(b"@", old), ())
    draft_after(drafter, b"let " + new + b" = 0; for")
    assert bytes(drafter.draft(99, 0)[0]).startswith(b" x: @ += x; put(@)".replace(b"@", new))


def test_a_word_that_was_only_put_in_is_not_drafted_again():
    drafter = NgramLookup(b"so let N = 0; for x: N += x|", ())
    draft_after(drafter, b"so let myN = 0; for")
    assert bytes(drafter.draft(99, 0)[0]).startswith(b" x: N += x")


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        (lambda size: max(1, size / 7), 7),
        (lambda size: 1 + 0.9 * (size - 1), 1),
        (lambda size: math.ceil(size / 4), 4),
    ],
    ids=["memory-bound up to 7", "compute-bound", "tiles of 4"],
)
def test_the_best_size_of_step_is_found_by_trying(seconds, best):
    costs, sizes = StepCosts(), [1]
    acceptance = [[0.85**n for n in range(1, 16)]]
    for _ in range(100):
        costs.record(sizes[-1], seconds(sizes[-1]), prefill=False)
        sizes.append(1 + draft_lengths(acceptance, costs.decode_seconds(1, 16), 1.05)[0])
    assert sizes[40:].count(best) >= 54  # Sizes near it are tried again now and then.


def test_a_size_that_was_timed_only_while_the_machine_was_busy_comes_back_into_use():
    costs, sizes = StepCosts(), []
    for size, seconds in [(1, 1.0), (2, 1.0), (3, 1.0), (4, 1.5), (5, 1.6)] * 2:
        costs.record(size, seconds, prefill=False)
    for _ in range(80):
        sizes.append(1 + draft_lengths([[0.6, 0.4, 0.2, 0.1]], costs.decode_seconds(1, 5), 1)[0])
        costs.record(sizes[-1], 1.0 if sizes[-1] < 5 else 1.6, prefill=False)
    assert sizes[:10] == [3] * 10 and sizes[-10:].count(4) >= 9


@pytest.mark.parametrize("factor", [0.7, 1.4])
@pytest.mark.parametrize("new_reply", [False, True])
def test_when_the_size_in_use_changes_speed_the_other_sizes_are_expected_to(factor, new_reply):
    costs, seconds = StepCosts(), [1.0, 1.02, 1.04, 1.06]
    for size in [1, 2, 3, 4] * 2:
        costs.record(size, seconds[size - 1], prefill=False)
    if new_reply:
        costs.record(10, 2.0, prefill=True)
    for _ in range(1 if new_reply else 2):
        costs.record(4, factor * seconds[3], prefill=False)
    assert costs.decode_seconds(1, 4) == pytest.approx([factor * each for each in seconds])


def test_a_stall_in_the_first_step_of_a_reply_does_not_make_the_next_size_look_cheap():
    costs, seconds = StepCosts(), [1.0, 1.02, 1.04, 1.06]
    for size in [1, 2, 3, 4] * 2:
        costs.record(size, seconds[size - 1], prefill=False)
    costs.record(10, 2.0, prefill=True)
    costs.record(4, 50.0, prefill=False)
    costs.record(2, seconds[1], prefill=False)
    assert costs.decode_seconds(1, 4) == pytest.approx(seconds)


def test_a_size_that_was_slow_twice_does_not_rule_out_its_neighbours():
    costs = StepCosts()
    for size, seconds in [(1, 1.0)] * 4 + [(4, 8.0)] * 2:
        costs.record(size, seconds, prefill=False)
    seconds = costs.decode_seconds(1, 6)
    assert seconds[3] == 8 and max(seconds[:3] + seconds[4:]) < 3


def test_sizes_seen_only_after_a_change_do_not_hide_what_a_change_costs():
    costs = StepCosts(on_gpu=True)
    for size, seconds in [(1, 6.0), (1, 6.0), (1, 1.0), (2, 6.0)] * 4:
        costs.record(size, seconds, prefill=False)
    for size in range(3, 30):
        costs.record(size, 6.0, prefill=False)
    assert costs.decode_seconds(1, 2)[1] == 6 + 2 * 5


def test_a_prediction_is_drafted_from_its_first_token_to_its_last():
    assert draft_after(NgramLookup(b"prompt", b"abc"), b"") == b"abc"


def test_the_acceptance_falls_when_matches_keep_breaking():
    fresh, often_wrong = NgramLookup(b"ab", ()), NgramLookup(b"ab", ())
    draft_after(
        often_wrong, bytes(token for other in range(128, 200) for token in (ord("z"), other))
    )
    for drafter in (fresh, often_wrong):
        draft_after(drafter, b"a")
    assert often_wrong.draft(1, 0)[1][0] < fresh.draft(1, 0)[1][0] / 4


@pytest.mark.parametrize(("acceptance", "length"), [(0.5, 0), (0.75, 1), (0.9, 3), (0.99, 7)])
def test_a_draft_is_as_long_as_is_profitable(acceptance, length):
    assert draft_lengths([[acceptance**n for n in range(1, 8)]], CPU_STEP_SECONDS, 1.05) == [length]


def test_the_likeliest_tokens_are_verified_first():
    assert draft_lengths([[0.2], [0.99, 0.98], []], [3, 3.2, 3.4, 4], 1.05) == [0, 2, 0]


def test_step_costs_are_learnt_and_a_change_of_batch_size_costs_extra():
    costs = StepCosts(on_gpu=True)
    assert costs.decode_seconds(1, 4) == []
    for size in [1, 1, 1, 4, 4, 4] * 4 + [1, 1, 1]:
        steady = costs._last_sizes == (size, size)
        costs.record(size, {1: 1.5, 4: 2.0}[size] + (0 if steady else 5), prefill=False)
    assert costs.decode_seconds(1, 4)[::3] == [1.5, 12.0]


def test_sampling_with_drafts_keeps_the_distribution_and_even_the_tokens():
    def written(speculative):
        context = ScriptedContext(lambda tokens: np.log(MARKOV_CHAIN[tokens[-1]]), cells=8192)
        engine = Engine(
            context,
            ByteVocabulary(),
            EngineConfig(8192, 8192, 8192, 4),
            EngineOptions(speculative=speculative),
        )
        jobs = [job(n, [0], 500, sampling=Sampling(seed=n)) for n in range(8)]
        return run(cheap_drafts(engine), *jobs)

    drafting = written(True)
    assert all(t.drafted > t.accepted > 100 for t in drafting.all_stats.values())
    assert drafting.tokens == written(False).tokens
    pairs = Counter(pair for tokens in drafting.tokens.values() for pair in pairwise(tokens))
    counts = np.array([[pairs[a, b] for b in range(3)] for a in range(3)])
    assert counts / counts.sum(axis=1, keepdims=True) == pytest.approx(MARKOV_CHAIN, abs=0.04)


def test_one_slow_step_rules_out_neither_its_size_nor_larger_ones():
    costs = StepCosts()
    for size, seconds in [(1, 1.0)] * 4 + [(2, 9.0)]:
        costs.record(size, seconds, prefill=False)
    assert max(costs.decode_seconds(1, 4)) < 3
    costs.record(2, 9.0, prefill=False)
    assert costs.decode_seconds(1, 4)[1] == 9


@pytest.mark.parametrize(
    ("prediction", "per_token", "steps"),
    [((2, 3, 4), 0.02, 1), ((2, 9), 0.02, 3), ((2, 3), 1e-4, 4)],
)
def test_on_a_cpu_a_likely_draft_is_verified_in_the_last_prefill_step(prediction, per_token, steps):
    context = ScriptedContext(lambda tokens: one_hot(tokens[-1] + 1))
    engine = Engine(context, ByteVocabulary(), EngineConfig(4096, 4096, 4096, 4))
    engine.costs.prefill_token_seconds, engine.costs.record = per_token, lambda *_: None
    results = run(engine, job(0, [7, 1], 4, prediction=prediction))
    assert (results.tokens[0], results.all_stats[0].evaluated) == ([2, 3, 4, 5], 2)
    assert context.steps == steps


def test_a_forced_token_inside_an_accepted_draft_is_counted_once():
    vocabulary, text = ByteVocabulary(), '{"first": "abcdefghijkl", "second": "mnopqrstuvwx"}'
    fields = {name: {"type": "string"} for name in ("first", "second")}
    asked = prepare(
        chat_for(template("microsoft-Phi-3.5-mini-instruct"), vocabulary),
        response_format=json_format({"properties": fields, "required": [*fields]}, strict=True),
        prediction={"type": "content", "content": text},
        max_tokens=100,
    ).job
    whole = [*asked.prompt, *text.encode(), 256]
    context = ScriptedContext(lambda tokens: one_hot(whole[len(tokens)]))
    results = run(
        cheap_drafts(Engine(context, vocabulary, EngineConfig(4096, 4096, 4096, 1))), asked
    )
    stats = results.all_stats[asked.id]
    assert bytes(results.tokens[asked.id]).decode() == text
    assert stats.drafted == stats.accepted > 20 and stats.accepted + stats.forced <= len(text)
