"""Filling llama.cpp's batches: of tokens alone, of a draft's token tree, or with images."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.library import binding


class Batch:
    """A reusable `llama_batch`, backed by ctypes arrays."""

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

    def set_hidden_states(self, rows: NDArray[np.float32]) -> None:
        """An MTP head reads one row beside each token. `rows` must outlive the decode."""
        self._batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))

    def fill(self, inputs: Sequence[SequenceInput]) -> Any:
        end = 0
        for seq in inputs:
            first_output = len(seq.tokens) - seq.n_outputs
            for offset, token in enumerate(seq.tokens):
                self._tokens[end] = token
                self._positions[end] = seq.position + offset
                self._seq_ids[end] = seq.slot
                self._outputs[end] = offset >= first_output
                end += 1
        self._batch.n_tokens = end
        return self._batch


def decode_with_alternatives(context: Any, seq: SequenceInput, first_spare_id: int) -> int:
    """Like `llama_decode`, for a token tree. Each alternative gets a `seq_id` of its own.

    Those ids start at `first_spare_id`. During the decode each also holds the tokens before its
    alternative, and afterwards only the alternative's cell.
    """
    llama, size = binding(), len(seq.tokens) + len(seq.alternatives)
    memory, first_output = llama.llama_get_memory(context), len(seq.tokens) - seq.n_outputs
    offsets = {
        spare_id: first_output + 1 + alternative.depth
        for spare_id, alternative in enumerate(seq.alternatives, first_spare_id)
    }
    rows = [
        (token, offset, [seq.slot, *(each for each, end in offsets.items() if offset < end)])
        for offset, token in enumerate(seq.tokens)
    ]
    for (spare_id, offset), alternative in zip(offsets.items(), seq.alternatives, strict=True):
        rows.append((alternative.token, offset, [spare_id]))
    batch = llama.llama_batch_init(size, 0, 1 + len(offsets))
    try:
        batch.n_tokens = size
        for index, (token, offset, ids) in enumerate(rows):
            batch.token[index], batch.pos[index] = token, seq.position + offset
            batch.n_seq_id[index], batch.logits[index] = len(ids), index >= first_output
            for at, seq_id in enumerate(ids):
                batch.seq_id[index][at] = seq_id
        for spare_id in offsets:
            llama.llama_memory_seq_cp(memory, seq.slot, spare_id, -1, -1)
        return int(llama.llama_decode(context, batch))
    finally:
        for spare_id, offset in offsets.items():
            llama.llama_memory_seq_rm(memory, spare_id, -1, seq.position + offset)
        llama.llama_batch_free(batch)


def decode_with_images(context: Any, inputs: Sequence[SequenceInput]) -> int:
    """Like `llama_decode`. Only `llama_batch_ext` mixes tokens and embeddings, at a call a row."""
    llama = binding()
    batch = llama.llama_batch_ext_init(context)
    try:
        for seq in inputs:
            for offset in range(len(seq.tokens)):
                index = _add_row(batch, seq, offset)
                if offset >= len(seq.tokens) - seq.n_outputs:
                    llama.llama_batch_ext_set_output_logits(batch, index, True)
        llama.llama_set_causal_attn(context, all(seq.image.causal for seq in inputs if seq.image))
        return int(llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch))
    finally:
        llama.llama_set_causal_attn(context, True)
        llama.llama_batch_ext_free(batch)


def _add_row(batch: Any, seq: SequenceInput, offset: int) -> int:
    llama = binding()
    if seq.image:
        values = seq.image.embeddings[offset]
        row = llama.llama_embd(
            values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(values)
        )
        index = llama.llama_batch_ext_add_embd(batch, seq.slot, row)
        positions = seq.image.positions[offset].tolist()
    else:
        index = llama.llama_batch_ext_add_token(batch, seq.slot, seq.tokens[offset])
        positions = [seq.position + offset] * 4
    if index < 0:
        raise RuntimeError(f"a row can't be added to the batch ({index})")
    llama.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*positions))
    return int(index)
