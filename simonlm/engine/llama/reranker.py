"""A cross-encoder, which scores how well a document answers a query."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simonlm.engine.llama.embedder import Encoder
from simonlm.engine.llama.header import POOLING_RANK, open_header, split_files
from simonlm.engine.llama.load_plan import LoadPlan
from simonlm.errors import ModelError

MAX_LOGIT = 700  # `math.exp` overflows a little above this.
HEAD_TENSORS = {"cls.weight", "cls.output.weight"}


class Pair(NamedTuple):
    tokens: list[int]
    document_start: int


class Reranker(Encoder):
    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan, POOLING_RANK)
        llama, path = self._llama, plan.path
        if "bert" not in self.info.architecture or llama.llama_model_n_cls_out(self.handle) != 1:
            raise ModelError(
                f"{path} is not a cross-encoder with one score; use ms-marco-minilm-l6-v2"
            )
        tensors: set[str] = set()
        for part in split_files(str(path)):
            with open_header(Path(part)) as header:
                tensors.update(header.tensors())
        if not tensors >= HEAD_TENSORS:  # llama.cpp would run what there is of the head.
            raise ModelError(
                f"{path} lacks its pooler or its classifier, so its scores would be wrong. "
                "llama.cpp's converter drops a BERT's pooler; name the model's original "
                "repository of safetensors, which is converted here, or use ms-marco-minilm-l6-v2"
            )
        vocabulary = llama.llama_model_get_vocab(self.handle)
        # RoBERTa's tokenizer both ends the query and begins the document with a separator.
        doubled = llama.llama_vocab_get_add_eos(vocabulary) and llama.llama_vocab_get_add_sep(
            vocabulary
        )
        self._separator = self.vocabulary.trailing_tokens * (2 if doubled else 1)
        has_types = int(self.metadata.get("tokenizer.ggml.token_type_count", 1)) > 1
        self._typed_embeddings = _TypedEmbeddings(path) if has_types else None

    def pair(self, query: list[int], document: list[int]) -> Pair:
        head = [*self.vocabulary.leading_tokens, *query, *self._separator]
        return Pair([*head, *document, *self.vocabulary.trailing_tokens], len(head))

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        """Each pair's relevance, from 0 to 1. The limits are those of `Encoder.fill`."""
        batch = self.fill([pair.tokens for pair in pairs])
        if self._typed_embeddings:
            rows = self._typed_embeddings.of(pairs)
            batch = type(batch).from_buffer_copy(batch)
            batch.token, batch.embd = None, rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        logits = self.encode(batch, len(pairs), width=1)[:, 0].tolist()
        return [1 / (1 + math.exp(min(-logit, MAX_LOGIT))) for logit in logits]


class _TypedEmbeddings:
    """BERT marks a pair's second text with token type 1, but llama.cpp adds type 0 to every token.

    So it is given embeddings in place of ids, with the difference added to the document's.
    """

    def __init__(self, path: Path) -> None:
        import gguf

        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._dequantize: Any = gguf.quants.dequantize
        self._table, types = tensors["token_embd.weight"], tensors.get("token_types.weight")
        self._difference = types.data[1] - types.data[0] if types else 0

    def of(self, pairs: Sequence[Pair]) -> np.ndarray:
        tokens = [token for pair in pairs for token in pair.tokens]
        rows = self._dequantize(np.asarray(self._table.data)[tokens], self._table.tensor_type)
        start = 0
        for pair in pairs:
            rows[start + pair.document_start : start + len(pair.tokens)] += self._difference
            start += len(pair.tokens)
        return np.ascontiguousarray(rows, np.float32)
