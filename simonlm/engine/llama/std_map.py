"""Reading a C++ `std::map`, which is the only form in which llama.cpp reports its memory."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import c_size_t
from typing import NamedTuple

WORDS_BEFORE_KEY = 4
"""A node starts with its colour and the pointers to its parent and its two children."""


class Layout(NamedTuple):
    """Positions in words. Both standard libraries use a red-black tree, and keep their ABI."""

    root: int
    left_child: int


LIBSTDCXX, LIBCXX = Layout(root=2, left_child=2), Layout(root=1, left_child=0)
NATIVE = LIBCXX if sys.platform == "darwin" else LIBSTDCXX


class StdMap(ctypes.Structure):
    """The return type for a map, or a small struct that starts with one, whose keys are pointers.

    Like any large struct, it is returned through a hidden pointer. Its few nodes are never freed.
    """

    _fields_ = (("words", c_size_t * 16),)

    def items(self, words_per_value: int, layout: Layout = NATIVE) -> Iterator[list[int]]:
        """Yield each key, followed by the words of its value."""
        nodes = [self.words[layout.root]]
        while nodes:
            if address := nodes.pop():
                node = (c_size_t * (WORDS_BEFORE_KEY + 1 + words_per_value)).from_address(address)
                nodes += node[layout.left_child : layout.left_child + 2]
                yield node[WORDS_BEFORE_KEY:]
