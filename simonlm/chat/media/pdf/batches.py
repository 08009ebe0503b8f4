"""Calling a PDFium function once for each character or object of a page, quickly.

pypdfium2 checks every argument, which costs twice what PDFium spends to extract a character.
These calls skip the checks and loop inside `map`, at a fifth of the cost.
"""

import ctypes
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
BATCH_SIZE = 4096
MAX_NUMBER = 1e9
"""A damaged page can give infinity or NaN, which become this or its negative."""


def results(function: Any, *arguments: Iterable[Any]) -> list[Any]:
    """Like `map`. Each argument must be an `int` or a pointer, since nothing converts it."""
    return list(map(_unchecked(function), *arguments))


def outputs(function: Any, width: int, *arguments: Sequence[Any]) -> Floats:
    """A row for each call: the `width` numbers that it writes through its last arguments."""
    count = len(arguments[0])
    if count > BATCH_SIZE:
        batches = (slice(start, start + BATCH_SIZE) for start in range(0, count, BATCH_SIZE))
        return np.vstack([outputs(function, width, *(x[b] for x in arguments)) for b in batches])
    pointers = function.argtypes[len(arguments) :]
    is_double = pointers[0]._type_ is ctypes.c_double
    buffer, references = _buffer(ctypes.c_double if is_double else ctypes.c_float, width)
    rows = buffer[:count]
    rows.fill(0)  # A call that fails writes nothing.
    results(function, *arguments, *references[: len(pointers)])
    return np.fmin(np.fmax(rows, -MAX_NUMBER), MAX_NUMBER, dtype=float)


def _unchecked(function: Any) -> Any:
    if not hasattr(function, "unchecked"):
        address = ctypes.c_void_p.from_buffer(function).value or 0
        function.unchecked = ctypes.PYFUNCTYPE(function.restype)(address)
        function.unchecked.argtypes = None
    return function.unchecked


@cache
def _buffer(number: Any, width: int) -> tuple[Floats, list[list[Any]]]:
    """An array, and a pointer to each number of each column. Like PDFium, it is for one thread."""
    array, size = (number * width * BATCH_SIZE)(), ctypes.sizeof(number)
    references = [
        [ctypes.byref(array, size * (row * width + column)) for row in range(BATCH_SIZE)]
        for column in range(width)
    ]
    return np.ctypeslib.as_array(array), references
