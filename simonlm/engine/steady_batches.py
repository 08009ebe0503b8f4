"""Keeps the shape of a crowd's batch steady, since each change makes a GPU rebuild its graph.

llama.cpp reuses a graph only for a batch with the same slots in the same order, and the same
numbers of tokens and outputs. CUDA then takes 3 ms or more to capture a new one, which is about a
small model's whole step. Each request would change the shape three times: when its prefill
starts, when that ends, and when its reply ends. So in a crowd whose steps are fast:

- A reply that has ended keeps its place in the batch, with a padding token.
- Once the shape has changed too often, new requests wait, and then start together.
- No draft is verified.
"""

import time
from collections import deque

from simonlm.engine.backend import Context, LogitsRow, SequenceInput
from simonlm.engine.kv_cache_manager import KVCacheManager

MIN_CROWD = 8
MAX_STEP_SECONDS = 0.025
"""Beside a slower step, a new graph costs less than padding, waiting and the loss of drafts."""
STEPS_PER_CHANGE = 16
"""Each change of shape is a debt of this many steps, which each step pays one of."""
FREE_DEBT_STEPS = 4 * STEPS_PER_CHANGE
"""No request waits below this debt, so a crowd that seldom changes has no delay."""
MAX_HOLD_STEPS = 2 * STEPS_PER_CHANGE
MAX_HOLD_SECONDS = 0.4
"""A request waits for the earlier of these two. A batch is padded for at most as many steps."""
PADDING_TOKEN = 0


class SteadyBatches:
    def __init__(self, kv_cache: KVCacheManager, context: Context, enabled: bool) -> None:
        self._kv_cache, self._context, self._enabled = kv_cache, context, enabled
        self._shape: list[tuple[int, int]] = []
        """The slot and the token count of each input of the last step."""
        self._plain: list[SequenceInput] = []
        """The last step's inputs if each was one token of a reply, and otherwise empty."""
        self._step_seconds: deque[float] = deque(maxlen=8)
        self._debt = self._held_steps = self._padded_steps = 0
        self._held_since = 0.0

    def is_crowd(self, sequences: int) -> bool:
        if not self._enabled or sequences < MIN_CROWD or not self._step_seconds:
            return False
        return min(self._step_seconds) < MAX_STEP_SECONDS  # Noise only ever adds time.

    def may_change(self, sequences: int) -> bool:
        """Whether other sequences may join the next batch. After a prefill it changes anyway."""
        now = time.monotonic()
        in_debt = self._debt > FREE_DEBT_STEPS and self._plain and self.is_crowd(sequences)
        is_due = self._held_steps >= MAX_HOLD_STEPS or now >= self._held_since + MAX_HOLD_SECONDS
        if in_debt and not is_due:
            self._held_steps += 1
            return False
        self._held_steps, self._held_since = 0, now
        return True

    def decode(self, inputs: list[SequenceInput], prefill: bool) -> list[LogitsRow]:
        """Like `Context.decode`. Any padding leaves no trace in the rows or in the KV cache."""
        padded = None if prefill else self._pad(inputs)
        began = time.perf_counter()
        rows = list(self._context.decode(padded or inputs))
        if self._enabled:
            self._record(padded or inputs, time.perf_counter() - began, prefill)
        if not padded:
            self._padded_steps = 0
            return rows
        self._padded_steps += 1
        for seq in padded:
            if not self._kv_cache.slots[seq.slot].busy:
                self._context.rewind(seq.slot, seq.position)
        row_of = {seq.slot: row for seq, row in zip(padded, rows, strict=True)}
        return [row_of[seq.slot] for seq in inputs]

    def _pad(self, inputs: list[SequenceInput]) -> list[SequenceInput] | None:
        """Give `inputs` the last step's shape, if a token for each slot now idle will do that."""
        if len(inputs) >= len(self._plain) or not self.is_crowd(len(inputs)):
            return None
        if self._context.memory_type == "recurrent":  # Its state couldn't forget the token.
            return None
        if self._padded_steps >= MAX_HOLD_STEPS or self._kv_cache.free < len(self._plain):
            return None
        unplaced, padded = {seq.slot: seq for seq in inputs}, []
        for last in self._plain:
            slot = self._kv_cache.slots[last.slot]
            if seq := unplaced.pop(slot.id, None):
                if not _is_one_token(seq):
                    return None
            elif slot.busy:
                return None
            else:
                position = slot.position(len(slot.tokens))
                seq = last._replace(position=position, tokens=[PADDING_TOKEN])
            padded.append(seq)
        return None if unplaced else padded

    def _record(self, inputs: list[SequenceInput], seconds: float, prefill: bool) -> None:
        shape = [(seq.slot, len(seq.tokens)) for seq in inputs]
        self._debt = max(0, self._debt - 1)
        if shape != self._shape:
            self._debt = min(self._debt + STEPS_PER_CHANGE, FREE_DEBT_STEPS + MAX_HOLD_STEPS)
        self._shape = shape
        self._plain = inputs if not prefill and all(map(_is_one_token, inputs)) else []
        if not prefill:
            self._step_seconds.append(seconds)


def _is_one_token(seq: SequenceInput) -> bool:
    return len(seq.tokens) == seq.n_outputs == 1 and not seq.image
