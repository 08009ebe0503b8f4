"""A draft model of another vocabulary: it changes no reply, and runs only where it pays."""

import gc
import itertools
import json
import weakref

import numpy as np
import pytest

from scripts import models, random_models
from simonlm.engine import erasure_log
from simonlm.engine.backend import Alternative, SequenceInput
from simonlm.engine.draft_model import MAX_TOKENS, DraftModel
from simonlm.engine.engine import Engine
from simonlm.engine.erasure_log import ErasureLog
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import ALTERNATIVE_ARCHITECTURES, EngineConfig
from simonlm.engine.model_drafter import ModelDrafter
from simonlm.engine.mtp_model import MtpModel
from simonlm.engine.options import EngineOptions
from simonlm.request import Retention, Sampling
from tests.support.conversation import chat_for, json_format, prepare
from tests.support.jobs import Results, cheap_drafts, engine_of, job, run
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot

# No n-gram predicts this text, and its characters have one to three bytes.
TEXT = "".join(
    np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyzéñ€"), 2500)
).encode()
STEP_SECONDS = 0.1


class PairVocabulary(ByteVocabulary):
    """It also has tokens for some pairs of letters."""

    def __init__(self):
        super().__init__()
        self._pairs = {
            bytes(p): 257 + n for n, p in enumerate(itertools.product(b"abcdefghijklm", repeat=2))
        }
        self._pieces += self._pairs
        self.size = len(self._pieces)

    def encode(self, text, **_):
        return self.split(text.encode())

    def split(self, data):
        tokens, at = [], 0
        while at < len(data):
            tokens.append(self._pairs.get(data[at : at + 2], data[at]))
            at += len(self.piece(tokens[-1]))
        return tokens


class Race:
    """A target that recites TEXT and a draft that knows it, on a clock of their own."""

    def __init__(self, accuracy=1.0, draft_seconds=0.01, cells=8192, erasures=None, alternatives=0):
        self.now, self.pairs = 0.0, PairVocabulary()
        random = np.random.default_rng(0)

        def recite(tokens):
            return one_hot(TEXT[TEXT.find(bytes(tokens[-12:])) + 12])

        def guess(tokens):
            tail = b"".join(map(self.pairs.piece, tokens[-12:]))
            at = TEXT.find(tail) + len(tail)
            right = tail in TEXT and random.random() < accuracy
            token = self.pairs.split(TEXT[at : at + 2] or b"!")[0]
            wrong = 33 + at % 31  # It varies, or the target's logits would correct it.
            logits = one_hot(token if right else wrong, self.pairs.size)
            logits[wrong if right else token] = 49.5  # A wrong guess has the right token second.
            return logits

        self.target = self._timed(
            ScriptedContext(recite, cells), lambda n: STEP_SECONDS * (0.95 + n / 20)
        )
        self.draft = self._timed(
            ScriptedContext(guess, 2048), lambda n: draft_seconds * (1 + n / 20)
        )
        self.draft.max_batch, self.target.max_alternatives = 512, alternatives
        self.model = DraftModel(self.draft, self.pairs, ByteVocabulary())
        drafter = ModelDrafter(self.model, clock=lambda: self.now)
        config = EngineConfig(cells, cells, cells, 4)
        self.engine = Engine(
            self.target, ByteVocabulary(), config, drafter=drafter, erasures=erasures
        )
        self.engine.costs.decode_seconds = lambda smallest, count: [
            STEP_SECONDS * (0.95 + n / 20) for n in range(smallest, smallest + count)
        ]

    def _timed(self, context, seconds):
        def decode(inputs, own=context.decode):
            self.now += seconds(sum(len(each.tokens) for each in inputs))
            return own(inputs)

        context.decode = decode
        return context

    def speedup(self, tokens=1500):
        results = run(self.engine, job(0, TEXT[:20], tokens))
        assert bytes(results.tokens[0]) == TEXT[20 : 20 + tokens]
        self.model.kv_cache.check()
        self.engine.kv_cache.check()
        self.stats = results.all_stats[0]
        return (tokens + 1) * STEP_SECONDS / self.now


def test_a_good_draft_of_another_vocabulary_saves_most_steps_within_a_bounded_context():
    race = Race()
    assert race.speedup() > 3
    assert max(len(slot.tokens) for slot in race.model.kv_cache.slots) < MAX_TOKENS + 50


@pytest.mark.parametrize("setting", [{"accuracy": 0}, {"accuracy": 0.6, "draft_seconds": 0.09}])
def test_a_wrong_or_slow_draft_costs_under_three_percent(setting):
    assert Race(**setting).speedup() > 0.97


