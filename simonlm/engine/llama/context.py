"""The `Context` protocol on llama.cpp: decoding batches, saving state, growing the KV cache."""

import ctypes
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np

from simonlm.engine.backend import KVCacheFull, Logits, LogitsRow, SequenceInput, State, new_state
from simonlm.engine.llama.adapters import Adapters
from simonlm.engine.llama.backend_sampling import BackendSamplers
from simonlm.engine.llama.batch import Batch, decode_with_alternatives, decode_with_images
from simonlm.engine.llama.library import binding, last_error
from simonlm.engine.llama.params import chat_params
from simonlm.engine.machine import free_memory
from simonlm.engine.memory_plan import MAX_BATCH_TOKENS, PROCESS_BYTES, EngineConfig
from simonlm.engine.options import KvType
from simonlm.engine.step_counts import StepCounter
from simonlm.errors import ModelError

log = logging.getLogger(__name__)

WHOLE_STATE, PARTIAL_STATE = 0, 1  # llama_state_seq_flags
NO_KV_SLOT = 1  # llama_decode returns this when the KV cache is full.
COPY_MARGIN_TOKENS = 1024
"""The copy buffer has space for this many tokens, decoded while a larger context is allocated."""


class _LargerContext(NamedTuple):
    handle: Any
    cells: int
    copy_buffer: State


