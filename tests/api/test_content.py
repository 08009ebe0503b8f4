"""Text reaches the model whole, in whatever shape it was sent."""

import base64
import json

import pytest

from simonlm.errors import BadRequest
from tests.api.test_foreign_fields import chat, message, response
from tests.support.conversation import called, result
from tests.support.server import user

CODE = "The gate code is 5521."
ENCODED = base64.b64encode(CODE.encode()).decode()
TEXT = {"type": "text", "text": CODE}
PLAIN = {"type": "text", "media_type": "text/plain", "data": CODE}
FILE = {"filename": "Gate", "file_data": f"data:text/plain;base64,{ENCODED}"}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "title": "Gate", "source": PLAIN},
        {"type": "document", "title": "Gate", "source": {"type": "content", "content": [TEXT]}},
        {
            "type": "document",
            "title": "Gate",
            "source": PLAIN | {"type": "base64", "data": ENCODED},
        },
        {"type": "search_result", "title": "Gate", "content": [TEXT]},
        {"type": "file", "file": FILE},
        {"type": "input_file", **FILE},
        {"type": "resource", "resource": {"uri": "Gate", "text": CODE}},
    ],
)
def test_a_block_that_holds_text_is_read_in_a_message_and_in_a_result(block):
    in_result = [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]
    for request in (
        message(messages=user([block])),
        message(messages=user(in_result)),
        chat(messages=[result("c", [block])]),
        response(input=user([block])),
    ):
        assert (request.messages[0].content, request.warnings) == (f"Gate\n{CODE}", ())


def test_a_search_is_for_the_typed_question_and_never_for_an_attachment():
    document, question = {"type": "document", "source": PLAIN}, {"type": "text", "text": "Why?"}
    for request in (
        message(messages=user([document, question]), web_search=True),
        chat(messages=user([document, question]), web_search_options={}),
        response(input=user([document, question]), web_search=True),
    ):
        assert request.search_query == "Why?"
    assert message(messages=user([document]), web_search=True).search_query.isspace()
    assert chat(web_search_options={"query": "tides"}).search_query == "tides"


def test_a_pdf_is_still_refused_by_name():
    source = {"type": "base64", "media_type": "application/pdf", "data": ENCODED}
    with pytest.raises(BadRequest, match="'document' and isn't plain text"):
        message(messages=user([{"type": "document", "source": source}]))


@pytest.mark.parametrize(
    "data",
    [
        {"text": "ok", "bolts": 4172},
        {"type": "text", "text": "ok", "bolts": 4172},
        {"type": "file", "name": "à.txt", "size": 3},
        {"type": ["a"], "content": 1},
        {"bolts": None},
        {},
        [{"id": 1}, {"id": 2}],
        [1, "a"],
        4172,
        False,
    ],
)
def test_a_tools_own_json_is_kept_whole(data):
    block = {"type": "tool_result", "tool_use_id": "c", "content": data}
    item = {"type": "function_call_output", "call_id": "c", "output": data}
    for request in (
        chat(messages=[result("c", data)]),
        message(messages=user([block])),
        response(input=[item]),
    ):
        assert json.loads(request.messages[0].content) == data and not request.warnings


def test_a_vendors_own_tool_use_in_a_history_becomes_text():
    found = {"type": "web_search_result", "title": "Tides", "encrypted_content": "zzz"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "moon"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    (turn,) = message(messages=[{"role": "assistant", "content": blocks}]).messages
    assert "moon" in turn.content and "Tides" in turn.content and "zzz" not in turn.content


def test_ollamas_message_fields_are_read_or_warned_of():
    request = chat(messages=[{"role": "assistant", "thinking": "Hm.", "images": ["AAAA"]}])
    assert request.messages[0].reasoning == "Hm." and "`images`" in request.warnings[0]


def test_a_real_model_sees_a_document_a_results_data_and_the_speakers(server):
    blocks = [{"type": "document", "source": PLAIN}, {"type": "text", "text": "What is the code?"}]
    body = {"messages": user(blocks), "max_tokens": 16, "temperature": 0}
    assert "5521" in server.http.post("/v1/messages", json=body).json()["content"][0]["text"]

    def prompt_tokens(*messages):
        return server.chat(messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    data, asked = {"text": "ok", "bolts": 4172}, [*user("How many?"), called(("c", "stock", "{}"))]
    as_text = prompt_tokens(*asked, result("c", json.dumps(data)))
    assert prompt_tokens(*asked, result("c", data)) == as_text
    (said,) = user("I keep bees.")
    assert prompt_tokens(said | {"name": "Ottoline"}) > prompt_tokens(said)
