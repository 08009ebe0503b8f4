import json
import runpy
from contextlib import closing

import pytest

from scripts.install import ROOT
from simonlm.errors import BadRequest
from tests.support.server import user

pytestmark = pytest.mark.heavy


@pytest.fixture
def handler(smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMONLM_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "repository").mkdir()
    (folder / "model.gguf").symlink_to(smollm2)

    def start(models=None):
        if models:
            (folder / "models.toml").write_text(models)
        found = runpy.run_path(ROOT / "deploy/endpoint/handler.py")
        return closing(found["EndpointHandler"](str(folder)))

    return start


def test_with_no_task_it_continues_a_text_or_answers_messages(handler):
    greedy = {"do_sample": False, "max_new_tokens": 12, "stop": ["Friday"]}
    with handler() as call:
        continued = call({"inputs": "Monday, Tuesday, Wednesday,", "parameters": greedy})
        (answered,) = call({"inputs": user("What is the capital of France?"), "parameters": greedy})
        with pytest.raises(BadRequest, match="`inputs`"):
            call({"text": "Hi"})
    assert (
        continued == [{"generated_text": " Thursday, "}] and "Paris" in answered["generated_text"]
    )


def test_it_runs_the_folders_task(handler):
    with handler('[tasks.mood]\nschema = { enum = ["happy", "sad"] }') as call:
        (text,) = call({"inputs": {"pulse": 52}})["generated_text"]
    assert json.loads(text) in ("happy", "sad")
