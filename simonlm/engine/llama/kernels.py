"""Which CPU kernel multiplies each kind of matrix, by the size of the step. Timed at load.

Left alone, ggml tiles from 8 tokens, where the tiled kernel can still be far the slower, and never
tiles a matrix that it has repacked, though a prompt's chunk may then take half the time.
"""

import ctypes
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from itertools import cycle, pairwise
from statistics import median

import numpy as np

from simonlm.engine.llama.library import unbound
from simonlm.engine.llama.matrices import Matrix, Tensor

log = logging.getLogger(__name__)

SIZES = (8, 16, 24, 32, 64)
"""ggml never tiles fewer than 8 tokens."""
MARGIN = 0.9
"""The tiled kernel must win clearly, because it rounds the sizes in between up to 16."""
TIMED_ROWS = 4096
PAIRS = 5
"""Timings of one kernel right after the other, so that a busy machine slows both."""
PREFETCH_PAIRS = 25
"""More, since one token takes little time and the gain is smaller."""
F32, Q6_K = 0, 14  # ggml_type
SCRATCH_BYTES = 2**20
"""For the graph, and for each thread's tiles."""


@dataclass
class Kind:
    """Matrices of one type and layout."""

    matrices: list[Matrix]
    tiled_from: float
    """The smallest step that the tiled kernel takes sooner."""
    prefetches: bool = False
    """In a step of one token, which waits for memory the most."""
    tiled: bool | None = None

    def suit(self, tokens: int) -> None:
        if self.prefetches:
            prefetch(tokens == 1)
        if (tiled := tokens >= self.tiled_from) != self.tiled:
            self.tiled = tiled
            for matrix in self.matrices:
                matrix.tile(tiled)


def tile_attention(on: bool) -> None:
    """Switch `scripts/kernels/tiles.h`, for the whole process."""
    _switch("simonlm_tile_attention")(on)


def prefetch(on: bool) -> None:
    """Switch `scripts/kernels/prefetch.h`, for the whole process."""
    _switch("simonlm_prefetch")(on)


def time_kinds(matrices: Sequence[Matrix], threads: int) -> list[Kind]:
    groups: dict[tuple[int, bool], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        groups[matrix.tensor.type, matrix.repacked].append(matrix)
    kinds = []
    for (number, repacked), group in groups.items():
        seconds = _stopwatch(_typical(group), threads)
        prefetches = number == Q6_K and not repacked and prefetch_pays(seconds)
        kinds.append(Kind(group, tiled_from(seconds, repacked), prefetches))
        name = unbound("ggml_type_name", c_char_p, c_int)(number).decode()
        log.debug("%d %s matrices are tiled from %s tokens", len(group), name, kinds[-1].tiled_from)
    return kinds


def tiled_from(seconds: Callable[[int, bool], float], repacked: bool) -> float:
    """`seconds` times one multiplication, given its tokens and whether it is tiled."""

    @cache
    def wins(size: int) -> bool:
        return median(seconds(size, True) / seconds(size, False) for _ in range(PAIRS)) < MARGIN

    for size, larger in pairwise([*SIZES, SIZES[-1]]):
        if wins(size) and wins(larger):
            return size
    # With no clear winner, a prompt gets the kernel that ggml would have given it.
    return math.inf if repacked else SIZES[-1]


def prefetch_pays(seconds: Callable[[int, bool], float]) -> bool:
    def one_token(on: bool) -> float:
        prefetch(on)
        return seconds(1, False)

    return median(one_token(True) / one_token(False) for _ in range(PREFETCH_PAIRS)) < MARGIN


@cache
def _switch(name: str) -> Callable[[bool], None]:
    try:
        return unbound(name, None, c_bool)
    except AttributeError:
        log.debug("this llama.cpp was built without our patch, so it has no %s", name)
        return lambda _: None


def _typical(matrices: list[Matrix]) -> Iterator[Matrix]:
    """Slices of the shape that holds the most weights, in turn: a step finds none in the cache."""
    shapes: dict[tuple[int, ...], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        for piece in matrix.slices(TIMED_ROWS):
            shapes[tuple(piece.tensor.ne)].append(piece)
    return cycle(shapes[max(shapes, key=lambda shape: math.prod(shape) * len(shapes[shape]))])


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def _stopwatch(matrices: Iterator[Matrix], threads: int) -> Callable[[int, bool], float]:
    pointer = POINTER(Tensor)
    new_tensor = unbound("ggml_new_tensor_2d", pointer, c_void_p, c_int, c_int64, c_int64)
    multiply = unbound("ggml_mul_mat", pointer, c_void_p, pointer, pointer)
    compute = unbound("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)

    def seconds(tokens: int, tiled: bool) -> float:
        matrix = next(matrices)
        matrix.tile(tiled)
        width, height = matrix.tensor.ne[:2]
        # The input, its quantised copy and the output. Filled, so that no page fault is timed.
        floats = tokens * (2 * width + height) + (threads + 1) * SCRATCH_BYTES // 4
        memory = np.ones(floats, np.float32)
        params = _InitParams(memory.nbytes, memory.ctypes.data, no_alloc=False)
        context = unbound("ggml_init", c_void_p, _InitParams)(params)
        product = multiply(context, matrix.tensor, new_tensor(context, F32, width, tokens))
        graph = unbound("ggml_new_graph", c_void_p, c_void_p)(context)
        unbound("ggml_build_forward_expand", None, c_void_p, pointer)(graph, product)
        began = time.perf_counter()
        compute(context, graph, threads)
        taken = time.perf_counter() - began
        unbound("ggml_free", None, c_void_p)(context)
        return taken

    return seconds
