"""`pull` of a model that has changed on the Hub, and what it leaves in the Hugging Face cache."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pexpect
import pytest
from filelock import FileLock
from huggingface_hub import try_to_load_from_cache

from scripts import models
from simonlm.catalogue.fetch import source_note
from tests.cli.test_removal import download_with_another_tool
from tests.support.checkpoints import random_checkpoint
from tests.support.hub import Fault
from tests.support.server import SIMONLM

pytestmark = pytest.mark.heavy

FILE = "m-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals") / "m"
    random_checkpoint(folder, "Llama", models.safetensors(models.SMOLLM2))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def pull(simonlm):
    """Pulls `own/m`. Returns the GGUF's path and all that was said."""

    def run(name="own/m"):
        path = Path(json.loads(simonlm("pull", name, "--json"))["path"])
        return path, simonlm.errors

    return run


def publish(hub, files):
    hub.repositories["own/m"], hub.commit = files, os.urandom(20).hex()
    hub.downloads.clear()


def blobs(tmp_path):
    return sorted(path.read_bytes() for path in tmp_path.glob("hub/models--own--m/blobs/*"))


def test_a_gguf_is_replaced_only_by_a_whole_one_that_can_be_read(
    pull, simonlm, hub, tiny, tmp_path
):
    publish(hub, {FILE: tiny})
    old, _ = pull()
    publish(hub, {FILE: tiny, "README.md": b"new"})
    assert pull() == (old, "own/m is up to date\n") and not hub.downloads

    publish(hub, {FILE: tiny[:4] + b"\x09" + tiny[5:]})
    assert "GGUF version 9" in simonlm("pull", "own/m", status=1)
    publish(hub, {FILE: tiny + bytes(32)})
    hub.faults["GET"] = [Fault(drop_after=100), Fault(403)]
    assert "the model stays as it was" in simonlm("pull", "own/m", status=1)
    assert old.read_bytes() == tiny
    new, said = pull()
    assert "is updated" in said and blobs(tmp_path) == [new.read_bytes()] == [tiny + bytes(32)]

    hub.stop()
    path, said = pull()
    assert path == new and "not checked for an update" in said and "check the network" in said


def test_two_pulls_at_once_share_one_update(pull, hub, tiny, tmp_path):
    publish(hub, {FILE: tiny})
    pull()
    publish(hub, {FILE: tiny + bytes(32)})
    with ThreadPoolExecutor() as threads:
        (one, _), (other, _) = threads.map(pull, ["own/m"] * 2)
    assert one == other and blobs(tmp_path) == [tiny + bytes(32)] and hub.downloads == [FILE]


def test_a_pull_waits_for_another_update_and_finds_its_new_file(pull, hub, tiny, tmp_path):
    publish(hub, {FILE: tiny})
    old, _ = pull()
    publish(hub, {FILE: tiny + bytes(32)})
    other_update = FileLock(tmp_path / "hub/.locks/models--own--m/update.lock")
    with other_update, pexpect.spawn(f"{SIMONLM} pull own/m") as waiting:
        waiting.expect("Waiting for another process")
        download_with_another_tool(FILE)
        old.unlink()
        other_update.release()
        waiting.expect("is up to date")


def test_an_old_file_that_is_not_ours_alone_stays(pull, hub, tiny, catalogue):
    publish(hub, {FILE: tiny})
    theirs = download_with_another_tool(FILE)
    publish(hub, {FILE: tiny + bytes(32)})
    named, said = pull()
    assert f"{theirs} stays" in said and theirs.read_bytes() == tiny
    catalogue(f'[models.pinned]\npath = "{named}"')
    publish(hub, {FILE: tiny + bytes(64)})
    assert pull()[0].read_bytes() == tiny + bytes(64) and named.read_bytes() == tiny + bytes(32)


def test_a_running_server_serves_what_either_kind_of_pull_has_updated(
    pull, serve_from_hub, hub, tiny, tmp_path
):
    def pull_by_api():
        lines = server.http.post("/api/pull", json={"model": "own/m"}).text.splitlines()
        return [json.loads(line)["status"] for line in lines][-2:]

    def loads():
        assert server.chat(model="own/m", max_tokens=1)
        return server.log.count("Loaded own/m")

    publish(hub, {FILE: tiny})
    pull()
    server = serve_from_hub("own/m").ready()
    assert pull_by_api() == ["own/m is up to date", "success"] and loads() == 1
    publish(hub, {FILE: tiny + bytes(32)})
    assert pull_by_api() == ["own/m is updated", "success"] and loads() == 2
    publish(hub, {FILE: tiny + bytes(64)})
    pull()
    assert loads() == 3 and blobs(tmp_path) == [tiny + bytes(64)]
    hub.stop()
    offline = server.http.post("/api/pull", json={"model": "own/m", "stream": False}).json()
    assert offline["status"] == "success" and "not checked for an update" in offline["note"]


def test_a_conversion_leaves_no_originals_and_follows_them(pull, simonlm, hub, originals, tmp_path):
    publish(hub, originals)
    path, _ = pull()
    first = path.read_bytes()
    publish(hub, originals | {"README.md": b"new"})
    assert "is up to date" in pull()[1] and not hub.downloads and not blobs(tmp_path)
    weights = originals["model.safetensors"][:-4000] + bytes(4000)
    publish(hub, originals | {"model.safetensors": weights})
    assert "is updated" in pull()[1] and path.read_bytes() != first and not blobs(tmp_path)
    assert "originals" not in simonlm("rm", "own/m")
    assert [each.name for each in path.parent.iterdir() if each.name != ".lock"] == []


def test_another_tools_originals_go_only_after_a_yes(pull, simonlm, hub, originals, tmp_path):
    publish(hub, originals)
    theirs = download_with_another_tool("model.safetensors")
    path, _ = pull()
    assert blobs(tmp_path) == [theirs.read_bytes()]
    source_note(path).unlink()  # As after a conversion by 092da3e, only the originals can tell.
    assert "is up to date" in pull()[1]
    assert "another tool may use them" in simonlm("rm", "own/m") and theirs.exists()
    pull()
    simonlm("rm", "own/m", "--yes")
    assert not blobs(tmp_path)


def test_a_conversion_leaves_another_tool_its_revision(pull, hub, originals):
    publish(hub, originals)
    theirs = download_with_another_tool("model.safetensors")
    weights = originals["model.safetensors"][:-4000] + bytes(4000)
    publish(hub, originals | {"model.safetensors": weights})
    pull()
    assert try_to_load_from_cache("own/m", theirs.name, theirs.parents[3]) == str(theirs)


def test_convert_waits_for_a_conversion_that_would_delete_its_originals(hub, simonlm, tmp_path):
    with (
        FileLock(tmp_path / "cache/converted/own--m/.lock"),
        pexpect.spawn(f"{SIMONLM} convert own/m {tmp_path}/out.gguf") as convert,
    ):
        convert.expect("Waiting for another process")
    assert not hub.requests


def test_a_router_reports_each_missing_model_once(simonlm, hub, tiny, catalogue):
    hub.repositories["own/m"] = {FILE: tiny}
    catalogue(
        '[models.a]\nrepo = "own/gone"\n[models.b]\nrepo = "own/m"\n'
        '[routes]\ndefault = ["a", "b"]\nrouter-embeddings = "b"'
    )
    simonlm("pull", "auto")
    assert simonlm.errors.count("a is unavailable") == 1 and "up to date" not in simonlm.errors
