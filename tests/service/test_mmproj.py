"""Finding and fetching a model's mmproj, with tiny random models on a stand-in for the Hub."""

import subprocess

import pytest

from scripts import random_models
from scripts.random_projectors import tiny_projector
from tests.support.hub import Fault
from tests.support.media import image_part, pdf, pdf_part, text_part
from tests.support.server import ENDLESS, SIMONLM, chunks_of, user, wait_until

pytestmark = pytest.mark.heavy

PICTURE = user([image_part("HI"), text_part()])


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "made").mkdir()
    return {
        "eye-Q8_0.gguf": random_models.tiny("qwen2vl", folder / "model").read_bytes(),
        "mmproj-F16.gguf": tiny_projector("qwen2vl_merger", folder / "mmproj").read_bytes(),
    }


def sees(server, name="default"):
    return server.http.get(f"/v1/models/{name}").json()["vision"]


def test_the_first_image_fetches_the_mmproj_and_cuts_no_reply(serve_from_hub, hub, files, tmp_path):
    hub.repositories["acme/eye"] = files
    server = serve_from_hub("acme/eye").ready()
    server.chat(messages=user([pdf_part(pdf("Text needs no eyes."))]))
    assert sees(server) and len(hub.downloads) == 1
    broken = image_part(b"\x89PNG\r\n\x1a\nbroken")
    assert server.post(messages=user([broken])).status_code == 400
    hub.open.clear()
    with server.stream(**ENDLESS) as earlier, server.stream(messages=PICTURE) as waiting:
        assert server.chat()["choices"]
        hub.open.set()
        assert list(chunks_of(waiting))[-1]["timings"]["encoded_tokens"] > 0
        assert list(chunks_of(earlier))[-1]["choices"][0]["finish_reason"] == "length"
    wait_until(lambda: len(server.children()) == 1)
    server.stop()

    restarted = serve_from_hub("acme/eye").ready()
    asked = user([text_part("Another question."), image_part("HI")])
    assert restarted.chat(messages=asked)["timings"]["encoded_tokens"] == 0
    assert len(hub.downloads) == 2
    variables = {"HF_HUB_CACHE": tmp_path / "hub", "SIMONLM_CACHE_DIR": tmp_path / "cache"}
    command = ["env", *(f"{k}={v}" for k, v in variables.items()), SIMONLM, "rm", "acme/eye"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_a_model_whose_mmproj_is_absent_unreachable_or_broken_still_answers_text(
    serve_from_hub, hub, files, tmp_path
):
    hub.repositories = {"acme/blind": {"eye-Q8_0.gguf": files["eye-Q8_0.gguf"]}, "acme/eye": files}
    (tmp_path / "broken.gguf").write_bytes(files["eye-Q8_0.gguf"])
    (tmp_path / "models.toml").write_text(
        '[models.blind]\nrepo = "acme/blind"\n[models.eye]\nrepo = "acme/eye"\n'
        '[models.broken]\nrepo = "acme/blind"\nmmproj = "broken.gguf"\n'
        '[models.named]\nrepo = "acme/eye"\nmmproj = "mmproj-F16.gguf"\nimage_max_tokens = 20\n'
    )
    server = serve_from_hub("eye").ready()
    hub.faults["HEAD"].append(Fault(status=403))
    assert server.post(messages=PICTURE).status_code == 503
    later = [*PICTURE, {"role": "assistant", "content": "Hi."}, *user("And?")]
    assert "has no mmproj" in server.chat(messages=later)["warnings"][-1]
    for name, cause in (("blind", "blind can't see images"), ("broken", "broken.gguf")):
        server.chunks(model=name)  # A stream waits for the model's download.
        refused = server.post(model=name, messages=PICTURE)
        assert refused.status_code == 400 and cause in refused.json()["error"]["message"]
        assert server.chat(model=name)["choices"]
    assert not sees(server, "blind")
    server.chunks(model="named")
    assert 10 < server.chat(model="named", messages=PICTURE)["timings"]["encoded_tokens"] <= 20
