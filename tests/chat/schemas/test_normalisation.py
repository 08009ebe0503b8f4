"""The grammar and validation agree on a schema, whichever draft or vendor's variant it uses."""

import json

import pytest

from simonlm.chat.schemas.enforceable import enforceable_arguments, enforceable_schema
from simonlm.chat.schemas.normalisation import normalised
from simonlm.chat.schemas.system_prompt import instruction
from simonlm.chat.schemas.validation import violation
from simonlm.errors import BadRequest
from simonlm.request import Schema
from tests.support.grammars import accepts_value, advance, grammar_of

INTEGER = {"type": "integer"}
DRAFT_3, DRAFT_4 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4))
REF_TO_N = {"$ref": "#/$defs/n"}
RELATIVE_IDS = {
    "$id": "https://example.org/s/root.json",
    "$ref": "part/a.json",
    "$defs": {
        "a": {"$id": "part/a.json", "$ref": "b.json"},
        "b": {"$id": "part/b.json", "type": "boolean"},
    },
}
ENFORCED = {
    "nullable": (INTEGER | {"nullable": True}, [None, 1], ["1"]),
    "not nullable": (INTEGER | {"nullable": False}, [1], [None]),
    "nullable enum": ({"type": "string", "enum": ["a"], "x-nullable": True}, [None, "a"], ["b"]),
    "nullable reference": (
        {"allOf": [REF_TO_N], "nullable": True, "$defs": {"n": INTEGER}},
        [None, 1],
        ["1"],
    ),
    "nullable object": ({"properties": {"a": INTEGER}, "nullable": True}, [None, {"a": 1}], [1]),
    "components": (
        {
            "$ref": "#/components/schemas/n",
            "components": {"schemas": {"n": {"type": "INTEGER", "nullable": True}}},
        },
        [None, 1],
        ["1"],
    ),
    "a key named nullable": (
        {"properties": {"nullable": {"const": {"type": "STRING"}}}, "required": ["nullable"]},
        [{"nullable": {"type": "STRING"}}],
        [None, {"nullable": {"type": "string"}}],
    ),
    "Gemini": (
        {
            "type": "ARRAY",
            "min_items": "1",
            "maxItems": "2",
            "description": None,
            "items": {"any_of": [{"type": "INTEGER", "enum": ["101"]}, {"type": "Boolean"}]},
        },
        [[101, True]],
        [[], ["101"], [102], [True] * 3],
    ),
    "Vertex": ({"ref": "#/defs/n", "defs": {"n": {"type": "INTEGER"}}}, [1], ["1"]),
    "PHP": (
        {
            "type": "object",
            "properties": {"a": [], "b": {"type": "object", "properties": []}},
            "required": {"1": "a"},
            "additionalProperties": [],
        },
        [{"a": 1, "b": {}, "c": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "draft 4 bounds": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "a pointer into a tuple": (
        {"type": "array", "items": [INTEGER, {"$ref": "#/items/0"}], "additionalItems": False},
        [[1, 2]],
        [[1, "2"], [1, 2, 3]],
    ),
    "draft 4 ids": (
        {
            "$schema": DRAFT_4,
            "type": "array",
            "items": [{"$ref": "n.json"}, {"$ref": "#flag"}, {"$ref": "#/definitions/c"}],
            "definitions": {
                "a": {"id": "n.json", "type": "integer"},
                "b": {"id": "#flag", "type": "boolean"},
                "c": {"id": "c.json", "allOf": [{"$ref": "#/definitions/a"}]},
            },
        },
        [[1, True, 1]],
        [[True], [1, 1], [1, True, True]],
    ),
    "draft 3": (
        {
            "$schema": DRAFT_3,
            "type": "object",
            "properties": {
                "a": {"type": ["null", INTEGER | {"divisibleBy": 2}], "required": True},
                "b": {"type": "any", "required": False},
            },
            "extends": {"properties": {"c": {"type": "string", "format": "ip-address"}}},
        },
        [{"a": None}, {"b": [], "a": 2, "c": "10.0.0.1"}],
        [{}, {"a": 3}, {"a": 2, "c": "x"}],
    ),
    "relative ids": (RELATIVE_IDS, [True], [1]),
    "decimals": ({"type": "number", "multipleOf": 0.01}, [19.99, 0.07], [19.995]),
    "ECMAScript's digits": ({"type": "string", "pattern": r"^\d+$"}, ["12"], ["١٢", "12\n"]),
    "Unicode keys": (
        {"patternProperties": {r"^\p{L}+$": INTEGER}, "additionalProperties": False},
        [{"é": 1}],
        [{"é": "1"}, {"1": 1}],
    ),
    "leap years": (
        {"type": "string", "format": "date"},
        ["2028-02-29", "2000-02-29", "2027-12-31"],
        ["2027-02-29", "2100-02-29", "2027-04-31"],
    ),
    "a format beside a pattern": (
        {"type": "string", "format": "date", "pattern": "^20[0-9-]+$"},
        ["2027-01-31"],
        ["2027-13-45", "1999-01-31"],
    ),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_and_validation_agree(name):
    schema, valid, invalid = ENFORCED[name]
    grammar = grammar_of(schema, strict=True)
    for value in valid:
        assert accepts_value(grammar, value)
        assert violation(json.dumps(value), schema) is None
    for value in invalid:
        assert not accepts_value(grammar, value)
        # Only the grammar takes `properties` with no `type` to mean an object.
        if "type" in schema or "properties" not in schema or isinstance(value, dict):
            assert violation(json.dumps(value), schema).startswith("breaks")
    assert normalised(normalised(schema)) == normalised(schema)


PARCEL = {"type": "object", "properties": {"kind": INTEGER, "box": {"properties": {"w": INTEGER}}}}
GRAMS = {"properties": {"grams": INTEGER}, "required": ["grams"]}
HEAVY, LIGHT = {"kind": 1, "grams": 40}, {"kind": 1}
ONLY_VALIDATED = {
    "then": (PARCEL | {"if": {"required": ["kind"]}, "then": GRAMS}, HEAVY, LIGHT),
    "else": (PARCEL | {"if": {"required": ["box"]}, "else": GRAMS}, HEAVY, LIGHT),
    "then, further down": (
        PARCEL | {"if": True, "then": {"properties": {"box": GRAMS}}},
        {"box": {"w": 1, "grams": 40}},
        {"box": {"w": 1}},
    ),
    "dependentRequired": (PARCEL | {"dependentRequired": {"kind": ["grams"]}}, HEAVY, LIGHT),
    "dependentSchemas": (PARCEL | {"dependentSchemas": {"kind": GRAMS}}, HEAVY, LIGHT),
    "dependencies": (PARCEL | {"dependencies": {"kind": "grams"}}, HEAVY, LIGHT),
    "unevaluatedProperties": (PARCEL | {"unevaluatedProperties": INTEGER}, HEAVY, {"grams": "x"}),
    "contains": ({"items": PARCEL, "contains": GRAMS}, [HEAVY], [LIGHT]),
    "overlapping patterns": (
        PARCEL | {"patternProperties": {"^g": INTEGER, "s$": {"minimum": 1}}},
        HEAVY,
        {"grams": 0},
    ),
    "$recursiveRef": (
        {"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}},
        [[]],
        [1],
    ),
    "ids beside $dynamicRef": (RELATIVE_IDS | {"items": {"$dynamicRef": "#"}}, True, 1),
}


@pytest.mark.parametrize("name", ONLY_VALIDATED)
def test_the_grammar_allows_what_an_unenforced_keyword_asks_for(name):
    schema, valid, invalid = ONLY_VALIDATED[name]
    assert accepts_value(grammar_of(schema), valid)
    assert violation(json.dumps(valid), schema) is None
    assert violation(json.dumps(invalid), schema).startswith("breaks")


def test_a_key_pattern_with_an_anchor_in_a_group_is_still_enforced():
    schema = PARCEL | {"patternProperties": {"(^g|^h)": INTEGER}, "additionalProperties": False}
    grammar = grammar_of(schema, strict=True)
    assert accepts_value(grammar, {"grams": 1, "kind": 1})
    assert not accepts_value(grammar, {"grams": "1"})
    assert not accepts_value(grammar, {"x": 1})


def test_an_object_that_only_forbids_keys_allows_all_other_keys():
    grammar = grammar_of({"properties": {"secret": False}})
    assert accepts_value(grammar, {"a": 1}) and not accepts_value(grammar, {"secret": 1})


FORMATS = [
    ("date", "2028-02-29", "2027-02-29"),
    ("date", "2028-02-20", "20.8-02-20"),
    ("time", "18:59:59Z", "1+:59:59Z"),
    ("time", "18:59:60-05:00", "18:59:60Z"),
    ("date-time", "2027-01-31t08:00:00.5+05:30", "2027-01-31T08:00:00"),
    ("duration", "P1Y2MT3H", "P1H"),
    ("email", "a.b+c@example.org", "a..b@example.org"),
    ("email", "a@[IPv6:2001:db8::1]", "a@[192.0.2.256]"),
    ("hostname", "xn--bcher-kva.example", "xn--a.example"),
    ("hostname", "a.example", "a." * 130 + "example"),
    ("ipv4", "192.0.2.1", "192.0.2.01"),
    ("ipv6", "2001:db8::1", "2001:db8::1%eth0"),
    ("uri", "https://u@[2001:db8::1]:8/a%20b?c#d", "https://example.org:port/"),
    ("uuid", "0A1B2C3D-0000-4000-8000-00000000000f", "0a1b2c3d00004000800000000000000f"),
    ("uuid4", "0A1B2C3D-0000-4000-8000-00000000000f", "0a1b2c3d-0000-1000-8000-00000000000f"),
    ("uri", "urn:a", "urn:a\ud800"),
]


@pytest.mark.parametrize(("name", "good", "bad"), FORMATS)
def test_a_format_is_checked_by_validation(name, good, bad):
    assert violation(json.dumps(good), {"format": name}) is None
    assert violation(json.dumps(bad), {"format": name}) == "breaks `format` at $"


def test_a_format_that_its_pattern_rules_out_does_not_fail_the_request():
    schema = {"type": "string", "format": "time", "pattern": "^[0-9]{2}:[0-9]{2}$"}
    assert accepts_value(grammar_of(schema, strict=True), "08:30")
    assert violation('"08:30"', schema) == "breaks `format` at $"


def test_a_tool_may_use_pythons_type_names_and_phps_empty_object():
    schema = {"type": "dict", "properties": {"n": {"type": "int"}}}
    assert enforceable_arguments(Schema(schema), "tools")["properties"] == {"n": INTEGER}
    assert violation('{"n": "1"}', schema) == "breaks `type` at $.n"
    nothing = enforceable_arguments(Schema({"type": "object", "properties": []}), "tools")
    assert nothing["additionalProperties"] is False


def test_the_model_is_shown_the_standard_spelling_and_the_ids_that_it_needs():
    shown = instruction({"type": "ARRAY", "min_items": "1", "items": []})
    assert shown.partition("\n")[2] == "[any, ...] // minItems: 1"
    assert '$id: "part/b.json"' in instruction(RELATIVE_IDS)


def test_geminis_property_ordering_sets_the_key_order():
    schema = {"properties": {"a": INTEGER, "b": INTEGER}, "propertyOrdering": ["b", "a"]}
    grammar = grammar_of(schema | {"required": ["a", "b"]})
    assert advance(grammar, '{"b"') and not advance(grammar, '{"a"')


LOOP = {"type": "object", "properties": {"next": {"$ref": "#/$defs/n"}}, "required": ["next"]}
ENDLESS = [
    LOOP,
    {"type": "array", "items": REF_TO_N, "minItems": 1},
    {"anyOf": [REF_TO_N, LOOP]},
    REF_TO_N,
]


@pytest.mark.parametrize("node", ENDLESS, ids=range(len(ENDLESS)))
def test_endless_recursion_is_refused_and_never_entered(node):
    with pytest.raises(BadRequest, match="contain itself for ever"):
        enforceable_schema(Schema(REF_TO_N | {"$defs": {"n": node}}), "response_format")
    grammar = grammar_of({"properties": {"a": REF_TO_N}, "$defs": {"n": node}})
    assert accepts_value(grammar, {}) and not advance(grammar, '{"')


def test_a_hyphen_after_a_class_in_a_pattern_is_a_character():
    schema = {"type": "string", "pattern": r"^[\w-.]+$"}
    assert violation('"a-b.c"', schema) is None
    assert "breaks `pattern`" in violation('"a b"', schema)


def test_defs_are_found_with_and_without_the_dollar_in_one_schema():
    both = [{"$ref": "#/defs/a"}, {"$ref": "#/$defs/b"}]
    schema = {"anyOf": both, "defs": {"a": {"const": 1}}, "$defs": {"b": {"const": 2}}}
    assert violation("1", schema) is violation("2", schema) is None


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_a_constant_that_only_python_parses_is_not_json(constant):
    assert violation(f'{{"a": {constant}}}', {"type": "object"}) == "is not complete JSON"
