"""Requests as OpenCode and Qwen Code send them. See test_responses and test_anthropic too."""

from tests.support.conversation import called, result, tool
from tests.support.server import user

PATH = {"path": {"type": "string", "description": "A file."}}


def test_a_request_as_opencode_sends_it_is_answered(server):
    read = tool(
        "read", PATH | {"limit": {"type": "integer", "maximum": 9007199254740991}}, ["path"]
    )
    read["function"]["parameters"]["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    messages = [
        {"role": "system", "content": "You edit code."},
        *user(
            [{"type": "text", "text": "What is in a.txt?"}, {"type": "text", "text": "Be brief."}]
        ),
        called(("c1", "read", '{"path": "a.txt"}'), content=""),
        result("c1", "1: purple"),
    ]
    asked = {"tools": [read], "tool_choice": "auto", "stream_options": {"include_usage": True}}
    *chunks, last = server.chunks(messages=messages, max_tokens=32000, stop=[".", "\n"], **asked)
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop" and "warnings" not in last


def test_a_request_as_qwen_code_sends_it_is_answered(server):
    overlapping = {"oneOf": [{"type": "integer", "minimum": 0, "maximum": 5}, {"enum": [3, 9]}]}
    tools = [
        {"type": "function", "function": {"name": "list"}},
        tool("wait", {"time": overlapping}),
    ]
    for name in ("list", "wait"):
        choice = {"type": "function", "function": {"name": name}}
        chunks = server.chunks(tools=tools, tool_choice=choice, max_tokens=60)
        assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
