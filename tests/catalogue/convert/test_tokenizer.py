"""Converting SentencePiece vocabularies."""

import io
import json

import gguf
import pytest
import sentencepiece

from scripts import models, upstream
from simonlm.catalogue.convert.convert import convert
from tests.support.checkpoints import random_checkpoint
from tests.support.vocabularies import vocabulary, vocabulary_in

TEXTS = ["Hello world", "  the  model's\ttokens\n", "ñandú 🦙 333"]


def llama_folder(path, size):
    folder = random_checkpoint(
        path,
        "Llama",
        models.safetensors(models.SMOLLM2),
        vocab_size=size,
        bos_token_id=1,
        eos_token_id=2,
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


@pytest.fixture
def trained(archive, tmp_path):
    """A folder with a tokenizer.model that was trained as Llama 2's was, and a pad token added."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((archive / "convert_hf_to_gguf.py").read_text().splitlines()),
        model_writer=proto,
        vocab_size=700,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder = llama_folder(tmp_path / "model", 704)
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "added_tokens.json").write_text('{"<pad>": 700}')
    convert(folder, tmp_path / "ours.gguf", "F16")
    return folder


def test_a_tokenizer_model_gives_sentencepieces_own_ids(trained, tmp_path):
    ours, theirs = (
        vocabulary_in(tmp_path / "ours.gguf"),
        sentencepiece.SentencePieceProcessor(str(trained / "tokenizer.model")),
    )
    assert [ours.encode(text) for text in TEXTS] == theirs.encode(TEXTS)
    assert (ours.leading_tokens, ours.user_defined_tokens) == ([1], {"<pad>": 700})


@pytest.mark.heavy
def test_the_vocabulary_matches_llama_cpps_converter(trained, tmp_path):
    upstream.convert(trained, tmp_path / "theirs.gguf")
    ours, theirs = (
        gguf.GGUFReader(tmp_path / f"{name}.gguf").fields for name in ("ours", "theirs")
    )
    for key in ("model", "tokens", "scores", "token_type", "bos_token_id", "eos_token_id"):
        assert (
            ours[f"tokenizer.ggml.{key}"].contents() == theirs[f"tokenizer.ggml.{key}"].contents()
        )


@pytest.mark.heavy
def test_llama_2s_vocabulary_as_a_tokenizer_json_gives_llama_cpps_ids(archive, tmp_path):
    fields = gguf.GGUFReader(archive / "models/ggml-vocab-llama-spm.gguf").fields
    tokens, scores = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores"))
    ids = {text: number for number, text in enumerate(tokens)}
    best_first = sorted(tokens, key=lambda text: -scores[ids[text]])
    merges = [
        [t[:n], t[n:]] for t in best_first for n in range(1, len(t)) if {t[:n], t[n:]} <= ids.keys()
    ]
    added = [{"id": n, "content": tokens[n], "special": True} for n in range(3)]
    model = {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges}
    folder = llama_folder(tmp_path / "model", len(tokens))
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    convert(folder, tmp_path / "ours.gguf", "F16")
    text = (archive / "models/ggml-vocab-llama-spm.gguf.inp").read_text()
    assert vocabulary_in(tmp_path / "ours.gguf").encode(text) == vocabulary("llama-spm").encode(
        text
    )
