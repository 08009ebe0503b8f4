"""A reply under a grammar has the value of the same model's plain completion of the same prompt."""

import json
import re

import jsonschema
import pytest

from bench import questions
from scripts import models
from tests.support.conversation import tool
from tests.support.server import Server, user

pytestmark = pytest.mark.heavy

GREEDY = {"temperature": 0, "max_tokens": 120}
DENSITY = {
    "messages": user("Convert a density of 5e-3 g/cm³ to kg/m³."),
    "tools": [tool("convert", {"value": {"type": "number"}, "to_unit": {"type": "string"}})],
}


def serving(entry, folders):
    """Q8_0's results vary with the batch size, which drafts change."""
    gguf = models.gguf(entry.model_copy(update={"quant": "F16"}))
    return Server(folders.mktemp("unconstrained"), gguf).ready()


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with serving(models.GRANITE, tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="module")
def smollm2_medium(tmp_path_factory):
    with serving(models.SMOLLM2_MEDIUM, tmp_path_factory) as server:
        yield server


def both(server, fields):
    """The plain completion's text, and the chat's message."""
    prompt = server.http.post("/apply-template", json=fields).json()["prompt"]
    asked = {"prompt": prompt, "skip_special_tokens": False, **GREEDY}
    plain = server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"]
    return plain, server.chat(**fields, **GREEDY)["choices"][0]["message"]


def test_a_call_has_the_arguments_that_the_model_writes_freely(granite):
    compared = 0
    for fields in [DENSITY, *(question.fields for question in questions.tool_calls()[:5])]:
        plain, message = both(granite, fields)
        expected = [json.loads(c) for c in re.findall("<tool_call>(.*?)</tool_call>", plain, re.S)]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [
            (c["name"], c["arguments"]) for c in expected
        ]
        compared += len(expected)
    assert compared >= 5


@pytest.mark.parametrize("asked", [questions.json_mode, questions.extraction])
def test_an_answer_has_the_value_that_the_model_writes_freely(smollm2_medium, asked):
    compared = 0
    for question in asked(5):
        plain, message = both(smollm2_medium, question.fields)
        schema = question.fields["response_format"].get("json_schema", {"schema": {}})["schema"]
        try:
            jsonschema.validate(expected := json.loads(plain), schema)
        except (ValueError, jsonschema.ValidationError):
            continue
        assert json.loads(message["content"]) == expected
        compared += 1
    assert compared >= 2


def test_json_mode_keeps_the_keys_that_were_asked_for(smollm2_medium):
    prompt = "Give me JSON with the keys name and age: Ana is 31."
    text = smollm2_medium.text(prompt, response_format={"type": "json_object"}, **GREEDY)
    assert json.loads(text) == {"name": "Ana", "age": 31}
