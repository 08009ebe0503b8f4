"""`tools` and `tool_choice` in whole requests, with a scripted model."""

import pytest

from simonlm.errors import BadRequest
from simonlm.events import CallArguments
from tests.support.conversation import (
    answer,
    called,
    chat_for,
    json_format,
    prepare,
    prompt_text,
    result,
    saying,
    tool,
)
from tests.support.scripted import ByteVocabulary
from tests.support.server import user
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary()
TOOLS = [tool("add", {"a": {"type": "integer"}}), tool("now")]
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
LOOP = [*user("Hi"), *[called(("1", "now", "{}")), result("1", "noon")] * 3]


def named(name):
    return {"type": "function", "function": {"name": name}}


def reply_to(output, messages="Hi", vocab=BYTES, loop_limit=None, **fields):
    chat = chat_for(template("Qwen-Qwen3-0.6B"), vocab, tool_loop_limit=loop_limit)
    reply = prepare(chat, messages, **{"tools": TOOLS, "max_tokens": 400} | fields)
    return answer(reply, vocab, saying(output, vocab))


def test_reasoning_text_and_calls_are_separated():
    outcome = reply_to(f"<think>Use {ADD}?</think>\n\nLet me see.\n{ADD}\n{NOW}\nDone.")
    assert (outcome.reasoning, outcome.text) == (f"Use {ADD}?", "Let me see.Done.")
    assert (outcome.calls, outcome.reason) == ([("add", '{"a": 1}'), ("now", "{}")], "tool_calls")
    assert sum(isinstance(event, CallArguments) for event in outcome.events) > 5


def test_in_auto_the_model_may_just_answer():
    outcome = reply_to("Hello <tool> there.")
    assert (outcome.text, outcome.calls, outcome.reason) == ("Hello <tool> there.", [], "stop")


@pytest.mark.parametrize("output", ["Hello.", "<think>Hm.</think>Hello.", f"{ADD}{ADD}"])
def test_a_named_tool_is_called_once_whatever_the_model_wants(output):
    outcome = reply_to(output, tool_choice=named("now"))
    assert (outcome.text, outcome.calls, outcome.reason) == ("", [("now", "{}")], "tool_calls")


def test_allowed_tools_narrow_the_choice():
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("now")]}}
    assert reply_to(ADD, tool_choice=allowed).calls == [("now", "{}")]


def test_without_parallel_calls_the_first_ends_the_reply():
    assert reply_to(f"{ADD}\n{NOW}", parallel_tool_calls=False).calls == [("add", '{"a": 1}')]


@pytest.mark.parametrize("output", [NOW, f"So:{NOW}"])
def test_tool_choice_none_gives_no_call_and_no_markup(output):
    outcome = reply_to(output, LOOP, tool_choice="none", think=False)
    assert outcome.text and "tool_call" not in outcome.text
    assert (outcome.calls, outcome.reason) == ([], "stop")


def test_stop_strings_never_apply_inside_a_call():
    outcome = reply_to(f"So{ADD}", stop=["tool", "\n", "}", "1"])
    assert (outcome.text, outcome.calls) == ("So", [("add", '{"a": 1}')])


def test_a_call_that_is_cut_off_finishes_with_length():
    outcome = reply_to(ADD, max_tokens=ADD.index("1"))
    assert (outcome.calls, outcome.reason) == ([("add", '{"a": ')], "length")


def test_a_call_that_is_cut_inside_its_name_carries_a_warning():
    outcome = reply_to(ADD, max_tokens=ADD.index("dd"))
    assert (outcome.calls, outcome.reason) == ([], "length")
    assert outcome.done.warnings == ("a call was cut off before its name; raise `max_tokens`",)


def test_a_token_that_runs_past_the_opener_cannot_break_the_call():
    vocab = vocabulary("qwen2")
    assert vocab.piece(vocab.encode('<tool_call>{"')[-1]) == b'>{"'
    outcome = reply_to('<tool_call>{"x', vocab=vocab, tools=TOOLS[1:])
    assert outcome.calls == [("now", "{}")]


@pytest.mark.parametrize(
    ("output", "text", "calls"), [(NOW, "", 1), ("[]", "[]", 0), ("No", "", 1)]
)
def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(output, text, calls):
    outcome = reply_to(output, response_format=json_format({"const": []}), think=False)
    assert (outcome.text, len(outcome.calls), outcome.done.warnings) == (text, calls, ())


def test_a_loop_at_the_limit_is_answered_in_text():
    assert reply_to(NOW, LOOP, loop_limit=4).calls
    assert reply_to(NOW, [*LOOP[:-1], result("1", "later")], loop_limit=3).calls
    assert reply_to(NOW, LOOP, loop_limit=3, tool_choice="required").calls
    outcome = reply_to(NOW, LOOP, loop_limit=3, think=False)
    assert outcome.text and not outcome.calls and "3 times" in outcome.done.warnings[0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [tool('a"b')]}, "tools"),
        ({"tool_choice": named("nope")}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("a", {"b": {"uniqueItems": True}}, strict=True)]}, "tools[0]"),
    ],
)
def test_a_bad_tool_or_choice_is_refused(fields, param):
    with pytest.raises(BadRequest) as refusal:
        reply_to("", **fields)
    assert refusal.value.param == param


MALFORMED = [
    {"type": "str"},
    {"type": "string", "required": True, "pattern": "(?<=a)b\\1"},
    {"$ref": "https://example.invalid/a.json"},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"oneOf": [{"type": "object"}, {"properties": {"a": True}}]},
    {"type": "array", "items": 7, "minItems": "1"},
    {"properties": ["a"], "anyOf": {}, "enum": 1, "$id": 3},
    {"$ref": "#/properties/x"},
    True,
    None,
]


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_malformed_schemas_in_tools_that_are_not_strict_never_fail_a_request(name):
    odd = [tool(f"odd{n}", {"x": schema}) for n, schema in enumerate(MALFORMED)]
    plain = [tool(f"plain{n}", {f"key{n}": {"type": "string"}}) for n in range(90)]
    reply = prepare(chat_for(template(name), BYTES, 2**16), tools=odd + plain)
    assert "odd9" in prompt_text(reply, BYTES) and "call" in reply.job.phases


def test_what_a_grammar_cannot_enforce_in_a_call_is_a_warning():
    tools = [tool("add", {"a": {"type": "integer", "not": {"const": 1}}})]
    assert reply_to(ADD, tools=tools).done.warnings == ("the call to add breaks `not` at $.a",)


def test_a_hosted_tool_is_left_out_with_a_warning():
    outcome = reply_to(NOW, tools=[{"type": "web_search"}, *TOOLS])
    assert outcome.calls and "web_search" in outcome.done.warnings[0]
