"""The `simonlm` commands, run as real processes from a terminal and from a script."""

import json
import os
import signal
import subprocess
from functools import partial

import pexpect
import pytest

from tests.support.server import SIMONLM, free_port

pytestmark = pytest.mark.heavy

QUESTION = "What is the capital of France?"


@pytest.fixture
def simonlm(tmp_path, hub, monkeypatch):
    for name, value in {
        "SIMONLM_CACHE_DIR": tmp_path / "cache",
        "SIMONLM_PORT": free_port(),
        "HF_HUB_CACHE": tmp_path / "hub",
        "HF_ENDPOINT": hub.url,
    }.items():
        monkeypatch.setenv(name, str(value))

    def run(*arguments, piped=b"", status=0):
        done = subprocess.run([SIMONLM, *map(str, arguments)], input=piped, capture_output=True)
        assert done.returncode == status and b"Traceback" not in done.stderr, done.stderr
        return (done.stdout if not status or "doctor" in arguments else done.stderr).decode()

    return run


def test_chat_reads_a_pipe_and_prints_only_the_answer_with_a_model_of_its_own(simonlm, catalogue):
    catalogue("[models.tiny]\npath = GGUF\ntemperature = 0\nmax_tokens = 7")
    answer = simonlm("chat", "-m", "tiny", piped=QUESTION.encode("utf-16"))
    assert answer == "The capital of France is Paris.\n"
    assert "nothing to ask" in simonlm("chat", status=1)


def test_chat_and_ps_use_a_running_server(simonlm, server):
    assert "no server answers" in simonlm("ps", status=1)
    port = f"--port={server.http.base_url.port}"
    assert simonlm("chat", port, "--model=tiny", "--max-tokens=4", *QUESTION.split()).strip()
    assert "'nope' is not a model's name" in simonlm("chat", port, "--model=nope", "Hi", status=1)
    (row,) = json.loads(simonlm("ps", port, "--json"))
    assert (row["name"], row["state"], row["device"]) == ("tiny", "loaded", "CPU")


def test_ctrl_c_stops_the_reply_and_not_the_program(simonlm, catalogue):
    catalogue("[models.tiny]\npath = GGUF\ntemperature = 0")
    # If pytest runs as a background job, its children inherit an ignored SIGINT.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    chat = pexpect.spawn(
        f"{SIMONLM}", ["chat", "-m", "tiny"], encoding="utf-8", preexec_fn=reset_sigint
    )
    chat.expect("> ")
    chat.sendline("Write a very long story about a lighthouse, in ten chapters.")
    chat.expect(r"chapters\.\s+\S+ \S+ \S+ ")
    os.kill(chat.pid, signal.SIGINT)
    chat.expect(r"\(stopped\)")
    chat.sendline("/clear")
    chat.sendline(QUESTION)
    chat.expect(r"Paris\.\s[^>]*> ")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_a_model_is_pulled_listed_and_removed(simonlm, hub, smollm2, catalogue, tmp_path):
    def on_disk():
        return {row["name"] for row in json.loads(simonlm("list", "--json")) if row["bytes"]}

    catalogue("[models.mine]\npath = GGUF")
    hub.repositories["own/m"] = {"m-Q8_0.gguf": smollm2.read_bytes()}
    assert json.loads(simonlm("pull", "own/m", "--json"))["path"].endswith("m-Q8_0.gguf")
    assert on_disk() == {"mine", "own/m:Q8_0"}
    assert "Removed own/m:Q8_0 (145 MB)" in simonlm("rm", "own/m:Q8_0")
    assert on_disk() == {"mine"} and not list(tmp_path.glob("hub/*/blobs/*"))
    assert "your own file" in simonlm("rm", "mine", status=1) and smollm2.exists()


def test_doctor_gives_the_fix_for_each_problem_and_shows_no_key(simonlm, catalogue, tmp_path):
    assert "llama-cpp-python 0.3" in simonlm("doctor")
    catalogue('[models.a]\npath = "gone.gguf"\n[models.b]\nurl = "http://a"\napi_key_env = "B_KEY"')
    (tmp_path / ".env").write_text("HF_TOKEN=hf_secret\nSIMONLM_HOST=0.0.0.0")
    report = simonlm("doctor", "--json", status=1)
    fixes = [row["fix"] for row in json.loads(report) if row["status"] == "problem"]
    assert fixes[0].startswith("set SIMONLM_API_KEY") and fixes[1:] == [
        "correct the path",
        "set B_KEY",
    ]
    assert "hf_secret" not in report