def test_second_choices_save_steps_and_an_accepted_one_is_not_evaluated_again():
    chain, tree = Race(accuracy=0.5), Race(accuracy=0.5, alternatives=3)
    assert tree.speedup() > 1.15 * chain.speedup()
    steps, stats = tree.target.steps, tree.stats
    assert steps + stats.accepted == 1500
    assert tree.target.evaluated == 19 + steps + stats.drafted


def test_a_token_that_the_draft_model_has_just_underrated_is_drafted_next():
    # The target always writes its runner-up next. The draft model can only narrow it down to two.
    text = np.random.default_rng(0).permutation(np.arange(33, 127)).tolist()

    def target_logits(tokens):
        logits = one_hot(text[len(tokens)])
        logits[text[len(tokens) + 1]] = 40
        return logits

    def draft_logits(tokens):
        logits = one_hot(ord(" "))
        logits[text[len(tokens)]] = 49.5
        return logits

    draft = DraftModel(ScriptedContext(draft_logits), ByteVocabulary(), ByteVocabulary())
    config = EngineConfig(4096, 4096, 4096, 4)
    engine = Engine(
        ScriptedContext(target_logits), ByteVocabulary(), config, drafter=ModelDrafter(draft)
    )
    results = run(cheap_drafts(engine), job(0, text[:4], 60))
    assert results.tokens[0] == text[4:64] and results.all_stats[0].accepted >= 25


def coin(tokens):
    return np.maximum(one_hot(ord("h")), one_hot(ord("t")))


class CoinHead:
    can_draft, last_draft_tokens = True, 1

    def draft(self, inputs):
        return list(map(coin, inputs))


@pytest.mark.parametrize("has_head", [False, True])
def test_a_draft_follows_the_random_numbers_of_a_sampled_reply(has_head):
    if has_head:
        source = MtpModel(CoinHead(), ByteVocabulary())
    else:
        source = DraftModel(ScriptedContext(coin), ByteVocabulary(), ByteVocabulary())
    config, drafter = EngineConfig(4096, 4096, 4096, 4), ModelDrafter(source, clock=lambda: 0.0)
    engine = Engine(ScriptedContext(coin), ByteVocabulary(), config, drafter=drafter)
    engine._drafters = [drafter]  # N-grams would often be right by chance, and be asked first.
    tosses = job(0, b"Toss:", 200, sampling=Sampling(temperature=1, seed=1))
    results = run(cheap_drafts(engine), tosses)
    assert 70 < results.tokens[0].count(ord("h")) < 130
    assert results.all_stats[0].accepted == results.all_stats[0].drafted > 100


def test_the_draft_model_sits_out_the_edits_of_a_rewrite_and_returns_for_new_text():
    source = bytearray(TEXT[20:620])
    source[100::100] = b"12345"
    race, results = Race(), Results()
    race.engine.submit(job(0, bytes(source) + TEXT[:20], 800))

    def draft_tokens_until(length):
        before = race.draft.evaluated
        while len(results.tokens[0]) < length:
            results.add(race.engine.step())
        return race.draft.evaluated - before

    assert draft_tokens_until(60) > 0
    assert draft_tokens_until(600) == 0
    assert draft_tokens_until(800) > 0
    assert bytes(results.tokens[0]) == TEXT[20:820]


def test_the_draft_model_does_nothing_before_the_first_token():
    race, results = Race(), Results()
    race.engine.submit(job(0, TEXT[:300], 20))
    while not results.tokens[0]:
        results.add(race.engine.step())
    assert race.draft.steps == 0
    assert run(race.engine, results=results).all_stats[0].accepted > 10


def test_replies_are_drafted_in_one_batch_and_through_preemption():
    race = Race(accuracy=0.9, cells=512, alternatives=3)
    starts = [0, 500, 1000, 1500]
    results = run(race.engine, *(job(at, TEXT[at : at + 20], 300) for at in starts))
    for at in starts:
        assert bytes(results.tokens[at]) == TEXT[at + 20 : at + 320]
        assert results.all_stats[at].accepted > 150
    assert race.draft.evaluated > 2 * race.draft.steps and race.target.evaluated > 4 * 320


@pytest.mark.parametrize("erased_after_steps", [5, 1000])
def test_an_erasure_reaches_the_draft_model_once_the_reply_has_ended(tmp_path, erased_after_steps):
    race = Race(erasures=ErasureLog(tmp_path, "model"))
    engine, slots = race.engine, race.model.kv_cache.slots
    run(engine, job(0, TEXT[:20], 100))
    kept = [list(slot.tokens) for slot in slots if slot.tokens]
    tagged = job(1, TEXT[500:520], 200, retention=Retention(tags=frozenset({"mine"})))
    engine.submit(generations := engine.prepare(tagged))
    generation = weakref.ref(generations.pop())
    for _ in range(erased_after_steps):
        engine.step()
    assert sum(bool(slot.tokens) for slot in slots) == 2
    erasure_log.append(tmp_path, erasure_log.tag_keys(["mine"]))
    engine.drop_erased()
    assert sum(bool(slot.tokens) for slot in slots) == (2 if engine.busy else 1)
    run(engine)
    engine.drop_erased()
    gc.collect()
    assert [slot.tokens for slot in slots if slot.tokens] == kept and generation() is None


