"""Updating a model of several files, and refusing a GGUF by its first bytes."""

import os
import struct

import gguf
import pytest
from huggingface_hub import constants

from simonlm.catalogue import hub_blobs, mmproj
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import fetch, on_disk
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.progress import NO_CALLBACKS, FetchCallbacks
from simonlm.catalogue.update import update
from simonlm.engine.llama.architecture import why_unsupported
from simonlm.errors import ModelError
from simonlm.settings import Settings
from tests.catalogue.test_hub import cache, tiny_gguf, waits  # noqa: F401
from tests.support.hub import Fault

pytestmark = pytest.mark.usefixtures("cache")

ENTRY = ModelEntry(repo="own/m")
FIRST, SECOND, MMPROJ = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-F16.gguf"


def header(folder, architecture, pooling=None):
    writer = gguf.GGUFWriter(folder / "header.gguf", architecture)
    if pooling:
        writer.add_pooling_type(pooling)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return (folder / "header.gguf").read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize("symlinks", [True, False])
def test_a_models_parts_and_mmproj_change_together(hub, tmp_path, monkeypatch, symlinks):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not symlinks)
    settings, content = Settings(cache_dir=tmp_path), tiny_gguf(tmp_path)

    def publish(*versions):
        files = (content + bytes(32 * version) for version in versions)
        hub.repositories["own/m"] = dict(zip((FIRST, SECOND, MMPROJ), files, strict=True))
        hub.commit = os.urandom(20).hex()
        hub.downloads.clear()

    def versions_here():
        model = on_disk(ENTRY, settings)
        paths = model, model.with_name(SECOND), mmproj.on_disk(ENTRY, settings)
        return [(path.stat().st_size - len(content)) // 32 for path in paths]

    def pull():
        return update(ENTRY, settings, NO_CALLBACKS)

    publish(0, 1, 2)
    fetch(ENTRY, settings)
    mmproj.fetch(ENTRY, settings, NO_CALLBACKS)
    publish(0, 1, 2)
    assert pull() == "is up to date"
    publish(3, 4, 5)
    hub.faults["GET"] = [Fault(), Fault(), Fault(403)]
    with pytest.raises(ModelError, match="403"):
        pull()
    assert versions_here() == [0, 1, 2]
    assert pull() == "is updated" and versions_here() == [3, 4, 5]
    assert hub.downloads == [FIRST, SECOND, MMPROJ]
    for versions, changed in (([3, 6, 5], SECOND), ([3, 6, 7], MMPROJ)):
        publish(*versions)
        assert pull() == "is updated" and versions_here() == versions
        assert hub.downloads == [changed] or not symlinks
    stored = [p for p in tmp_path.glob("hub/models--*/**/*") if p.is_file() and not p.is_symlink()]
    assert len([path for path in stored if path.parent.name != "refs"]) == 3


@pytest.mark.heavy
@pytest.mark.parametrize("user", ["a path beside it", "its name", "a tag"])
def test_an_old_mmproj_stays_for_whatever_still_uses_it(hub, tmp_path, catalogue, user):
    settings, content = Settings(cache_dir=tmp_path), tiny_gguf(tmp_path)
    hub.repositories["own/m"] = {"m.gguf": content, "mmproj-Q8_0.gguf": content + bytes(32)}
    model = fetch(ENTRY, settings)
    mmproj.fetch(ENTRY, settings, NO_CALLBACKS)
    old = mmproj.on_disk(ENTRY, settings)
    if user == "a path beside it":
        catalogue(f'[models.other]\npath = "{model}"')
    elif user == "its name":
        catalogue(f'[models.other]\nrepo = "own/m"\nmmproj = "{old.name}"')
    else:  # This is what `hf download --revision v1` leaves.
        (model.parents[2] / "refs/v1").write_text(hub.commit)
    hub.repositories["own/m"][MMPROJ], hub.commit = content + bytes(64), "d" * 40
    assert f"{old} stays" in update(ENTRY, settings, NO_CALLBACKS)
    assert old.exists() and mmproj.on_disk(ENTRY, settings).name == MMPROJ


def test_a_model_from_its_second_source_is_compared_with_that(hub, tmp_path):
    hub.repositories["own/m"] = {"m.gguf": tiny_gguf(tmp_path)}
    entry, settings = (
        ModelEntry(repo="own/gone", convert_from="own/m"),
        Settings(cache_dir=tmp_path),
    )
    fetch(entry, settings)
    assert update(entry, settings, NO_CALLBACKS) == "is up to date"


def test_an_unknown_architecture_is_refused_before_its_weights_arrive(hub, tmp_path):
    hub.repositories["own/m"] = {"m.gguf": header(tmp_path, "flux") + bytes(2**20)}
    hub.faults["GET"] = [Fault(pause_after=2**17)]  # The rest is never sent.
    with pytest.raises(ModelError, match="the architecture 'flux'"):
        fetch(ENTRY, Settings(cache_dir=tmp_path))
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_only_what_we_cannot_run_is_refused(tmp_path):
    for architecture in ("llama", "qwen3", "gemma3", "gpt-oss", "mamba", "nomic-bert", "clip"):
        assert not why_unsupported(header(tmp_path, architecture))
    assert not why_unsupported(header(tmp_path, "bert", gguf.PoolingType.RANK))
    assert not why_unsupported(header(tmp_path, "qwen3", gguf.PoolingType.LAST))
    assert "qwen3 reranker" in why_unsupported(header(tmp_path, "qwen3", gguf.PoolingType.RANK))
    assert "'mpnet'" in why_unsupported(header(tmp_path, "mpnet", gguf.PoolingType.MEAN))
    endless = header(tmp_path, "x").replace(struct.pack("<Q", 1) + b"x", b"\xff" * 9)
    assert "architecture" in why_unsupported(endless + bytes(100))


def test_an_architectures_name_that_is_cut_short_is_not_judged(tmp_path):
    whole = header(tmp_path, "llama")
    assert not any(why_unsupported(whole[:length]) for length in range(len(whole)))


def test_the_wait_for_another_update_reports_its_bytes_and_ends_if_it_stalls(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(hub_blobs, "MAX_STALL_SECONDS", 0)
    hub.repositories["own/m"] = {"m.gguf": tiny_gguf(tmp_path)}
    settings = Settings(cache_dir=tmp_path)
    download = fetch(ENTRY, settings).resolve().with_name("new.incomplete")
    download.write_bytes(bytes(10))
    reported = []

    def grow_twice(progress):
        reported.append(progress.done)
        download.write_bytes(bytes(min(30, progress.done + 10)))

    with Repository("own/m", None).update_lock(), pytest.raises(ModelError, match="end it"):
        update(ENTRY, settings, FetchCallbacks(grow_twice))
    assert reported == [10, 20, 30]
