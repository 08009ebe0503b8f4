"""What ends a reply, and what it may not write."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.banned_words import BannedWords
from simonlm.engine.engine import Engine
from simonlm.engine.generation import Generation
from simonlm.engine.grammar import Compiler
from simonlm.engine.job import TokenOutput
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import END, Phase
from simonlm.request import Sampling
from tests.support.conversation import answer, chat_for, prepare, saying
from tests.support.jobs import cheap_guesses, job
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary("<|im_start|>")
EOS = 256
compiler_of = functools.cache(Compiler)


class Written:
    def __init__(self, asked, script, words=BYTES, options=None):
        start = len(asked.prompt)
        self.context = ScriptedContext(lambda tokens: script(tokens[start:]))
        config = EngineConfig(4096, 4096, 4096, 1)
        engine = cheap_guesses(Engine(self.context, words, config, options or EngineOptions()))
        engine.submit(asked)
        outputs = []
        while engine.busy:
            outputs += engine.step()
        *self.tokens, self.end = outputs
        self.text = b"".join(data for output in outputs for _, data in output.pieces).decode()
        assert all(isinstance(token, TokenOutput) for token in self.tokens)


def reciting(text):
    """A model that writes these very tokens and then ends. Its second choice is always "z"."""
    tokens = [*BYTES.encode(text), EOS]

    def script(written):
        logits = one_hot(tokens[min(len(written), len(tokens) - 1)], BYTES.size)
        logits[ord("z")] = 20
        return logits

    return script


def stopping(*stops, banned=frozenset()):
    return {"text": Phase({stop.encode(): END for stop in stops}, banned=banned)}


def test_no_tokens_at_all_prefills_the_prompt_and_ends_for_length():
    written = Written(job(0, [7] * 90, 0), reciting("abc"))
    assert (written.tokens, written.end.reason, written.context.evaluated) == ([], "length", 90)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"min_tokens": 3}, "a.b.c"),
        ({"min_tokens": 7}, "a.b.czz"),
        ({"stop_tokens": frozenset(b".")}, "a"),
        ({"stop_tokens": frozenset(b"."), "min_tokens": 3}, "azb"),
        ({"phases": stopping("."), "min_tokens": 2}, "a.b"),
        ({"phases": stopping(banned=BYTES.eog_tokens), "stop_tokens": BYTES.eog_tokens}, "a.b.c"),
    ],
)
def test_a_reply_ends_at_a_stop_token_but_never_before_min_tokens(fields, text):
    written = Written(job(0, [7], 20, **fields), reciting("a.b.c"))
    assert (written.text, written.end.reason) == (text, "stop")


def constrained(lark, words=BYTES):
    return {"text": Phase(grammar=compiler_of(words).compile(f"start: {lark}"))}


@pytest.mark.parametrize(("lark", "text"), [("/[a-z]+/", "abzz"), ('"ab"', "ab")])
def test_min_tokens_holds_under_a_grammar_for_as_long_as_that_can_go_on(lark, text):
    asked = job(0, [7], 20, phases=constrained(lark), min_tokens=4)
    assert Written(asked, reciting("ab")).text == text


def test_a_stop_token_that_a_grammar_forces_still_ends_the_reply():
    asked = job(0, [7], 20, phases=constrained('"ab.cd"'), stop_tokens=frozenset(b"."))
    assert Written(asked, reciting("")).text == "ab"


@pytest.mark.parametrize(
    ("said", "stops", "text", "marker"),
    [
        ("<|im_start|>user", ["<|im_start|>"], "", "<|im_start|>"),
        ("a\n<|im_start|>user b", ["\n<|im_start|>user"], "a", "\n<|im_start|>user"),
        ("a\n<|im_start|>us b", ["\n<|im_start|>user"], "a\nus b", ""),
        ("a<|im_start|>b", ["<", "im", "<|im_start|>c"], "ab", ""),
        ("xa<|im_start|>b", ["ab", "<|im_start|>c"], "x", "ab"),
        ("a\n", ["\n<end>"], "a", "\n<end>"),
    ],
)
def test_a_stop_string_sees_a_hidden_token_only_if_it_has_all_of_it(said, stops, text, marker):
    written = Written(job(0, [7], 40, phases=stopping(*stops)), reciting(said))
    assert (written.text, written.end.reason, written.end.marker) == (text, "stop", marker.encode())


@pytest.mark.parametrize(("stop", "text"), [("<end>", "a"), ("b<end>", "ab"), ("x", "azbbz")])
def test_an_ignored_end_token_still_matches_a_stop_string(stop, text):
    asked = job(0, [7], 5, phases=stopping(stop, banned=BYTES.eog_tokens))
    assert Written(asked, reciting("a<end>bb")).text == text


@pytest.mark.parametrize(
    ("said", "stop", "text", "tokens"),
    [
        ("<|im_start|>user", "<|im_start|>", "", 1),
        ("\n<|im_start|>user", "\n<|im_start|>", "", 2),
        ("Hi\n<|im_start|>user\nmore", "\n<|im_start|>user", "Hi", 4),
    ],
)
def test_a_chat_stops_at_a_control_token_even_as_its_first(said, stop, text, tokens):
    words = vocabulary("qwen2")
    reply = prepare(chat_for(template("Qwen-Qwen2.5-7B-Instruct"), words), stop=[stop])
    outcome = answer(reply, words, saying(said, words))
    assert (outcome.text, outcome.reason) == (text, "stop")
    assert outcome.done.usage.completion_tokens == tokens


@given(
    st.lists(st.sampled_from(["a", "b", "\n", "<|im_start|>"]), max_size=10),
    st.lists(st.sampled_from(["aab", "bb", "\n<|im_start|>a", "<|im_start|>b"]), max_size=2),
    st.integers(1, 12),
)
def test_log_probabilities_are_those_of_the_text_in_the_output(said, stops, max_tokens):
    def written(**fields):
        asked = job(0, [7], max_tokens, phases=stopping(*stops), **fields)
        return Written(asked, reciting("".join(said)))

    plain, scored = written(), written(logprobs=0)
    assert [token.id for token in scored.tokens] == [token.id for token in plain.tokens]
    reported = b"".join(token.logprob.token for token in scored.tokens if token.logprob)
    assert reported.decode() == scored.text == plain.text


@pytest.mark.parametrize(
    ("word", "before", "more", "banned"),
    [
        ("cat", "", "cat", True),
        ("cat", "a c", "at", True),
        ("cat", "a", " cat's", True),
        ("cat", "“c", "at”", True),
        ("cat", "a\\nc", "at", True),
        (" cat", "(", "cat", True),
        ("cat", "a", " category", False),
        ("cat", "a", " concat", False),
        ("cat", "é", "cat", True),
        ("cat", "éc", "at", False),
        ("cat", "a", " Cat", False),
        ("cat", "a cat", " is", False),
        ("New York", "in New", " York", True),
        ("—", "a", "—b", True),
        ("猫", "一只", "猫在", True),
    ],
)
def test_a_banned_word_is_matched_whole(word, before, more, banned):
    assert BannedWords([word]).completed_by(before.encode(), more.encode()) == banned


def test_the_last_byte_of_a_character_can_complete_a_banned_word():
    data = "a café".encode()
    assert BannedWords(["café"]).completed_by(data[:-1], data[-1:])


@pytest.mark.parametrize("guess", [False, True])
def test_no_tokenisation_and_no_draft_spells_a_banned_word(guess):
    said = "a concat, a c<|im_start|>at, a cat."
    asked = job(0, [7], 50, banned_words=("cat",), prediction=tuple(BYTES.encode(said)))
    written = Written(asked, reciting(said), options=EngineOptions(guess=guess))
    assert written.text == "a concaz, a caz, a caz."
    assert bool(written.end.stats.accepted) == guess
    assert not written.end.stats.wrote_banned_word


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("lark", "said", "text"),
    [
        ('"cat" | "dog"', "cat", "dog"),
        ('"black cat" | "dog"', "black cat", "dog"),
        ('"category" | "dog"', "category", "category"),
        ('%json {"enum": ["cat", "dog"]}', '"cat"', '"dog"'),
        ('"the cat"', "the cat", "the cat"),
    ],
)
def test_a_grammar_takes_a_way_without_the_banned_word_if_it_has_one(force, lark, said, text):
    words = vocabulary("qwen2")
    asked = job(0, [7], 20, phases=constrained(lark, words), banned_words=("cat",))
    written = Written(asked, saying(said, words), words, EngineOptions(force_tokens=force))
    assert written.text == text
    assert written.end.stats.wrote_banned_word == (text == "the cat")


def test_other_tokens_keep_their_proportions_when_a_word_is_banned():
    logits = np.full(BYTES.size, -50, np.float32)
    logits[list(b"!?.")] = np.log([0.6, 0.3, 0.1])
    asked = job(0, [7], 2000, banned_words=("!",), sampling=Sampling(seed=1))
    text = Written(asked, lambda _: logits, options=EngineOptions(guess=False)).text
    assert "!" not in text and text.count("?") / 2000 == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("fields", "backend"),
    [
        ({"min_tokens": 4}, True),
        ({"banned_words": ("a",)}, False),
        ({"min_tokens": 4, "stop_tokens": frozenset(range(100))}, False),
    ],
)
def test_backend_top_k_is_not_used_where_all_its_candidates_could_be_banned(fields, backend):
    asked = job(0, [7], **fields)
    assert Generation(asked, 0, BYTES, EngineOptions()).candidates_only == backend


def test_a_thought_has_one_budget_for_all_its_visits():
    phases = {
        "text": Phase({b"(": "thought"}),
        "thought": Phase({b")": "text"}, budget=5, closing=tuple(b")")),
    }
    written = Written(job(0, [7], 20, phases=phases), reciting("(ab)(cdef"))
    assert bytes(token.id for token in written.tokens) == b"(ab)(cd)f"


def test_a_model_cannot_dodge_a_ban_by_leaving_out_the_space():
    words = vocabulary("qwen2")
    options = [words.encode(text)[0] for text in (" Paris", "Paris", " Lyon")]

    def script(written):
        logits = one_hot(words.encode(" of")[0], words.size)
        logits[options] = [90, 80, 70] if written else 0
        return logits

    assert Written(job(0, [7], 2, banned_words=("Paris",)), script, words).text == " of Lyon"
