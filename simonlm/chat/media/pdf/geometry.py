"""Boxes, as rows of left, bottom, right and top, and the objects that a page draws."""

import math
from collections.abc import Iterator
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
from pypdfium2 import raw

from simonlm.chat.media.pdf.batches import Floats, outputs, results

LEFT, BOTTOM, RIGHT, TOP = range(4)
NO_BOXES: Floats = np.empty((0, 4))
Matrix = tuple[float, ...]
"""PDF's six numbers, a to f."""


class Objects(NamedTuple):
    handles: list[Any]
    boxes: Floats


def turned(boxes: Floats, degrees: int) -> Floats:
    """The boxes as they are when the page is turned so that text at this angle is upright."""
    if degrees % 360 == 0:
        return boxes
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return _transformed(boxes, (cos, -sin, sin, cos, 0, 0))


def union(boxes: Floats) -> Floats:
    return np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))


class PageObjects:
    """What a page draws, in order. Boxes are given with the page turned by `degrees`."""

    def __init__(self, page: Any) -> None:
        count = raw.FPDFPage_CountObjects(page)
        handles = results(raw.FPDFPage_GetObject, repeat(page.raw), range(count))
        self._groups, self.degrees = list(_groups(handles, [])), 0

    def of_kind(self, kind: int) -> Objects:
        chosen: list[Any] = []
        all_boxes = [NO_BOXES]
        for handles, kinds, matrices in self._groups:
            if kind in kinds:
                ours = list(compress(handles, map(kind.__eq__, kinds)))
                boxes = outputs(raw.FPDFPageObj_GetBounds, 4, ours)
                for matrix in matrices:
                    boxes = _transformed(boxes, matrix)
                chosen += ours
                all_boxes.append(boxes)
        return Objects(chosen, turned(np.concatenate(all_boxes), self.degrees))


def _groups(
    handles: list[Any], matrices: list[Matrix]
) -> Iterator[tuple[list[Any], list[int], list[Matrix]]]:
    """These objects, then those of each form XObject among them, with the way back to the page."""
    kinds = results(raw.FPDFPageObj_GetType, handles)
    yield handles, kinds, matrices
    if raw.FPDF_PAGEOBJ_FORM not in kinds:
        return
    for form in compress(handles, map(raw.FPDF_PAGEOBJ_FORM.__eq__, kinds)):
        [matrix] = outputs(raw.FPDFPageObj_GetMatrix, 6, [form])
        count = raw.FPDFFormObj_CountObjects(form)
        inner = results(raw.FPDFFormObj_GetObject, repeat(form), range(count))
        yield from _groups(inner, [tuple(matrix), *matrices])


def _transformed(boxes: Floats, matrix: Matrix) -> Floats:
    if not len(boxes):
        return boxes
    a, b, c, d, e, f = matrix
    x, y = boxes.T[[LEFT, LEFT, RIGHT, RIGHT]], boxes.T[[BOTTOM, TOP, BOTTOM, TOP]]
    x, y = a * x + c * y + e, b * x + d * y + f
    return np.array([x.min(0), y.min(0), x.max(0), y.max(0)]).T
