"""The SDKs and agent frameworks that people use, against a real server."""

from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.server import user

pytestmark = pytest.mark.heavy

QUESTION = "What colour is the lamp in the hall?"
FACT = "The lamp is purple."
Room = Literal["hall", "attic"]


class Lamp(BaseModel):
    room: Room
    lit: bool


@pytest.fixture
def lamp_colour():
    def lamp_colour(room: Room) -> str:
        """Tell the colour of a room's lamp."""
        lamp_colour.rooms.append(room)
        return FACT

    lamp_colour.rooms = []
    return lamp_colour


def test_openai_chat_parses_a_reply_and_streams_a_call(server):
    import openai

    chat, asked = server.openai.chat.completions, {"model": "default", "messages": user(QUESTION)}
    assert isinstance(chat.parse(**asked, response_format=Lamp).choices[0].message.parsed, Lamp)
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with chat.stream(**asked, tools=[openai.pydantic_function_tool(Lamp)], **forced) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp)


def test_openai_responses_parses_a_stream_and_finishes_a_tool_round_trip(server):
    import openai

    responses, asked = server.openai.responses, {"model": "default", "temperature": 0}
    with responses.stream(**asked, input=QUESTION, text_format=Lamp) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Lamp)
    asked["tools"] = [openai.pydantic_function_tool(Lamp)]
    with responses.stream(
        **asked, input=QUESTION, tool_choice="required", parallel_tool_calls=False
    ) as s:
        first = s.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": FACT}
    second = responses.parse(
        **asked, input=[result], previous_response_id=first.id, max_output_tokens=60
    )
    assert "purple" in second.output_text


def test_anthropic_streams_parses_and_runs_a_tool(server, lamp_colour):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    asked = {"model": "default", "max_tokens": 60, "messages": user(QUESTION)}
    with client.messages.stream(**asked) as stream:
        assert "".join(stream.text_stream) == stream.get_final_message().content[0].text
    assert isinstance(client.messages.parse(**asked, output_format=Lamp).parsed_output, Lamp)
    runner = client.beta.messages.tool_runner(
        **asked,
        tools=[anthropic.beta_tool(lamp_colour)],
        tool_choice={"type": "tool", "name": "lamp_colour"},
        extra_body={"temperature": 0},
        max_iterations=3,
    )
    for message in runner:  # noqa: B007
        runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "none"}})
    assert len(lamp_colour.rooms) == 1 and "purple" in message.content[0].text


def test_the_agents_sdk_finishes_a_tool_round_trip(v1, lamp_colour):
    import agents
    import openai

    agent = agents.Agent(
        "assistant",
        tools=[agents.function_tool(lamp_colour)],
        model=agents.OpenAIResponsesModel("default", openai.AsyncOpenAI(**v1)),
        model_settings=agents.ModelSettings(
            temperature=0, tool_choice="lamp_colour", max_tokens=60
        ),
    )
    assert "purple" in agents.Runner.run_sync(agent, QUESTION).final_output
    assert lamp_colour.rooms


def test_langchain_gets_a_structured_reply_and_finishes_a_tool_round_trip(v1, lamp_colour):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, lamp = ChatOpenAI(model="default", temperature=0, max_tokens=60, **v1), tool(lamp_colour)
    assert isinstance(model.with_structured_output(Lamp).invoke(QUESTION), Lamp)
    called = model.bind_tools([lamp], tool_choice="lamp_colour").invoke(QUESTION)
    history = [*user(QUESTION), called, lamp.invoke(called.tool_calls[0])]
    assert "purple" in "".join(chunk.text for chunk in model.stream(history))


@pytest.mark.parametrize("dialect", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_gets_a_structured_reply(v1, dialect):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, dialect)("default", provider=OpenAIProvider(**v1))
    agent = Agent(
        model, output_type=Lamp, model_settings={"temperature": 0, "parallel_tool_calls": False}
    )
    assert isinstance(agent.run_sync(QUESTION).output, Lamp)
