"""`POST /v1/chat/completions` and `/v1/models`, on a real server."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from simonlm.worker.output_queue import MAX_MERGED_CHARS
from tests.support.server import user

FRANCE = "What is the capital of France?"
PATH = "/v1/chat/completions"


def test_the_sdk_streams_the_same_answer_that_it_gets_whole(server):
    asked = {"model": "default", "messages": user(FRANCE), "temperature": 0, "stop": "."}
    whole = server.openai.chat.completions.create(**asked)
    options = {"include_usage": True}
    with server.openai.chat.completions.stream(**asked, stream_options=options) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content == "".join(deltas)
    assert whole.model == streamed.model == "tiny"
    assert whole.choices[0].finish_reason == streamed.choices[0].finish_reason == "stop"
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_the_sdk_gets_an_answer_in_pieces(server):
    """A server that lags merges tokens, perhaps all of a short reply's, so this one has no end."""
    asked = {"model": "default", "messages": user(FRANCE), "temperature": 0}
    with server.openai.chat.completions.stream(**asked, extra_body={"ignore_eos": True}) as stream:
        texts = (event.delta for event in stream if event.type == "content.delta")
        deltas = list(itertools.islice(filter(None, texts), 4))
    assert len(deltas) == 4 and "".join(deltas).startswith("The capital")
    assert len(deltas[0]) < MAX_MERGED_CHARS  # The server didn't wait for the whole reply.


def test_usage_comes_only_when_asked_and_the_stream_ends_with_done(server):
    with server.stream() as response:
        text = response.read().decode()
    assert '"usage"' not in text and text.endswith("data: [DONE]\n\n") and "\r" not in text


def test_max_tokens_cuts_the_reply_and_says_so(server):
    reply = server.chat("Tell a story.", max_tokens=50, max_completion_tokens=3)
    assert reply["usage"]["completion_tokens"] == 3
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_stop_string_ends_the_answer_even_across_tokens(server):
    assert server.text(FRANCE, stop="al of Fr") == "The capit"


def test_a_seed_repeats_an_answer_and_choices_differ(server):
    def choices(seed):
        reply = server.chat("Tell a story.", temperature=1.5, seed=seed, n=3, max_tokens=3)
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
        return [choice["message"]["content"] for choice in reply["choices"]]

    # Rounding varies with the KV cells that a reply gets. Each of this seed's tokens still wins
    # with 0.6 taken off its logit, so rounding can't change them.
    assert (first := choices(10)) == choices(10) != choices(48)
    assert len(set(first)) == 3


