"""End-to-end tests that need a real reasoning model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.day import COMMAND_FORMAT
from tests.support.conversation import tool
from tests.support.server import Server, user

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def server(smollm3, tmp_path_factory):
    """Overrides the shared server, which runs SmolLM2."""
    with Server(tmp_path_factory.mktemp("smollm3"), smollm3).ready() as running:
        yield running


def test_reasoning_and_answer_are_streamed_in_separate_fields(server):
    stream = server.openai.chat.completions.create(
        model="default",
        messages=user("Which city is the capital of Australia?"),
        temperature=0,
        max_tokens=300,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    deltas = [chunk.choices[0].delta for chunk in chunks]
    reasoning = [text for delta in deltas if (text := getattr(delta, "reasoning_content", ""))]
    answer = "".join(delta.content or "" for delta in deltas)
    assert len(reasoning) > 10 and "Canberra" in answer
    assert "think>" not in "".join(reasoning) + answer
    assert last.usage.completion_tokens_details.reasoning_tokens >= len(reasoning)


def test_reasoning_can_be_turned_off(server):
    reply = server.chat("What is the capital of Peru?", reasoning_effort="none", max_tokens=20)
    assert "Lima" in reply["choices"][0]["message"]["content"]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 0


@pytest.mark.parametrize(("written", "minutes"), [("twelve", 12), ("two", 2), ("3", 3)])
def test_showing_the_schema_leaves_a_timer_in_minutes(server, written, minutes):
    """llama-server gives these values. Shown this schema as JSON, the model writes seconds."""
    reply = server.chat(
        f"Set a timer for {written} minutes for the pasta.",
        response_format=COMMAND_FORMAT,
        reasoning_effort="none",
        temperature=0,
        max_tokens=60,
    )
    assert json.loads(reply["choices"][0]["message"]["content"])["minutes_from_now"] == minutes


def test_the_model_reasons_calls_the_right_tool_and_answers_from_the_result(server):
    def turn():
        fields = {"tools": tools, "temperature": 0, "max_tokens": 600}
        with server.openai.chat.completions.stream(
            model="default", messages=messages, **fields
        ) as s:
            return s.get_final_completion().choices[0]

    city = {"city": {"type": "string"}}
    tools = [
        tool("get_population", city, description="How many people live in a city.", strict=True),
        tool("get_weather", city, description="The weather in a city now.", strict=True),
    ]
    messages = user("How warm is it in Lima right now?")
    first = turn()
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and len(first.message.reasoning_content) > 40
    assert (call.function.name, call.function.parsed_arguments) == ("get_weather", {"city": "Lima"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "23 °C, fog"}]
    second = turn()
    assert second.finish_reason == "stop" and "23" in second.message.content


def test_a_hard_question_gets_reasoning_and_an_answer_in_few_tokens(server):
    reply = server.chat("How many primes are there below 10,000 that end in 7?", max_tokens=120)
    message = reply["choices"][0]["message"]
    assert len(message["reasoning_content"]) > 100 and message["content"].strip()


def test_the_athletes_routine_is_complete_for_ten_seeds(server):
    def routine(seed):
        readings = {"pulsoEnReposo": 52, "horasDeSueño": 7.5, "vo2max": 54, "kmAyer": 12}
        body = {"inputs": readings, "parameters": {"seed": seed}}
        reply = server.http.post("/v1/tasks/athlete-routine", json=body).json()
        assert list(reply) == ["generated_text"], reply
        return json.loads(reply["generated_text"][0])

    with ThreadPoolExecutor(5) as clients:
        routines = list(clients.map(routine, range(10)))
    for plan in routines:
        print(plan)
        assert {"calentamiento", "drills", "enfriamiento"} <= plan.keys() and all(plan.values())
        texts = [
            plan["calentamiento"],
            plan["enfriamiento"],
            *(d["nombre"] for d in plan["drills"]),
        ]
        assert all(sum(map(str.isalpha, text)) > 3 for text in texts)
