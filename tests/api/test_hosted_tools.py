"""The table of tools that the server runs, as each dialect reads it."""

import asyncio
import json
from typing import Literal, NotRequired

import jsonschema
import pytest
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from simonlm import events
from simonlm.api.anthropic.reply import Message as AnthropicMessage
from simonlm.api.anthropic.reply import MessageWriter
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.body import parse_body
from simonlm.api.encoding import to_json
from simonlm.api.hosted_tools import TOOL_KINDS
from simonlm.api.hosted_tools.kind import ToolKind
from simonlm.api.hosted_tools.search import SEARCH_NOT_RUN
from simonlm.api.ollama.reply import OllamaReply, OllamaWriter
from simonlm.api.ollama.request import GenerateBody, OllamaChatBody
from simonlm.api.openai.chat_reply import ChatCompletion, ChatWriter
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.responses_reply import Response, ResponseWriter
from simonlm.api.openai.responses_request import ResponsesBody, ResponsesTool
from simonlm.api.replies import gather
from simonlm.errors import BadRequest
from simonlm.request import HostedTool, Message, ToolCall
from simonlm.service.routing import Route
from simonlm.service.search import WebSearch
from simonlm.settings import Settings
from simonlm.wire import Wire
from tests.support.events import REPLY_EVENTS, parse_sse
from tests.support.server import user

SEARCH, CLOCK = {"type": "web_search"}, {"type": "clock_2025", "zone": "UTC"}
LAMP = {"type": "function", "name": "lamp"}
CALL = events.ToolStarted("clock", {})
ROUNDS = [
    REPLY_EVENTS[0],
    events.Text(0, "Wait."),
    CALL,
    events.ToolFinished(CALL, output="noon"),
    events.Text(0, "It is noon."),
    events.Finished(0, "stop"),
    REPLY_EVENTS[-1],
]
HISTORY = [
    Message("assistant", "Wait.", calls=(ToolCall(CALL.id, "clock", {}),)),
    Message("tool", "noon", call_id=CALL.id),
    Message("assistant", "It is noon."),
]


class ClockOptions(Wire):
    zone: str = "local"


class ClockBlock(TypedDict):
    type: Literal["clock_tool_use", "clock_tool_result"]
    id: str
    time: NotRequired[str]


class ClockItem(TypedDict):
    type: Literal["clock_call"]
    id: str
    status: str
    input: dict
    output: str


class Clock(ToolKind):
    """A second kind, which no file of the package knows of."""

    name, item_types = "clock", ("clock_call",)
    options, block_schema, item_schema = ClockOptions, ClockBlock, ClockItem

    def chosen_name(self, tool_choice):
        return tool_choice["name"]

    def anthropic_block(self, event):
        if isinstance(event, events.ToolStarted):
            return {"type": "clock_tool_use", "id": event.id}
        return {"type": "clock_tool_result", "id": event.call.id, "time": event.output}

    def anthropic_history(self, block):
        if block.get("type") == "clock_tool_use":
            return {"type": "tool_use", "id": block["id"], "name": "clock"}
        if block.get("type") == "clock_tool_result":
            return {"type": "tool_result", "id": block["id"], "content": block["time"]}
        return block

    def responses_item(self, event):
        item = {"type": "clock_call", "input": {}}
        if isinstance(event, events.ToolStarted):
            return item | {"id": event.id, "status": "in_progress"}, {}
        item |= {"id": event.call.id, "status": "completed", "output": event.output}
        return item, {"clock_call.struck": {"time": event.output}}

    def responses_history(self, item):
        call = Message("assistant", "", calls=(ToolCall(item["id"], "clock", item["input"]),))
        return [call, Message("tool", item["output"], call_id=item["id"])]

    def extension_entries(self, event):
        return [] if event is CALL else [{"time": event.output}]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setitem(TOOL_KINDS, "clock", Clock())


def whole(writer, reply=ROUNDS):
    async def stream():
        for event in reply:
            yield event

    return writer.full_body(asyncio.run(gather(stream())))


def test_a_request_carries_each_kind_that_it_lists_and_search_is_then_not_alone():
    request = ChatBody(messages=user("Hi"), tools=[CLOCK, SEARCH]).to_request()
    assert [tool.kind for tool in request.hosted_tools] == ["clock", "web_search"]
    assert (request.web_search, request.warnings) == (False, (SEARCH_NOT_RUN,))


def test_a_kind_reads_its_own_entry_and_tool_choice():
    choice = {"type": "clock", "name": "alarm"}
    body = ResponsesBody(input="Hi", tools=[CLOCK | {"name": "alarm"}], tool_choice=choice)
    request = body.to_request(body.input)
    assert request.hosted_tools == (HostedTool("clock", "alarm", {"zone": "UTC"}),)
    assert request.tool_choice.names == ("alarm",)
    assert whole(ResponseWriter(body, lambda _: None))["tools"] == [CLOCK | {"name": "alarm"}]
    with pytest.raises(BadRequest) as refusal:
        parse_body(json.dumps({"tools": [CLOCK | {"zone": 1}]}).encode(), ResponsesBody, 9)
    assert refusal.value.param == "tools[0].zone"


def test_a_whole_message_has_a_call_where_it_happened_and_reads_it_back():
    request = MessagesBody(messages=user("Hi"), tools=[CLOCK]).to_request()
    content = whole(MessageWriter(request, True))["content"]
    blocks = [block.get("text", block["type"]) for block in content]
    assert blocks == ["Wait.", "clock_tool_use", "clock_tool_result", "It is noon."]
    body = MessagesBody(messages=[{"role": "assistant", "content": content}])
    assert list(body.to_request().messages) == HISTORY


