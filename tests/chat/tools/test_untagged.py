"""Calls that Qwen2.5-Coder writes without `<tool_call>`, and JSON that is not a call."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simonlm.chat.tools.untagged import UntaggedCall, UntaggedCalls
from tests.support.conversation import answer, chat_for, json_format, prepare, saying, tool
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import template

BYTES = ByteVocabulary()
TOOLS = [tool("write", {"text": {"type": "string"}}), tool("now")]
ARGUMENTS = {"text": "```\n} 🦙 </tools>"}
WRITE = json.dumps({"name": "write", "arguments": ARGUMENTS})
PRETTY = json.dumps({"name": "write", "arguments": ARGUMENTS}, indent=2)
NOW = '{"name":"now","arguments":{}}'
ONE_CALL = [
    WRITE,
    PRETTY + "\n",
    json.dumps({"arguments": ARGUMENTS, "name": "write"}),
    f"```json\n{PRETTY}\n```",
    f"```\n{WRITE}\n```\n",
    f"```json\n{WRITE}",
    f"<tools>\n{WRITE}\n</tools>",
    f"```xml\n<tools>{WRITE}</tools>\n```",
    f"{WRITE}\n</tool_call>",
]
TWO_CALLS = [
    f"{WRITE}\n{NOW}",
    f"<tools>\n[{WRITE}, {NOW}]\n</tools>",
    f"<tools>\n{WRITE}\n{NOW}\n</tools>",
    f"```json\n{WRITE}\n```\n\n```json\n{NOW}\n```",
    f'{WRITE}\n<tool_call>\n{{"name": "now", "arguments": {{}}}}\n</tool_call>',
]
NO_CALLS = [
    '{"name": "Ada", "arguments": {}}',
    '```json\n{"name": "now", "age": 3}\n```\n',
    '{"name": "now"}',
    '{"name": "now", "arguments": [1]}',
    '{"name": "now", "arguments": {}, "more": 1}',
    '{"name": "now", "arguments": {"a": NaN}}',
    '{"name": "now", "arguments": {"a": "\\ud800"}}',
    '{"name": "now", "arguments": {',
    f"[{NOW}, 1]",
    f"Write {NOW} to call it.",
    f"```python\n{NOW}\n```",
    f'{{"examples": [\n{NOW}\n]}}',
    f"Like this:\n\n    {NOW}",
    "<tools>a hammer</tools>\n\n[a link](x)\n``",
    " \n",
]


def reply_to(output, name="Qwen-Qwen2.5-7B-Instruct", **fields):
    reply = prepare(chat_for(name and template(name), BYTES), **{"tools": TOOLS} | fields)
    return answer(reply, BYTES, saying(output, BYTES))


def calls_in(outcome):
    return [(name, json.loads(arguments)) for name, arguments in outcome.calls]


@pytest.mark.parametrize("output", ONE_CALL)
@pytest.mark.parametrize("before", ["", "Let me see.\n\n", "```sh\nls\n```\n"])
def test_json_that_names_a_tool_is_a_call(before, output):
    outcome = reply_to(before + output)
    assert (outcome.text, calls_in(outcome)) == (before.rstrip(), [("write", ARGUMENTS)])
    assert (outcome.reason, outcome.done.warnings) == ("tool_calls", ())


@pytest.mark.parametrize("output", TWO_CALLS)
def test_there_may_be_several_calls_unless_the_request_allows_one(output):
    assert calls_in(reply_to(output)) == [("write", ARGUMENTS), ("now", {})]
    outcome = reply_to(output + "\nDone.", parallel_tool_calls=False)
    assert (outcome.text, calls_in(outcome)) == ("", [("write", ARGUMENTS)])


@pytest.mark.parametrize("output", NO_CALLS)
def test_json_that_is_not_a_call_stays_text(output):
    outcome = reply_to(output)
    assert (outcome.text, outcome.calls, outcome.reason) == (output, [], "stop")


def test_text_after_a_call_is_kept_only_from_a_model_that_knows_tools():
    assert reply_to(f"{NOW}\nDone.").text == "Done."
    outcome = reply_to(f"{NOW}\nIt is noon.\n{WRITE}", None)
    assert (outcome.text, outcome.calls) == ("", [("now", "{}")])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tool_choice": "none"},
        {"name": "Qwen-Qwen3-0.6B"},
        {"response_format": json_format({"type": "object"})},
    ],
)
def test_json_stays_text_where_no_untagged_call_is_expected(fields):
    output = '{"name": "now", "arguments": {}}'
    assert reply_to(output, **fields).text == output


def test_arguments_that_break_the_schema_carry_a_warning():
    (warning,) = reply_to('{"name": "write", "arguments": {"text": 1}}').done.warnings
    assert warning.startswith("the call to write breaks `type`")


def test_other_json_is_held_back_only_until_its_first_key():
    text = '```json\n{"title'
    assert "".join(UntaggedCalls(["now"]).add(text)) == text


@settings(max_examples=200)
@given(
    parts=st.lists(st.sampled_from([*ONE_CALL, *NO_CALLS, "\n", "\n\n", "a"]), max_size=4),
    cuts=st.lists(st.integers(0, 300), max_size=20),
)
def test_the_text_and_calls_are_the_same_however_the_output_is_chunked(parts, cuts):
    text = "".join(parts)

    def split(cuts):
        finder = UntaggedCalls(["write", "now"])
        found = [each for a, b in pairwise([0, *cuts, len(text)]) for each in finder.add(text[a:b])]
        found += finder.add("", final=True)
        calls = [each for each in found if isinstance(each, UntaggedCall)]
        return "".join(each for each in found if isinstance(each, str)), calls

    rest, calls = split([])
    assert split(sorted(cut for cut in cuts if cut < len(text))) == (rest, calls)
    assert calls or rest == text
