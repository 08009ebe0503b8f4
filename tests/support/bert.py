"""A BERT in numpy, which shares no code with the product, and altered GGUFs."""

import json
import math
import re

import gguf
import numpy as np
from safetensors.numpy import load_file


class Bert:
    def __init__(self, folder):
        weights = load_file(folder / "model.safetensors").items()
        self._weights = {name.removeprefix("bert."): value for name, value in weights}
        self._config = json.loads((folder / "config.json").read_text())
        self._vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]

    def logit(self, query, document):
        x = self._states(
            ["[CLS]", *self._pieces(query), "[SEP]"], [*self._pieces(document), "[SEP]"]
        )
        return self._linear(np.tanh(self._linear(x[0], "pooler.dense")), "classifier").item()

    def mean(self, text):
        return self._states(["[CLS]", *self._pieces(text), "[SEP]"], []).mean(axis=0)

    def _states(self, first, second):
        ids = [self._vocabulary[piece] for piece in first + second]
        types = [0] * len(first) + [1] * len(second)
        tables = {"word": ids, "position": range(len(ids)), "token_type": types}
        x = sum(self._weights[f"embeddings.{n}_embeddings.weight"][i] for n, i in tables.items())
        x = self._norm(x, "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            x = x + self._linear(self._attend(x, layer), f"{layer}.attention.output.dense")
            x = self._norm(x, f"{layer}.attention.output")
            inner = self._linear(x, f"{layer}.intermediate.dense")
            inner = inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
            x = self._norm(x + self._linear(inner, f"{layer}.output.dense"), f"{layer}.output")
        return x

    def _pieces(self, text):
        """WordPiece, for ASCII text."""
        for word in re.findall(r"[a-z0-9]+|\S", text.lower()):
            mark = ""
            while word:
                end = max(n for n in range(1, len(word) + 1) if mark + word[:n] in self._vocabulary)
                yield mark + word[:end]
                word, mark = word[end:], "##"

    def _attend(self, x, layer):
        heads = self._config["num_attention_heads"]
        q, k, v = (
            self._linear(x, f"{layer}.attention.self.{name}").reshape(len(x), heads, -1)
            for name in ("query", "key", "value")
        )
        scores = np.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("hqk,khd->qhd", weights, v).reshape(x.shape)

    def _linear(self, x, name):
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return (
            x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]
        )


def rewritten(source, target, without):
    """Copy a BERT's GGUF, except the keys and tensors whose names match a pattern."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "bert")
    for key, field in reader.fields.items():
        if not re.search(rf"^GGUF\.|^general\.architecture|{without}", key):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if not re.search(without, tensor.name):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
