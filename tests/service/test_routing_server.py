"""Routing in a real server, whose upstream is a second real SimonLM."""

import json
import re
import socket
from contextlib import ExitStack

import pytest

from tests.support.conversation import tool
from tests.support.server import ENDLESS, Server, chunks_of, first_text, free_port, user, wait_until

pytestmark = pytest.mark.heavy

KEY = "upstream-secret-key"


def upstream_entry(name, port, more=""):
    return f'[models.{name}]\nurl = "http://127.0.0.1:{port}"\nmodel = "default"\n{more}\n'


@pytest.fixture(scope="module")
def backend(smollm2, tmp_path_factory):
    flags = ["--n-ctx=512", "--parallel=1", "--max-waiting=0", f"--api-key={KEY}"]
    with Server(tmp_path_factory.mktemp("backend"), smollm2, *flags).ready() as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def silent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def gateway(backend, silent, smollm2, tmp_path_factory):
    """A server that routes to `backend`. They share a key, so a leaked client key would work."""
    folder, port = tmp_path_factory.mktemp("gateway"), backend.http.base_url.port
    (folder / ".env").write_text(f"FAR_KEY={KEY}")
    (folder / "models.toml").write_text(
        upstream_entry("cloud", port, 'api_key_env = "FAR_KEY"')
        + upstream_entry("keyless", port)
        + upstream_entry("mute", silent.getsockname()[1], "first_token_seconds = 0.5")
        + f"""[models.near]
path = '{smollm2}'
[routes]
default = ["cloud", "near"]
quiet = ["mute", "cloud"]
"""
    )
    with Server(folder, "--log-level=debug", SIMONLM_API_KEY=KEY).ready() as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


def test_an_upstream_gives_what_a_local_model_does(gateway, backend):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "stop": ["!"]}
    backend.chat(**fields)
    direct, relayed = backend.chat(**fields), gateway.chat(**fields)
    assert relayed["model"] == "cloud" and relayed["usage"] == direct["usage"]
    assert relayed["choices"] == direct["choices"]
    assert gateway.states()["near"] == "on_disk"


def test_calls_and_schemas_pass_through(gateway):
    tools = [tool("a", {"x": {"type": "boolean"}}), tool("b", {"y": {"enum": [7]}})]
    choice = {"type": "function", "function": {"name": "b"}}
    reply = gateway.chat(tools=tools, tool_choice=choice, max_tokens=60)["choices"][0]
    (call,) = reply["message"]["tool_calls"]
    assert (reply["finish_reason"], call["function"]["name"]) == ("tool_calls", "b")
    assert json.loads(call["function"]["arguments"]) == {"y": 7}
    bad = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
    refused = gateway.post(response_format=bad)
    assert refused.status_code == 400 and "cloud answered 400" in refused.text


def test_a_route_falls_back_when_the_context_is_too_short(gateway):
    response = gateway.post("ship " * 600, max_tokens=1)
    assert (
        response.json()["model"] == "near" and "holds 512" in response.headers["X-SimonLM-Skipped"]
    )
    assert (
        gateway.post("ship " * 600, model="cloud").json()["error"]["code"]
        == "context_length_exceeded"
    )
    assert gateway.chat()["model"] == "cloud"


def test_a_route_falls_back_on_overload_and_a_client_that_leaves_frees_the_upstream(gateway):
    with gateway.stream(model="cloud", **ENDLESS) as long:
        first_text(chunks := chunks_of(long))
        response = gateway.post()
        assert response.json()["model"] == "near" and "429" in response.headers["X-SimonLM-Skipped"]
        assert next(chunks)
    wait_until(lambda: gateway.chat(max_tokens=1)["model"] == "cloud")


