"""Where an embedder's prompts come from, and how an instruction joins them."""

import json
import shutil
from pathlib import Path

import pytest

from scripts import models
from simonlm.catalogue.convert.convert import convert
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.prompts import Prompts
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.options import EngineOptions
from simonlm.queries import Embed


def prompt(entry=None, metadata=None, name="mine", **fields):
    prompts = Prompts.of(name, entry or ModelEntry(path=Path("a.gguf")), metadata or {})
    return prompts.for_request(Embed(("text",), **fields)).text


def converted(folder, tmp_path):
    convert(folder, tmp_path / "a.gguf", "F16")
    return Embedder(plan_load(tmp_path / "a.gguf", EngineOptions())).metadata


def test_the_makers_prompts_travel_in_the_gguf_and_an_entry_overrides_them(tmp_path):
    folder = shutil.copytree(models.safetensors(models.MINILM), tmp_path / "model")
    config = {"prompts": {"query": "Q: ", "document": "D: "}, "default_prompt_name": "document"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    metadata = converted(folder, tmp_path)
    assert [prompt(None, metadata, prompt_name=name) for name in ("query", "")] == ["Q: ", "D: "]
    assert prompt(ModelEntry(prompts={"passage": "P: "}), metadata) == "P: "


def test_a_converted_e5_keeps_its_prompts_under_any_name(tmp_path):
    metadata = converted(models.safetensors(models.E5), tmp_path)
    assert prompt(None, metadata, prompt_name="passage") == "passage: "


@pytest.mark.parametrize(
    ("keys", "metadata", "expected"),
    [
        ({"repo": "intfloat/multilingual-e5-base"}, {}, "query: "),
        ({"path": "converted/intfloat--e5-small-v2/F16.gguf"}, {}, "query: "),
        ({"path": "e5-small-v2.Q8_0.gguf"}, {}, "query: "),
        ({"path": "blobs/sha256-00"}, {"general.name": "E5 Small v2"}, "query: "),
        ({"path": "e5-small-trials/minilm.gguf"}, {}, ""),
        ({"path": "blobs/sha256-0be5-base"}, {}, ""),
    ],
)
def test_a_gguf_with_no_prompts_is_known_by_its_name(keys, metadata, expected):
    assert prompt(ModelEntry(**keys), metadata, prompt_name="query") == expected


def test_an_instruction_takes_its_place_in_a_prompt_that_has_one():
    qwen = ModelEntry(repo="Qwen/Qwen3-Embedding-0.6B-GGUF")
    assert prompt(qwen, instruction=r"Find \1") == "Instruct: Find \\1\nQuery:"
    assert prompt(qwen, prompt_name="document") == ""
