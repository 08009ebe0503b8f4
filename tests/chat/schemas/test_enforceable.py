"""Requests with a JSON schema: what the grammar enforces, what is validated, what is refused."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field

from simonlm.errors import BadRequest
from tests.support.conversation import (
    answer,
    babbling,
    chat_for,
    json_format,
    prepare,
    prompt_text,
    saying,
)
from tests.support.hub import Hub
from tests.support.scripted import ByteVocabulary, one_hot
from tests.support.vocabularies import template

BYTES = ByteVocabulary()


class Size(enum.StrEnum):
    SMALL = "pequeño"
    BIG = "大"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: Size | None


class Fork(BaseModel):
    kind: Literal["fork"] = "fork"
    parts: list[Annotated["Leaf | Fork", Field(discriminator="kind")]] = Field(max_length=2)


class Record(BaseModel):
    id: UUID4
    other: uuid.UUID
    day: datetime.date = Field(json_schema_extra={"x-order": 1})
    price: decimal.Decimal
    pair: tuple[int, bool]
    share: float = Field(gt=0, le=0.5)
    code: str = Field(pattern=r"^[A-Z]{2}-[0-9]$")
    stock: dict[Size, int]


EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": EMAIL, "maxLength": 12},
        "again": {"$ref": "#/properties/mail"},
        "pair": {"type": "array", "items": [{"type": "null"}], "additionalItems": False},
        "maybe": {"anyOf": [{"not": {}}, {"type": ["boolean", "null"]}]},
        "map": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 1},
        "self": {"$ref": "#"},
    },
    "required": ["mail", "again", "pair", "maybe"],
    "additionalProperties": False,
}
MERGED = {
    "allOf": [{"$ref": "#/definitions/a"}, {"properties": {"b": {"const": 2}}, "required": ["b"]}],
    "definitions": {"a": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}},
}
STRICT = [Fork.model_json_schema(), Record.model_json_schema(), ZOD, MERGED, {"enum": [1, 12]}]


@pytest.fixture(scope="module")
def chat(archive):
    return chat_for(template("Qwen-Qwen3-0.6B"), BYTES, 2**14)


def reply_to(chat, output, schema, strict=False, **fields):
    reply = prepare(chat, response_format=json_format(schema, strict), max_tokens=300, **fields)
    return answer(reply, BYTES, saying(output, BYTES))


@pytest.mark.heavy
@pytest.mark.parametrize("schema", STRICT, ids=range(len(STRICT)))
def test_random_logits_still_give_valid_json_for_pydantics_and_zods_schemas(chat, schema):
    finished = 0
    for seed in range(10):
        fields = {"response_format": json_format(schema, True), "think": False, "max_tokens": 3000}
        outcome = answer(prepare(chat, **fields), BYTES, babbling(seed, BYTES))
        if outcome.reason == "stop":
            jsonschema.validate(json.loads(outcome.text), schema)
            assert not outcome.done.warnings
            finished += 1
    assert finished > 5


def test_pydantic_parses_a_union_whose_discriminators_have_defaults(chat):
    text = '{"kind": "fork", "parts": [{"kind": "leaf", "size": "大"}]}'
    assert reply_to(chat, text, Fork.model_json_schema(), True).text == text
    untagged = reply_to(chat, '{"parts": [{"size": null}]}', Fork.model_json_schema(), True)
    assert Fork.model_validate_json(untagged.text)


def test_the_schema_constrains_the_answer_and_not_the_reasoning(chat):
    outcome = reply_to(chat, "<think>Hm {</think>\n\nSure!", {"const": {"a": 1}})
    assert (outcome.reasoning, outcome.text) == ("Hm {", '{"a": 1}')


def test_tags_inside_the_json_are_text(chat):
    assert reply_to(chat, '"<think></think>"', {"type": "string"}).text == '"<think></think>"'


def test_json_object_allows_any_object_but_no_extra_whitespace(chat):
    reply = prepare(chat, response_format={"type": "json_object"}, think=False)
    script = saying('{"a": 1' + " " * 50, BYTES)
    outcome = answer(reply, BYTES, lambda written: script(written) + one_hot(ord("}")) / 10)
    assert outcome.text == '{"a": 1}'


UNENFORCEABLE = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}, "[1, 1]", "[1, 2]"),
    ("not", {"type": "integer", "not": {"const": 1}}, "1", "2"),
    ("if", {"type": "integer", "if": {"minimum": 5}, "then": {"const": 7}}, "6", "7"),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1", "1.5"),
    ("pattern", {"type": "string", "pattern": "^(?!a)"}, '"a"', '"b"'),
]


@pytest.mark.parametrize(("keyword", "schema", "bad", "good"), UNENFORCEABLE)
def test_what_a_grammar_cannot_enforce_is_refused_or_validated(chat, keyword, schema, bad, good):
    with pytest.raises(BadRequest, match=f"`{keyword}` can't be enforced"):
        reply_to(chat, good, {"type": "array", "items": schema}, strict=True)
    assert reply_to(chat, good, schema).done.warnings == ()
    outcome = reply_to(chat, bad, schema)
    assert outcome.text == bad and "the answer breaks" in outcome.done.warnings[0]


@pytest.mark.parametrize(
    ("bounds", "outside"),
    [
        ({"exclusiveMinimum": 1, "maximum": 1.5}, "1"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0"),
    ],
)
def test_a_narrow_range_keeps_its_exclusive_bound(chat, bounds, outside):
    schema = {"type": "array", "items": {"type": "number", **bounds}, "maxItems": 1}
    reply = prepare(chat, response_format=json_format(schema, True), max_tokens=5, think=False)
    assert answer(reply, BYTES, saying(f"[{outside}]", BYTES)).text.startswith(f"[{outside}.")


def test_a_key_that_is_named_like_a_keyword_is_only_a_key(chat):
    schema = {
        "properties": {"not": {"const": 1}, "title": {"const": 2}},
        "required": ["not", "title"],
    }
    assert reply_to(chat, "", schema, strict=True, think=False).text == '{"not": 1, "title": 2}'


def test_a_stop_string_that_cuts_the_json_leaves_a_warning(chat):
    outcome = reply_to(chat, "[1, 2]", {"type": "array"}, stop=",")
    assert (outcome.text, outcome.done.warnings) == ("[1", ("the answer is not complete JSON",))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"type": "str"}}}, r"at \$\.properties\.a\.type"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no reply can"),
        ({"not": {}}, "no reply can"),
        ({"$ref": "#/$defs/gone"}, "is not in the schema"),
        ({"$ref": "#"}, "can't be enforced"),
        ({"type": "string", "pattern": "(["}, "pattern"),
        (nested(190), "too deeply"),
        (chain(3000), "too deeply"),
    ],
    ids=range(8),
)
def test_an_invalid_schema_is_refused(chat, schema, message):
    with pytest.raises(BadRequest, match=message):
        reply_to(chat, "", schema, strict=True, think=False)


def test_a_reference_is_never_fetched(chat):
    hub = Hub()
    try:
        with pytest.raises(BadRequest, match="none is ever fetched"):
            reply_to(chat, "1", {"$schema": f"{hub.url}/meta", "$ref": f"{hub.url}/a.json"})
        assert hub.requests == 0
    finally:
        hub.stop()


def test_the_model_is_shown_the_schema_before_the_question(chat):
    prompt = prompt_text(
        prepare(chat, response_format=json_format(Leaf.model_json_schema())), BYTES
    )
    assert 'Size is string // enum: ["pequeño", "大"]' in prompt.partition("user\nHi")[0]
    assert "title" not in prompt


def test_a_schema_is_compiled_once(chat):
    first, second = (prepare(chat, text, response_format=json_format(MERGED)) for text in "ab")
    assert first.job.phases["start"].grammar is second.job.phases["start"].grammar is not None