@pytest.mark.heavy
def test_a_real_draft_changes_neither_greedy_nor_seeded_nor_constrained_text(exact, smollm2):
    plan = plan_load(exact, EngineOptions(), smollm2)
    target, draft = Model(plan), Model(plan.draft)
    assert target.context.max_alternatives == (0 if plan.config.gpu_layers else 3)
    drafter = ModelDrafter(DraftModel(draft.context, draft.vocabulary, target.vocabulary))
    chat = chat_for(target.template, target.vocabulary)
    schema = {"properties": {"town": {"type": "string"}, "river": {"type": "string"}}}
    jobs = [
        job(0, target.vocabulary.encode("The old bridge over the river"), 32),
        job(1, target.vocabulary.encode("Tea is"), 32, sampling=Sampling(0.7, top_k=5, seed=3)),
        prepare(
            chat, "Name a town and its river.", response_format=json_format(schema), max_tokens=40
        ).job,
    ]
    engine = cheap_drafts(engine_of(target, drafter=drafter))
    drafted = [run(engine, each) for each in jobs]
    for slot in engine.kv_cache.slots:
        engine.kv_cache.rewind(slot, 0)
    engine = engine_of(target, options=EngineOptions(speculative=False))
    for each, results in zip(jobs, drafted, strict=True):
        assert (
            results.tokens == run(engine, each).tokens and results.all_stats[each.id].accepted > 3
        )
    assert json.loads(target.vocabulary.decode(drafted[2].tokens[0]))
    target.close()
    draft.close()


ONE_OF_EACH_ARCHITECTURE = {
    "llama": lambda: models.gguf(models.SMOLLM2),
    "smollm3": lambda: models.gguf(models.SMOLLM3),
    "qwen3": random_models.random_qwen3,
    "granite": lambda: models.gguf(models.GRANITE),
}


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ALTERNATIVE_ARCHITECTURES)
def test_an_alternative_gets_the_logits_that_it_would_in_a_chain(architecture):
    plan = plan_load(ONE_OF_EACH_ARCHITECTURE[architecture](), EngineOptions(n_gpu_layers=0))
    assert plan.info.architecture == architecture
    model = Model(plan)
    context, prompt = model.context, model.vocabulary.encode("The old bridge over the river")
    *start, last = prompt
    draft, leaves = [300, 400], (Alternative(1, 500), Alternative(0, 600), Alternative(2, 700))
    branches = [[], draft[:1], draft, *([*draft[:depth], token] for depth, token in leaves)]

    def in_a_chain(tokens):
        context.rewind(1, 0)
        return context.decode([SequenceInput(1, 0, [*prompt, *tokens], 1)])[0].copy()

    expected = [in_a_chain(tokens) for tokens in [*branches, [300, 500, 800]]]
    context.decode([SequenceInput(0, 0, start, 0)])
    for _ in range(2):  # The second tree finds the first one's alternatives gone.
        context.rewind(0, len(start))
        tree = SequenceInput(0, len(start), [last, *draft], 3, alternatives=leaves)
        rows = [row.copy() for row in context.decode([tree])]
    context.rewind(0, len(prompt) + 1)
    context.keep_alternative(0, 0)
    assert context.grow(context.cells + 256)
    rows += context.decode([SequenceInput(0, len(prompt) + 2, [800], 1)])
    errors = np.array([[np.abs(row - each).mean() for each in expected] for row in rows])
    model.close()
    # Rounding differs with the order of the cells, but far less than two branches do.
    assert errors.diagonal().max() < errors[~np.eye(len(rows), dtype=bool)].min() / 5


@pytest.mark.heavy
def test_a_draft_is_used_only_if_it_is_on_disk_and_fits(serve, catalogue):
    drafts = {"paired": "small", "absent": "qwen3-4b"}
    catalogue(
        "[models.small]\npath = GGUF\n"
        + "".join(f'[models.{name}]\npath = GGUF\ndraft = "{d}"\n' for name, d in drafts.items())
    )
    server = serve("paired").ready()
    assert server.text(model="absent") and server.log.count("with the draft small") == 1
    cramped = serve("paired", "--max-memory-bytes=600MB", "--n-ctx=2048").ready()
    assert "doesn't fit" in cramped.log and "with the draft" not in cramped.log and cramped.text()
