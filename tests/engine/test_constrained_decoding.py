"""A grammar keeps what the model would have written. Python's JSON parser gives the right value."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from simonlm.events import Text
from tests.support.conversation import answer, chat_for, json_format, prepare, saying, tool
from tests.support.scripted import ByteVocabulary, one_hot
from tests.support.vocabularies import template, vocabulary

BYTES = ByteVocabulary()
PLAIN = "microsoft-Phi-3.5-mini-instruct"
FIELDS = {
    "dish": {"type": "string", "maxLength": 14},
    "unit": {"enum": ["kg/m³", "°C"]},
    "größe": {"type": "string", "pattern": "^[a-zé]+/[0-9]$"},
    "link": {"type": "string", "format": "uri"},
    "rate": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "count": {"type": "integer", "minimum": 1000},
    "points": {"type": "array", "items": {"type": "array", "items": {"type": "number"}}},
    "free": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
VALUE = {
    "dish": 'crème 🦙 "b"\n\x7f',
    "unit": "kg/m³",
    "größe": "café/7",
    "link": "https://example.org/a/b",
    "rate": 0.005,
    "count": 25000,
    "points": [[1, -2.5], []],
    "free": {"clé/": [True, None, {}], "": "a,  b: c"},
}
NUMBER_FORMS = {0.005: ["5e-3", "0.0050", "5.0E-03"], 25000: ["2.5e4", "25000.0", "25E+3"]}
CALL_LAYOUTS = {
    "Qwen-Qwen2.5-7B-Instruct": ('<tool_call>~{~"name"~:~"f"~,~"arguments"~:~%s~}~</tool_call>'),
    "meta-llama-Llama-3.1-8B-Instruct": '<|python_tag|>~{~"name"~:~"f"~,~"parameters"~:~%s~}',
    "mistralai-Mistral-Nemo-Instruct-2407": '[TOOL_CALLS]~[~{~"name"~:~"f"~,~"arguments"~:~%s~}~]',
    "mistralai-Ministral-3-14B-Reasoning-2512": "[TOOL_CALLS]f[ARGS]~%s",
}
"""A call in each JSON format, with `~` wherever whitespace may be."""


def gap(rng):
    return rng.choice(["", "", " ", " ", "\n", "\n  ", "\r\n\t", " \n    "])


def spelt(value, rng):
    """The value as JSON, with random whitespace, escapes and number forms."""
    if isinstance(value, dict):
        members = (f"{spelt(k, rng)}{gap(rng)}:{gap(rng)}{spelt(value[k], rng)}" for k in value)
        return f"{{{gap(rng)}{f'{gap(rng)},{gap(rng)}'.join(members)}}}"
    if isinstance(value, list):
        return f"[{f',{gap(rng)}'.join(spelt(item, rng) for item in value)}{gap(rng)}]"
    if isinstance(value, str):
        return '"' + "".join(rng.choice(escapes(character)) for character in value) + '"'
    return rng.choice([json.dumps(value), *NUMBER_FORMS.get(value, [])])


def escapes(character):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    plain = json.dumps(character, ensure_ascii=False)[1:-1]
    escaped = ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
    return [plain] * (20 if character.isascii() else 1) + escaped + ["\\/"] * 20 * (plain == "/")


def stubborn(text, vocab):
    """A model that writes `text` in its usual tokens, and fails the test if it is denied one."""
    tokens = [*vocab.encode(text, continuing=True), min(vocab.eog_tokens)]

    def script(written):
        on_course = written == tokens[: len(written)] and len(written) < len(tokens)
        return one_hot(tokens[len(written)] if on_course else vocab.encode("!")[-1], vocab.size)

    return script


@functools.cache
def chat(name, vocab):
    return chat_for(template(name), vocab)


def under_schema(schema, script, vocab=BYTES, memory="full", **fields):
    fields = {"max_tokens": 900, "response_format": json_format(schema)} | fields
    return answer(prepare(chat(PLAIN, vocab), **fields), vocab, script, memory)


def call_in(name, script, vocab, parameters=FIELDS, **fields):
    reply = prepare(
        chat(name, vocab), tools=[tool("f", parameters)], think=False, max_tokens=900, **fields
    )
    outcome = answer(reply, vocab, script)
    assert (outcome.text, outcome.reason, outcome.done.warnings) == ("", "tool_calls", ())
    return [(name, json.loads(arguments)) for name, arguments in outcome.calls]


@pytest.fixture(params=["bytes", "qwen2", "phi-3"])
def vocab(request):
    return BYTES if request.param == "bytes" else vocabulary(request.param)


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "object"}], ids=["schema", "JSON mode"])
def test_an_answer_keeps_its_value_in_any_spelling(schema, vocab):
    for rng in map(random.Random, range(4)):
        text = gap(rng) + spelt(VALUE, rng) + gap(rng)
        assert json.loads(text) == VALUE
        outcome = under_schema(schema, stubborn(text, vocab), vocab)
        assert (json.loads(outcome.text), outcome.done.warnings) == (VALUE, ())
        assert "\n" not in outcome.text


@pytest.mark.heavy
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", CALL_LAYOUTS)
def test_a_call_keeps_its_arguments_in_any_spelling(name, choice):
    for seed, vocab in enumerate([BYTES, BYTES, vocabulary("qwen2")]):
        rng = random.Random(seed)
        text = "".join(gap(rng) if c == "~" else c for c in CALL_LAYOUTS[name]) % spelt(VALUE, rng)
        assert call_in(name, stubborn(text, vocab), vocab, tool_choice=choice) == [("f", VALUE)]


@pytest.mark.parametrize("layout", [{"indent": 2}, {"separators": ",:"}])
def test_llamas_required_call_needs_no_tag_in_any_layout(layout):
    vocab, name = vocabulary("llama-bpe"), "meta-llama-Llama-3.1-8B-Instruct"
    text = json.dumps({"name": "f", "parameters": VALUE}, **layout)
    assert call_in(name, stubborn(text, vocab), vocab, tool_choice="required") == [("f", VALUE)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "Qwen-Qwen2.5-7B-Instruct",
            "\n".join(['<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'] * 2),
        ),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "f", "arguments": %s, "id": "abcdefgh1"}, '
            '{"name": "f", "arguments": %s}]',
        ),
    ],
)
def test_a_token_may_span_the_start_or_the_end_of_a_call(name, text):
    vocab = vocabulary("qwen2")  # It has tokens such as `>\n` and `"},`.
    text = text.replace("%s", json.dumps(VALUE))
    assert call_in(name, stubborn(text, vocab), vocab) == [("f", VALUE)] * 2


RAW = {"dish": '"C:\\u00e8\n 1.0', "größe": "café/7"}
"""Formats with unescaped strings must not have them read as JSON."""


def test_qwens_xml_respells_its_json_values_and_not_its_strings():
    vocab, value = vocabulary("qwen2"), VALUE | RAW
    for rng in map(random.Random, range(3)):
        texts = {k: v if isinstance(v, str) else spelt(v, rng) for k, v in value.items()}
        body = "".join(f"  <parameter={k}>\n{v}\n</parameter>\n\n" for k, v in texts.items())
        text = f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
        assert call_in("Qwen3-Coder", stubborn(text, vocab), vocab) == [("f", value)]


@pytest.mark.parametrize("number", ["0.00001", "1e-05", "1e21"])
def test_a_numeric_enum_and_an_empty_string_keep_their_values(number):
    fields = {"a": {"type": "string"}, "b": {"enum": [1e-5, 1, 1e21]}}
    xml = f"<parameter=a>\n</parameter>\n<parameter=b>\n{number}\n</parameter>\n"
    for name, text in {
        "Qwen3-Coder": f"<tool_call>\n<function=f>\n{xml}</function>\n</tool_call>",
        "google-gemma-4-31B-it": f'<|tool_call>call:f{{a:<|"|><|"|>,b:{number}}}<tool_call|>',
    }.items():
        expected = [("f", {"a": "", "b": float(number)})]
        assert call_in(name, stubborn(text, BYTES), BYTES, fields) == expected


def test_a_call_that_a_stop_token_cuts_is_not_reported_as_made():
    text = '<tool_call>\n{"name": "f", "arguments": {"a": "x;y"}}\n</tool_call>'
    asked = {"tools": [tool("f", {"a": {"type": "string"}})], "stop_token_ids": [ord(";")]}
    reply = prepare(chat("Qwen-Qwen2.5-7B-Instruct", BYTES), **asked)
    assert answer(reply, BYTES, stubborn(text, BYTES)).reason == "stop"


def test_gemmas_call_may_have_whitespace_and_any_number_form():
    vocab = vocabulary("gemma-4")
    text = (
        '<|tool_call>call:f{\n count: 2.5e4, dish: <|"|>"C:\\u00e8\n 1.0<|"|>, free: { }, '
        'größe:<|"|>café/7<|"|>, link:<|"|>https://example.org/a/b<|"|>,\n'
        'points: [[1, -2.5], []], rate: 5e-3, unit: <|"|>kg/m³<|"|>\n}<tool_call|>'
    )
    expected = VALUE | RAW | {"free": {}}
    assert call_in("google-gemma-4-31B-it", stubborn(text, vocab), vocab) == [("f", expected)]


def test_harmonys_call_keeps_its_arguments_in_any_spelling():
    vocab = ByteVocabulary("<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>")
    arguments = spelt(VALUE, random.Random(0))
    text = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{arguments}"
    assert call_in("openai-gpt-oss-120b", stubborn(text, vocab), vocab) == [("f", VALUE)]


@pytest.mark.parametrize("field", ["response_format", "guided_regex"])
def test_forced_text_does_not_replace_the_models_own_tokens(field):
    vocab = vocabulary("qwen2")
    pieces = ['{"', "cus", "tom", "er", '":', ' "', "Ana", '"}']
    tokens = [token for piece in pieces for token in vocab.encode(piece)]
    assert tokens != vocab.encode("".join(pieces))

    def script(written):
        on_course = written == tokens[: len(written)] and len(written) < len(tokens)
        return one_hot(tokens[len(written)] if on_course else vocab.encode('"}')[0], vocab.size)

    schema = {"properties": {"customer": {"type": "string"}}, "required": ["customer"]}
    asked = {"response_format": json_format(schema), "guided_regex": r'\{"customer": "\w*"\}'}
    reply = prepare(chat(PLAIN, vocab), **{field: asked[field]})
    assert answer(reply, vocab, script).text == '{"customer": "Ana"}'


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": ",:"}])
def test_keys_take_no_step_of_their_own_in_the_models_layout(layout):
    inner = {f"inner_field_number_{name}": {"type": "boolean"} for name in "abcd"}
    fields = {f"outer_field_number_{name}": {"type": "boolean"} for name in "abcd"}
    fields["nested"] = {"properties": inner, "required": list(inner)}
    value = dict.fromkeys(fields, True) | {"nested": dict.fromkeys(inner, False)}
    text = json.dumps(value, **layout)
    outcome = under_schema({"properties": fields, "required": list(fields)}, stubborn(text, BYTES))
    assert json.loads(outcome.text) == value
    assert outcome.steps < 2 * 8 + 12 and outcome.done.timings.forced_tokens > 0.85 * len(text)


@pytest.mark.parametrize("space", " \n\t")
def test_a_model_that_only_wants_whitespace_still_ends(space):
    logits = one_hot(ord(space), BYTES.size)
    logits[list(b",}")] = 5
    schema = {"properties": {"a": {"type": "integer"}, "b": {"const": 1}}, "required": ["a", "b"]}
    outcome = under_schema(schema, lambda _: logits, max_tokens=300)
    assert outcome.reason == "stop"
    jsonschema.validate(json.loads(outcome.text), schema)


@pytest.mark.parametrize("memory", ["full", "swa", "recurrent"])
@pytest.mark.parametrize(
    ("item", "wanted", "expected"),
    [
        ({"type": "integer"}, "[7, 2.5]", [7, 2]),
        ({"type": "integer", "maximum": 100}, "[7, 250]", [7, 25]),
        ({"type": "string", "pattern": "^[a-z]*$"}, '["a", "cr\\u00e8me"]', ["a", "cr"]),
        ({"type": "string"}, '["a", "b\\ud83ec"]', ["a", "b"]),
    ],
)
def test_an_invalid_number_or_escape_is_rolled_back(item, wanted, expected, memory):
    says = saying(wanted, BYTES)

    def script(written):
        logits = says(written)
        logits[list(b']"')] += 2
        return logits

    outcome = under_schema({"type": "array", "items": item}, script, memory=memory)
    assert outcome.text == json.dumps(expected)
    assert outcome.done.usage.completion_tokens == len(outcome.text)


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"exclusiveMinimum": 0}, "0.50"),
        ({"multipleOf": 0.25}, "0.5"),
        ({"multipleOf": 5}, "1e2"),
        ({"enum": [0.5, 0.505]}, "0.50"),
        ({"minimum": 0}, "-0.0"),
        ({"type": "integer"}, "-1.0e0"),
        ({"maximum": 1}, "9e-300"),
    ],
)
def test_a_valid_number_keeps_its_value_in_any_form(keywords, text):
    number = {"type": "number"} | keywords
    for schema, whole in ((number, text), ({"type": "array", "items": number}, f"[{text}\n]")):
        assert json.loads(under_schema(schema, stubborn(whole, BYTES)).text) == json.loads(whole)


@pytest.mark.parametrize(("text", "expected"), [("42", "42"), ("4.2e1\n", "42"), ("4\n2", "4")])
def test_a_number_at_the_top_ends_where_the_model_ends_it(text, expected):
    assert under_schema({"type": "integer"}, saying(text, BYTES)).text == expected


def test_a_reply_that_is_cut_inside_a_number_has_all_its_tokens():
    outcome = under_schema({"type": "array"}, saying("[12345]", BYTES), max_tokens=4)
    assert (outcome.text, outcome.reason) == ("[123", "length")


def test_the_logprobs_tokens_spell_the_answer():
    script = stubborn('{\n  "a": 12,\n  "b": "\\u00e8"\n}', BYTES)
    outcome = under_schema({"type": "object"}, script, logprobs=True)
    tokens = [p.token for e in outcome.events if isinstance(e, Text) for p in e.logprobs]
    assert b"".join(tokens).decode() == outcome.text == '{"a": 12, "b": "è"}'
    assert b"1" in tokens and b"2" in tokens


def test_a_number_can_be_banned():
    outcome = under_schema({"type": "array"}, saying("[42]", BYTES), bad_words=["42"], max_tokens=9)
    assert outcome.text.startswith("[4") and "42" not in outcome.text


def test_an_escape_cannot_spell_a_banned_word():
    script = saying('["c\\u0061t"]', BYTES)
    outcome = under_schema({"type": "array"}, script, bad_words=["cat"], max_tokens=30)
    assert outcome.text.startswith('["ca') and "cat" not in outcome.text


@pytest.mark.heavy
def test_random_logits_that_favour_odd_spellings_give_valid_answers():
    schema = SCHEMA | {"required": ["unit", "größe", "rate", "count"]}
    finished = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)

        def script(_, rng=rng):
            logits = rng.random(BYTES.size, np.float32)
            logits[list(rng.choice([b" \n", b"\\u0", b"0123456789.e-", b'"]},/', b'"]},/']))] += 1
            return logits

        outcome = under_schema(schema, script, max_tokens=1500)
        if outcome.reason == "stop":
            jsonschema.validate(json.loads(outcome.text), schema)
            finished += 1
    assert finished >= 10
