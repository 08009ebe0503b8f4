"""Tools, schemas and tasks over HTTP, on a model that was trained for none of them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.support.conversation import json_format, tool
from tests.support.random_schemas import random_object
from tests.support.server import Server, user

SEEDS = [
    pytest.param(range(8), id="8_seeds"),
    pytest.param(range(200), id="200_seeds", marks=pytest.mark.heavy),
]
WEATHER = tool("weather", {"city": {"type": "string", "maxLength": 20}}, strict=True)
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
TASKS = """
[tasks.capital]
prompt = "Name the capital of {inputs} {as JSON}."
temperature = 0
schema = { type = "object", properties.city.enum = ["Paris", "Rome"], required = ["city"] }

[models.smollm2-135m]
path = "%s"
overflow = "trim"
n_ctx = 512
"""


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


def fraction_finished(seeds, attempt):
    with ThreadPoolExecutor(8) as clients:
        fraction = sum(clients.map(attempt, seeds)) / len(seeds)
    print(f"{fraction:.1%} of {len(seeds)} finished")
    return fraction


@pytest.mark.parametrize("seeds", SEEDS)
def test_seeded_schemas_give_no_invalid_reply(server, seeds):
    def attempt(seed):
        schema = random_object(random.Random(seed))
        asked = {"seed": seed, "temperature": 0.8, "max_tokens": 256}
        reply = server.chat("Make up a record.", response_format=json_format(schema, True), **asked)
        (choice,) = reply["choices"]
        if finished := choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        assert "warnings" not in reply
        return finished

    assert fraction_finished(seeds, attempt) >= 0.9


@pytest.mark.parametrize("seeds", SEEDS)
def test_seeded_forced_calls_give_no_invalid_reply(server, seeds):
    def attempt(seed):
        # Eight calls share each tool list, so it is prefilled once.
        pick = random.Random(seed // 8)
        schemas = {name: random_object(pick) for name in ("save", "send")}
        tools = [
            {"type": "function", "function": {"name": n, "parameters": s}}
            for n, s in schemas.items()
        ]
        forced = "required" if seed % 2 else {"type": "function", "function": {"name": "send"}}
        asked = {"seed": seed, "temperature": 0.8, "max_tokens": 256}
        reply = server.chat("Do it.", tools=tools, tool_choice=forced, **asked)
        (choice,) = reply["choices"]
        assert choice["finish_reason"] in ("tool_calls", "length") and "warnings" not in reply
        if finished := choice["finish_reason"] == "tool_calls":
            for call in (call["function"] for call in choice["message"]["tool_calls"]):
                assert seed % 2 or call["name"] == "send"
                jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
        return finished

    assert fraction_finished(seeds, attempt) >= 0.9


def copied(server, text, schema, strict=False):
    asked = {"response_format": json_format(schema, strict), "temperature": 0, "max_tokens": 30}
    reply = server.chat(f"Copy this exactly: {text}", **asked)
    return reply["choices"][0]["message"]["content"], reply.get("warnings")


def arguments_for(server, question, offered):
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    reply = server.chat(question, tools=[offered], max_tokens=70, **asked)
    assert "warnings" not in reply
    return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def test_a_nullable_field_may_be_null(server):
    schema = record(age={"type": "integer", "nullable": True})
    assert copied(server, '{"age": null}', schema, strict=True) == ('{"age": null}', None)


def test_a_type_in_upper_case_is_enforced(server):
    room = {"type": "string", "enum": ["attic", "hall"]}
    offered = tool("f", {"room": room, "on": {"type": "BOOLEAN"}})
    assert arguments_for(server, "Switch on the lamp in the attic", offered)["on"] is True


def test_no_optional_argument_is_lost_to_the_schemas_order(server):
    offered = tool("f", {"end_page": {"type": "integer"}, "from_page": {"type": "integer"}}, [])
    pages = {"from_page": 10, "end_page": 20}
    question = f"Call f with exactly these arguments: {json.dumps(pages)}"
    assert arguments_for(server, question, offered) == pages


def test_a_key_that_a_condition_asks_for_can_be_written(server):
    schema = record(kind={"enum": ["parcel"]})
    schema["if"] = {"properties": {"kind": {"const": "parcel"}}}
    schema["then"] = {"properties": {"grams": {"type": "integer"}}, "required": ["grams"]}
    text = '{"kind": "parcel", "grams": 40}'
    assert copied(server, text, schema) == (text, None)


def test_a_reference_is_relative_to_the_nearest_id(server):
    parts = {"a": {"$id": "part/a.json", "$ref": "b.json"}}
    parts["b"] = {"$id": "part/b.json", "type": "boolean"}
    schema = {"$id": "https://example.org/s/root.json", "$ref": "part/a.json", "$defs": parts}
    assert copied(server, "true", schema) in [("true", None), ("false", None)]


@pytest.mark.parametrize(("day", "more"), [("13-45", {"pattern": "^[0-9-]+$"}), ("02-29", {})])
def test_a_date_is_a_real_one(server, day, more):
    schema = record(due={"type": "string", "format": "date", **more})
    text, warnings = copied(server, f'{{"due": "2027-{day}"}}', schema, strict=True)
    assert date.fromisoformat(json.loads(text)["due"]) and not warnings


def test_the_sdk_parses_a_pydantic_model(server):
    reply = server.openai.chat.completions.parse(
        model="default", messages=user("Paris"), response_format=City, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, City)


def test_the_sdks_stream_helper_puts_a_call_together(serve, smollm2):
    # A fast machine writes the whole call so soon that buffering would leave few deltas to join.
    server = serve(smollm2, "--no-buffer-tokens").ready()
    asked = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    with server.openai.chat.completions.stream(
        model="default", messages=user("Is it warm in Rome?"), temperature=0, **asked
    ) as stream:
        deltas = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert call.id.count("call_") == 1 and list(call.function.parsed_arguments) == ["city"]
    assert len(deltas) > 2 and "".join(deltas) == call.function.arguments


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [tool(f"t{n}") for n in range(513)]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice"),
        ({"response_format": json_format({"const": "a" * 2**20})}, "response_format"),
        ({"response_format": json_format({"type": 1})}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": json_format(ENDLESS)}, "response_format"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_a_400_before_any_stream(server, fields, param):
    response = server.post(stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.fixture(scope="module")
def configured(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configured")
    (folder / "models.toml").write_text(TASKS % smollm2)
    with Server(folder, "smollm2-135m").ready() as running:
        yield running


@pytest.mark.parametrize("body", [{"inputs": "Italy"}, {"country": "Italy", "parameters": None}])
def test_a_task_returns_its_json_as_a_string(configured, body):
    reply = configured.http.post("/v1/tasks/capital", json=body).json()
    assert reply == {"generated_text": ['{"city": "Rome"}']}


def test_a_task_that_does_not_fit_its_tokens_is_an_error(configured):
    body = {"inputs": "Italy", "parameters": {"max_new_tokens": 2}}
    response = configured.http.post("/v1/tasks/capital", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "output_too_long")


def test_an_unknown_task_is_a_404_with_the_known_names(configured):
    response = configured.http.post("/v1/tasks/nope", json={})
    assert response.status_code == 404 and "athlete-routine, capital" in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_trims_reports_how_much_it_cut(configured, stream):
    long = "word " * 2000
    response = configured.post(long, stream=stream)
    assert response.headers["X-SimonLM-Truncated"].startswith("messages=0, characters=7")
    assert configured.post(long, truncation="disabled").status_code == 400
