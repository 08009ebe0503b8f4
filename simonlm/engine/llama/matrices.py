"""A loaded model's matrices, and how to send each to one of ggml's two CPU kernels for it.

ggml decides at every multiplication: from 8 tokens on, a matrix whose `extra` is null goes to the
tiled kernel, which reads the file's layout. llama.cpp has no call for this, so we set the fields.
"""

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simonlm.engine.backend import SequenceInput
from simonlm.engine.llama.batch import Batch
from simonlm.engine.llama.header import split_files, tensor_offsets
from simonlm.engine.llama.library import binding, c_function

MAPPED, REPACKED = b"CPU_Mapped", b"CPU_REPACK"  # ggml_backend_buffer_name
TILED_BLOCK = 256
"""The tiled kernel takes the quantisations with blocks of this many weights."""


class Tensor(ctypes.Structure):
    """`struct ggml_tensor` in ggml.h."""


Tensor._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
    ("extra", c_void_p),
    ("padding", c_char * 8),
)


@dataclass(frozen=True)
class Matrix:
    tensor: Tensor
    in_file: int
    """Where its weights are in llama.cpp's mapping of the file."""
    loaded: int
    """The same, or where their repacked copy is."""
    extra: int
    """The repacked kernel. For a plain matrix any address will do: ggml only tests it for null."""

    @property
    def repacked(self) -> bool:
        return self.loaded != self.in_file

    @property
    def size(self) -> int:
        return int(self.tensor.ne[1] * self.tensor.nb[1])

    def tile(self, tiled: bool) -> None:
        self.tensor.data = self.in_file if tiled else self.loaded
        self.tensor.extra = None if tiled else self.extra

    def slices(self, rows: int) -> Iterator["Matrix"]:
        """Matrices of their own over the same weights. `rows` must be a multiple of 16."""
        for first in range(0, self.tensor.ne[1], rows):
            tensor, skipped = Tensor.from_buffer_copy(self.tensor), first * self.tensor.nb[1]
            tensor.ne[1] = min(rows, tensor.ne[1] - first)
            yield Matrix(tensor, self.in_file + skipped, self.loaded + skipped, self.extra)


def find_matrices(model: Any, path: Path, threads: int) -> list[Matrix]:
    """Those that either kernel can multiply."""
    files = [tensor_offsets(Path(part)) for part in split_files(str(path))]
    weights, multiplied = _weights_in_use(model, threads, set[bytes]().union(*files))
    matrices = []
    for offsets in files:
        own = [tensor for tensor in weights if tensor.name in offsets]
        if not (mapped := [tensor for tensor in own if _buffer(tensor) == MAPPED]):
            continue
        start = mapped[0].data - offsets[mapped[0].name]
        if any(tensor.data != start + offsets[tensor.name] for tensor in mapped):
            continue  # Another file has taken its place since it was loaded.
        # llama.cpp unmaps all before the first tensor that it reads in place, and after the last.
        first, last = min(t.data for t in mapped), max(t.data for t in mapped)
        for tensor in own:
            in_file = start + offsets[tensor.name]
            if tensor.name in multiplied and _can_be_tiled(tensor) and first <= in_file <= last:
                matrices.append(Matrix(tensor, in_file, tensor.data, tensor.extra or in_file))
    return matrices


def _weights_in_use(model: Any, threads: int, names: set[bytes]) -> tuple[list[Tensor], set[bytes]]:
    """All that one token's graph reads, and the names of those that it multiplies by."""
    llama, op_name = binding(), c_function("ggml_op_name", c_char_p, c_int)
    weights: dict[int, Tensor] = {}
    multiplied: set[bytes] = set()

    def visit(address: int, _asking: bool, _data: object) -> bool:
        node = Tensor.from_address(address)
        sources = [source.contents for source in node.src if source]
        weights.update({ctypes.addressof(s): s for s in sources if s.name in names and not s.op})
        if op_name(node.op) == b"MUL_MAT":
            multiplied.add(sources[0].name)
        return False  # Don't stop the graph at this node.

    # A callback can't be taken off again, so it gets a context of its own.
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = 8
    params.n_threads = threads
    params.cb_eval = llama.ggml_backend_sched_eval_callback(visit)
    if context := llama.llama_init_from_model(model, params):
        batch = Batch(1)
        llama.llama_decode(context, batch.fill([SequenceInput(0, 0, [0], 1)]))
        llama.llama_free(context)
    return list(weights.values()), multiplied


def _can_be_tiled(tensor: Tensor) -> bool:
    block = c_function("ggml_blck_size", c_int64, c_int)(tensor.type)
    flat = tensor.ne[2] == tensor.ne[3] == 1
    return bool(block == TILED_BLOCK and flat and _buffer(tensor) in (MAPPED, REPACKED))


def _buffer(tensor: Tensor) -> bytes:
    return bytes(c_function("ggml_backend_buffer_name", c_char_p, c_void_p)(tensor.buffer))
