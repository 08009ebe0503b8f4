"""An embedding model: it turns token lists into vectors, with the pooling in its GGUF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.batch import Batch
from simonlm.engine.llama.header import POOLING_RANK
from simonlm.engine.llama.library import binding, last_error
from simonlm.engine.llama.load_plan import LoadPlan
from simonlm.engine.llama.model import Weights
from simonlm.engine.llama.params import encoder_params
from simonlm.engine.llama.vocabulary import LlamaVocabulary
from simonlm.errors import NOT_A_NUMBER, ModelError

POOLING_FROM_GGUF = -1  # llama_pooling_type


class Encoder(Weights):
    """A model that pools each input into one output. It is an `Embedder` or a `Reranker`."""

    def __init__(self, plan: LoadPlan, pooling: int) -> None:
        super().__init__(plan)
        self._llama = llama = binding()
        self.n_ctx = plan.config.n_ctx
        params = encoder_params(self.n_ctx, self.threads)
        params.pooling_type = pooling
        self.slots: int = params.n_seq_max
        self._context = llama.llama_init_from_model(self.handle, params)
        if not self._context:
            raise ModelError(f"llama.cpp can't run {plan.path} ({last_error()}); lower n_ctx")
        self.adapters.apply(self._context)
        self._batch = Batch(self.n_ctx)

    def _read_vocabulary(self, path: Path) -> LlamaVocabulary:
        # This import loads the `tokenizers` library, which a chat model's process doesn't need.
        from simonlm.engine.llama.encoder_vocabulary import encoder_vocabulary

        return encoder_vocabulary(self.handle, path, self.metadata)

    def set_threads(self, count: int) -> None:
        self._llama.llama_set_n_threads(self._context, count, count)

    def fill(self, inputs: Sequence[list[int]]) -> Any:
        """Pass at most `slots` inputs and `n_ctx` tokens in total, or llama.cpp aborts."""
        seqs = [SequenceInput(slot, 0, tokens, len(tokens)) for slot, tokens in enumerate(inputs)]
        return self._batch.fill(seqs)

    def encode(self, batch: Any, count: int, width: int) -> np.ndarray:
        """Return the pooled output of each of the batch's `count` inputs, as a row."""
        llama = self._llama
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {last_error()}")
        pooled = (llama.llama_get_embeddings_seq(self._context, slot) for slot in range(count))
        rows = np.stack([np.ctypeslib.as_array(each, (width,)) for each in pooled])
        if not np.isfinite(rows).all():
            raise ModelError(NOT_A_NUMBER)
        return rows


class Embedder(Encoder):
    def __init__(self, plan: LoadPlan) -> None:
        super().__init__(plan, POOLING_FROM_GGUF)
        if not 0 < self._llama.llama_pooling_type(self._context) < POOLING_RANK:
            raise ModelError(
                f"{plan.path} doesn't pool its tokens into a vector; use an embedding model"
            )
        self._n_embd = self._llama.llama_model_n_embd_out(self.handle)

    def embed(self, inputs: Sequence[list[int]], normalize: bool = True) -> list[bytes]:
        """The limits are those of `fill`."""
        vectors = self.encode(self.fill(inputs), len(inputs), self._n_embd)
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [vector.astype("<f4").tobytes() for vector in vectors]
