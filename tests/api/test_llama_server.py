"""llama-server's own routes, and `echo` and lists of prompts on `/v1/completions`."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from simonlm.engine.rules import LineLimits
from tests.support.server import Server, chunks_of, user

CODE = "def area(width, height):\n    result = width"


def post(server, path, **body):
    response = server.http.post(path, json={"temperature": 0, **body})
    assert response.is_success, response.text
    return response.json()


@pytest.mark.heavy
def test_the_context_length_is_known_before_a_load(apps_server):
    apps_server.http.post("/models/unload", json={"model": "minilm"})
    listed = {model["id"]: model for model in apps_server.http.get("/v1/models").json()["data"]}
    assert listed["minilm"]["meta"]["n_ctx"] == 512 and listed["minilm"]["state"] == "on_disk"
    assert listed["qwen3-4b"]["meta"] == {} and listed["marco"]["reranks"]
    tasks = [listed[name]["task"] for name in ("qwen3-4b", "minilm", "marco")]
    assert tasks == ["chat", "embeddings", "reranking"]
    props = apps_server.http.get("/props?model=short").json()
    assert props["default_generation_settings"]["n_ctx"] == 256
    assert "<|im_start|>" in props["chat_template"]


def test_an_applied_template_completes_as_the_chat_does(apps_server):
    messages = user("What is the capital of France?")
    prompt = post(apps_server, "/apply-template", messages=messages)["prompt"]
    assert prompt.endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    reply = post(apps_server, "/completion", prompt=prompt, stop=["."], n_probs=2)
    assert (reply["content"], reply["stop_type"]) == ("The capital of France is Paris", "word")
    assert len(reply["completion_probabilities"][0]["top_logprobs"]) == 2
    timings = reply["timings"]
    assert timings["prompt_n"] + timings["cache_n"] == reply["tokens_evaluated"]
    assert timings["predicted_n"] == 7 and timings["predicted_per_second"] > 0

    body = {"prompt": prompt, "n_predict": 3, "temperature": 0, "stream": True}
    with apps_server.http.stream("POST", "/completion", json=body) as response:
        *pieces, last = chunks_of(response)
    assert "".join(piece["content"] for piece in pieces) == "The capital of"
    assert (last["stop"], last["stop_type"]) == (True, "limit")


def test_llama_vscode_warms_the_cache_and_fills_in(apps_server):
    extra = [{"filename": "a.py", "text": "x = 1\n" * 20, "time": 1}]
    common = {
        "model": "coder:1b",
        "input_extra": extra,
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
    }
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "samplers": []}
    assert (
        post(apps_server, "/infill", **common, **empty, n_predict=0, t_max_predict_ms=1)["content"]
        == ""
    )
    cursor = {"input_prefix": "if x:\n", "input_suffix": "", "prompt": "    ", "n_indent": 4}
    fields = ["content", "timings/cache_n", "no/such"]
    reply = post(apps_server, "/infill", **common, **cursor, n_predict=8, response_fields=fields)
    assert reply.keys() == {"content", "timings/cache_n"} and reply["timings/cache_n"] > 120

    common["input_extra"] = [{"text": "y" * 40_000}, *extra]
    assert (
        "the first 1 of `input_extra`"
        in post(apps_server, "/infill", **common, n_predict=1)["warnings"][0]
    )
    error = apps_server.http.post("/infill", json={"input_prefix": "a"}).json()["error"]
    assert error["code"] == 400 and "fill-in tokens" in error["message"]


def test_n_indent_ends_a_completion_with_its_block(apps_server):
    free = post(apps_server, "/completion", prompt=CODE, n_predict=40)["content"]
    held = post(apps_server, "/completion", prompt=CODE, n_predict=40, n_indent=4)["content"]
    assert free.startswith(held) and held.endswith("\n") and not free[len(held)].isspace()


@pytest.mark.parametrize(
    ("tokens", "cuts"),
    [([b"a", b"\n  ", b"b\n\r\n", b" ", b"c"], [None] * 4 + [0]), ([b"a\n\t\tb\n c"], [7])],
)
def test_only_a_later_line_with_text_counts_for_the_indent(tokens, cuts):
    limits = LineLimits(min_indent=2, max_seconds=0)
    assert [limits.cut(token) for token in tokens] == cuts


def test_a_late_completion_ends_with_its_line(monkeypatch):
    limits, clock = LineLimits(min_indent=0, max_seconds=1), iter([1, 1, 3, 3])
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(clock))
        cuts = [limits.cut(token) for token in (b"a\n", b"b", b"c\nd")]
    assert cuts == [None, None, 2]


@pytest.fixture(scope="module")
def exact_server(exact, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("exact"), exact).ready() as running:
        yield running


@pytest.mark.heavy
def test_echoed_logprobs_equal_those_of_the_same_tokens_when_generated(exact_server):
    def complete(**fields):
        return post(exact_server, "/v1/completions", logprobs=1, **fields)["choices"][0]

    start = post(exact_server, "/tokenize", content="Once upon a time")["tokens"]
    story = complete(prompt=start, max_tokens=150, ignore_eos=True)
    text = "Once upon a time" + story["text"]
    # The whole prompt is now in the prefix cache, and other replies share the steps.
    with ThreadPoolExecutor(3) as clients:
        clients.submit(exact_server.chat, max_tokens=30)
        echoes = list(clients.map(lambda _: complete(prompt=text, max_tokens=0, echo=True), "ab"))
    for echo in echoes:
        logprobs = echo["logprobs"]
        assert (echo["text"], echo["finish_reason"], "".join(logprobs["tokens"])) == (
            text,
            "length",
            text,
        )
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = story["logprobs"]["token_logprobs"]
        assert logprobs["token_logprobs"][len(start) :] == pytest.approx(expected, abs=0.05)


def test_the_token_after_an_echo_has_an_entry_even_if_it_ends_the_reply(exact_server):
    """lm-evaluation-harness drops the last entry, which it takes for the generated token's."""
    prompt = post(exact_server, "/tokenize", content="Hello there")["tokens"]
    for bias in ({}, {"2": 100}):  # Token 2 is <|im_end|>.
        body = {"prompt": prompt, "max_tokens": 1, "logprobs": 1, "echo": True, "logit_bias": bias}
        (choice,) = post(exact_server, "/v1/completions", **body)["choices"]
        values = choice["logprobs"]["token_logprobs"]
        assert len(values) == len(prompt) + 1 and math.isfinite(values[-1])


def test_a_list_of_prompts_gives_each_its_choices_in_order(exact_server):
    prompts = [f"{n}, {n + 1}, {n + 2}," for n in range(12)]
    body = {"max_tokens": 3, "n": 2, "echo": True}
    reply = post(exact_server, "/v1/completions", prompt=prompts, **body)
    alone = [post(exact_server, "/v1/completions", prompt=prompt, **body) for prompt in prompts]
    texts = [choice["text"] for each in alone for choice in each["choices"]]
    assert [choice["text"] for choice in reply["choices"]] == texts and texts[2].startswith(
        prompts[1]
    )
    assert reply["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)

    streamed = [""] * len(texts)
    body |= {"prompt": prompts, "temperature": 0, "stream": True}
    with exact_server.http.stream("POST", "/v1/completions", json=body) as response:
        for chunk in chunks_of(response):
            streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == texts
    too_long = exact_server.http.post("/v1/completions", json={"prompt": ["a", "b " * 9000]})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    assert "`prompt[1]`" in too_long.json()["error"]["message"]
    huge = {"prompt": "b " * 7000, "echo": True, "logprobs": 20, "n": 2}
    assert (
        exact_server.http.post("/v1/completions", json=huge).json()["error"]["param"] == "logprobs"
    )
