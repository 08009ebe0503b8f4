"""A reusable `llama_batch`, backed by ctypes arrays so that whole slices can be assigned."""

import ctypes
from collections.abc import Sequence
from typing import Any

from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.library import binding


class Batch:
    def __init__(self, size: int) -> None:
        int32: Any = ctypes.c_int32
        pointer = ctypes.POINTER(ctypes.c_int32)
        self._tokens, self._positions, self._seq_ids = ((int32 * size)() for _ in range(3))
        self._outputs: Any = (ctypes.c_int8 * size)()
        first = ctypes.addressof(self._seq_ids)
        self._batch = binding().llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=(int32 * size)(*[1] * size),
            seq_id=(pointer * size)(*(ctypes.cast(first + 4 * i, pointer) for i in range(size))),
            logits=self._outputs,
        )

    def fill(self, inputs: Sequence[SequenceInput]) -> Any:
        end = 0
        for seq in inputs:
            count = len(seq.tokens)
            start, end = end, end + count
            self._tokens[start:end] = seq.tokens
            self._positions[start:end] = range(seq.position, seq.position + count)
            self._seq_ids[start:end] = [seq.slot] * count
            self._outputs[start:end] = [0] * (count - seq.n_outputs) + [1] * seq.n_outputs
        self._batch.n_tokens = end
        return self._batch
