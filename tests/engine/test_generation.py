"""Stop conditions, banned words and phase budgets, on a scripted model."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.engine import Engine
from simonlm.engine.generation import Generation
from simonlm.engine.grammar import GrammarCompiler
from simonlm.engine.job import TokenOutput
from simonlm.engine.memory_plan import EngineConfig
from simonlm.engine.options import EngineOptions
from simonlm.engine.phases import END, Phase
from simonlm.request import Sampling
from tests.support.conversation import answer, chat_for, prepare, saying
from tests.support.jobs import cheap_drafts, job
from tests.support.scripted import ByteVocabulary, ScriptedContext, one_hot
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary("<|im_start|>")
EOS = 256
compiler_of = functools.cache(GrammarCompiler)


class Reply:
    """Runs one job to its end, and holds its tokens, text and `FinishOutput`."""

    def __init__(self, request, script, vocab=BYTES, options=None):
        start = len(request.prompt)
        self.context = ScriptedContext(lambda tokens: script(tokens[start:]))
        config = EngineConfig(4096, 4096, 4096, 1)
        engine = cheap_drafts(Engine(self.context, vocab, config, options or EngineOptions()))
        engine.submit(request)
        outputs = []
        while engine.busy:
            outputs += engine.step()
        *self.tokens, self.end = outputs
        self.text = b"".join(data for output in outputs for _, data in output.pieces).decode()
        assert all(isinstance(token, TokenOutput) for token in self.tokens)


def script_for(text):
    """A model that generates exactly this text and then EOS. Its second-best token is "z"."""
    tokens = [*BYTES.encode(text), EOS]

    def script(generated):
        logits = one_hot(tokens[min(len(generated), len(tokens) - 1)], BYTES.size)
        logits[ord("z")] = 20
        return logits

    return script


def stop_phases(*stops, banned=frozenset()):
    return {"text": Phase({stop.encode(): END for stop in stops}, banned=banned)}


def test_zero_max_tokens_prefills_the_prompt_and_finishes_with_length():
    result = Reply(job(0, [7] * 90, 0), script_for("abc"))
    assert (result.tokens, result.end.reason, result.context.evaluated) == ([], "length", 90)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"min_tokens": 3}, "a.b.c"),
        ({"min_tokens": 7}, "a.b.czz"),
        ({"stop_tokens": frozenset(b".")}, "a"),
        ({"stop_tokens": frozenset(b"."), "min_tokens": 3}, "azb"),
        ({"phases": stop_phases("."), "min_tokens": 2}, "a.b"),
        (
            {"phases": stop_phases(banned=BYTES.eog_tokens), "stop_tokens": BYTES.eog_tokens},
            "a.b.c",
        ),
    ],
)
def test_a_reply_ends_at_a_stop_token_but_never_before_min_tokens(fields, text):
    result = Reply(job(0, [7], 20, **fields), script_for("a.b.c"))
    assert (result.text, result.end.reason) == (text, "stop")


def constrained(lark, vocab=BYTES):
    return {"text": Phase(grammar=compiler_of(vocab).compile(f"start: {lark}"))}


@pytest.mark.parametrize(("lark", "text"), [("/[a-z]+/", "abzz"), ('"ab"', "ab")])
def test_min_tokens_holds_for_as_long_as_the_grammar_can_continue(lark, text):
    request = job(0, [7], 20, phases=constrained(lark), min_tokens=4)
    assert Reply(request, script_for("ab")).text == text


@pytest.mark.parametrize(
    ("first_try", "written", "stop", "text"),
    [
        ("[5555,", "[0.5,0]", "0", "[0.5,"),
        ("[0", "[0.25,0.5]", "2", "[0.25,0.5]"),
        ("[0", "[0.255,0]", "5", "[0.25"),
    ],
    ids=["rolled back", "committed late", "committed across the minimum"],
)
def test_a_stop_string_never_matches_before_min_tokens_in_a_number(first_try, written, stop, text):
    def script(generated):
        logits = script_for(written if generated[1:2] == [ord("0")] else first_try)(generated)
        logits[ord("0")] = max(logits[ord("0")], 21)
        return logits

    schema = '{"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}}'
    grammar = compiler_of(BYTES).compile(f"start: %json {schema}", True)
    phases = {"text": Phase({stop.encode(): END}, grammar=grammar)}
    assert Reply(job(0, [7], 20, phases=phases, min_tokens=5), script).text == text


def test_a_stop_token_that_a_grammar_forces_still_ends_the_reply():
    request = job(0, [7], 20, phases=constrained('"ab.cd"'), stop_tokens=frozenset(b"."))
    assert Reply(request, script_for("")).text == "ab"


@pytest.mark.parametrize(
    ("scripted", "stops", "text", "marker"),
    [
        ("<|im_start|>user", ["<|im_start|>"], "", "<|im_start|>"),
        ("a\n<|im_start|>user b", ["\n<|im_start|>user"], "a", "\n<|im_start|>user"),
        ("a\n<|im_start|>us b", ["\n<|im_start|>user"], "a\nus b", ""),
        ("a<|im_start|>b", ["<", "im", "<|im_start|>c"], "ab", ""),
        ("xa<|im_start|>b", ["ab", "<|im_start|>c"], "x", "ab"),
        ("a\n", ["\n<end>"], "a", "\n<end>"),
    ],
)
def test_a_stop_string_matches_a_hidden_token_only_if_it_contains_it_whole(
    scripted, stops, text, marker
):
    result = Reply(job(0, [7], 40, phases=stop_phases(*stops)), script_for(scripted))
    assert (result.text, result.end.reason, result.end.marker) == (text, "stop", marker.encode())


@pytest.mark.parametrize(("stop", "text"), [("<end>", "a"), ("b<end>", "ab"), ("x", "azbbz")])
def test_an_ignored_end_token_still_matches_a_stop_string(stop, text):
    request = job(0, [7], 5, phases=stop_phases(stop, banned=BYTES.eog_tokens))
    assert Reply(request, script_for("a<end>bb")).text == text


@pytest.mark.parametrize(
    ("scripted", "stop", "text", "tokens"),
    [
        ("<|im_start|>user", "<|im_start|>", "", 1),
        ("\n<|im_start|>user", "\n<|im_start|>", "", 2),
        ("Hi\n<|im_start|>user\nmore", "\n<|im_start|>user", "Hi", 4),
    ],
)
def test_a_chat_stops_at_a_control_token_even_if_it_comes_first(scripted, stop, text, tokens):
    vocab = vocabulary("qwen2")
    reply = prepare(chat_for(template("Qwen-Qwen2.5-7B-Instruct"), vocab), stop=[stop])
    outcome = answer(reply, vocab, saying(scripted, vocab))
    assert (outcome.text, outcome.reason) == (text, "stop")
    assert outcome.done.usage.completion_tokens == tokens


@given(
    st.lists(st.sampled_from(["a", "b", "\n", "<|im_start|>"]), max_size=10),
    st.lists(st.sampled_from(["aab", "bb", "\n<|im_start|>a", "<|im_start|>b"]), max_size=2),
    st.integers(1, 12),
)
def test_log_probabilities_are_those_of_the_text_in_the_output(scripted, stops, max_tokens):
    def generate(**fields):
        request = job(0, [7], max_tokens, phases=stop_phases(*stops), **fields)
        return Reply(request, script_for("".join(scripted)))

    plain, scored = generate(), generate(logprobs=0)
    assert [token.id for token in scored.tokens] == [token.id for token in plain.tokens]
    reported = b"".join(token.logprob.token for token in scored.tokens if token.logprob)
    assert reported.decode() == scored.text == plain.text


@pytest.mark.parametrize("speculative", [False, True])
def test_no_tokenisation_and_no_draft_spells_a_banned_word(speculative):
    scripted = "a concat, a c<|im_start|>at, a cat."
    request = job(0, [7], 50, banned_words=("cat",), prediction=tuple(BYTES.encode(scripted)))
    result = Reply(request, script_for(scripted), options=EngineOptions(speculative=speculative))
    assert result.text == "a concaz, a caz, a caz."
    assert bool(result.end.stats.accepted) == speculative
    assert not result.end.stats.wrote_banned_word


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("lark", "scripted", "text"),
    [
        ('"cat" | "dog"', "cat", "dog"),
        ('"black cat" | "dog"', "black cat", "dog"),
        ('"category" | "dog"', "category", "category"),
        ('%json {"enum": ["cat", "dog"]}', '"cat"', '"dog"'),
        ('"the cat"', "the cat", "the cat"),
    ],
)
def test_a_grammar_avoids_a_banned_word_if_it_has_an_alternative(force, lark, scripted, text):
    vocab = vocabulary("qwen2")
    request = job(0, [7], 20, phases=constrained(lark, vocab), banned_words=("cat",))
    result = Reply(request, saying(scripted, vocab), vocab, EngineOptions(force_tokens=force))
    assert result.text == text
    assert result.end.stats.wrote_banned_word == (text == "the cat")


def test_other_tokens_keep_their_proportions_when_a_word_is_banned():
    logits = np.full(BYTES.size, -50, np.float32)
    logits[list(b"!?.")] = np.log([0.6, 0.3, 0.1])
    request = job(0, [7], 2000, banned_words=("!",), sampling=Sampling(seed=1))
    text = Reply(request, lambda _: logits, options=EngineOptions(speculative=False)).text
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
    request = job(0, [7], **fields)
    assert Generation(request, 0, BYTES, EngineOptions()).candidates_only == backend


def test_a_reasoning_budget_covers_all_visits_to_the_phase():
    phases = {
        "text": Phase({b"(": "reasoning"}),
        "reasoning": Phase({b")": "text"}, budget=5, closing=tuple(b")")),
    }
    result = Reply(job(0, [7], 20, phases=phases), script_for("(ab)(cdef"))
    assert bytes(token.id for token in result.tokens) == b"(ab)(cd)f"


def test_a_model_cannot_dodge_a_ban_by_leaving_out_the_space():
    vocab = vocabulary("qwen2")
    options = [vocab.encode(text)[0] for text in (" Paris", "Paris", " Lyon")]

    def script(generated):
        logits = one_hot(vocab.encode(" of")[0], vocab.size)
        logits[options] = [90, 80, 70] if generated else 0
        return logits

    assert Reply(job(0, [7], 2, banned_words=("Paris",)), script, vocab).text == " of Lyon"
