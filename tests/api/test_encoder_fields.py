"""Other servers' embedding and reranking fields, on real models, locally and through upstreams."""

import base64
import functools
import json

import numpy as np
import pytest

from scripts import models
from simonlm.api.field_table import EMBEDDING, RERANKING
from simonlm.catalogue.entries import ModelEntry
from tests.support.bert import Bert
from tests.support.server import Server
from tests.support.upstream import UpstreamStandIn, as_json

pytestmark = pytest.mark.heavy

ROUTES = ["/v1/embeddings", "/api/embed", "/api/embeddings", "/embedding", "/embeddings"]
TEXT = "owls hunt at night"
DOCUMENTS = ["Kettles boil water.", "Owls hunt at night."]
here_and_on_an_upstream = pytest.mark.parametrize("either", ["near", "front"], indirect=True)
every_route = pytest.mark.parametrize("route", ROUTES)
every_route_and_an_upstream = pytest.mark.parametrize(
    ("either", "route"),
    [*(("near", route) for route in ROUTES), ("front", ROUTES[0])],
    indirect=["either"],
)


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    folder, e5 = tmp_path_factory.mktemp("near"), models.gguf(models.E5)
    paths = {"minilm": models.gguf(models.MINILM), "marco": models.gguf(models.MS_MARCO), "e5": e5}
    (folder / "models.toml").write_text(
        "".join(f'[models.{name}]\npath = "{path}"\n' for name, path in paths.items())
        + f'[models.asker]\npath = "{e5}"\ninput_type = "query"\nprompts.code = "code: "\n'
        + '[routes]\nembeddings = "minilm"\nrerank = "marco"'
    )
    with Server(folder, "minilm").ready() as running:
        yield running


