"""deploy/endpoint/handler.py, called as an Inference Endpoint calls it."""

import json
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import closing
from importlib.metadata import files
from pathlib import Path

import psutil
import pytest

from scripts.install import ROOT
from simonlm.errors import BadRequest
from tests.support.server import is_gone, user, wait_until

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


def test_with_no_task_the_handler_continues_a_text_or_answers_messages(handler):
    greedy = {"do_sample": False, "max_new_tokens": 12, "stop": ["Friday"]}
    with handler() as call:
        continued = call({"inputs": "Monday, Tuesday, Wednesday,", "parameters": greedy})
        (answered,) = call({"inputs": user("What is the capital of France?"), "parameters": greedy})
        with pytest.raises(BadRequest, match="`inputs`"):
            call({"text": "Hi"})
    assert (
        continued == [{"generated_text": " Thursday, "}] and "Paris" in answered["generated_text"]
    )


def test_the_handler_runs_the_folders_task(handler):
    with handler('[tasks.mood]\nschema = { enum = ["happy", "sad"] }') as call:
        (text,) = call({"inputs": {"pulse": 52}})["generated_text"]
    assert json.loads(text) in ("happy", "sad")


# This loads and calls the handler as huggingface-inference-toolkit does.
HOST = """
import json, runpy, sys
handler = runpy.run_path(sys.argv[1] + "/handler.py")["EndpointHandler"](sys.argv[1])
for line in sys.stdin:
    try:
        answer = handler(json.loads(line))
    except Exception as error:
        answer = {"error": str(error)}
    print("answer", json.dumps(answer), flush=True)
"""


def add_wheels(folder):
    """Build SimonLM's wheel, and repack the installed llama-cpp-python as a wheel."""
    build = ["pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT]
    subprocess.run([sys.executable, "-m", *build], check=True)
    metadata = next(f for f in files("llama-cpp-python") if f.name == "WHEEL").locate().parent
    packages = metadata.parent
    # The installer adds llama.cpp's libraries to the package, so pip's record lacks them.
    with zipfile.ZipFile(folder / f"{metadata.stem}-py3-none-any.whl", "w") as wheel:
        for file in (*metadata.rglob("*"), *(packages / "llama_cpp").rglob("*")):
            if file.is_file() and file.suffix != ".pyc":
                wheel.write(file, file.relative_to(packages))


@pytest.mark.usefixtures("quick_kernel_builds")
def test_the_recipe_leaves_the_hosts_python_as_it_was(smollm2, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(ROOT / "deploy/endpoint", tmp_path / "repository"))
    (folder / "model.gguf").symlink_to(smollm2)
    add_wheels(folder)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "host"], check=True)
    python = tmp_path / "host/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "host"}))
    before = set(packages.iterdir())
    # The host's own packages must not reach SimonLM either.
    (tmp_path / "starlette.py").write_text("raise ImportError('the host has an old release')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SIMONLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    subprocess.run([python, "-m", "pip", "install", "-r", folder / "requirements.txt"], check=True)

    def call(data):
        print(json.dumps(data), file=host.stdin, flush=True)
        line = next(line for line in host.stdout if line.startswith("answer "))
        return json.loads(line.removeprefix("answer "))

    question = {
        "inputs": user("What is the capital of France?"),
        "parameters": {"do_sample": False},
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", HOST, folder], **pipes) as host:
        assert "Paris" in call(question)[0]["generated_text"]
        assert "`inputs`" in call({"text": "Hi"})["error"]
        (child,) = psutil.Process(host.pid).children()
        child.kill()
        wait_until(lambda: is_gone(child) and child.num_threads() == 1)
        assert "Paris" in call(question)[0]["generated_text"]
        started = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    wait_until(lambda: all(map(is_gone, started)))
    assert set(packages.iterdir()) == before


def test_a_missing_wheel_is_named_before_anything_is_compiled(tmp_path):
    (tmp_path / "simonlm-0.1.0-py3-none-any.whl").touch()
    with pytest.raises(RuntimeError, match=r"0 files named llama_cpp_python-\*.whl"):
        runpy.run_path(ROOT / "deploy/endpoint/handler.py")["EndpointHandler"](str(tmp_path))