def test_a_response_has_a_kinds_item_and_reads_it_back():
    output = whole(ResponseWriter(ResponsesBody(tools=[CLOCK]), lambda _: None))["output"]
    assert [item["type"] for item in output] == ["message", "clock_call", "message"]
    body = ResponsesBody(input=output)
    assert list(body.to_request(body.input).messages) == HISTORY


def test_an_item_opens_at_its_call_and_closes_at_its_result_even_if_calls_overlap():
    writer = ResponseWriter(ResponsesBody(tools=[CLOCK]), lambda _: None)
    other = events.ToolStarted("clock", {})

    def sent(event):
        found = parse_sse(writer.chunk(event))
        return [(each["type"].removeprefix("response."), each["output_index"]) for each in found]

    assert sent(CALL) == [("output_item.added", 0)]
    assert sent(other) == [("output_item.added", 1)]
    assert sent(ROUNDS[3]) == [("clock_call.struck", 0), ("output_item.done", 0)]
    assert sent(events.ToolFinished(other)) == [("clock_call.struck", 1), ("output_item.done", 1)]
    assert sent(events.Finished(0, "stop")) == []


def test_the_schemas_of_requests_and_replies_describe_every_kind():
    request = MessagesBody(messages=user("Hi"), tools=[CLOCK]).to_request()
    for described, writer in [
        (AnthropicMessage, MessageWriter(request, True)),
        (Response, ResponseWriter(ResponsesBody(tools=[CLOCK]), lambda _: None)),
        (ChatCompletion, ChatWriter(request, False)),
        (OllamaReply, OllamaWriter(True)),
    ]:
        schema = TypeAdapter(described).json_schema()
        for each in (schema, *schema["$defs"].values()):
            each["additionalProperties"] = False
        jsonschema.validate(json.loads(to_json(whole(writer))), schema)
    assert {"zone", "filters"} <= ResponsesTool.model_json_schema()["properties"].keys()


@pytest.mark.parametrize("dialect", ["chat", "ollama"])
def test_a_dialect_with_no_form_for_a_call_has_a_field_of_ours(dialect):
    request = ChatBody(messages=user("Hi"), tools=[CLOCK]).to_request()
    writer = ChatWriter(request, False) if dialect == "chat" else OllamaWriter(True)
    assert writer.chunk(CALL) == b""
    chunk = json.loads(writer.chunk(ROUNDS[3]).removeprefix(b"data: "))
    assert chunk["hosted_tools"] == whole(writer)["hosted_tools"] == [{"time": "noon"}]


def test_a_failed_search_is_shown_as_failed():
    call = events.ToolStarted("web_search", {"query": "Hi"})
    reply = [call, events.ToolFinished(call, error="it found nothing"), *REPLY_EVENTS]
    writer = ResponseWriter(ResponsesBody(tools=[SEARCH]), lambda _: None)
    assert whole(writer, reply)["output"][0]["status"] == "failed"
    request = MessagesBody(messages=user("Hi"), tools=[SEARCH]).to_request()
    result = whole(MessageWriter(request, True), reply)["content"][1]
    assert result["content"]["error_code"] == "unavailable"


def test_the_search_tool_is_only_a_warning_on_a_server_that_does_not_search():
    request = OllamaChatBody(messages=user("Hi"), tools=[SEARCH]).to_request()
    assert (request.web_search, request.warnings) == (True, ())
    stage = WebSearch(Settings(web_search=False)).stage
    passed_on = stage(request, Route("none", []), lambda request, route: request)
    assert not passed_on.web_search and "web_search" in passed_on.warnings[0]


def test_a_search_tool_in_a_namespace_is_treated_like_any_other():
    def outcome(tool):
        body = ResponsesBody.model_validate({"input": "Hi", "tools": [tool]})
        request = body.to_request(body.input)
        return request.web_search, request.warnings

    assert outcome({"type": "namespace", "name": "web", "tools": [SEARCH]}) == outcome(SEARCH)
    assert outcome(SEARCH) != (False, ())


def changing(change, tool, tools=()):
    block = {"type": change, "tool": tool}
    return MessagesBody(messages=[{"role": "system", "content": [block]}, *user("Hi")], tools=tools)


@pytest.mark.parametrize(
    "body",
    [
        lambda: OllamaChatBody(messages=user("Hi"), options={"web_search": True}),
        lambda: GenerateBody(prompt="Hi", options={"web_search": True}),
        lambda: ChatBody(messages=user("Hi"), functions=[SEARCH]),
        lambda: changing("tool_addition", {"definition": SEARCH}),
        lambda: changing("tool_addition", {"name": "web_search"}, [SEARCH]),
    ],
    ids=["chat's options", "generate's options", "functions", "definition", "reference"],
)
def test_a_search_is_honoured_wherever_a_request_may_put_it(body):
    request = body().to_request()
    assert (request.web_search, request.warnings) == (True, ())
    assert "not available" not in request.messages[0].text


def test_a_search_tool_that_is_added_among_others_warns_and_a_removed_one_never_runs():
    added = changing("tool_addition", {"definition": SEARCH}, [LAMP]).to_request()
    assert (added.web_search, added.warnings) == (False, (SEARCH_NOT_RUN,))
    assert not changing("tool_removal", {"name": "web_search"}, [SEARCH]).to_request().web_search


def test_the_servers_other_own_fields_may_be_in_options_and_the_top_level_wins():
    options = {"web_search": True, "cache_salt": "mine"}
    request = OllamaChatBody(messages=user("Hi"), web_search=False, options=options).to_request()
    assert (request.web_search, request.cache_salt) == (False, "mine")
