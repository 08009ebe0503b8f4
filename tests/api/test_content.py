"""No text is lost from a message's content, whether in parts, documents or tool results."""

import asyncio
import base64
import json

import pytest

from simonlm.attachments import PLACEHOLDER, content_of
from simonlm.errors import BadRequest
from simonlm.service.file_reading import with_files_read
from tests.api.test_compat_fields import chat, message, response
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
        request = asyncio.run(with_files_read(request))
        assert (request.messages[0].text, request.warnings) == (f"Gate\n{CODE}", ())


def test_a_search_is_for_the_typed_question_and_never_for_an_attachment():
    document, question = {"type": "document", "source": PLAIN}, {"type": "text", "text": "Why?"}
    for request in (
        message(messages=user([document, question]), web_search=True),
        chat(messages=user([document, question]), web_search_options={}),
        response(input=user([document, question]), web_search=True),
    ):
        assert (request.search_query, request.messages[0].typed) == ("", "Why?")
    assert message(messages=user([document]), web_search=True).messages[0].typed == ""
    assert chat(web_search_options={"query": "tides"}).search_query == "tides"


def test_an_images_field_adds_nothing_to_what_was_typed():
    for image in ("AAAA", "not base64!"):
        request = chat(messages=[{"role": "user", "content": "Why?", "images": [image]}])
        assert asyncio.run(with_files_read(request)).messages[0].typed == "Why?"


def test_typing_the_placeholders_words_is_no_omission():
    assert not chat(messages=[result("c", PLACEHOLDER.text)]).warnings


def test_a_block_of_an_unknown_type_is_refused_by_name():
    with pytest.raises(BadRequest, match="'hologram' and holds no text"):
        message(messages=user([{"type": "hologram", "parts": [{"url": "file:///"}]}]))


@pytest.mark.parametrize(
    "data",
    [
        {"text": "ok", "bolts": 4172},
        {"type": "text", "text": "ok", "bolts": 4172},
        {"type": "file", "name": "à.txt", "size": 3},
        {"type": "file", "file": "a.txt", "size": 3},
        {"type": "document", "source": "wiki", "body": CODE},
        {"type": "resource", "resource": "cpu", "load": 5},
        {"type": "search_result", "content": CODE, "url": "https://example.org"},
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
        assert json.loads(request.messages[0].text) == data and not request.warnings


@pytest.mark.parametrize(
    "part",
    [
        TEXT | {"providerOptions": {"openai": {}}},
        TEXT | {"id": 5},
        {"text": CODE, "cache_control": {"type": "ephemeral"}},
        {"text": CODE, "inline_data": None, "function_call": None},
    ],
)
def test_what_an_sdk_adds_to_a_text_part_is_not_shown_to_the_model(part):
    for sent in (user([part]), [result("c", [part])]):
        assert chat(messages=sent).messages[0].text == CODE


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        ("image", IMAGE),
        ("image", {"type": "document", "source": {"type": "content", "content": [IMAGE]}}),
        ("image", {"type": "media", "mediaType": "image/png", "data": ENCODED}),
        ("image", {"type": "image", "image": ENCODED}),
        ("image", {"type": "image_url", "image_url": f"data:image/png;base64,{ENCODED}"}),
        ("image", {"type": "resource", "resource": {"mimeType": "image/png", "blob": ENCODED}}),
        (
            "pdf",
            {"type": "document", "source": IMAGE["source"] | {"media_type": "application/pdf"}},
        ),
        ("file", {"type": "input_file", "filename": "a.pdf", "file_data": ENCODED}),
        ("pdf", {"type": "file", "base64": ENCODED, "mime_type": "application/pdf"}),
        ("audio", {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{ENCODED}"}}),
    ],
)
def test_media_is_attached_in_a_message_and_is_optional_in_a_result(kind, block):
    in_result = [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]
    for request in (
        chat(messages=user([block])),
        response(input=user([block])),
        message(messages=user(in_result)),
        chat(messages=[result("c", [block])]),
        response(input=[{"type": "function_call_output", "call_id": "c", "output": [block]}]),
    ):
        (turn,) = request.messages
        (attachment,) = turn.content
        assert (attachment.kind, content_of(attachment)) == (kind, CODE.encode())
        assert attachment.optional == (turn.role == "tool")


@pytest.mark.parametrize("key", ["image_url", "inline_data"])
def test_an_image_without_a_type_is_refused_and_never_read_as_text(key):
    with pytest.raises(BadRequest, match="has no `text`"):
        chat(messages=user([{key: {"data": ENCODED}}]))


def test_a_speaker_is_named_in_responses_too_and_an_empty_name_is_none():
    sent = [
        {"role": role, "name": name, "content": "Hi"}
        for role, name in [("user", "Ann"), ("assistant", "Bo"), ("assistant", "Cy")]
    ]
    said = [(turn.name, turn.text) for turn in response(input=sent).messages]
    assert said == [("Ann", "Hi"), ("Bo", "Hi\n\nCy: Hi")]
    assert chat(messages=[sent[0] | {"name": False}]).messages[0].name == ""


def test_a_vendors_own_tool_use_in_a_history_becomes_text():
    found = {"type": "web_search_result", "title": "Tides", "encrypted_content": "zzz"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "moon"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    (turn,) = message(messages=[{"role": "assistant", "content": blocks}]).messages
    assert "moon" in turn.text and "Tides" in turn.text and "zzz" not in turn.text


@pytest.mark.parametrize(("given", "name"), [("Ada", "Ada"), (7, "7"), (False, ""), (["a"], "")])
def test_a_name_of_any_type_is_accepted(given, name):
    assert chat(messages=[user("Hi")[0] | {"name": given}]).messages[0].name == name


def test_ollamas_message_fields_are_read():
    request = chat(messages=[{"role": "assistant", "thinking": "Hm.", "images": ["AAAA"]}])
    assert request.messages[0].reasoning == "Hm." and request.messages[0].content[0].optional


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
