"""A `llama_batch` over arrays of our own, which fill by the slice."""

import ctypes
from collections.abc import Sequence
from typing import Any

from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.library import binding


class Batch:
    def __init__(self, size: int) -> None:
        int32: Any = ctypes.c_int32
        pointer = ctypes.POINTER(ctypes.c_int32)
        self._tokens, self._positions, self._slots = ((int32 * size)() for _ in range(3))
        self._outputs: Any = (ctypes.c_int8 * size)()
        first = ctypes.addressof(self._slots)
        self._batch = binding().llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=(int32 * size)(*[1] * size),
            seq_id=(pointer * size)(*(ctypes.cast(first + 4 * i, pointer) for i in range(size))),
            logits=self._outputs,
        )

    def fill(self, runs: Sequence[SequenceInput]) -> Any:
        end = 0
        for run in runs:
            count = len(run.tokens)
            start, end = end, end + count
            self._tokens[start:end] = run.tokens
            self._positions[start:end] = range(run.position, run.position + count)
            self._slots[start:end] = [run.slot] * count
            self._outputs[start:end] = [0] * (count - run.outputs) + [1] * run.outputs
        self._batch.n_tokens = end
        return self._batch
