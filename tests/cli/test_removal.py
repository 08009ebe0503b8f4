"""No command deletes or overwrites a file that isn't ours, or that is needed, without a yes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from scripts import models
from simonlm.catalogue import registry
from tests.support.checkpoints import random_checkpoint
from tests.support.ollama_store import add_to_ollama
from tests.support.server import SIMONLM

pytestmark = pytest.mark.heavy

FILE = "m-Q4_K_M.gguf"
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def folder(tmp_path):
    return random_checkpoint(tmp_path / "weights", "Llama", models.safetensors(models.SMOLLM2))


def pulled(simonlm, *arguments):
    return Path(json.loads(simonlm("pull", *arguments, "--json"))["path"])


def written(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def download_with_another_tool(file):
    script = f"import huggingface_hub as h; print(h.hf_hub_download('own/m', {file!r}))"
    environment = os.environ | {"HF_HUB_OFFLINE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return Path(output.strip())


def test_a_file_that_two_entries_share_goes_only_after_a_yes(simonlm, hub, tiny, catalogue):
    hub.repositories["own/m"] = {FILE: tiny}
    catalogue('[models.plain]\nrepo = "own/m"\n[models.pirate]\nrepo = "own/m"\nsystem = "Arr."')
    path = pulled(simonlm, "plain")
    assert "plain uses it too" in simonlm("rm", "pirate") and path.exists()
    with pexpect.spawn(f"{SIMONLM} rm pirate", encoding="utf-8") as rm:
        rm.expect("is used by plain too. Delete it")
        rm.sendline("y")
        rm.expect("Removed pirate")
    assert not path.exists()


def test_an_mmproj_that_another_entry_names_stays(simonlm, hub, tiny, catalogue):
    hub.repositories["own/m"] = {FILE: tiny, "mmproj-F16.gguf": tiny + bytes(32)}
    path, projector = pulled(simonlm, "own/m"), download_with_another_tool("mmproj-F16.gguf")
    assert "another tool may have" in simonlm("rm", "own/m")
    assert projector.exists() and not path.exists()
    pulled(simonlm, "own/m")
    catalogue(f'[models.eye]\npath = GGUF\nmmproj = "{projector}"')
    assert "eye uses it too" in simonlm("rm", "own/m", "--yes") and projector.exists()


@pytest.mark.parametrize("name", ["own/m:Q4_K_M", "listed", "pulled"])
def test_another_tools_download_stays_without_a_yes(simonlm, hub, tiny, catalogue, name):
    hub.repositories["own/m"] = {FILE: tiny}
    path = download_with_another_tool(FILE)
    if name == "listed":
        catalogue('[models.listed]\nrepo = "own/m"')
    for flags, stays in (([], True), (["--yes"], False)):
        if name == "pulled":
            simonlm("pull", "own/m", "--as", name)
        simonlm("rm", name, *flags)
        assert path.exists() == stays


def test_our_downloads_go_unasked_with_a_receipt_or_a_record(
    simonlm, hub, tiny, catalogue, tmp_path
):
    hub.repositories = {"own/m": {FILE: tiny}, "own/old": {FILE: tiny}}
    catalogue('[models.listed]\nrepo = "own/m"')
    paths = [pulled(simonlm, name) for name in ("listed", "own/old")]
    shutil.rmtree(tmp_path / "hub/.locks/models--own--old")  # Earlier versions left no receipt.
    assert all("Removed" in simonlm("rm", name) for name in ("listed", "own/old"))
    assert not any(path.exists() for path in paths)


def test_a_users_file_that_the_hubs_cache_links_to_stays(simonlm, tiny, tmp_path):
    link = tmp_path / "hub/models--own--m/snapshots/abc" / FILE
    link.parent.mkdir(parents=True)
    link.symlink_to(tmp_path / "tiny.gguf")
    simonlm("rm", "own/m:Q4_K_M", "--yes")
    assert (tmp_path / "tiny.gguf").exists() and not link.is_symlink()


@pytest.mark.parametrize("other", ["manifest", "manifest list", "link"])
def test_a_blob_that_another_tools_model_needs_stays_despite_a_yes(simonlm, tiny, tmp_path, other):
    blob = add_to_ollama(tmp_path, f"{LIBRARY}/tiny/latest", model=tiny)["model"]
    simonlm("import")
    store = blob.parents[1]
    if other == "manifest":
        add_to_ollama(tmp_path, f"{LIBRARY}/pirate/latest", model=tiny, system=b"Arr.")
    elif other == "manifest list":
        child = (store / f"manifests/{LIBRARY}/tiny/latest").read_bytes()
        digest = hashlib.sha256(child).hexdigest()
        written(store / f"blobs/sha256-{digest}", child)
        listed = json.dumps({"manifests": [{"digest": f"sha256:{digest}"}]}).encode()
        written(store / "manifests-v2/ollama.com/library/pirate/latest", listed)
    else:
        (link := tmp_path / ".lmstudio/models/pub/pirate/p.gguf").parent.mkdir(parents=True)
        link.symlink_to(blob)
    assert "'s pirate" in simonlm("rm", "tiny", "--yes")
    assert blob.exists() and not registry.read()


def test_a_users_gguf_among_the_converted_ones_stays(simonlm, tiny, tmp_path, catalogue):
    converted = tmp_path / "cache/converted"
    paths = [written(converted / name, tiny) for name in ("a.gguf", "own--m/B.gguf", "Q8_0.gguf")]
    catalogue(f'[models.a]\npath = "{paths[0]}"')
    for name in ("a", "own/m:B"):
        assert "your own file" in simonlm("rm", name, "--yes", status=1)
    simonlm("pull", paths[2], "--as", "c")
    assert "your own file" in simonlm("rm", "c", "--yes")
    assert all(path.exists() for path in paths)


def test_rm_of_a_folder_that_has_moved_takes_its_conversion_and_nothing_else(simonlm, folder):
    first = pulled(simonlm, folder)
    mine = written(first.with_name("Q8_0-mine.gguf"))
    os.utime(folder / "config.json", (1, 1))
    second = pulled(simonlm, folder)
    assert second.exists() and not first.exists()
    folder.rename("elsewhere")
    assert "Removed weights" in simonlm("rm", "weights")
    assert list(first.parent.glob("*.gguf")) == [mine]


def test_convert_replaces_a_file_only_after_a_yes(simonlm, folder, tmp_path):
    out = written(tmp_path / "out.gguf")
    assert "exists; pass --yes" in simonlm("convert", folder, out, status=1)
    assert out.read_bytes() == b"mine"
    simonlm("convert", folder, out, "--yes")
    assert out.read_bytes().startswith(b"GGUF")
    projector = written(tmp_path / "mmproj-eye.gguf")
    vision = models.safetensors(models.SMOLVLM)
    assert "mmproj-eye.gguf exists" in simonlm("convert", vision, "eye.gguf", status=1)
    assert projector.read_bytes() == b"mine"


def test_pull_repoints_no_record_unless_it_is_named(simonlm, hub, tiny, tmp_path):
    first, *others = (written(tmp_path / name, tiny) for name in ("a.gguf", "2/a.gguf", "3/A.gguf"))
    assert pulled(simonlm, first) == pulled(simonlm, first)
    for other in others:
        assert f"is the name of {first}" in simonlm("pull", other, status=1)
    assert registry.read()["a"].entry.path == first
    simonlm("pull", others[0], "--as", "a")
    assert registry.read()["a"].entry.path == others[0]

    hub.repositories["own/m"] = {f"{n}/{FILE}": tiny + bytes(32 * n) for n in range(3)}
    for number, status in enumerate([0, 0, 1]):
        simonlm("pull", f"https://huggingface.co/own/m/blob/main/{number}/{FILE}", status=status)
    assert [each.entry.file for each in registry.read().values()][1:] == [f"0/{FILE}", f"1/{FILE}"]


def test_import_repoints_no_record_to_another_file_of_its_name(simonlm, tiny, tmp_path):
    first = written(tmp_path / ".lmstudio/models/zzz/Tiny-GGUF/Tiny-Q4_0.gguf", tiny)
    simonlm("import")
    written(tmp_path / ".lmstudio/models/aaa/Tiny-GGUF/Tiny-Q4_0.gguf", tiny)
    simonlm("import")
    assert {record.entry.path for record in registry.read().values()} == {first}