@pytest.mark.parametrize("sampler", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_top_k_top_p_and_min_p_can_each_make_sampling_greedy(server, sampler):
    assert server.text(FRANCE, temperature=2, **sampler) == server.text(FRANCE)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_changes_a_repetitive_answer(server, name):
    asked = {"prompt": "Describe a cat and a dog.", "max_tokens": 40}
    assert server.text(**asked, **{name: 2}) != server.text(**asked)


def test_logit_bias_forces_a_token_and_logprobs_stay_the_models_own(server):
    reply = server.chat(logit_bias={"6403": 100}, max_tokens=3, logprobs=True, top_logprobs=4)
    choice = reply["choices"][0]
    logprobs = choice["logprobs"]["content"]
    assert choice["message"]["content"] == logprobs[0]["token"] * 3 and len(logprobs) == 3
    best = [other["logprob"] for other in logprobs[0]["top_logprobs"]]
    assert len(best) == 4 and best == sorted(best, reverse=True)
    assert logprobs[0]["logprob"] < best[-1] and 0.3 < sum(map(math.exp, best)) <= 1


def test_streamed_logprobs_spell_the_answer(server):
    choices = [c for chunk in server.chunks(FRANCE, logprobs=True) for c in chunk["choices"]]
    logprobs = [
        logprob for c in choices if c.get("logprobs") for logprob in c["logprobs"]["content"]
    ]
    assert b"".join(bytes(logprob["bytes"]) for logprob in logprobs).decode() == server.text(FRANCE)


def test_a_final_assistant_message_is_continued(server):
    begun = [*user("Count from 1 to 9."), {"role": "assistant", "content": "1, 2, 3,"}]
    assert server.text(messages=begun).startswith(" 4, 5")


@pytest.mark.heavy
def test_more_clients_than_sequences_each_get_their_own_answer(server):
    def echo(number):
        said = f"{number} {number} {number}"
        return server.text(messages=[*user(f"Repeat: {said}"), assistant(f"{said} {said}")])

    def assistant(text):
        return {"role": "assistant", "content": text}

    numbers = range(411, 423)
    with ThreadPoolExecutor(12) as clients:
        texts = list(clients.map(echo, numbers))
    for number, text in zip(numbers, texts, strict=True):
        assert [n for n in numbers if str(n) in text] == [number]


def test_models_are_listed_with_their_context_lengths(server):
    first = server.openai.models.list().data[0]
    assert (first.id, first.context_length, first.max_input_tokens) == ("tiny", 8192, 8191)
    assert server.openai.models.retrieve("default").max_output_tokens == 8191
    assert server.http.get("/health").json() == {"status": "ok", "model": "tiny"}


@pytest.mark.parametrize("name", ["gpt-4", "/etc/passwd", "HuggingFaceTB/SmolLM3-3B:Q2_K"])
def test_an_unknown_model_is_a_404_with_the_known_names(server, name):
    with pytest.raises(openai.NotFoundError, match=r"use one of: .*tiny"):
        server.openai.chat.completions.create(model=name, messages=user("Hi"), stream=True)
    assert server.http.get(f"/v1/models/{name}").status_code == 404


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_a_body_is_accepted_in_any_common_encoding_and_content_type(server, encoding, headers):
    nulls = dict.fromkeys(["model", "stop", "stream", "n", "tools", "seed", "stream_options"])
    harmless = {"user": "me", "store": True, "metadata": {"a": "b"}, "brand_new": 1}
    body = json.dumps(server.body("Café?", nulls | harmless), ensure_ascii=False)
    sent = server.http.post(f"{PATH}/", content=body.encode(encoding), headers=headers).json()
    assert sent["usage"]["prompt_tokens"] == server.chat("Café?")["usage"]["prompt_tokens"]


def test_a_body_in_a_legacy_encoding_is_refused_with_the_one_to_use(server):
    body = json.dumps(server.body("Café?", {}), ensure_ascii=False).encode("cp1252")
    refused = server.http.post(PATH, content=body)
    assert refused.status_code == 400 and "UTF-8" in refused.json()["error"]["message"]


def test_a_lone_surrogate_is_a_replacement_character(server):
    sent = server.http.post(PATH, content=json.dumps(server.body("a\ud83d\0", {}))).json()
    assert sent["usage"]["prompt_tokens"] == server.chat("a\ufffd\0")["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0]"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(server, fields, param):
    response = server.post(stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "not valid JSON"),
        ("{'messages': 1}", "not valid JSON"),
        ('{"temperature": NaN}', "NaN is not"),
        ("[]", "must be a JSON object"),
        ('{"a":' + "[" * 200 + "]" * 200 + "}", "over 200 levels"),
        ("[" * 100_000, "over 200 levels"),
    ],
    ids=range(6),
)
def test_a_malformed_body_is_a_400(server, body, words):
    response = server.http.post(PATH, content=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_prompt_over_the_context_length_is_a_400_even_when_streamed(server):
    response = server.post("word " * 9000, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "9,031 tokens and tiny holds 8,192" in error["message"]


def test_a_wrong_path_says_where_chat_is(server):
    response = server.http.post("/chat/completions")
    assert response.status_code == 404 and PATH in response.json()["error"]["message"]


@pytest.mark.heavy
def test_progress_is_reported_during_a_long_prefill_only_when_asked_for(server):
    prompt = "The sea is wide. " * 300
    chunks = server.chunks(prompt, return_progress=True, cache_salt="progress", max_tokens=1)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    processed = [report["processed"] for report in reports]
    (total,) = {report["total"] for report in reports}
    assert len(reports) > 2 and processed == sorted(set(processed)) and processed[-1] < total
    assert total == chunks[-1]["timings"]["evaluated_tokens"]
    assert not any("prompt_progress" in chunk for chunk in server.chunks(prompt, max_tokens=1))
