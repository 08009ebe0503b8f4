"""`simonlm list`, and `show` of a router."""

import json
import os
import re

import gguf
import pexpect
import pytest

from simonlm.cli import listing, sizing
from simonlm.engine.llama.devices import Gpu
from simonlm.settings import Settings
from tests.support.server import SIMONLM

pytestmark = pytest.mark.heavy


def test_the_list_gives_kinds_sizes_and_fits_without_the_network(
    simonlm, hub, tmp_path, catalogue, monkeypatch
):
    writer = gguf.GGUFWriter(encoder := tmp_path / "encoder.gguf", "bert")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF, but no more")
    catalogue(
        '[models.encoder]\npath = "encoder.gguf"\n[models.damaged]\npath = "damaged.gguf"\n'
        '[models.later]\nrepo = "own/later"\n[routes]\nown = "encoder"'
    )
    monkeypatch.setenv("SIMONLM_MAX_MEMORY_BYTES", "4GB")
    rows = {row["name"]: row for row in json.loads(simonlm("list", "--json"))}
    facts = {name: (row["kind"], row["size_bytes"], row["fits"]) for name, row in rows.items()}
    assert facts["simonlm-0.6b"] == ("chat", 397_000_000, "yes")
    assert facts["qwen3.5-9b"] == ("chat", 5_681_000_000, "no")
    assert facts["all-minilm-l6-v2"] == ("embeddings", 46_000_000, "yes")
    assert facts["encoder"] == ("embeddings", encoder.stat().st_size, "yes")
    assert facts["later"] == ("chat", None, None) and rows["damaged"]["kind"] is None
    assert rows["encoder"]["routes"] == ["own"] and rows["qwen3.5-9b"]["bytes"] is None
    assert not hub.requests


def test_no_row_wraps_in_80_columns_and_routes_and_routers_are_listed(simonlm, catalogue):
    long_name = "someone/A-Model-With-A-Long-Name-gguf:UD-Q4_K_XL"
    catalogue(f'[models."{long_name}"]\npath = GGUF')
    env = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    text = pexpect.run(f"{SIMONLM} list", encoding="utf-8", env=env)
    for row in json.loads(simonlm("list", "--json")):
        assert re.search(rf"(?m)^{row['name']} .* [MG]B .*{row['purpose']}", text)
    assert re.search(r"qwen3.5-9b +vision +5.7 GB +\w+ +no +All-round", text)
    assert re.search(r"default +route +simonlm-0.6b, smollm2-135m", text)
    assert re.search(r"auto +router +simple: simonlm-0.6b.*\n +deep: ", text)


def test_show_says_that_a_router_is_one(simonlm, catalogue):
    catalogue('[routes]\ndeep = "qwen3-4b"')
    assert re.search(r"(?s)auto is a router.*deep +qwen3-4b", simonlm("show", "auto"))
    assert json.loads(simonlm("show", "auto", "--json"))["branches"]["deep"] == ["qwen3-4b"]
    assert re.search(r"name +qwen3-4b(?s:.*)size +2.5 GB", simonlm("show", "deep"))


def test_a_speech_model_is_not_listed_as_on_the_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sizing, "dedicated_gpus", lambda *_: [Gpu("card", 2**33, 2**33, False)])
    listing.show_all(Settings(), with_hidden=False, as_json=True)
    fits = {row["name"]: row["fits"] for row in json.loads(capsys.readouterr().out)}
    assert fits["smollm2-135m"] == fits["all-minilm-l6-v2"] == "on the GPU"
    assert fits["whisper-tiny"] == fits["piper-john"] == "yes"