class LlamaContext:
    _name = "The KV cache"
    """What the log calls this context's cache, since an MTP head has one too."""

    def __init__(
        self,
        model: Any,
        config: EngineConfig,
        threads: int,
        kv_type: KvType,
        adapters: Adapters,
        *,
        backend_sampling: bool,
    ) -> None:
        self._llama = llama = binding()
        self._model = model
        self._adapters = adapters
        self._handle: Any = None
        self._threads = threads
        self._kv_type = kv_type
        self._concurrency = config.concurrency
        self._backend_sampling = backend_sampling
        self._samplers: BackendSamplers | None = None
        self._n_vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._n_swa = llama.llama_model_n_swa(model)
        self.memory_type: Literal["full", "swa", "recurrent"] = "swa" if self._n_swa else "full"
        if llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model):
            self.memory_type = "recurrent"
        self.max_alternatives = 0 if backend_sampling else config.alternatives
        self.slots, self.max_outputs = config.slots - self.max_alternatives, config.outputs
        self.snapshots = config.snapshots
        self._has_snapshots = False
        self._held_alternatives = 0
        self._state_bytes = config.state_bytes
        self.max_batch = MAX_BATCH_TOKENS
        self._batch = Batch(self.max_batch)
        self.step_counter = StepCounter()
        self._allocator = ThreadPoolExecutor(1, "kv")
        self._larger: Future[_LargerContext] | None = None
        if not self._open(config.initial_cells):
            raise ModelError(
                f"can't make a KV cache of {config.initial_cells:,} tokens ({last_error()}); "
                "free some memory, lower kv_tokens or n_gpu_layers, or change kv_type"
            )

    def close(self) -> None:
        self._free()

    def decode(self, inputs: Sequence[SequenceInput]) -> Sequence[LogitsRow]:
        if self._samplers:
            self._samplers.configure(self._handle, inputs)
        self._drop_alternatives()
        self._held_alternatives = len(inputs[0].alternatives) if inputs else 0
        is_plain = not any(seq.image or seq.alternatives for seq in inputs)
        batch = self._batch.fill(inputs) if is_plain else None
        reused = self._graphs_reused()
        self.step_counter.begin_decode()
        if is_plain:
            status = self._llama.llama_decode(self._handle, batch) if inputs else 0
        elif inputs[0].alternatives:
            status = decode_with_alternatives(self._handle, inputs[0], self.slots)
        else:
            status = decode_with_images(self._handle, inputs)
        if status == NO_KV_SLOT:
            last_error()  # Discard the logged error, so that a later failure doesn't report it.
            raise KVCacheFull
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {last_error()}")
        self._llama.llama_synchronize(self._handle)  # `llama_decode` doesn't wait for a GPU.
        self.step_counter.end_decode(built_graph=self._graphs_reused() == reused)
        # llama.cpp splits inputs of unequal length into several ubatches. A later one may move an
        # earlier one's state without its snapshots, and a rollback would still report success.
        self._has_snapshots = self.snapshots > 0 and len({len(seq.tokens) for seq in inputs}) == 1
        if not (rows := sum(seq.n_rows for seq in inputs)):
            return []
        if self._samplers:
            return self._sampled_rows(self._samplers, inputs)
        return list(self._logits(rows))

    def set_threads(self, count: int) -> None:
        self._threads = count
        self._llama.llama_set_n_threads(self._handle, count, count)

    def prepare_growth(self, cells: int, bytes_per_token: int) -> Future[Any] | None:
        """Allocate on another thread what `grow` will need, so that it only has to copy.

        Most of a growth's time goes to page faults. But this holds the old cache, the new one and
        the copy all at once, so it returns None unless there is RAM to spare.
        """
        size = self._llama.llama_state_get_size(self._handle) + COPY_MARGIN_TOKENS * bytes_per_token
        new_cache = self._state_bytes + cells * bytes_per_token
        if self._backend_sampling or size + new_cache + PROCESS_BYTES > free_memory():
            return None

        def allocate() -> _LargerContext:
            buffer = new_state(size)
            np.asarray(buffer).fill(0)  # Take the page faults on this thread.
            handle = self._llama.llama_init_from_model(self._model, self._params(cells))
            return _LargerContext(handle, cells, buffer)

        self._larger = self._allocator.submit(allocate)
        return self._larger

    def grow(self, cells: int) -> bool:
        larger = self._take_larger()
        if larger and self._move_to(*larger) and self.cells >= cells:
            return True
        # Copy the whole context's state: per-sequence states don't record which cells are shared.
        if (size := self._llama.llama_state_get_size(self._handle)) > free_memory():
            log.warning(
                "%s stays at %s tokens: no memory for a copy", self._name, f"{self.cells:,}"
            )
            return False
        state = _c_array(new_state(size))
        size = self._llama.llama_state_get_data(self._handle, state, len(state))
        before = self.cells
        self._free()
        if grown := self._open(cells):
            log.info("%s has grown to %s tokens", self._name, f"{self.cells:,}")
        else:
            log.warning("%s stays at %s tokens: %s", self._name, f"{before:,}", last_error())
        opened = grown or self._open(before)
        if not opened or not self._llama.llama_state_set_data(self._handle, state, size):
            raise RuntimeError(f"the KV cache was lost while it grew: {last_error()}")
        return grown

    def share_prefix(self, source: int, target: int, length: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, source, target, 0, length)
        if self._concurrency.window_cells:
            # llama.cpp never reuses a cell that two slots share, so those would fill the small SWA
            # cache. The target takes a copy of its window instead, for which there is always room.
            self.rewind(target, length, self.checkpoint(target))
        elif self.snapshots:
            # llama.cpp applies a rollback only at the source's next step, so a shared state would
            # give the target the rejected tokens. A copy is read from the right snapshot.
            state = self._get_state(source, PARTIAL_STATE)
            if not self._set_state(target, state, PARTIAL_STATE):
                raise RuntimeError(f"slot {target} can't take the state of slot {source}")

    def can_rewind(self, slot: int, length: int) -> bool:
        if self.memory_type != "swa":
            return self.memory_type == "full"
        # llama.cpp would rewind even if the sliding window at `length` has lost cells.
        oldest = self._llama.llama_memory_seq_pos_min(self._memory, slot)
        return bool(0 <= oldest <= max(0, length - self._n_swa))

    def checkpoint(self, slot: int) -> State:
        return self._get_state(slot, PARTIAL_STATE)

    def rewind(self, slot: int, length: int, checkpoint: State | None = None) -> None:
        if length == 0:  # The slot may be being erased, and an alternative may hold its text.
            self._drop_alternatives()
        if checkpoint and not self._set_state(slot, checkpoint, PARTIAL_STATE):
            raise KVCacheFull
        if not self._llama.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"slot {slot} can't rewind to {length} tokens")

    def roll_back(self, slot: int, length: int) -> bool:
        if not self._has_snapshots:
            return False
        return bool(self._llama.llama_memory_seq_rm(self._memory, slot, length, -1))

    def keep_alternative(self, slot: int, index: int) -> None:
        # Attention's rounding depends on the order of the cells. So that drafts don't change a
        # reply, the token moves to the first free cell, where a plain step would have put it.
        spare_id = self.slots + index
        state = self._get_state(spare_id, WHOLE_STATE)
        self._drop_alternatives()
        if not self._set_state(spare_id, state, WHOLE_STATE):
            raise RuntimeError(f"slot {slot} can't take an alternative")
        self._llama.llama_memory_seq_cp(self._memory, spare_id, slot, -1, -1)
        self._llama.llama_memory_seq_rm(self._memory, spare_id, -1, -1)

    def state_size(self, slot: int) -> int:
        return int(self._llama.llama_state_seq_get_size_ext(self._handle, slot, WHOLE_STATE))

    def save(self, slot: int) -> State:
        return self._get_state(slot, WHOLE_STATE)

    def load(self, slot: int, state: State) -> bool:
        self._drop_alternatives()
        if not (loaded := self._set_state(slot, state, WHOLE_STATE)):
            self.rewind(slot, 0)
        return loaded

    def _drop_alternatives(self) -> None:
        for spare_id in range(self.slots, self.slots + self._held_alternatives):
            self._llama.llama_memory_seq_rm(self._memory, spare_id, -1, -1)
        self._held_alternatives = 0

    def _free(self) -> None:
        if larger := self._take_larger():
            self._llama.llama_free(larger.handle)
        self._allocator.submit(lambda: None).result()  # An old context may still be being freed.
        self._llama.llama_free(self._handle)
        self._handle = None
        if self._samplers:
            self._samplers.free()

    def _take_larger(self) -> _LargerContext | None:
        future, self._larger = self._larger, None
        if not future or future.exception() or not future.result().handle:
            return None
        return future.result()

    def _move_to(self, handle: Any, cells: int, buffer: State) -> bool:
        llama, old = self._llama, self._handle
        if (size := llama.llama_state_get_size(old)) > len(buffer):
            buffer = new_state(size)
        size = llama.llama_state_get_data(old, _c_array(buffer), len(buffer))
        if not llama.llama_state_set_data(handle, _c_array(buffer), size):
            log.debug("the KV cache was not moved: %s", last_error())
            llama.llama_free(handle)
            return False
        self._allocator.submit(llama.llama_free, old)
        self._set_handle(handle, cells)
        self.set_threads(self._threads)
        log.info("The KV cache has grown to %s tokens", f"{cells:,}")
        return True

    def _get_state(self, slot: int, flags: int, trailer: bytes = b"") -> State:
        """llama.cpp ignores the `trailer` when it restores the state."""
        llama, handle = self._llama, self._handle
        size = llama.llama_state_seq_get_size_ext(handle, slot, flags)
        state = new_state(size + len(trailer))
        llama.llama_state_seq_get_data_ext(handle, _c_array(state), size, slot, flags)
        state[size:] = trailer
        return state

    def _set_state(self, slot: int, state: State, flags: int) -> bool:
        restore = self._llama.llama_state_seq_set_data_ext
        if not (n_bytes := restore(self._handle, _c_array(state), len(state), slot, flags)):
            log.debug("a state was not restored: %s", last_error())
        return bool(n_bytes)

    def _graphs_reused(self) -> int:
        return int(self._llama.llama_perf_context(self._handle).n_reused)

    def _logits(self, rows: int) -> Logits:
        address = ctypes.addressof(self._llama.llama_get_logits(self._handle).contents)
        floats = (ctypes.c_float * (rows * self._n_vocab)).from_address(address)
        return np.frombuffer(floats, np.float32).reshape(rows, self._n_vocab)

    def _sampled_rows(
        self, samplers: BackendSamplers, inputs: Sequence[SequenceInput]
    ) -> list[LogitsRow]:
        rows: list[LogitsRow] = []
        for seq, end in zip(inputs, accumulate(len(seq.tokens) for seq in inputs), strict=True):
            if not seq.n_outputs:
                continue
            if seq.candidates_only and (top := samplers.candidates(self._handle, end - 1)):
                rows.append(top)
            else:
                rows.extend(self._logits(len(rows) + seq.n_outputs)[len(rows) :])
        return rows

    def _params(self, cells: int) -> Any:
        return chat_params(cells, self._concurrency, self._kv_type, self._threads)

    def _open(self, cells: int) -> bool:
        params = self._params(cells)
        self._samplers = BackendSamplers(params, self.slots) if self._backend_sampling else None
        if handle := self._llama.llama_init_from_model(self._model, params):
            self._set_handle(handle, cells)
        return bool(handle)

    def _set_handle(self, handle: Any, cells: int) -> None:
        self._handle = handle
        self._adapters.apply(handle)
        self._memory = self._llama.llama_get_memory(handle)
        self.cells: int = cells
        # llama.cpp lowers `n_batch` to fit a small KV cache, and aborts on a larger batch.
        self.max_batch = self._llama.llama_n_batch(handle)


def _c_array(buffer: State) -> Any:
    return (ctypes.c_uint8 * len(buffer)).from_buffer(buffer)
