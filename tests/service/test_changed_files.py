"""A file that changes under a loaded model takes effect with the next request."""

import shutil

import gguf
import numpy as np
import pytest

from scripts import models, random_models
from scripts.random_projectors import tiny_projector
from tests.engine.llama.test_adapters import SIZE, write_adapter
from tests.support.media import image_part, text_part
from tests.support.server import ENDLESS, Server, chunks_of, first_text, user

pytestmark = pytest.mark.heavy

MODELS = """
[models.chat]
path = "chat.gguf"
template = "chat.jinja"
lora = "lora.gguf"
draft = "draft"
[models.eye]
path = "eye/eye.gguf"
mmproj = "mmproj.gguf"
[models.folder]
path = "folder"
[routes]
router-embeddings = "embedder"
[routers.sort]
pets = { model = "chat", examples = ["My cat purrs", "The dog barks", "Feed the kitten"] }
money = { model = "chat", examples = ["Pay the tax", "A bank loan", "Interest rates rose"] }
"""
TEMPLATE = "{% for message in messages %}WORD {{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("eye", "folder"):
        (folder / name).mkdir()
    for name in ("chat", "draft", "streaming", "damaged", "folder/a"):
        random_models.tiny("llama", folder / f"{name}.gguf", SIZE)
    random_models.tiny("qwen2vl", folder / "eye/eye.gguf")
    tiny_projector("qwen2vl_merger", folder / "mmproj.gguf")
    write_adapter(folder / "lora.gguf")
    (folder / "chat.jinja").write_text(TEMPLATE)
    plain = ("draft", "streaming", "damaged", "embedder", "reranker")
    entries = "".join(f'[models.{name}]\npath = "{name}.gguf"\n' for name in plain)
    (folder / "models.toml").write_text(MODELS + entries)
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with Server(folder, "chat", "--disk-cache-bytes=0").ready() as server:
        yield server


def scale(path, factor, tensor="", in_place=False):
    """Multiply a GGUF's tensors whose names begin with `tensor`."""
    copy = shutil.copy(path, path.with_suffix(".new"))
    reader = gguf.GGUFReader(copy, "r+")
    for each in reader.tensors:
        if each.name.startswith(tensor):
            each.data[...] *= factor
    reader.data.flush()
    (shutil.copyfile if in_place else shutil.move)(copy, path)


def logprob(server, model="chat", **fields):
    reply = server.chat(model=model, max_tokens=8, ignore_eos=True, logprobs=True, **fields)
    return reply["choices"][0]["logprobs"]["content"][0]["logprob"]


def loads(server, model):
    return float(
        server.http.get("/metrics").text.split(f'loads_total{{model="{model}"}}')[1].split()[0]
    )


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("file", ["chat.gguf", "lora.gguf"])
def test_changed_weights_answer_the_next_request(running, folder, file, in_place):
    before = logprob(running)
    scale(folder / file, 2, in_place=in_place)
    assert logprob(running) != pytest.approx(before, abs=0.01)


def test_a_changed_draft_is_loaded_and_a_missing_or_unchanged_file_loads_nothing(running, folder):
    assert running.chat()
    before = loads(running, "chat")
    scale(folder / "draft.gguf", 2, in_place=True)
    assert running.chat() and loads(running, "chat") == before + 1
    away = (folder / "chat.jinja").rename(folder / "away")
    assert running.chat()
    away.rename(folder / "chat.jinja")
    assert running.chat() and loads(running, "chat") == before + 1


def test_an_edited_template_is_used_at_once_even_after_a_broken_one(running, folder):
    def prompt():
        return running.http.post("/apply-template", json={"messages": user("Hi")})

    assert "WORD" in prompt().text
    (folder / "chat.jinja").write_text("{% if %}")
    assert not any(prompt().is_success for _ in range(4))
    (folder / "chat.jinja").write_text(TEMPLATE.replace("WORD", "OTHER"))
    assert "OTHER" in prompt().text and "OTHER" in running.http.get("/props").text


def test_a_changed_mmproj_encodes_the_next_image(running, folder):
    picture = user([image_part("HI"), text_part()])
    before = logprob(running, "eye", messages=picture)
    scale(folder / "mmproj.gguf", -1, "mm.", in_place=True)
    assert logprob(running, "eye", messages=picture) != pytest.approx(before, abs=1e-3)


def test_another_gguf_in_a_models_folder_takes_its_place(running, folder):
    before = logprob(running, "folder")
    scale((folder / "folder/a.gguf").rename(folder / "folder/b.gguf"), 2)
    assert logprob(running, "folder") != pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reply_outlives_a_replaced_gguf_but_not_an_overwritten_one(running, folder, in_place):
    with running.stream(model="streaming", **ENDLESS | {"max_tokens": 1000}) as response:
        first_text(chunks := chunks_of(response))
        processes = running.children()
        for process in processes:  # The reply can't end before the file has changed.
            process.suspend()
        scale(folder / "streaming.gguf", -1, in_place=in_place)
        for process in processes:
            process.resume()
        last = list(chunks)[-1]
    if in_place:
        assert "its GGUF was overwritten" in last["error"]["message"]
    else:
        assert last["choices"][0]["finish_reason"] == "length"
    assert running.chat(model="streaming")


def test_a_file_copied_over_an_embedder_gives_that_models_vectors(running, folder):
    def embed():
        reply = running.openai.embeddings.create(model="embedder", input="a kettle")
        return np.array(reply.data[0].embedding)

    vectors = []
    for entry in (models.MINILM, models.E5, models.MINILM):
        shutil.copyfile(models.gguf(entry), folder / "embedder.gguf")
        vectors.append(embed())
    assert vectors[0] == pytest.approx(vectors[2]) and abs(vectors[0] @ vectors[1]) < 0.9


def test_a_router_learns_its_examples_again_from_a_changed_embedder(running, folder):
    for entry, stored in ((models.MINILM, 2), (models.E5, 4)):
        shutil.copyfile(models.gguf(entry), folder / "embedder.gguf")
        assert running.chat("My puppy and my cat", model="sort")["branch"] == "pets"
        assert len(list(folder.glob("cache/router-examples/*"))) == stored


@pytest.mark.parametrize(
    ("name", "source", "path", "body"),
    [
        ("damaged", None, "/v1/completions", {"prompt": "a", "logprobs": 1}),
        ("embedder", models.MINILM, "/v1/embeddings", {"input": "a"}),
        ("reranker", models.MS_MARCO, "/v1/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_weights_that_give_nan_are_an_error(running, folder, name, source, path, body):
    if source:
        shutil.copyfile(models.gguf(source), folder / f"{name}.gguf")
    scale(folder / f"{name}.gguf", np.nan, "blk.0.attn_output.weight")
    response = running.http.post(path, json={"model": name, **body})
    assert response.status_code == 503 and "is not a number" in response.text
