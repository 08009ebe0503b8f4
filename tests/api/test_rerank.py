"""Reranking with the real ms-marco cross-encoder, and cutting and shortening embeddings."""

import json

import numpy as np
import pytest

from scripts import models
from tests.support.bert import Bert
from tests.support.upstream import UpstreamStandIn, as_json

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Bees make honey from nectar, [SEP] and keep it in combs.",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "",
]
LONG = "word " * 600


def rerank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"query": QUERY, **fields})


@pytest.mark.heavy
def test_scores_match_an_independent_forward_pass(apps_server):
    oracle = Bert(models.safetensors(models.MS_MARCO))
    expected = np.array([oracle.logit(QUERY, document) for document in DOCUMENTS])
    rows = rerank(apps_server, "/rerank", texts=DOCUMENTS, raw_scores=True, return_text=True).json()
    assert [row["index"] for row in rows] == np.argsort(-expected).tolist()
    assert rows[0]["text"] == DOCUMENTS[2] and expected[2] > 5 > -5 > expected[1]
    assert [row["score"] for row in rows] == pytest.approx(sorted(expected)[::-1], abs=0.03)

    wrapped = [{"text": text} for text in DOCUMENTS]
    reply = rerank(apps_server, documents=wrapped, top_n=2, return_documents=True).json()
    best, second = reply["results"]
    assert (reply["model"], best["index"], best["document"]) == ("marco", 2, wrapped[2])
    sigmoid = 1 / (1 + np.exp(-expected[second["index"]]))
    assert second["relevance_score"] == pytest.approx(sigmoid, rel=0.03)


def test_a_long_document_is_cut_with_a_warning_or_refused_as_each_shape_does(apps_server):
    reply = rerank(apps_server, documents=["Berlin", LONG]).json()
    assert "the end of `documents[1]` was left out" in reply["warnings"][0]
    assert rerank(apps_server, texts=[LONG]).json()["error"]["code"] == "context_length_exceeded"
    assert (
        "texts[0]" in rerank(apps_server, texts=[LONG], truncate=True).headers["X-SimonLM-Warnings"]
    )
    assert rerank(apps_server, query=LONG, documents=[LONG]).json()["usage"]["total_tokens"] == 512
    assert "warnings" not in rerank(apps_server, query="word " * 400, documents=["Berlin"]).json()
    assert "warnings" not in rerank(apps_server, documents=[LONG], max_tokens_per_doc=9).json()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"documents": []}, "is missing or empty"),
        ({"documents": [{"title": "a"}]}, "documents[0]"),
        ({"documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ({"documents": ["a"], "model": "tiny"}, "is no reranker"),
        ({"documents": ["a"], "model": "minilm"}, "name a reranker"),
    ],
)
def test_a_request_that_cannot_be_ranked_says_why(apps_server, fields, words):
    response = rerank(apps_server, **fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_an_upstream_reranks_and_an_unknown_name_goes_to_its_own_kind(
    apps_server, serve, catalogue
):
    with UpstreamStandIn() as logits:
        rows = [{"index": 1, "relevance_score": 2.0}, {"index": 0, "relevance_score": -30}]
        logits.reply = as_json({"results": rows})
        catalogue(
            f'[models.far]\nurl = "{apps_server.url}"\nmodel = "marco"\n'
            f'[models.logits]\nurl = "{logits.url}"\n[routes]\nrerank = "far"\ndefault = "logits"'
        )
        front = serve("--unknown-model=default").ready()
        direct = rerank(apps_server, documents=[*DOCUMENTS, LONG]).json()
        forwarded = rerank(front, documents=[*DOCUMENTS, LONG], model="rerank-v3.5").json()
        assert forwarded["results"] == direct["results"] and forwarded["model"] == "far"
        assert forwarded["warnings"][1:] == direct["warnings"]
        best, worst = rerank(front, documents=["a", "b"], model="logits").json()["results"]
        assert (
            best["relevance_score"] == pytest.approx(0.8808, abs=1e-4)
            and worst["relevance_score"] >= 0
        )
        assert rerank(front, documents=["a"], model="logits").status_code == 503


def test_embeddings_are_shortened_and_cut_when_asked(apps_server):
    def embed(text, **fields):
        return apps_server.http.post("/v1/embeddings", json={"input": text, **fields}).json()

    whole = np.array(embed("Hello")["data"][0]["embedding"])
    short = embed("Hello", dimensions=64)["data"][0]["embedding"]
    assert short == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-6)
    assert embed("Hello", dimensions=385)["error"]["param"] == "dimensions"
    cut = embed(LONG, truncate=True)
    assert embed(LONG, truncate="END") == cut and embed("Hello", truncate=512)["data"]
    assert cut["data"] == embed("word " * 510)["data"] and "input[0]" in cut["warnings"][0]


@pytest.mark.heavy
def test_a_first_request_waits_for_a_small_download_but_not_a_large_one(
    serve_from_hub, hub, catalogue
):
    hub.repositories["own/e"] = {"e.gguf": models.gguf(models.MINILM).read_bytes()}
    hub.repositories["own/big"] = {"e.gguf": b"GGUF"}
    catalogue('[models.a]\npath = GGUF\n[models.e]\nrepo = "own/e"\n[models.big]\nrepo = "own/big"')
    server = serve_from_hub("a").ready()
    assert server.http.post("/v1/embeddings", json={"input": "Hi", "model": "e"}).is_success
    hub.claimed_size = 2 * 10**9
    hub.open.clear()
    reply = server.http.post("/v1/embeddings", content=json.dumps({"input": "Hi", "model": "big"}))
    assert reply.json()["error"]["code"] == "model_not_ready"
