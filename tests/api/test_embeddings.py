"""`POST /v1/embeddings`, on a server with a chat model and an embedding model."""

import numpy as np
import pytest

from scripts import models, upstream
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.options import EngineOptions
from tests.support.server import Server

pytestmark = pytest.mark.heavy

TEXTS = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Café rates rose 3% in 東京!"]


@pytest.fixture(scope="module")
def minilm():
    return models.gguf(models.MINILM)


@pytest.fixture(scope="module")
def both(smollm2, minilm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    (folder / "models.toml").write_text(f"[models.all-minilm-l6-v2]\npath = '{minilm}'")
    with Server(folder, smollm2).ready() as running:
        yield running


def embed(server, texts, **fields):
    reply = server.openai.embeddings.create(model="all-minilm-l6-v2", input=texts, **fields)
    return np.array([row.embedding for row in reply.data])


def test_vectors_have_unit_length_and_like_texts_are_near(both):
    vectors = embed(both, TEXTS)  # The SDK asks for base64.
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (
        vectors.shape == (3, 384) and vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]
    )
    np.testing.assert_allclose(embed(both, TEXTS, encoding_format="float"), vectors, atol=1e-6)


def test_a_text_gets_the_same_vector_alone_and_in_a_request_of_many_batches(both):
    texts = [f"Note {n}: " + "tide " * (n % 9 * 9) for n in range(80)] + ["x"] * 70
    batch = embed(both, texts)
    for at in (0, 37, 79, 149):
        assert embed(both, texts[at])[0] @ batch[at] > 0.9999


def test_with_no_model_named_the_embeddings_route_answers(both):
    assert (
        both.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "all-minilm-l6-v2"
    )
    assert "only makes embeddings" in both.post(model="all-minilm-l6-v2").text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"input": ["a", "tide " * 600]},
            "`input[1]` has 602 tokens and all-minilm-l6-v2 holds 512",
        ),
        ({"input": "tide " * 10**6}, "holds 512; split it"),
        ({"input": ["a", ""]}, "empty text"),
        ({"input": [[9906, 1917]]}, "another tokenizer's ids"),
        ({"input": "a", "dimensions": 640}, "384 `dimensions`"),
        ({"input": "a", "model": "Q8_0"}, "makes no embeddings"),
    ],
)
def test_a_bad_input_is_a_clear_400(both, fields, expected):
    response = both.http.post("/v1/embeddings", json=fields)
    assert response.status_code == 400 and expected in response.json()["error"]["message"]


def embed_in_process(path, texts, **options):
    model = Embedder(plan_load(path, EngineOptions(**options)))
    vocab = model.vocabulary
    inputs = [[*vocab.leading_tokens, *vocab.encode(t), *vocab.trailing_tokens] for t in texts]
    return np.array([np.frombuffer(vector, "<f4") for vector in model.embed(inputs)])


def test_the_vectors_are_those_of_the_upstream_converters_gguf(minilm, tmp_path):
    upstream.convert(models.safetensors(models.MINILM), tmp_path / "theirs.gguf")
    ours, theirs = (embed_in_process(path, TEXTS) for path in (minilm, tmp_path / "theirs.gguf"))
    assert (ours * theirs).sum(axis=1).min() > 0.999
