"""What is read from a header, against what llama.cpp does with tiny models."""

import logging
import re
import struct

import pytest

from scripts import random_models
from simonlm.catalogue.entries import ModelEntry
from simonlm.engine.llama import devices
from simonlm.engine.llama.header import UnknownFormat, read_model_info
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import RESERVE
from simonlm.errors import ModelError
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
    assert planned == RESERVE + path.stat().st_size + kv + states


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss", "deepseek2"])
def test_llama_cpp_keeps_on_the_cpu_the_experts_that_the_plan_names(
    load, llama_log, monkeypatch, tmp_path, architecture
):
    """The GPU is only reported. llama.cpp applies and logs overrides on any device."""
    size = random_models.Size(layers=12, experts=16)
    path = random_models.tiny(architecture, tmp_path / "tiny.gguf", size)
    free = RESERVE + path.stat().st_size // 2 + 2 * MIB
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("small", free, free, False)])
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
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("M1", 10**10, 10**10, True)])
    limit = RESERVE + 8 * MIB
    load = LoadRequest("tiny", path, ModelEntry(path=path), Settings(max_memory_bytes=limit))
    model = Model(path, load.options)
    model.close()
    assert model.on_gpu == 1 and model.info.bytes_with(model.config.kv_tokens) < limit


def patched(tmp_path, after, skip, number):
    """A tiny model with `number` written `skip` bytes past the first `after` in it."""
    path = random_models.tiny("qwen3", tmp_path / "tiny.gguf")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(after) + len(after) + skip, number)
    path.write_bytes(data)
    return path


VERSION, VALUE_TYPE, TENSOR_TYPE = (b"GGUF", 0), (b"block_count", 0), (b"token_embd.weight", 20)


@pytest.mark.parametrize(
    ("field", "number", "what"),
    [
        (VERSION, 4, "GGUF version 4"),
        (VALUE_TYPE, 13, "metadata type 13"),
        (TENSOR_TYPE, 139, "quantisation type 139"),
        (TENSOR_TYPE, 31, "quantisation type 31"),  # Q4_0_4_4, which llama.cpp has dropped.
    ],
)
def test_a_format_that_llama_cpp_does_not_know_is_not_called_damage(tmp_path, field, number, what):
    with pytest.raises(UnknownFormat, match=f"uses {what}, which this llama.cpp doesn't know"):
        read_model_info(patched(tmp_path, *field, number))


@pytest.mark.parametrize("field", [VERSION, VALUE_TYPE, TENSOR_TYPE])
def test_a_number_that_no_format_would_use_is_damage(tmp_path, field):
    with pytest.raises(ModelError, match="truncated or damaged"):
        read_model_info(patched(tmp_path, *field, 0x12345678))


def test_an_absurd_number_of_layers_is_refused_at_once(tmp_path):
    with pytest.raises(ModelError, match="4,000,000,000 layers"):
        read_model_info(patched(tmp_path, b"block_count", 4, 4 * 10**9))
