"""Choices, regular expressions and grammars, together with reasoning and tool calls."""

import pytest

from simonlm.errors import BadRequest
from simonlm.request import Constraint, Message, Raw, Schema, Tool
from tests.support.conversation import (
    answer,
    chat_for,
    json_format,
    prepare,
    prepare_request,
    prompt_text,
    saying,
)
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import small_vocabulary, template

BYTES = ByteVocabulary()
QWEN3 = "Qwen-Qwen3-0.6B"
REASONING = "<think>Hm.</think>\n\n"
TAGS = 'root ::= "<" [a-z]+ ">" root?'
# A scenario is a template, the request's fields, and what the model writes before its answer.
SCENARIOS = {
    "no thinking": ("Qwen-Qwen2.5-7B-Instruct", {}, ""),
    "thinking off": (QWEN3, {"think": False}, ""),
    "reasoning skipped": (QWEN3, {}, ""),
    "after reasoning": (QWEN3, {}, REASONING),
    "opened by the template": ("Qwen3.5-4B", {}, "Hm.</think>\n\n"),
    "completion": (None, {"messages": Raw("x")}, ""),
}
ANSWERS = [
    ({"choices": ("yes", "no")}, "no"),
    ({"choices": (" yes", "yes")}, " yes"),
    ({"choices": (" yes", "yes")}, "yes"),
    ({"choices": ("<", "<b>")}, "<"),
    ({"choices": ("</think>", "no")}, "</think>"),
    ({"choices": ("", "no")}, ""),
    ({"regex": r"\n +[a-z]+"}, "\n  ab"),
    ({"regex": " *"}, "  "),
    ({"regex": "[0-9]*"}, ""),
    ({"regex": "[0-9]*"}, "12"),
    ({"grammar": TAGS}, "<title><b>"),
]


def reply_to(output, name, vocab=BYTES, **fields):
    reply = prepare_request(chat_for(name and template(name), vocab), max_tokens=200, **fields)
    return answer(reply, vocab, saying(output, vocab))


@pytest.mark.parametrize("tags_are_tokens", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_any_answer_that_a_constraint_allows_arrives_as_it_was_written(scenario, tags_are_tokens):
    vocab = small_vocabulary(("<|im_end|>",), ("<think>", "</think>")) if tags_are_tokens else BYTES
    name, fields, before = SCENARIOS[scenario]
    for spec, text in ANSWERS:
        constraint = Constraint("field", **spec)
        outcome = reply_to(before + text, name, vocab, constraint=constraint, **fields)
        assert (outcome.text, outcome.reason, outcome.done.warnings) == (text, "stop", ()), spec
        assert outcome.reasoning == ("Hm." if before else ""), spec


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    "output", ["Hello.", "", "</think>Hello.", f"{REASONING}{REASONING}Hello."]
)
def test_no_other_answer_gets_through(scenario, output):
    name, fields, before = SCENARIOS[scenario]
    constraint = Constraint("field", regex="[0-9]{3}")
    text = reply_to(before + output, name, constraint=constraint, **fields).text
    assert text.isdigit() and len(text) == 3


def test_a_model_that_does_not_think_may_answer_with_the_tag():
    constraint = Constraint("field", regex="<think>[a-z]")
    assert reply_to("<think>a", None, constraint=constraint).text == "<think>a"


def test_a_constraint_binds_only_the_new_text_of_a_continued_message():
    messages = [Message("user", "Is it?"), Message("assistant", "Answer:")]
    constraint = Constraint("field", (" yes", " no"))
    reply = prepare_request(chat_for(template(QWEN3), BYTES), messages, constraint=constraint)
    outcome = answer(reply, BYTES, saying(" nope", BYTES))
    assert prompt_text(reply, BYTES).endswith("Answer:")
    assert (outcome.text, outcome.done.warnings) == (" no", ())


@pytest.mark.parametrize("before", ["", REASONING])
def test_with_tools_the_reply_is_a_call_or_the_constrained_answer(before):
    fields = {
        "tools": (Tool("now", "", Schema({"type": "object"})),),
        "constraint": Constraint("field", grammar=TAGS),
    }
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    assert reply_to(before + call, QWEN3, **fields).calls == [("now", "{}")]
    assert reply_to(before + "<top>", QWEN3, **fields).text == "<top>"


def test_a_completion_follows_a_schema_and_its_prompt_stays_as_it_is():
    fields = {"schema": Schema({"const": [1, 2]})}
    reply = prepare_request(chat_for(None, BYTES), Raw("x"), **fields)
    assert bytes(reply.job.prompt) == b"x"
    assert answer(reply, BYTES, saying("Hello.", BYTES)).text == "[1, 2]"


def test_a_choice_that_a_stop_string_cuts_short_carries_a_warning():
    outcome = reply_to("a b", QWEN3, constraint=Constraint("field", ("a b",)), stop=(" ",))
    assert outcome.done.warnings == ("the answer is none of `field`",)


def test_a_banned_word_that_a_constraint_requires_carries_a_warning():
    outcome = reply_to(
        "no", QWEN3, constraint=Constraint("field", ("no",)), banned_words=("no",), think=False
    )
    assert outcome.text == "no" and "banned word" in outcome.done.warnings[0]


def test_a_broken_constraint_is_refused_by_its_fields_name():
    with pytest.raises(BadRequest) as refusal:
        reply_to("", None, constraint=Constraint("guided_regex", regex="("))
    assert refusal.value.param == "guided_regex"


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"])
def test_a_format_only_adds_to_the_prompt_and_keeps_the_default_system_prompt(name):
    chat = chat_for(template(name), BYTES)

    def prompt(question, **fields):
        return prompt_text(prepare(chat, question, **fields), BYTES)

    json_mode = {"response_format": {"type": "json_object"}}
    assert prompt("Hi, in JSON.", **json_mode) == prompt("Hi, in JSON.")
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {}}}
    named, unnamed = "Her name and age, as JSON?", "Her name and page, as JSON?"
    assert prompt(named, response_format=json_format(person)) == prompt(named)
    assert '"age"' in prompt(unnamed, response_format=json_format(person))
    person["properties"]["age"] = {"description": "In months."}
    assert "In months." in prompt(named, response_format=json_format(person))
    plain, asked = prompt("Hi"), prompt("Hi", **json_mode)
    default = "You are a helpful assistant.\n\n" if "You are" in plain else "system\n"
    assert f"{default}Answer with a JSON object.<|im_end|>" in asked
