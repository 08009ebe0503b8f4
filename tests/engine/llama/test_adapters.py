"""LoRA adapters, against a model that has the same change merged into its weights."""

import shutil

import gguf
import numpy as np
import pytest

from scripts import random_models
from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.quantize import quantize
from simonlm.errors import ModelError

TENSOR, RANK, WIDTH = "blk.0.attn_output.weight", 4, 256
SIZE = random_models.Size(width=WIDTH, ffn=256, head=64)


def write_adapter(path, architecture="llama"):
    """Returns the change that the adapter makes to TENSOR at a scale of 1."""
    random = np.random.default_rng(1)
    a, b = (
        random.standard_normal(shape, np.float32) / 8 for shape in [(RANK, WIDTH), (WIDTH, RANK)]
    )
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    writer.add_tensor(f"{TENSOR}.lora_a", a)
    writer.add_tensor(f"{TENSOR}.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return b @ a


def merged_copy(base, change):
    merged = shutil.copy(base, base.with_name("merged.gguf"))
    (tensor,) = (t for t in gguf.GGUFReader(merged, "r+").tensors if t.name == TENSOR)
    tensor.data[...] += change
    return merged


def logits(model):
    model.context.rewind(0, 0)
    return np.array(model.context.decode([SequenceInput(0, 0, [5, 6, 7, 8], 1)])[0])


@pytest.mark.parametrize(("quant", "tolerance"), [(None, 0.02), ("Q8_0", 0.15)])
def test_an_adapter_equals_merged_weights_also_after_the_kv_cache_grows(
    load, tmp_path, quant, tolerance
):
    base, adapter = random_models.tiny("llama", tmp_path / "base.gguf", SIZE), tmp_path / "a.gguf"
    merged = merged_copy(base, 2 * write_adapter(adapter))
    if quant:  # Quantised weights are repacked for our kernels, and the adapter's must not be.
        quantize(base, base := tmp_path / "quantised.gguf", quant)
    expected, plain, adapted = logits(load(merged)), load(base), load(base, lora=[(adapter, 2)])
    assert np.abs(logits(plain) - expected).max() > 0.5
    assert np.abs(logits(adapted) - expected).max() < tolerance
    assert adapted.context.grow(2 * adapted.context.cells)
    assert np.abs(logits(adapted) - expected).max() < tolerance
    assert plain.identity != adapted.identity != load(base, lora=[(adapter, 1)]).identity


def test_an_adapter_for_another_model_is_refused_by_name(load, tmp_path):
    base, adapter = random_models.tiny("llama", tmp_path / "base.gguf", SIZE), tmp_path / "a.gguf"
    with pytest.raises(ModelError, match=r"can't read .*a\.gguf"):
        load(base, lora=[(adapter, 1)])
    write_adapter(adapter, "qwen3")
    with pytest.raises(ModelError, match=r"adapter .*a\.gguf .*arch.*trained on this model"):
        load(base, lora=[(adapter, 1)])
