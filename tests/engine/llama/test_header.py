"""How an unreadable GGUF header is reported."""

import struct

import pytest

from scripts import random_models
from simonlm.engine.llama.header import UnknownFormat, read_model_info
from simonlm.errors import ModelError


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
def test_an_unknown_format_is_not_reported_as_damage(tmp_path, field, number, what):
    with pytest.raises(UnknownFormat, match=f"uses {what}, which this llama.cpp doesn't know"):
        read_model_info(patched(tmp_path, *field, number))


@pytest.mark.parametrize("field", [VERSION, VALUE_TYPE, TENSOR_TYPE])
def test_a_number_that_no_format_would_use_is_damage(tmp_path, field):
    with pytest.raises(ModelError, match="truncated or damaged"):
        read_model_info(patched(tmp_path, *field, 0x12345678))


def test_an_absurd_number_of_layers_is_refused_at_once(tmp_path):
    with pytest.raises(ModelError, match="4,000,000,000 layers"):
        read_model_info(patched(tmp_path, b"block_count", 4, 4 * 10**9))


def test_the_model_info_comes_from_the_header(smollm2):
    info = read_model_info(smollm2)
    assert (info.weight_bytes, len(info.layers)) == (smollm2.stat().st_size, 31)
    assert (info.architecture, info.quantisation) == ("llama", "Q8_0")
    assert (info.n_ctx_train, info.parameters, info.width) == (8192, 134_515_008, 576)
