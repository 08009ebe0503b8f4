"""Requests to one model through a real server, some while other clients leave streams unread."""

from contextlib import ExitStack

import pytest

from tests.support.server import ENDLESS, chunks_of, first_text


@pytest.mark.parametrize(("streams", "choices"), [(1, 16), (8, 1)])
def test_a_short_request_is_answered_beside_streams_that_no_one_reads(server, streams, choices):
    with ExitStack() as clients:
        unread = []
        for _ in range(streams):
            unread.append(chunks_of(clients.enter_context(server.stream(n=choices, **ENDLESS))))
            first_text(unread[-1])
        answer = server.http.post("/v1/chat/completions", json=server.body("Hi", {}), timeout=60)
        assert answer.json()["choices"][0]["message"]["content"]
        assert all(first_text(chunks) for chunks in unread)


def test_a_completion_stops_at_a_control_token_and_returns_no_logprobs_for_it(server):
    prompt = "<|im_start|>user\nHi<|im_end|>\n"
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    answer = server.http.post("/v1/completions", json=body | {"stop": ["<|im_start|>"]}).json()
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    assert not (choice["logprobs"] or {}).get("tokens")
