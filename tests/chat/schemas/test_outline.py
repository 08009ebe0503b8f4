"""The outline that a prompt gives of a schema says all that the schema does."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simonlm.chat.schemas.outline import outline

TREE = {
    "type": "object",
    "properties": {
        "kind": {"type": "string", "enum": ["file", "dossier é"]},
        "size": {"type": "integer", "minimum": 0, "description": "In bytes,\n  not blocks"},
        "children": {"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 9},
    },
    "required": ["kind", "size"],
}


def test_a_recursive_schema_is_written_in_the_shape_of_its_answer():
    assert outline({"$ref": "#/$defs/Node", "$defs": {"Node": TREE}}).splitlines() == [
        "Node",
        "Node is {",
        '  "kind": string, // enum: ["file", "dossier é"]',
        '  "size": integer, // In bytes, not blocks, minimum: 0',
        '  "children": [Node, ...], // maxItems: 9, omit this key if unknown',
        "}",
    ]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["array", "null"], "items": {"type": "string"}}, "[string, ...] | null"),
        (
            {"anyOf": [{"type": "number", "maximum": 1}, {"const": "?"}]},
            'number (maximum: 1) | "?"',
        ),
        ({"type": "string", "anyOf": [{"maxLength": 1}]}, 'string // anyOf: [{"maxLength": 1}]'),
        ({"prefixItems": [{}], "items": {}}, "any // prefixItems: [{}], items: {}"),
        ({"properties": {}, "required": ["a"]}, '{\n} // required: ["a"]'),
        ({"properties": {"a": False}}, '{\n  "a": never, // omit this key if unknown\n}'),
        (
            {"allOf": [{"properties": {"a": {}}}, {"required": ["a"]}]},
            '{\n  "a": any,\n} & any (required: ["a"])',
        ),
        (
            {"required": ["a"], "anyOf": [{"properties": {"a": {"properties": {"a": {}}}}}]},
            '{\n  "a": {\n    "a": any, // omit this key if unknown\n  },\n} // required: ["a"]',
        ),
        ({"enum": ["a", "b"]}, 'string // enum: ["a", "b"]'),
        ({"enum": ["a", 1]}, 'any // enum: ["a", 1]'),
        ({"$ref": "#/properties/a"}, 'any // $ref: "#/properties/a"'),
        (
            {"$defs": {"A": {"const": 1}}, "definitions": {"A": {"const": 2}}},
            'any // definitions: {"A": {"const": 2}}\nA is 1',
        ),
        (
            {"$ref": "#/definitions/A", "$defs": {"A": {}}, "definitions": {"A": {"const": 2}}},
            'any // $ref: "#/definitions/A", definitions: {"A": {"const": 2}}\nA is any',
        ),
        (
            {"allOf": [{"$ref": "#/definitions/A"}], "definitions": {"A": {"const": 1}}},
            "A\nA is 1",
        ),
        (
            {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": {"const": 1}}}},
            "A\nA is 1",
        ),
        ({"type": "array", "items": {"$ref": "#"}}, "[(this whole form), ...]"),
        ({"type": "object", "oneOf": [{"const": {}}, {"properties": {}}]}, "{} | {\n}"),
        ({"type": "string", "items": {}, "properties": {}}, "string // items: {}, properties: {}"),
    ],
)
def test_a_keyword_is_shown_in_the_shape_or_else_in_a_comment(schema, expected):
    assert outline(schema) == expected


def test_deep_nesting_does_not_multiply_the_size():
    schema = {"properties": {str(number): {"type": "string"} for number in range(1000)}}
    flat = len(outline(schema))
    for _ in range(95):
        schema = {"properties": {"a": schema}}
    assert len(outline(schema)) < 1.5 * flat


def test_the_deepest_nesting_that_a_request_may_have_is_outlined():
    schema = {"const": "deepest"}
    for _ in range(398):
        schema = {"items": schema}
    assert '{"const": "deepest"}' in outline(schema)


KEYWORDS = ["type", "enum", "const", "properties", "items", "anyOf", "required", "description"]
KEYWORDS += ["$ref", "$defs", "allOf", "components", "schemas"]
JUNK = st.recursive(
    st.sampled_from([None, True, False, 1, "object", "array", "#/$defs/type"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=12,
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), JUNK))
def test_an_invalid_schema_is_outlined_without_an_error_and_left_unchanged(schema):
    before = json.dumps(schema)
    assert outline(schema | {"minimum": 7}).count("minimum: 7") == 1
    assert json.dumps(schema) == before