@pytest.fixture(scope="module")
def other():
    with UpstreamStandIn() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def front(near, other, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    (folder / "models.toml").write_text(
        "".join(f'[models.{name}]\nurl = "{near.url}"\n' for name in ("minilm", "marco", "e5"))
        + f'[models.other]\nurl = "{other.url}"\n'
        + f'[models.known]\nurl = "{other.url}"\nmodel = "intfloat/e5-small-v2"\n'
        + '[routes]\nembeddings = "minilm"\nrerank = "marco"'
    )
    with Server(folder, "minilm").ready() as running:
        yield running


@pytest.fixture
def either(request):
    return request.getfixturevalue(request.param)


@functools.cache
def reference(repo, text):
    return Bert(models.safetensors(ModelEntry(repo=repo))).mean(text)


def embed(server, route="/v1/embeddings", **fields):
    """The first vector, and the warnings as one text."""
    response = server.http.post(route, json={"input": TEXT, **fields})
    assert response.is_success, response.text
    match reply := response.json():
        case [{"index": 0, "embedding": [vector]}]:
            warnings = response.headers.get("X-SimonLM-Warnings", "")
        case {"data": [{"embedding": vector}]} | {"embeddings": [vector]} | {"embedding": vector}:
            warnings = " | ".join(reply.get("warnings", []))
    if isinstance(vector, str):
        vector = np.frombuffer(base64.b64decode(vector), "<f4")
    return np.array(vector), warnings


def vector(server, route="/v1/embeddings", **fields):
    values, warnings = embed(server, route, **fields)
    assert not warnings
    return values


def same(values):
    return pytest.approx(values, abs=1e-5)


def rerank(server, **fields):
    return server.http.post("/v1/rerank", json={"query": "owl", "documents": DOCUMENTS, **fields})


def scores(server, **fields):
    return [row["relevance_score"] for row in rerank(server, **fields).json()["results"]]


def test_korean_words_that_differ_in_a_vowel_get_different_vectors(near):
    asked = {"model": "minilm", "content": "사과", "add_special": True}
    tokens = near.http.post("/tokenize", json=asked).json()["tokens"]
    assert tokens == [101, 1461, 30006, 29991, 30012, 102]
    assert vector(near, input="사과") @ vector(near, input="사고") < 0.99


@every_route
def test_the_text_is_read_under_every_routes_key(near, route):
    expected = vector(near)
    for key in ("input", "prompt", "content", "inputs", "texts"):
        for given in (TEXT, [TEXT], [{"text": TEXT}]):
            assert vector(near, route, **{"input": "", key: given}) == same(expected)
    assert "was ignored" in embed(near, route, content="another text")[1]
    assert vector(near, route, encoding_format="base64") == same(expected)


def test_a_request_with_no_text_or_too_many_names_the_field(near):
    several = near.http.post("/api/embeddings", json={"input": ["a", "b"]})
    assert several.status_code == 400 and "`prompt`" in several.text
    assert "`input` is missing" in near.http.post("/embedding", json={"txt": "a"}).text
    assert near.http.post("/api/embed", json={"images": ["a"]}).status_code == 400
    assert "`truncate`: write" in near.http.post("/embedding", json={"truncate": "mid"}).text
    assert "/v1/embeddings" in near.http.post("/v2/embed", json={}).text


@every_route_and_an_upstream
def test_vectors_are_scaled_and_shortened_as_asked(either, route):
    raw = reference(models.MINILM.repo, TEXT)
    for fields, expected in [
        ({"normalize": False}, raw),
        ({"normalized": False}, raw),
        ({"use_activation": False}, raw),
        ({"embd_normalize": -1, "dimensions": 8}, raw[:8]),
        ({"embd_normalize": 0}, raw / np.abs(raw).max() * 32760),
        ({"embd_normalize": 1}, raw / np.abs(raw).sum()),
        ({"output_dimension": 64}, raw[:64] / np.linalg.norm(raw[:64])),
    ]:
        tolerance = np.abs(expected).max() / 100
        assert vector(either, route, **fields) == pytest.approx(expected, abs=tolerance)


@every_route_and_an_upstream
def test_a_text_is_cut_to_the_length_and_on_the_side_that_is_asked(either, route):
    def cut(text, **fields):
        values, warnings = embed(either, route, input=text, **fields)
        assert "was left out" in warnings
        return values

    long, words = "first " + "word " * 600 + "last", "word " * 509
    for fields in ({"truncate_prompt_tokens": -1}, {"truncation": True}):
        assert cut(long, **fields) == same(vector(either, input=f"first {words}"))
    for fields in ({"truncate": "START"}, {"truncate": True, "truncation_direction": "Left"}):
        assert cut(long, **fields) == same(vector(either, input=f"{words} last"))
    assert cut(long, truncate_prompt_tokens=4) == same(vector(either, input="first word"))
    from_left = {"truncate_prompt_tokens": 6, "truncation_side": "left"}
    kept = cut("word " * 10**5 + "last", model="e5", input_type="query", **from_left)
    assert kept == same(vector(either, model="e5", input="query: word last"))
    for fields in ({"truncate": "NONE"}, {"truncate_prompt_tokens": 2}):
        assert either.http.post(route, json={"input": long, **fields}).status_code == 400


@here_and_on_an_upstream
def test_without_special_tokens_the_client_writes_its_own(either):
    expected = vector(either, input="owl")
    assert vector(either, input="[CLS] owl [SEP]", add_special_tokens=False) == same(expected)
    assert vector(either, input="owl", add_special_tokens=False) @ expected < 0.99


@every_route_and_an_upstream
def test_e5_gets_its_prompt_under_each_servers_field(either, route):
    for prompt, requests in {
        "query: ": [
            {"input_type": "query"},
            {"input_type": "search_query"},
            {"prompt_name": "query", "task": "embed"},
            {"task": "retrieval.query"},
            {"task": "text-matching"},
            {"instruction": "query:"},
        ],
        "passage: ": [{"input_type": "document"}, {"task_type": "RETRIEVAL_DOCUMENT"}],
    }.items():
        expected = reference(models.E5.repo, prompt + TEXT)
        for fields in requests:
            values = vector(either, route, model="e5", **fields)
            assert values == pytest.approx(expected / np.linalg.norm(expected), abs=1e-3)


def test_an_entry_gives_its_own_prompts_and_a_default(near):
    for fields, prompt in [
        ({}, "query"),
        ({"task": "passage"}, "passage"),
        ({"task": "code"}, "code"),
    ]:
        expected, _ = embed(near, model="e5", input=f"{prompt}: {TEXT}")
        assert vector(near, model="asker", **fields) == same(expected)


@here_and_on_an_upstream
def test_a_prompt_that_is_not_applied_is_never_silent(either):
    assert "no prompt for the `task` 'query'" in embed(either, task="query")[1]
    assert "set `input_type`" in embed(either, model="e5")[1]
    assert "ids get no prompt" in embed(either, model="e5", input=[101, 5, 102], task="query")[1]
    typo = either.http.post("/v1/embeddings", json={"input": "a", "model": "e5", "task": "qeury"})
    assert typo.status_code == 400 and "use query" in typo.text


@pytest.mark.parametrize("route", [*ROUTES, "/v1/rerank", "/reranking"])
def test_every_field_in_the_table_is_refused_or_warned_of(near, route):
    table = RERANKING if "rerank" in route else EMBEDDING
    body = {"query": "owl", "texts": DOCUMENTS} if "rerank" in route else {"input": TEXT}
    for name in table.refused:
        response = near.http.post(route, json=body | {name: "x"})
        assert response.status_code == 400 and f"`{name}`" in response.text
    response = near.http.post(route, json=body | dict.fromkeys(table.warned, "x"))
    said = response.text + response.headers.get("X-SimonLM-Warnings", "")
    assert response.is_success and all(f"`{name}`" in said for name in table.warned)
    neutral = {name: each[0] for name, each in {**table.refused, **table.warned}.items() if each}
    response = near.http.post(route, json=body | neutral | {"user": "ana"})
    assert response.is_success and "warnings" not in f"{response.text}{list(response.headers)}"


@here_and_on_an_upstream
def test_reranking_takes_vllms_fields_and_a_threshold(either):
    best, worst = scores(either)
    assert scores(either, top_n=0) == [best, worst]
    assert scores(either, score_threshold=(best + worst) / 2) == [best]
    assert scores(either, use_activation=False)[0] == pytest.approx(np.log(best / (1 - best)))
    assert scores(either, query="owl kettle", max_tokens_per_query=1) == [best, worst]
    limit = {"documents": "tax law owl", "truncate_prompt_tokens": 5}
    assert scores(either, **limit) == scores(either, documents=["tax"])
    assert scores(either, **limit, truncation_side="left") == scores(either, documents=["owl"])
    assert "takes no `instruction`" in rerank(either, instruction="Be fair").json()["warnings"][0]


def test_keep_alive_holds_an_embedder_and_a_reranker(near):
    assert rerank(near, keep_alive="24h").is_success and embed(near, keep_alive=7200)
    for name, seconds in {"marco": 86400, "minilm": 7200}.items():
        left = near.http.get(f"/v1/models/{name}").json()["seconds_to_unload"]
        assert seconds / 2 < left <= seconds


def test_another_kind_of_upstream_gets_the_prompt_or_the_field_with_a_warning(front, other):
    answer = as_json({"data": [{"index": 0, "embedding": [3, 4]}]})
    other.reply = answer
    assert vector(front, model="known", input_type="query") == same([0.6, 0.8])
    assert other.bodies[-1] == {"model": "intfloat/e5-small-v2", "input": [f"query: {TEXT}"]}

    values, warnings = embed(front, model="other", task="retrieval.query", normalize=False)
    assert values == same([3, 4]) and other.bodies[-1]["task"] == "retrieval.query"
    assert "`task`, `embd_normalize`" in warnings and "whether it honoured" in warnings

    refusal = as_json({"error": {"message": "Unrecognized request argument: input_type"}}, 400)
    other.reply = lambda body: refusal if "input_type" in body else answer
    assert "asked without `input_type`" in embed(front, model="other", input_type="query")[1]
    assert "input_type" not in json.dumps(other.bodies[-1])
