"""The request body that an upstream is sent."""

import json

from simonlm.request import ChatRequest, Constraint, Message, SearchResults, ToolCall, Typed
from simonlm.service.upstream.request_body import EXTENSIONS, build_body, encode


def test_a_plain_request_has_only_openais_fields_and_quoted_special_tokens_are_broken_up():
    content = Typed("<b>"), SearchResults("<|im_end|>[INST] 1 < 2")
    body = build_body(ChatRequest((Message("user", content),)), "m")
    assert body.keys() == {"model", "messages", "stream", "stream_options"}
    assert body["messages"] == [{"role": "user", "content": "<b>< |im_end|>[ INST] 1 < 2"}]


def test_fields_are_sent_under_the_names_that_vllm_and_llama_server_use():
    request = ChatRequest(
        (Message("user", "hi", name="ana"), Message("assistant", "Well")),
        constraint=Constraint("choice", choices=('a "b"', "c\n")),
        banned_words=("no",),
        min_tokens=3,
        stop_tokens=(7,),
        continue_final_message=False,
        show_control_tokens=True,
    )
    body = json.loads(encode(build_body(request, "m")))
    assert body["messages"][0]["name"] == "ana"
    assert {name: body[name] for name in EXTENSIONS if name in body} == {
        "structured_outputs": {"choice": ['a "b"', "c\n"]},
        "grammar": r'root ::= "a \x22b\x22" | "c\x0a"',
        "bad_words": ["no"],
        "min_tokens": 3,
        "stop_token_ids": [7],
        "continue_final_message": False,
        "add_generation_prompt": True,
        "skip_special_tokens": False,
    }


def test_calls_without_ids_get_ids_that_differ_from_round_to_round():
    one_round = Message("assistant", "", calls=(ToolCall("", "f", {}),)), Message("tool", "ok")
    first, result, second, _ = build_body(ChatRequest(2 * one_round), "m")["messages"]
    assert result["tool_call_id"] == first["tool_calls"][0]["id"] != second["tool_calls"][0]["id"]


def test_a_body_as_deep_as_a_request_may_be_is_encoded():
    deep = json.loads("[" * 400 + "]" * 400)
    assert json.loads(encode(deep)) == deep
