"""Each tool-call format accepts and parses the calls that its real chat template renders."""

import json
from functools import partial
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simonlm.chat.template import Template, Turn
from simonlm.chat.tools.call_parser import CallParser
from simonlm.chat.tools.detection import detect_tool_support
from simonlm.request import ToolCall
from tests.support.conversation import answer, babbling, chat_for, prepare, saying, tool
from tests.support.scripted import ByteVocabulary
from tests.support.vocabularies import template, vocabulary, vocabulary_in

BYTES = ByteVocabulary()
FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "Qwen3-Coder": "QwenXml",
    "Qwen3.5-4B": "QwenXml",
    "google-gemma-4-31B-it": "Gemma4",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "MistralList",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
}
POINT = {"type": "object", "properties": {"y": {"type": "number"}, "X": {"type": "string"}}}
FIELDS = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "unit": {"enum": ["°C", "°F"]},
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    "points": {"type": "array", "items": POINT},
    "free": {"type": "object"},
}
TOOLS = [tool("get", FIELDS, ["text", "count"]), tool("get_time")]
ARGUMENTS = {
    "text": '\n a "b" \\ {c}, 🦙\n</tool_call> <b>\n',
    "digits": "007",
    "unit": "°F",
    "count": -12,
    "exact": False,
    "note": None,
    "either": 3,
    "points": [{"y": 1.5, "X": "}"}, {}],
    "free": {"a": [True, None, "x"]},
}
CALLS = [("get", ARGUMENTS), ("get_time", {})]


def written_by_template(name, calls):
    """The calls as the template writes them, from the first opener up to the end of the turn."""
    chat_template = Template(template(name), "", "<eos>")
    call_format = detect_tool_support(chat_template).format
    made = tuple(ToolCall("abcdefgh1", *call) for call in calls)
    text = chat_template.render(
        [Turn("user", "QUESTION"), Turn("assistant", "", calls=made)],
        {"tools": [tool("get", description="")]},
        reply=False,
    ).partition("QUESTION")[2]
    text = text[text.index(call_format.bare_opener or call_format.opener) :]
    for end in ("<|im_end|>", "<|eot_id|>", "<eos>", "<|tool_response>"):
        text = text.partition(end)[0]
    return text


def calls_from(text, name, vocab=BYTES, **fields):
    chat = chat_for(template(name), vocab, 2**15)
    reply = prepare(chat, tools=TOOLS, think=False, max_tokens=900, **fields)
    outcome = answer(reply, vocab, saying(text, vocab))
    assert (outcome.text, outcome.reason, outcome.done.warnings) == ("", "tool_calls", ())
    return [(name, json.loads(arguments)) for name, arguments in outcome.calls]


def expected_for(name):
    return CALLS[:1] if FORMATS[name] == "Llama3" else CALLS


@pytest.mark.parametrize(("name", "expected"), FORMATS.items())
def test_the_format_is_recognised_from_the_template(name, expected):
    support = detect_tool_support(Template(template(name), "", ""))
    assert type(support.format).__name__ == expected
    assert support.lists_tools and support.writes_calls


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_templates_calls_are_accepted_and_parsed_byte_by_byte(name, tool_choice):
    calls = expected_for(name)
    assert calls_from(written_by_template(name, calls), name, tool_choice=tool_choice) == calls


@pytest.mark.parametrize(
    ("name", "vocab_name"),
    [
        ("google-gemma-4-31B-it", "gemma-4"),
        ("Qwen-Qwen3-0.6B", "qwen2"),
        ("Qwen3.5-4B", "qwen2"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "phi-3"),
    ],
)
def test_calls_are_parsed_in_real_vocabularies(name, vocab_name):
    calls = [("get", {"text": "a 🦙\n", "count": 1}), CALLS[1]][: len(expected_for(name))]
    assert calls_from(written_by_template(name, calls), name, vocabulary(vocab_name)) == calls


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_calls_are_parsed_where_tool_call_is_one_token(name, smollm3):
    vocab = vocabulary_in(smollm3)
    assert len(vocab.encode("<tool_call>")) == 1
    assert calls_from(written_by_template(name, CALLS), name, vocab) == CALLS


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "Mistral-Small-3.2-24B-Instruct-2506"])
def test_calls_are_parsed_where_the_markers_are_control_tokens(name):
    markers = ["<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
    vocab = ByteVocabulary(*markers)
    assert calls_from(written_by_template(name, CALLS), name, vocab) == CALLS


@pytest.mark.parametrize("name", {kind: name for name, kind in FORMATS.items()}.values())
@settings(max_examples=30)
@given(
    # Gemma 4's format can't hold its own string delimiter.
    text=st.text('a"\\{},:\n<|>/🦙').filter(lambda text: '<|"|>' not in text),
    cuts=st.lists(st.integers(0, 400), max_size=30),
)
def test_a_call_parses_the_same_however_it_is_chunked(name, text, cuts):
    call_format = detect_tool_support(Template(template(name), "", "")).format
    arguments = ARGUMENTS | {"text": text}
    data = (
        call_format.write(ToolCall("abcdefgh1", "get", arguments))
        .removeprefix(call_format.opener)
        .encode()
    )
    call = CallParser(partial(call_format.parse, tools={"get": TOOLS[0]["function"]["parameters"]}))
    cuts = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    parsed = "".join(call.feed(data[start:end]) for start, end in pairwise(cuts))
    assert (call.name, json.loads(parsed)) == ("get", arguments)


@pytest.mark.parametrize("name", {kind: name for name, kind in FORMATS.items()}.values())
def test_random_logits_still_give_valid_calls(name):
    fields = {key: FIELDS[key] for key in ("unit", "count", "exact")}
    fields["points"] = {"type": "array", "items": {"properties": {"y": {"enum": [1, None]}}}}
    offered = tool("get", fields, ["count"])
    chat, finished = chat_for(template(name), BYTES, 2**15), 0
    for seed in range(8):
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 500}
        reply = prepare(chat, tools=[offered], think=False, **options)
        outcome = answer(reply, BYTES, babbling(seed, BYTES))
        if outcome.reason == "tool_calls":
            ((_, arguments),) = outcome.calls
            jsonschema.validate(json.loads(arguments), offered["function"]["parameters"])
            finished += 1
    assert finished > 4


def test_llamas_tag_before_a_call_is_optional():
    text = '<|python_tag|>{"name": "get_time", "parameters": {}}'
    name = "meta-llama-Llama-3.1-8B-Instruct"
    assert calls_from(text, name, vocabulary("llama-bpe")) == [("get_time", {})]
