"""A small random model with Qwen3's architecture, vocabulary, special tokens and template."""

import tempfile
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from scripts import random_models, upstream
from scripts.install import digest
from tests.support.vocabularies import template, vocabulary

REPO, FILE = "unsloth/Qwen3-0.6B-GGUF", "Qwen3-0.6B-Q4_K_M.gguf"
THOUGHTS, ANSWER = "The user greets me.", "Hello there, world!"
"""What the model thinks and says, whatever it is asked."""
SIZE = random_models.Size(layers=2, width=32)
IM_END = 151645
# The archive's vocabulary is Qwen2's, which has padding after <|im_end|> where Qwen3 has these.
ADDED_TOKENS = [
    *("<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"),
    *("<|quad_start|>", "<|quad_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"),
    *("<|image_pad|>", "<|video_pad|>", "<tool_call>", "</tool_call>", "<|fim_prefix|>"),
    *("<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<tool_response>", "</tool_response>", "<think>", "</think>"),
]


def tiny_qwen3():
    """The model is kept between runs, since `gguf` takes seconds to read and write a vocabulary."""
    version = digest(upstream.source(), Path(__file__).read_bytes())
    path = upstream.CACHE / f"tiny-qwen3-{version}.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=upstream.CACHE) as scratch:
            _write(Path(scratch, "model.gguf")).rename(path)
    return path


def _write(path):
    body = gguf.GGUFReader(random_models.tiny("qwen3", path.with_name("body.gguf"), SIZE))
    writer = gguf.GGUFWriter(path, "qwen3")
    for key, field in body.fields.items():
        if key.startswith("qwen3."):
            writer.add_key_value(key, field.contents(), *field.types)
    tokens = _add_vocabulary(writer)
    writer.add_chat_template(template("Qwen-Qwen3-0.6B"))
    tensors = {tensor.name: tensor.data for tensor in body.tensors} | _embeddings(tokens)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer):
    fields = gguf.GGUFReader(upstream.source() / "models" / "ggml-vocab-qwen2.gguf").fields
    tokens, kinds, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    for token, text in enumerate(ADDED_TOKENS, IM_END + 1):
        kind = gguf.TokenType.CONTROL if text.startswith("<|") else gguf.TokenType.USER_DEFINED
        tokens[token], kinds[token] = text, int(kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(False)
    return tokens


def _embeddings(tokens):
    """Random input and output embeddings, in which each token of the reply predicts the next.

    Each of those tokens gets its own dimension, with a value that outweighs what the layers add.
    """
    encode = vocabulary("qwen2").encode
    reply = [
        *encode("\n"),  # The template's generation prompt ends with this.
        tokens.index("<think>"),
        *encode(THOUGHTS + "\n"),
        tokens.index("</think>"),
        *encode("\n\n" + ANSWER),
        IM_END,
    ]
    assert len(set(reply)) == len(reply) <= SIZE.width
    shape = 2, len(tokens), SIZE.width
    inputs, outputs = np.random.default_rng(0).normal(0, SIZE.width**-0.5, shape).astype(np.float16)
    for dimension, (token, following) in enumerate(pairwise(reply)):
        inputs[token, dimension], outputs[following, dimension] = 20, 5
    return {"token_embd.weight": inputs, "output.weight": outputs}
