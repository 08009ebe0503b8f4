"""Which CPU kernel multiplies each kind of matrix, by the size of the step. Timed at load.

Left alone, ggml tiles from 8 tokens, where the tiled kernel can still be far the slower, and never
tiles a matrix that it has repacked, though a prompt's chunk may then take half the time. What isn't
tiled can go to our own kernel, `scripts/kernels/products.h`.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from ctypes import c_bool, c_char_p, c_int
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from statistics import median

from simonlm.engine import machine
from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.matrices import Matrix
from simonlm.engine.llama.stopwatch import Stopwatch, stopwatch

log = logging.getLogger(__name__)

SIZES = (8, 16, 24, 32, 64)
"""ggml never tiles fewer than 8 tokens."""
BANDS = (2, 4, 16)
"""From each of these sizes on, ggml has another untiled kernel for ours to beat."""
MARGIN = 0.9
"""A kernel must win clearly: timings are noisy, and the tiled one rounds a size up to 16."""
PAIRS = 5
"""Timings of one kernel right after the other, so that a busy machine slows both."""
ONE_TOKEN_PAIRS = 25
"""More, since one token takes little time and the gain is smaller."""
Q4_K, Q6_K = 12, 14  # ggml_type
OUR_LAYOUTS = ((Q4_K, True), (Q6_K, False))
"""The types that our kernel reads, and whether repacked."""


@dataclass
class Kind:
    """Matrices of one type and layout."""

    matrices: list[Matrix]
    tiled_from: float = math.inf
    """The smallest step that the tiled kernel takes sooner."""
    our_bands: Collection[int] = ()
    """Those in which our kernel is quicker than ggml's untiled one."""
    prefetches: bool = False
    """In a step of one token, which waits for memory the most."""
    tiled: bool | None = None

    def suit(self, tokens: int) -> None:
        if self.prefetches:
            prefetch(tokens == 1)
        self.choose_untiled(tokens)
        if (tiled := tokens >= self.tiled_from) != self.tiled:
            self.tiled = tiled
            for matrix in self.matrices:
                matrix.tile(tiled)

    def choose_untiled(self, tokens: int) -> None:
        if self.our_bands:
            band = max((band for band in BANDS if band <= tokens), default=None)
            use_ours(self.matrices[0].tensor.type, band in self.our_bands)


def reset(tile_attention: bool) -> None:
    """The patch's switches are the whole process's, and an earlier model may have set them."""
    _switch("simonlm_tile_attention", c_bool)(tile_attention)
    prefetch(False)
    for number, _ in OUR_LAYOUTS:
        use_ours(number, False)


def prefetch(on: bool) -> None:
    _switch("simonlm_prefetch", c_bool)(on)


def use_ours(number: int, on: bool) -> None:
    _switch("simonlm_products", c_int, c_bool)(number, on)


def time_kinds(matrices: Sequence[Matrix], threads: int, second_layout: bool) -> list[Kind]:
    """`second_layout` is whether there is memory to tile repacked matrices."""
    groups: dict[tuple[int, bool], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        groups[matrix.tensor.type, matrix.repacked].append(matrix)
    return [_time_kind(group, threads, second_layout) for group in groups.values()]


def _time_kind(matrices: list[Matrix], threads: int, second_layout: bool) -> Kind:
    kind, number, repacked = Kind(matrices), matrices[0].tensor.type, matrices[0].repacked
    stopwatch_with = cache(partial(stopwatch, matrices))

    def seconds(tokens: int, tiled: bool) -> float:
        return stopwatch_with(machine.core_share.of(threads))(tokens, tiled)

    def at_its_best(tokens: int, tiled: bool) -> float:
        kind.choose_untiled(tokens)
        return seconds(tokens, tiled)

    if (number, repacked) in OUR_LAYOUTS:
        kind.our_bands = our_bands(seconds, number)
    kind.prefetches = number == Q6_K and not repacked and prefetch_pays(seconds)
    if second_layout or not repacked:
        kind.tiled_from = tiled_from(at_its_best, repacked)
    name = c_function("ggml_type_name", c_char_p, c_int)(number).decode()
    log.debug("%s: ours in bands %s, tiled from %s tokens", name, kind.our_bands, kind.tiled_from)
    return kind


def tiled_from(seconds: Stopwatch, repacked: bool) -> float:
    @cache
    def wins(size: int) -> bool:
        return median(seconds(size, True) / seconds(size, False) for _ in range(PAIRS)) < MARGIN

    for size, larger in pairwise([*SIZES, SIZES[-1]]):
        if wins(size) and wins(larger):
            return size
    # With no clear winner, a prompt gets the kernel that ggml would have given it.
    return math.inf if repacked else SIZES[-1]


def our_bands(seconds: Stopwatch, number: int) -> list[int]:
    return [band for band in BANDS if _pays(partial(use_ours, number), seconds, band)]


def prefetch_pays(seconds: Stopwatch) -> bool:
    return _pays(prefetch, seconds, 1)


def _pays(switch: Callable[[bool], None], seconds: Stopwatch, size: int) -> bool:
    def untiled(on: bool) -> float:
        switch(on)
        return seconds(size, False)

    pairs = max(PAIRS, ONE_TOKEN_PAIRS // size)
    return median(untiled(True) / untiled(False) for _ in range(pairs)) < MARGIN


@cache
def _switch(name: str, *types: type) -> Callable[..., None]:
    try:
        return c_function(name, None, *types)
    except AttributeError:
        log.debug("this llama.cpp was built without our patch, so it has no %s", name)
        return lambda *_: None
