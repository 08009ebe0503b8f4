"""Timing one multiplication by a loaded model's own weights."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_int, c_int64, c_size_t, c_void_p
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.matrices import Matrix, Tensor

Stopwatch = Callable[[int, bool], float]
"""The seconds of one multiplication, given its tokens and whether it is tiled."""
Floats = NDArray[np.float32]

TIMED_ROWS = 4096
F32 = 0  # ggml_type
SCRATCH_BYTES = 2**20
"""For the graph, and for each thread's tiles."""


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def stopwatch(matrices: list[Matrix], threads: int) -> Stopwatch:
    typical = _typical(matrices)

    def seconds(tokens: int, tiled: bool) -> float:
        matrix = next(typical)
        matrix.tile(tiled)
        inputs = np.ones((tokens, matrix.tensor.ne[0]), np.float32)
        return multiply(matrix.tensor, inputs, threads)[1]

    return seconds


def multiply(matrix: Tensor, inputs: Floats, threads: int) -> tuple[Floats, float]:
    """A row of results for each row of inputs, and the seconds that they took."""
    pointer = POINTER(Tensor)
    new_tensor = c_function("ggml_new_tensor_2d", pointer, c_void_p, c_int, c_int64, c_int64)
    compute = c_function("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)
    tokens, width = inputs.shape
    outputs = np.empty((tokens, matrix.ne[1]), np.float32)
    # The input, its quantised copy and the output. Filled, so that no page fault is timed.
    memory = np.ones(2 * inputs.nbytes + outputs.nbytes + (threads + 1) * SCRATCH_BYTES, np.uint8)
    params = _InitParams(memory.nbytes, memory.ctypes.data, no_alloc=False)
    context = c_function("ggml_init", c_void_p, _InitParams)(params)
    given = new_tensor(context, F32, width, tokens)
    ctypes.memmove(given.contents.data, inputs.tobytes(), inputs.nbytes)
    product = c_function("ggml_mul_mat", pointer, c_void_p, pointer, pointer)(
        context, matrix, given
    )
    graph = c_function("ggml_new_graph", c_void_p, c_void_p)(context)
    c_function("ggml_build_forward_expand", None, c_void_p, pointer)(graph, product)
    began = time.perf_counter()
    compute(context, graph, threads)
    taken = time.perf_counter() - began
    ctypes.memmove(outputs.ctypes.data, product.contents.data, outputs.nbytes)
    c_function("ggml_free", None, c_void_p)(context)
    return outputs, taken


def _typical(matrices: list[Matrix]) -> Iterator[Matrix]:
    """Slices of the shape that holds the most weights, in turn: a step finds none in the cache."""
    shapes: dict[tuple[int, ...], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        for piece in matrix.slices(TIMED_ROWS):
            shapes[tuple(piece.tensor.ne)].append(piece)
    return cycle(shapes[max(shapes, key=lambda shape: math.prod(shape) * len(shapes[shape]))])
