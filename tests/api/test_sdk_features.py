"""Parts of OpenAI's and Anthropic's SDKs that programs ordinarily use."""

import json

import anthropic
import pytest
from anthropic.types import ModelInfo, RawMessageStreamEvent
from openai.types.responses import ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from simonlm import events
from simonlm.api.anthropic.reply import MessageWriter
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.openai.chat_reply import ChatWriter
from simonlm.api.openai.responses_reply import ResponseWriter
from simonlm.api.openai.responses_request import ResponsesBody
from tests.api.test_compat_fields import chat, message, response
from tests.support.conversation import tool
from tests.support.events import REPLY_EVENTS, parse_sse
from tests.support.server import user

BRIEF = {"model": "default", "temperature": 0}
SEARCH, LAMP = {"type": "web_search"}, {"type": "function", "name": "lamp"}
CALL = events.ToolStarted("web_search", {"query": "Hi"})
FOUND = events.ToolFinished(CALL, (events.Source("Tides", "https://example.org", "High."),))


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def test_max_tokens_of_zero_fills_the_prefix_cache_and_writes_nothing(claude):
    asked = {"model": "default", "system": "You know lighthouses. " * 9, "messages": user("Hi")}
    warmed = claude.messages.create(**asked, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert claude.messages.create(**asked, max_tokens=1).usage.input_tokens == 1


def test_a_tool_that_anthropic_defines_and_the_client_runs_can_be_called(claude):
    reply = claude.messages.create(
        model="default",
        max_tokens=60,
        messages=user('Call bash with {"command": "ls"}'),
        tools=[{"type": "bash_20250124", "name": "bash"}],
        tool_choice={"type": "tool", "name": "bash"},
        extra_body={"temperature": 0},
    )
    assert (reply.content[0].name, reply.content[0].input["command"]) == ("bash", "ls")
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    request = message(tools=[editor, {"type": "memory_20250818", "name": "memory"}])
    assert all("old_str" in each.parameters.body["properties"] for each in request.tools)
    assert len(request.tools) == 2 and not request.warnings


def test_models_have_the_fields_of_anthropics_model_info(server, claude):
    for model in server.http.get("/v1/models").json()["data"]:
        ModelInfo.model_validate(model)
    assert claude.models.retrieve("tiny").max_tokens == 8191
    assert [model.display_name for model in claude.models.list()] == list(server.states())


def test_verbosity_is_an_instruction_after_the_system_prompt():
    request = chat(messages=[{"role": "system", "content": "Sing."}, *user("Hi")], verbosity="low")
    assert [m.text for m in request.messages] == ["Sing.", "Keep your answers short.", "Hi"]


def test_functions_are_answered_with_a_function_call(server):
    asked = BRIEF | {
        "messages": user("Light it."),
        "functions": [tool("lamp", {"on": {"const": True}})["function"]],
        "function_call": {"name": "lamp"},
    }
    (choice,) = server.openai.chat.completions.create(**asked).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("lamp", {"on": True})
    with server.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0].message.function_call
    assert (streamed.name, streamed.arguments) == (call.name, call.arguments)


def test_a_custom_tool_takes_and_gives_plain_text_in_chat(server):
    asked = BRIEF | {
        "tools": [{"type": "custom", "custom": {"name": "say", "description": "Says a word."}}],
        "tool_choice": {"type": "custom", "custom": {"name": "say"}},
        "max_tokens": 40,
    }
    said = (
        server.openai.chat.completions.create(**asked, messages=user("Say hi")).choices[0].message
    )
    (call,) = said.tool_calls
    assert (call.type, call.custom.name) == ("custom", "say") and call.custom.input
    (past,) = chat(messages=[said.model_dump()]).messages[0].calls
    assert (past.name, past.arguments) == ("say", {"input": call.custom.input})


def test_a_custom_tools_text_streams_however_its_json_is_cut():
    text = 'a "b"\n\\ é 🌍'
    writer = ChatWriter(chat(), include_usage=False, custom_tools={"say"})
    written = [events.CallArguments(0, 0, piece) for piece in json.dumps({"input": text})]
    chunks = map(writer.chunk, [events.CallStarted(0, 0, "c", "say"), *written])
    deltas = [json.loads(chunk[6:])["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta["tool_calls"][0]["custom"]["input"] for delta in deltas) == text


def test_a_responses_input_can_be_counted_and_listed(server):
    responses = server.openai.responses
    first = responses.create(**BRIEF, input="One", max_output_tokens=2)
    asked = {"model": "default", "input": "Two", "previous_response_id": first.id}
    second = responses.create(**asked, max_output_tokens=2)
    assert responses.input_tokens.count(**asked).input_tokens == second.usage.input_tokens
    texts = [item.content[0].text for item in responses.input_items.list(second.id, limit=2)]
    assert texts == ["Two", first.output_text, "One"]
    assert server.http.get(f"/v1/responses/{second.id}?stream=true").status_code == 400
    page = server.http.get(f"/v1/responses/{second.id}/input_items?order=asc").json()
    assert ResponseItemList.model_validate(page).data[0].content[0].text == "One"


@pytest.mark.parametrize(
    ("fields", "searches"),
    [
        ({"tools": [SEARCH]}, True),
        ({"tools": [{"type": "web_search_preview"}], "tool_choice": "required"}, True),
        ({"tools": [SEARCH, LAMP], "tool_choice": SEARCH}, True),
        ({"tools": [SEARCH, LAMP]}, False),
        ({"tools": [SEARCH], "tool_choice": "none"}, False),
        ({"tools": [SEARCH | {"external_web_access": False}]}, False),
    ],
)
def test_the_search_tool_runs_only_as_the_sole_tool_or_the_tool_choice(fields, searches):
    request = response(**fields)
    assert (request.web_search, bool(request.warnings)) == (searches, not searches)
    assert request.tool_choice.mode != "required"


@pytest.mark.heavy
def test_a_search_is_reported_in_each_dialects_own_items():
    def stream(writer, kind):
        first = writer.first_chunk(REPLY_EVENTS[0])
        found = parse_sse(first + b"".join(map(writer.chunk, [CALL, FOUND, *REPLY_EVENTS])))
        return [TypeAdapter(kind).validate_python(event) for event in found]

    writer = ResponseWriter(ResponsesBody(tools=[SEARCH]), lambda _: None)
    call = stream(writer, ResponseStreamEvent)[-1].response.output[0]
    assert (call.status, call.action.sources[0].url) == ("completed", "https://example.org")
    body = MessagesBody(
        messages=user("Hi"), tools=[{"type": "web_search_20250305", "name": "web_search"}]
    )
    request = body.to_request()
    found = stream(MessageWriter(request, True), RawMessageStreamEvent)
    use, results = found[1].content_block, found[3].content_block
    assert (use.input, results.content[0].title) == ({"query": "Hi"}, "Tides")


def test_function_call_also_chooses_among_tools():
    choice = chat(tools=[LAMP], function_call={"name": "lamp"}).tool_choice
    assert (choice.mode, choice.names) == ("required", ("lamp",))


def test_allowed_tools_may_list_hosted_ones():
    def allowing(*tools):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": list(tools)}
        request = response(tools=[SEARCH, files, LAMP], tool_choice=choice)
        return request.tool_choice.mode, request.tool_choice.names, request.web_search

    files = {"type": "file_search"}
    assert allowing(SEARCH, LAMP) == ("auto", ("lamp",), False)
    assert allowing(files) == ("none", (), False)
