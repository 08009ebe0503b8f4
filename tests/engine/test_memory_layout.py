"""Memory estimates from a GGUF's header, checked against what llama.cpp allocates."""

import logging
import re

import pytest

from scripts import random_models
from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.llama import devices
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import RESERVE_BYTES
from simonlm.settings import Settings
from simonlm.worker.messages import LoadRequest

MIB = 2**20


@pytest.fixture
def llama_log(caplog):
    caplog.set_level(logging.DEBUG, "simonlm.engine.llama.library")
    return caplog


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("architecture", random_models.ARCHITECTURES)
def test_the_estimate_is_what_llama_cpp_allocates(load, llama_log, tmp_path, architecture, kv_type):
    size = random_models.Size(layers=6, width=256, head=64, state=32)
    path = random_models.tiny(architecture, tmp_path / "tiny.gguf", size)
    model = load(path, kv_type=kv_type, parallel=60, n_gpu_layers=0, tune_kernels=False)
    last_context = llama_log.text.rpartition("constructing llama_context")[2]

    def allocated(kind):
        return sum(map(float, re.findall(rf"{kind} buffer size = +([\d.]+) MiB", last_context)))

    kv = model.context.cells * model.info.kv_bytes_per_token
    states = model.context.slots * model.info.state_bytes
    assert kv + states > MIB / 10
    assert allocated("KV") == pytest.approx(kv / MIB, abs=0.011)  # The log has two decimals.
    assert allocated("RS") == pytest.approx(states / MIB, abs=0.011)
    planned = model.config.ram.at(model.context.cells)
    assert planned == RESERVE_BYTES + path.stat().st_size + kv + states


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss", "deepseek2"])
def test_llama_cpp_keeps_on_the_cpu_the_experts_that_the_plan_names(
    load, llama_log, monkeypatch, tmp_path, architecture
):
    """The GPU is a fake, but llama.cpp applies and logs overrides on any device."""
    size = random_models.Size(layers=12, experts=16)
    path = random_models.tiny(architecture, tmp_path / "tiny.gguf", size)
    free = RESERVE_BYTES + path.stat().st_size // 2 + 2 * MIB
    monkeypatch.setattr(devices, "gpus", lambda *_: [devices.Gpu("small", free, free, False)])
    model = load(path, n_ctx=256)
    moved = re.findall(r"tensor blk\.(\d+)\.(\w+)\.weight .* overridden to CPU", llama_log.text)
    assert model.config.gpu_layers == 13 and 1 < len(model.config.cpu_experts) < 10
    assert sorted((int(layer), name) for layer, name in moved) == [
        (layer, f"ffn_{part}_exps")
        for layer in model.config.cpu_experts
        for part in ("down", "gate", "up")
    ]
    llama_log.clear()
    load(path, n_gpu_layers=0)
    assert "overridden" not in llama_log.text


def test_max_memory_bytes_bounds_a_gpu_that_shares_the_ram(monkeypatch, tmp_path):
    path = random_models.tiny("qwen3", tmp_path / "tiny.gguf")
    monkeypatch.setattr(devices, "gpus", lambda *_: [devices.Gpu("M1", 10**10, 10**10, True)])
    limit = RESERVE_BYTES + 8 * MIB
    load = LoadRequest("tiny", path, ModelEntry(path=path), Settings(max_memory_bytes=limit))
    model = Model(path, load.options)
    model.close()
    assert model.config.on_gpu == 1 and model.info.min_bytes(model.config.kv_tokens) < limit
