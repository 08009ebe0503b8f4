"""The OpenAPI description, checked against real requests and replies."""

import re

import jsonschema
import pytest

from tests.support.conversation import tool
from tests.support.server import user

CALL = {"tools": [tool("lamp")], "tool_choice": "required", "parallel_tool_calls": False}
EXCHANGES = [
    (
        "/v1/chat/completions",
        {"messages": user("Hi"), "max_tokens": 2, "stop": "x", "logprobs": True},
    ),
    ("/v1/chat/completions", {"messages": user([{"type": "text", "text": "Hi"}]), **CALL}),
    ("/v1/chat/completions", {"messages": user("Hi"), "model": "unknown"}),
    ("/v1/completions", {"prompt": "Hi", "logprobs": 1}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
    ("/v1/responses", {"input": user("Hi"), **CALL}),
    ("/v1/messages", {"messages": user("Hi"), "system": "Be kind.", "max_tokens": 2}),
    ("/v1/messages", {"messages": user("Hi"), "thread": {}}),
    ("/v1/messages/count_tokens", {"messages": user("Hi")}),
    ("/api/chat", {"messages": user("Hi"), "stream": False, "options": {"num_predict": 2}}),
    ("/api/generate", {"prompt": "Hi", "stream": False, "max_completion_tokens": 2}),
    ("/api/generate", {"stream": False}),
    ("/tokenize", {"content": "Hi"}),
    ("/detokenize", {"tokens": [40]}),
    *((path, None) for path in ("/v1/models", "/health", "/", "/web-search")),
]


@pytest.fixture(scope="module")
def description(server):
    """The description, tightened so that an undocumented field is invalid."""
    found = server.http.get("/openapi.json").json()
    for schema in found["components"]["schemas"].values():
        schema["additionalProperties"] = False
    return found


@pytest.mark.parametrize(("path", "body"), EXCHANGES)
def test_a_real_exchange_is_as_described(server, description, path, body):
    def check(value, place):
        schema = place["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": description["components"]})

    operation = description["paths"][path]["post" if body else "get"]
    response = server.http.request("POST" if body else "GET", path, json=body)
    if body:
        check(body, operation["requestBody"])
    check(response.json(), operation["responses"]["200" if response.is_success else "4XX"])


def test_no_two_types_share_a_name_which_would_rename_both(description):
    names = description["components"]["schemas"]
    assert not [name for name in names if "simonlm" in name]


def test_the_docs_page_loads_nothing_from_other_hosts(server):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', server.http.get("/docs").text)
    assert addresses and all("//" not in a and server.http.get(a).is_success for a in addresses)
