"""Safetensors to GGUF, compared with llama.cpp's own converter."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from scripts import models, upstream
from simonlm.catalogue.convert.convert import convert
from simonlm.errors import ModelError
from tests.support.checkpoints import random_checkpoint
from tests.support.server import SIMONLM
from tests.support.vocabularies import vocabulary, vocabulary_in

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 256}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
GRANITE = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.25,
    "logits_scaling": 4.0,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 4,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
}


@pytest.fixture(scope="module")
def source():
    return models.safetensors(models.SMOLLM2)


def assert_same_model(ours, theirs, archive):
    mine, reference = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    tensors = {tensor.name: tensor for tensor in mine.tensors}
    assert tensors.keys() == {tensor.name for tensor in reference.tensors}
    for tensor in reference.tensors:
        assert tensors[tensor.name].tensor_type == tensor.tensor_type
        tolerance = 1e-5 if tensor.name == "rope_freqs.weight" else 0
        np.testing.assert_allclose(tensors[tensor.name].data, tensor.data, rtol=tolerance)
    # Ignore descriptions, and keys that llama.cpp reads for none of these architectures.
    ignored = ("GGUF.", "general.", "rope_pattern", "clean_spaces", "add_space_prefix", "add_bos")
    for name, field in reference.fields.items():
        if not any(part in name for part in ignored):
            assert mine.fields[name].contents() == field.contents(), name
    texts = (archive / "models/ggml-vocab-qwen2.gguf.inp").read_text().split("__ggml_vocab_test__")
    one, other = vocabulary_in(ours), vocabulary_in(theirs)
    assert [one.encode(text) for text in texts] == [other.encode(text) for text in texts]
    assert (one.leading_tokens, one.eog_tokens) == (other.leading_tokens, other.eog_tokens)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("SmolLM2", {}),
        (
            "Llama",
            {"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        ),
        ("SmolLM3", {}),
        ("Qwen2", {"rope_scaling": YARN}),
        ("Qwen3", {"head_dim": 32}),
        ("Granite", GRANITE),
        ("GraniteMoe", GRANITE | EXPERTS),
    ],
)
def test_the_gguf_matches_llama_cpps_converter(architecture, config, source, archive, tmp_path):
    if architecture != "SmolLM2":
        tokenizer = models.safetensors(models.SMOLLM3) if architecture == "SmolLM3" else source
        source = random_checkpoint(tmp_path / "model", architecture, tokenizer, **config)
    convert(source, tmp_path / "ours.gguf", "F16")
    upstream.convert(source, tmp_path / "theirs.gguf")
    assert_same_model(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", archive)


@pytest.mark.heavy
def test_granite_4_has_the_tensors_of_llama_cpps_converter(tmp_path):
    source = models.safetensors(models.GRANITE)
    convert(source, tmp_path / "ours.gguf", "F16")
    upstream.convert(source, tmp_path / "theirs.gguf")
    ours, theirs = (gguf.GGUFReader(f"{whose}.gguf") for whose in ("ours", "theirs"))
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert len(tensors) == len(theirs.tensors)
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(tensors[tensor.name], tensor.data)
    for name, field in ours.fields.items():
        if name.startswith("granite.") and name in theirs.fields:
            assert np.all(np.equal(theirs.fields[name].contents(), field.contents())), name
    text = "It's 1234.5 €,  naïve 東京\n\n  <tool_call>"
    assert vocabulary_in(tmp_path / "ours.gguf").encode(text) == vocabulary_in(
        tmp_path / "theirs.gguf"
    ).encode(text)


@pytest.mark.heavy
def test_smolvlm_and_its_mmproj_match_llama_cpps_converter(archive, tmp_path):
    source = models.safetensors(models.SMOLVLM)
    convert(source, tmp_path / "ours.gguf", "F16")
    upstream.convert(source, tmp_path / "theirs.gguf")
    assert_same_model(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", archive)
    upstream.convert(source, tmp_path / "mmproj-theirs.gguf", "--mmproj")
    ours, theirs = (gguf.GGUFReader(f"mmproj-{whose}.gguf") for whose in ("ours", "theirs"))
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert len(tensors) == len(theirs.tensors)
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(tensors[tensor.name], tensor.data)
    for name, field in theirs.fields.items():
        if name.startswith("clip.") and name != "clip.vision.preproc_image_size":
            assert ours.fields[name].contents() == field.contents(), name


@pytest.mark.heavy
def test_a_unigram_tokenizer_gives_the_ids_of_the_tokenizers_library():
    vocabulary = vocabulary_in(models.gguf(models.MULTILINGUAL_MINILM))
    expected = [35378, 148, 7118, 7344, 4, 3244, 307, 32, 5885, 6, 22888, 21119]
    assert vocabulary.encode("Hello wörld,  ça va?\n\ufb01ne 東京 😀") == expected
    assert (vocabulary.leading_tokens, vocabulary.trailing_tokens) == ([0], [2])


@pytest.mark.heavy
def test_qwens_tokenizer_gives_the_ids_that_llama_cpp_expects(archive, source, tmp_path):
    """The tokenizer.json is rebuilt from llama.cpp's test vocabulary and Qwen's pre-tokenizer."""
    fields = gguf.GGUFReader(archive / "models/ggml-vocab-qwen2.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    spec = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "vocab": {text: number for number, text in enumerate(tokens)},
            "merges": fields["tokenizer.ggml.merges"].contents(),
        },
    }
    folder = random_checkpoint(tmp_path / "model", "Qwen3", source, vocab_size=len(tokens))
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").unlink()
    convert(folder, tmp_path / "qwen.gguf", "F16")
    text = (archive / "models/ggml-vocab-qwen2.gguf.inp").read_text()
    assert vocabulary_in(tmp_path / "qwen.gguf").encode(text) == vocabulary("qwen2").encode(text)


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ["Llama", "SmolLM3", "Qwen2", "Qwen3"])
def test_each_architecture_converts_and_loads(architecture, source, tmp_path, load):
    convert(random_checkpoint(tmp_path / "m", architecture, source), tmp_path / "m.gguf", "Q8_0")
    assert load(tmp_path / "m.gguf").metadata["general.architecture"] == architecture.lower()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "config", "expected"),
    [
        ("Granite", GRANITE, "granite"),
        ("GraniteMoe", GRANITE | EXPERTS, "granitemoe"),
        ("GraniteMoeHybrid", GRANITE_4 | {"shared_intermediate_size": 128}, "granite"),
        ("GraniteMoeHybrid", GRANITE_4 | EXPERTS, "granitemoe"),
    ],
)
def test_each_granite_converts_and_loads(architecture, config, expected, source, tmp_path, load):
    folder = random_checkpoint(tmp_path / "m", architecture, source, **config)
    convert(folder, tmp_path / "m.gguf", "Q8_0")
    assert load(tmp_path / "m.gguf").metadata["general.architecture"] == expected


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"architectures": ["GraniteMoeHybridForCausalLM"]}, "Mamba layers"),
        ("config.json", {"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "awq weights"),
        ("config.json", {"rope_scaling": {"type": "longrope"}}, "longrope RoPE"),
        ("config.json", {"hidden_size": None}, "damaged.*hidden_size"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, r"tokenizer \(BPE, Metaspace"),
        ("model.safetensors", None, "truncated"),
    ],
)
def test_what_we_cannot_convert_is_refused_by_name(source, tmp_path, file, change, words):
    path = random_checkpoint(tmp_path / "model", "Llama", source) / file
    data = path.read_bytes()
    path.write_bytes(json.dumps(json.loads(data) | change).encode() if change else data[:-10])
    with pytest.raises(ModelError, match=words):
        convert(path.parent, tmp_path / "out.gguf", "Q8_0")
    assert not list(tmp_path.glob("*out.gguf*"))


@pytest.mark.heavy
def test_a_folder_is_converted_once_and_again_when_it_changes(serve, source, tmp_path):
    folder = random_checkpoint(tmp_path / "model", "Llama", source)
    assert "Converting" in serve(folder).ready().log
    assert "Converting" not in serve(folder).ready().log
    shutil.rmtree(folder)
    random_checkpoint(folder, "Qwen3", source)
    assert "Converting" in serve(folder).ready().log
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 1


@pytest.mark.heavy
def test_the_convert_command_writes_the_quant_asked_for(source, tmp_path):
    folder = random_checkpoint(tmp_path / "model", "Llama", source)
    subprocess.run([SIMONLM, "convert", folder, "out.gguf", "--quant", "q4_0"], check=True)
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader("out.gguf").tensors}
    assert "Q4_0" in kinds
