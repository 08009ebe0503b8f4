"""A llama.cpp context: one unified KV pool and the batches that fill it."""

import ctypes
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from simonlm.engine.backend import KVCacheFull, Logits, LogitsRow, SequenceInput, State, new_state
from simonlm.engine.llama.backend_sampling import BackendSamplers
from simonlm.engine.llama.batch import Batch
from simonlm.engine.llama.kernels import Kind
from simonlm.engine.llama.library import binding, last_error
from simonlm.engine.machine import free_memory
from simonlm.engine.memory_plan import IDLE_RECURRENT_SLOTS, MAX_BATCH, RESERVE, EngineConfig
from simonlm.engine.options import KvType
from simonlm.engine.step_costs import WIDE_TILE
from simonlm.errors import ModelError

log = logging.getLogger(__name__)

IDLE_SLOTS = 24
KV_TYPES: dict[KvType, int] = {"f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}  # ggml_type
WHOLE_STATE, PARTIAL_STATE = 0, 1  # llama_state_seq_flags
NO_CELLS = 1  # From llama_decode
MOST_PADDING = 3
"""x86 multiplies 4-bit weights by 16 tokens at once, and by 13 to 15 more slowly than that."""
LATE_TOKENS = 1024
"""How many tokens may be decoded while a larger context is being prepared."""


class LlamaContext:
    def __init__(
        self,
        model: Any,
        config: EngineConfig,
        threads: int,
        kv_type: KvType,
        *,
        backend_sampling: bool,
        pads: bool,
        kinds: Sequence[Kind] = (),
    ) -> None:
        self._llama = llama = binding()
        self._model = model
        self._handle: Any = None
        self._threads = threads
        self._kinds = kinds
        self._kv_type = KV_TYPES[kv_type]
        self._takes_shortlists = backend_sampling
        self._shortlists: BackendSamplers | None = None
        self._width = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._window = llama.llama_model_n_swa(model)
        self.memory: Literal["full", "window", "recurrent"] = "window" if self._window else "full"
        if llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model):
            self.memory = "recurrent"
        idle = IDLE_RECURRENT_SLOTS if self.memory == "recurrent" else IDLE_SLOTS
        self.slots = config.parallel + idle
        self._pads = pads and self.memory == "full"
        self.max_batch = MAX_BATCH
        self.max_outputs = max(self.slots + self._pads, 64)
        self._batch = Batch(self.max_batch)
        self._allocator = ThreadPoolExecutor(1, "kv")
        self._larger: Future[tuple[Any, int, State]] | None = None
        """The handle and the cells of the next context, and a buffer to move the state through."""
        if not self._open(config.first_cells):
            raise ModelError(
                f"can't make a KV pool of {config.first_cells:,} tokens ({last_error()}); "
                "free some memory, lower kv_tokens or n_gpu_layers, or change kv_type"
            )

    def close(self) -> None:
        if larger := self._take_larger():
            self._llama.llama_free(larger[0])
        self._allocator.submit(lambda: None).result()  # An old context may still be being freed.
        self._llama.llama_free(self._handle)
        self._handle = None
        if self._shortlists:
            self._shortlists.free()

    def decode(self, runs: Sequence[SequenceInput]) -> Sequence[LogitsRow]:
        if self._shortlists:
            self._shortlists.arrange(self._handle, runs)
        status = self._evaluate(runs) if runs else 0
        if status == NO_CELLS:
            last_error()
            raise KVCacheFull
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {last_error()}")
        if not (rows := sum(run.outputs for run in runs)):
            # A GPU works on after the call, which would make this step look free.
            self._llama.llama_synchronize(self._handle)
            return []
        if self._shortlists:
            return self._read_rows(self._shortlists, runs)
        return list(self._logits(rows))

    def set_threads(self, count: int) -> None:
        self._threads = count
        self._llama.llama_set_n_threads(self._handle, count, count)

    def prepare_growth(self, cells: int, bytes_per_token: int) -> Future[Any] | None:
        """Allocate on another thread what `grow` will need, so that it only has to copy.

        Most of a growth's time goes to page faults. But this holds the old cache, the new one and
        the copy all at once, so it returns None unless there is RAM to spare.
        """
        size = self._llama.llama_state_get_size(self._handle) + LATE_TOKENS * bytes_per_token
        if self._takes_shortlists or size + cells * bytes_per_token + RESERVE > free_memory():
            return None

        def allocate() -> tuple[Any, int, State]:
            np.asarray(buffer := new_state(size)).fill(0)
            return (
                self._llama.llama_init_from_model(self._model, self._params(cells)),
                cells,
                buffer,
            )

        self._larger = self._allocator.submit(allocate)
        return self._larger

    def grow(self, cells: int) -> bool:
        if (larger := self._take_larger()) and self._move_to(*larger) and self.cells >= cells:
            return True
        # The whole state, unlike a sequence's, remembers which cells are shared.
        if (size := self._llama.llama_state_get_size(self._handle)) > free_memory():
            log.warning("The KV pool stays at %s tokens: no memory for a copy", f"{self.cells:,}")
            return False
        state = _bytes(new_state(size))
        size = self._llama.llama_state_get_data(self._handle, state, len(state))
        before = self.cells
        self.close()
        if grown := self._open(cells):
            log.info("The KV pool has grown to %s tokens", f"{self.cells:,}")
        else:
            log.warning("The KV pool stays at %s tokens: %s", f"{before:,}", last_error())
        opened = grown or self._open(before)
        if not opened or not self._llama.llama_state_set_data(self._handle, state, size):
            raise RuntimeError(f"the KV pool was lost while it grew: {last_error()}")
        return grown

    def share(self, source: int, target: int, length: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def can_rewind(self, slot: int, length: int) -> bool:
        if self.memory != "window":
            return self.memory == "full"
        # llama.cpp would rewind all the same, and then attend to cells that are gone.
        oldest = self._llama.llama_memory_seq_pos_min(self._memory, slot)
        return bool(0 <= oldest <= max(0, length - self._window))

    def checkpoint(self, slot: int) -> State:
        return self._get_state(slot, PARTIAL_STATE)

    def rewind(self, slot: int, length: int, checkpoint: State | None = None) -> None:
        if checkpoint and not self._set_state(slot, checkpoint, PARTIAL_STATE):
            raise KVCacheFull
        if not self._llama.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"slot {slot} can't rewind to {length} tokens")

    def state_size(self, slot: int) -> int:
        return int(self._llama.llama_state_seq_get_size_ext(self._handle, slot, WHOLE_STATE))

    def save(self, slot: int) -> State:
        return self._get_state(slot, WHOLE_STATE)

    def load(self, slot: int, state: State) -> bool:
        if not (loaded := self._set_state(slot, state, WHOLE_STATE)):
            self.rewind(slot, 0)
        return loaded

    def _take_larger(self) -> tuple[Any, int, State] | None:
        future, self._larger = self._larger, None
        if not future or future.exception() or not future.result()[0]:
            return None
        return future.result()

    def _move_to(self, handle: Any, cells: int, buffer: State) -> bool:
        llama, old = self._llama, self._handle
        if (size := llama.llama_state_get_size(old)) > len(buffer):
            buffer = new_state(size)
        size = llama.llama_state_get_data(old, _bytes(buffer), len(buffer))
        if not llama.llama_state_set_data(handle, _bytes(buffer), size):
            log.debug("the KV pool was not moved: %s", last_error())
            llama.llama_free(handle)
            return False
        self._allocator.submit(llama.llama_free, old)
        self._use(handle, cells)
        self.set_threads(self._threads)
        log.info("The KV pool has grown to %s tokens", f"{cells:,}")
        return True

    def _evaluate(self, runs: Sequence[SequenceInput]) -> int:
        size = sum(len(run.tokens) for run in runs)
        short = -size % WIDE_TILE
        if self._pads and 0 < short <= min(MOST_PADDING, self.max_batch - size):
            padded = [*runs, SequenceInput(self.slots, 0, [0] * short, 0, candidates_only=False)]
            status = self._compute(padded)
            self.rewind(self.slots, 0)
            if status != NO_CELLS:
                return status
            last_error()
        return self._compute(runs)

    def _compute(self, runs: Sequence[SequenceInput]) -> int:
        batch = self._batch.fill(runs)
        for kind in self._kinds:
            kind.suit(batch.n_tokens)
        return int(self._llama.llama_decode(self._handle, batch))

    def _get_state(self, slot: int, part: int) -> State:
        llama, handle = self._llama, self._handle
        state = new_state(llama.llama_state_seq_get_size_ext(handle, slot, part))
        llama.llama_state_seq_get_data_ext(handle, _bytes(state), len(state), slot, part)
        return state

    def _set_state(self, slot: int, state: State, part: int) -> bool:
        restore = self._llama.llama_state_seq_set_data_ext
        if not (read := restore(self._handle, _bytes(state), len(state), slot, part)):
            log.debug("a state was not restored: %s", last_error())
        return bool(read)

    def _logits(self, rows: int) -> Logits:
        address = ctypes.addressof(self._llama.llama_get_logits(self._handle).contents)
        floats = (ctypes.c_float * (rows * self._width)).from_address(address)
        return np.frombuffer(floats, np.float32).reshape(rows, self._width)

    def _read_rows(
        self, shortlists: BackendSamplers, runs: Sequence[SequenceInput]
    ) -> list[LogitsRow]:
        rows: list[LogitsRow] = []
        for run, end in zip(runs, accumulate(len(run.tokens) for run in runs), strict=True):
            if (
                run.outputs
                and run.candidates_only
                and (best := shortlists.read(self._handle, end - 1))
            ):
                rows.append(best)
            elif run.outputs:
                rows.extend(self._logits(len(rows) + run.outputs)[len(rows) :])
        return rows

    def _params(self, cells: int) -> Any:
        params = self._llama.llama_context_default_params()
        params.n_ctx = cells
        params.n_batch = params.n_ubatch = self.max_batch
        params.n_seq_max = self.slots + self._pads  # The padding has a slot of its own.
        params.n_outputs_max = self.max_outputs
        params.n_threads = params.n_threads_batch = self._threads
        params.type_k = params.type_v = self._kv_type
        params.kv_unified = True  # Sharing part of a sequence aborts without it.
        params.swa_full = True  # So that a window's cells never run out before the pool's.
        params.no_perf = True
        return params

    def _open(self, cells: int) -> bool:
        params = self._params(cells)
        self._shortlists = BackendSamplers(params, self.slots) if self._takes_shortlists else None
        if handle := self._llama.llama_init_from_model(self._model, params):
            self._use(handle, cells)
        return bool(handle)

    def _use(self, handle: Any, cells: int) -> None:
        self._handle = handle
        self._memory = self._llama.llama_get_memory(handle)
        self.cells: int = cells
        # llama.cpp shrinks a batch to a small pool, and aborts on a larger one.
        self.max_batch = self._llama.llama_n_batch(handle)


def _bytes(buffer: State) -> Any:
    return (ctypes.c_uint8 * len(buffer)).from_buffer(buffer)