def test_a_route_falls_back_from_a_silent_upstream_and_then_skips_it(gateway):
    first, second = (gateway.post(model="quiet") for _ in range(2))
    assert first.json()["model"] == second.json()["model"] == "cloud"
    assert "mute gave no first token in 0.5 s" in first.headers["X-SimonLM-Skipped"]
    assert "gets another try" in second.headers["X-SimonLM-Skipped"]
    assert gateway.states()["mute"] == "unreachable"


def test_our_clients_key_is_not_passed_on_and_the_upstreams_is_not_logged(gateway):
    refused = gateway.post(model="keyless")
    assert refused.status_code == 503 and "refused our key (401)" in refused.text
    assert (
        gateway.text(model="cloud") and KEY not in gateway.log + gateway.http.get("/v1/models").text
    )


def test_a_route_falls_back_when_its_upstream_is_killed_and_returns(serve, catalogue, smollm2):
    port = free_port()
    upstream = serve(smollm2, "--port", port).ready()
    catalogue(
        upstream_entry("cloud", port)
        + '[models.near]\npath = GGUF\n[routes]\ndefault = ["cloud", "near"]'
    )
    server = serve().ready()
    with server.stream(**ENDLESS) as response:
        chunks = chunks_of(response)
        assert first_text(chunks)["model"] == "cloud"
        upstream.process.kill()
        *rest, last = chunks
    assert "cloud" in last["error"]["message"] and all(c["model"] == "cloud" for c in rest)
    fallback = server.post()
    assert fallback.json()["model"] == "near" and "cloud" in fallback.headers["X-SimonLM-Skipped"]
    serve(smollm2, "--port", port).ready()
    wait_until(lambda: server.chat(max_tokens=1)["model"] == "cloud")


def test_two_servers_that_point_at_each_other_get_an_error(tmp_path):
    ports = free_port(), free_port()
    with ExitStack() as stack:
        for own, other in (ports, ports[::-1]):
            (folder := tmp_path / str(own)).mkdir()
            (folder / "models.toml").write_text(
                upstream_entry("other", other) + '[routes]\ndefault = "other"'
            )
            server = stack.enter_context(Server(folder, "--port", own)).ready()
        response = server.post()
    assert (response.status_code, response.json()["error"]["code"]) == (508, "routing_loop")


def test_the_other_dialects_work_over_an_upstream(gateway, backend):
    def both(path, body):
        return (server.http.post(path, json=body).json() for server in (gateway, backend))

    hello = {"messages": user("Hi"), "max_tokens": 5, "temperature": 0}
    for path, body, key in [
        ("/v1/messages", hello, "content"),
        ("/v1/messages/count_tokens", hello, "input_tokens"),
        ("/v1/completions", {"prompt": "One, two,", "temperature": 0}, "choices"),
        ("/tokenize", {"content": "One, two,"}, "tokens"),
        ("/detokenize", {"tokens": [40, 41]}, "content"),
    ]:
        relayed, direct = both(path, body)
        assert relayed[key] == direct[key] and relayed.get("model", "cloud") == "cloud"
    assert gateway.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 3}).json()[
        "output"
    ]
    too_long = gateway.http.post(
        "/v1/messages", json={"model": "cloud", "messages": user("a " * 600)}
    )
    assert re.search(r"prompt is too long: 6\d\d tokens > 512 maximum", too_long.text)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["hot", "cold"]}},
        {"structured_outputs": {"regex": "[0-9]{3}"}},
        {"grammar": 'root ::= "yes" | "no"'},
        {"bad_words": ["Hello", "Hi"], "min_tokens": 12},
        {"messages": [*user("Count."), {"role": "assistant", "content": "One, two,"}]},
        {
            "messages": [*user("Count."), {"role": "assistant", "content": "One, two."}],
            "add_generation_prompt": True,
        },
    ],
)
def test_vllm_and_llama_server_fields_reach_the_upstream(gateway, backend, fields):
    backend.chat(**fields)
    direct, relayed = backend.chat(**fields), gateway.chat(model="cloud", **fields)
    assert relayed["choices"] == direct["choices"] and "warnings" not in relayed
