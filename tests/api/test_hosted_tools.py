"""The table of tools that the server runs, as each dialect reads it."""

import asyncio
import json

import pytest

from simonlm import events
from simonlm.api import hosted_tools
from simonlm.api.anthropic.reply import MessageWriter
from simonlm.api.anthropic.request import MessagesBody
from simonlm.api.ollama.reply import OllamaWriter
from simonlm.api.ollama.request import OllamaChatBody
from simonlm.api.openai.chat_reply import ChatWriter
from simonlm.api.openai.chat_request import ChatBody
from simonlm.api.openai.responses_reply import ResponseWriter
from simonlm.api.openai.responses_request import ResponsesBody
from simonlm.api.replies import gather
from simonlm.request import Message
from tests.support.events import REPLY_EVENTS
from tests.support.server import user

SEARCH, CLOCK = {"type": "web_search"}, {"type": "clock_2025"}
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


class Clock(hosted_tools.ToolKind):
    item_types = ("clock_call",)

    def anthropic_blocks(self, event):
        return [{"type": "clock_tool_use" if event is CALL else "clock_tool_result"}]

    def responses_items(self, event):
        if event is CALL:
            return []
        item = {"type": "clock_call", "id": "c", "time": event.output}
        return [hosted_tools.ShownItem(item, "completed")]

    def responses_history(self, item):
        return [Message("tool", item["time"])]

    def extension_entries(self, event):
        return [] if event is CALL else [{"time": event.output}]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setitem(hosted_tools.KINDS, "clock", Clock())


def whole(writer, reply=ROUNDS):
    async def stream():
        for event in reply:
            yield event

    return writer.full_body(asyncio.run(gather(stream())))


def test_a_request_carries_each_kind_that_it_lists_and_search_is_then_not_alone():
    request = ChatBody(messages=user("Hi"), tools=[CLOCK, SEARCH]).to_request()
    assert [tool.kind for tool in request.hosted_tools] == ["clock", "web_search"]
    assert (request.web_search, request.warnings) == (False, (hosted_tools.SEARCH_NOT_RUN,))


def test_a_whole_message_has_a_call_where_it_happened():
    request = MessagesBody(messages=user("Hi"), tools=[CLOCK]).to_request()
    blocks = [
        block.get("text", block["type"]) for block in whole(MessageWriter(request, True))["content"]
    ]
    assert blocks == ["Wait.", "clock_tool_use", "clock_tool_result", "It is noon."]


def test_a_response_has_a_kinds_item_and_reads_it_back():
    output = whole(ResponseWriter(ResponsesBody(tools=[CLOCK]), lambda _: None))["output"]
    assert [item["type"] for item in output] == ["message", "clock_call", "message"]
    body = ResponsesBody(input=output)
    request = body.to_request(body.input)
    assert [message.text for message in request.messages] == ["Wait.", "noon", "It is noon."]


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


@pytest.mark.parametrize("may_search", [True, False])
def test_ollamas_chat_runs_the_search_tool_or_says_that_it_did_not(may_search):
    request = OllamaChatBody(messages=user("Hi"), tools=[SEARCH]).to_request(may_search)
    assert (request.web_search, bool(request.warnings)) == (may_search, not may_search)


def test_a_search_tool_in_a_namespace_is_treated_like_any_other():
    def outcome(tool):
        body = ResponsesBody.model_validate({"input": "Hi", "tools": [tool]})
        request = body.to_request(body.input)
        return request.web_search, request.warnings

    assert outcome({"type": "namespace", "name": "web", "tools": [SEARCH]}) == outcome(SEARCH)
    assert outcome(SEARCH) != (False, ())
