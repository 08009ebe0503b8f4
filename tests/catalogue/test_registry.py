"""The registry of pulled and imported models, and the ways to name a model on the Hub."""

from pathlib import Path

import pytest

from simonlm.catalogue import registry
from simonlm.catalogue.catalogue import Catalogue
from simonlm.errors import ConfigError
from simonlm.settings import Settings

VERSION_1 = """{"version": 1, "models": {
  "own/m:Q8_0": {"entry": {"repo": "own/m", "file": "m-Q8_0.gguf", "aliases": ["own/m"]}, "owner": null},
  "tiny:1b": {"entry": {"path": "/blobs/sha256-1", "lora": [{"path": "/blobs/sha256-2"}]}, "owner": "Ollama"}
}}"""  # noqa: E501


def load(registry_text=VERSION_1, models_toml="", **settings):
    registry.path().parent.mkdir(parents=True, exist_ok=True)
    registry.path().write_text(registry_text)
    Path("models.toml").write_text(models_toml)
    return Catalogue.load(Settings(**settings))


def test_version_1_opens_and_survives_a_rewrite():
    before = load()
    assert (
        before.resolve("own/m") == ("own/m:Q8_0",) and before.records["tiny:1b"].owner == "Ollama"
    )
    with registry.editing():
        pass
    assert Catalogue.load(Settings()) == before


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 2, "models": 5}', "from a newer SimonLM"),
        *((text, "is damaged; remove it") for text in ("", "[]", '{"version": 1, "models": 5}')),
    ],
)
def test_a_registry_that_cannot_be_read_is_reported_and_not_overwritten(text, words):
    with pytest.raises(ConfigError, match=words):
        load(text)
    with pytest.raises(ConfigError, match=words), registry.editing():
        pass
    assert registry.path().read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        '[models."Tiny:1b"]\npath = "/mine"',
        '[models.a]\npath = "/mine"\naliases = "tiny:1b"',
        '[models.a]\npath = "/mine"\n[routes]\n"tiny:1b" = "a"',
    ],
)
def test_a_name_in_models_toml_wins(text):
    loaded = load(models_toml=text)
    assert loaded.models[loaded.resolve("tiny:1b")[0]].path == Path("/mine")


def test_models_toml_can_adjust_a_recorded_model(tmp_path):
    entry = load(models_toml='[models."tiny:1b"]\nlora = "a.gguf"').models["tiny:1b"]
    assert (entry.path, entry.lora[0].path) == (Path("/blobs/sha256-1"), tmp_path / "a.gguf")


def test_serving_a_repository_keeps_its_name_once_it_is_pulled():
    loaded = load(model="own/m")
    assert loaded.resolve(None) == loaded.resolve("own/m:Q8_0") == ("own/m",)


@pytest.mark.parametrize(
    ("text", "name", "file", "quant"),
    [
        ("hf.co/a/b:Q8_0", "hf.co/a/b:Q8_0", None, "Q8_0"),
        ("https://huggingface.co/a/b", "a/b", None, None),
        (" huggingface.co/a/b/\n", "a/b", None, None),
        ("https://hf.co/a/b:Q8_0", "a/b:Q8_0", None, "Q8_0"),
        ("https://huggingface.co/a/b/tree/main#files", "a/b", None, None),
        ("https://huggingface.co/a/b/tree/main/Q6_K", "a/b:Q6_K", None, "Q6_K"),
        ("https://huggingface.co/a/b/blob/main/README.md", "a/b", None, None),
        ("https://huggingface.co/a/b/blob/main/m%20x-Q4_0.gguf", "a/b:Q4_0", "m x-Q4_0.gguf", None),
        ("https://huggingface.co/a/b?show_file_info=m-F16.gguf", "a/b:F16", "m-F16.gguf", None),
    ],
)
def test_a_pasted_url_names_its_repository_and_file(text, name, file, quant):
    loaded = Catalogue.load(Settings(model=text))
    entry = loaded.models[name]
    assert loaded.resolve(None) == (name,)
    assert (entry.repo, entry.file, entry.quant) == ("a/b", file, quant)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("https://huggingface.co/datasets/a", "not the page of a model"),
        ("https://huggingface.co/a", "not the page of a model"),
        ("https://huggingface.co/a/b/blob/v2/m.gguf", "not on the main branch"),
        ("https://huggingface.co.example.org/a/b", "not a model's name"),
    ],
)
def test_a_url_that_names_no_model_is_refused(text, words):
    with pytest.raises(ConfigError, match=words):
        Catalogue.load(Settings(model=text))
