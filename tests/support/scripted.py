"""A scripted context and a byte vocabulary, for testing the engine without a model."""

import itertools
import re

import numpy as np

from simonlm.engine.backend import KVCacheFull


class ByteVocabulary:
    """A token for each byte, one that ends a reply, and any more control tokens."""

    eog_tokens = frozenset({256})
    bos, eos = "", "<end>"

    def __init__(self, *controls):
        self._pieces = [bytes([byte]) for byte in range(256)]
        self._pieces += [text.encode() for text in ("<end>", *controls)]
        self.size = len(self._pieces)
        self.control_tokens = {
            self._pieces[token].decode(): token for token in range(256, self.size)
        }
        self.user_defined_tokens, self.leading_tokens = {}, []
        self._split = re.compile(f"({'|'.join(map(re.escape, self.control_tokens))})").split

    def encode(self, text, *, continuing=False, parse_special=True):
        if not parse_special:
            return list(text.encode())
        parts = self._split(text)
        return [
            t
            for p in parts
            for t in ([self.control_tokens[p]] if p in self.control_tokens else p.encode())
        ]

    def check(self, tokens, param):
        assert all(0 <= token < self.size for token in tokens)

    def piece(self, token):
        return self._pieces[token]

    def all_pieces(self):
        return [self.piece(token) for token in range(self.size)]


class ScriptedContext:
    """A fake llama.cpp context and KV cache. `script` maps a sequence's tokens to next logits."""

    max_batch, max_outputs, max_alternatives, snapshots = 64, 64, 0, 0

    def __init__(self, script, cells=4096, slots=6, memory="full"):
        self.cells, self.slots, self.memory_type = cells, slots, memory
        self.script = script
        self.evaluated = self.steps = 0
        self.can_grow = True
        self.uncounted = 0
        """KV cells in use by no slot. A test sets this to cause an unexpected `KVCacheFull`."""
        self._held = [[] for _ in range(slots)]
        self._serial = itertools.count()

    def tokens(self, slot):
        return [token for _, token in self._held[slot]]

    def decode(self, inputs):
        size = sum(len(run.tokens) + len(run.alternatives) for run in inputs)
        assert size <= self.max_batch
        assert sum(run.n_rows for run in inputs) <= self.max_outputs
        if len(set().union(*self._held)) + self.uncounted + size > self.cells:
            raise KVCacheFull
        self.evaluated += size
        self.steps += 1
        rows, self._branches = [], []
        for run in inputs:
            assert run.position == len(self._held[run.slot])
            self._held[run.slot] += [(next(self._serial), token) for token in run.tokens]
            tokens = self.tokens(run.slot)
            rows += [self.script(tokens[: len(tokens) - i]) for i in reversed(range(run.n_outputs))]
            assert len(run.alternatives) <= (self.max_alternatives if len(inputs) == 1 else 0)
            for depth, token in run.alternatives:
                assert depth < run.n_outputs
                before = tokens[: len(tokens) - run.n_outputs + 1 + depth]
                self._branches.append([*before, token])
                rows.append(self.script(self._branches[-1]))
        return [np.asarray(row, np.float32) for row in rows]

    def grow(self, cells):
        if self.can_grow:
            self.cells = cells
        return self.can_grow

    def share_prefix(self, source, target, length):
        assert not self._held[target]
        self._held[target] = self._held[source][:length]

    def can_rewind(self, slot, length):
        return self.memory_type == "full"

    def checkpoint(self, slot):
        return bytearray(repr(self.tokens(slot)).encode())

    def rewind(self, slot, length, checkpoint=None):
        del self._held[slot][length:]
        if length and self.memory_type != "full":
            assert checkpoint == self.checkpoint(slot)

    def roll_back(self, slot, length):
        return False

    def keep_alternative(self, slot, index):
        *before, token = self._branches[index]
        assert self.tokens(slot) == before
        self._held[slot].append((next(self._serial), token))

    def state_size(self, slot):
        return len(self.save(slot))

    def save(self, slot):
        return bytearray(self.tokens(slot))

    def load(self, slot, state):
        assert not self._held[slot] and len(set().union(*self._held)) + len(state) <= self.cells
        self._held[slot] = [(next(self._serial), token) for token in state]
        return True


def one_hot(token, size=257):
    logits = np.zeros(size, np.float32)
    logits[token] = 50
    return logits
