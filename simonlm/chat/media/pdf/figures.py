"""Finds what a page shows that its text doesn't say: a scan, a photo, a chart or a drawing.

A logo, a rule, a cell's shading and a background are decoration, and don't count.
"""

import ctypes
import zlib
from typing import Any

import numpy as np
from pypdfium2 import raw

from simonlm.chat.media.pdf.batches import Floats, outputs, results
from simonlm.chat.media.pdf.geometry import BOTTOM, LEFT, RIGHT, TOP, turned, union
from simonlm.chat.media.pdf.spans import Text

# Areas and lengths are fractions of the page's, unless they are named as points.
MIN_FIGURE_AREA = 0.01
MAX_LOGO_WIDTH, MAX_LOGO_HEIGHT = 0.4, 0.15
MARGIN = 0.12
HEADER_HEIGHT = 0.08
MIN_TEXT_ON_BACKGROUND = 0.06
"""Text covers this fraction of a background, and less of a stamped scan or a labelled picture."""
MAX_RULE_POINTS = 3
MAX_ICON_POINTS = 24
MIN_SCATTERED_SHAPES = 15
MAX_INSPECTED_SHAPES = 200
MAX_INSPECTED_SEGMENTS = 24
MAX_INSPECTED_ICONS = 1000
RECTANGLE_SEGMENTS = 4, 5


class FigureFinder:
    """For one document, since a picture that comes again in the same place is decoration."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def has_figure(self, page: Any, text: Text) -> bool:
        if not text.spans:
            return bool(raw.FPDFPage_CountObjects(page))
        images = text.objects.of_kind(raw.FPDF_PAGEOBJ_IMAGE)
        paths = text.objects.of_kind(raw.FPDF_PAGEOBJ_PATH)
        if not (images.handles or paths.handles):
            return False
        sheet = _Sheet(turned(np.array([page.get_bbox()]), text.angle)[0], text.boxes)
        return self._has_picture(sheet, *images) or self._has_drawing(sheet, *paths)

    def _has_picture(self, sheet: "_Sheet", handles: list[Any], boxes: Floats) -> bool:
        """Areas are added up, since some producers cut a picture into strips."""
        if sheet.areas(boxes).sum() < MIN_FIGURE_AREA:
            return False
        area = 0.0
        for index in np.flatnonzero(~sheet.is_logo(boxes)):
            box = boxes[index]
            own_area, cover = sheet.areas(box), sheet.text_cover(box)
            if cover > MIN_TEXT_ON_BACKGROUND:
                continue
            # Scans can be alike, so a page-sized picture counts again unless it is written on.
            if (cover or own_area < 0.5) and self._is_repeat(box, _checksum(handles[index])):
                continue
            area += own_area
        return area > MIN_FIGURE_AREA

    def _has_drawing(self, sheet: "_Sheet", handles: list[Any], boxes: Floats) -> bool:
        sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
        chosen = np.flatnonzero(sides > MAX_RULE_POINTS)
        if not len(chosen):
            return False
        ticks = _ticks([handles[i] for i in chosen], boxes[chosen])
        # A small emblem can look like a tick, but it comes again in each header or footer.
        if len(ticks) and not (sheet.is_header_or_footer(ticks).all() and self._is_repeat(ticks)):
            return True
        chosen = chosen[~sheet.is_logo(boxes[chosen])]
        handles, boxes, sides = [handles[i] for i in chosen], boxes[chosen], sides[chosen]
        counts = np.array(results(raw.FPDFPath_CountSegments, handles))
        may_be_rectangle = np.isin(counts, RECTANGLE_SEGMENTS)
        if sheet.has_bars(boxes[may_be_rectangle]):
            return True
        # Tables have many rectangles, so of those only the large and the square are looked into.
        is_square = np.abs(np.subtract(*(boxes[:, 2:] - boxes[:, :2]).T)) < 1
        inspected = np.flatnonzero(~may_be_rectangle | is_square | (sides > 2 * MAX_ICON_POINTS))
        inspected = inspected[np.argsort(-sides[inspected])[:MAX_INSPECTED_SHAPES]]
        shapes = boxes[[index for index in inspected if _is_slanted(handles[index], counts[index])]]
        if not len(shapes) or self._is_repeat(shapes):
            return False
        is_large = (shapes[:, 2:] - shapes[:, :2]).max(axis=1) > MAX_ICON_POINTS
        large = [box for box in shapes[is_large] if sheet.text_cover(box) < 0.15]
        if large and sheet.areas(union(np.array(large))) > MIN_FIGURE_AREA:
            return True
        # Bullets and radio buttons line up. A scatter plot's points and outlined letters don't.
        return len(np.unique(shapes[:, LEFT].round())) >= MIN_SCATTERED_SHAPES

    def _is_repeat(self, boxes: Floats, checksum: int = 0) -> bool:
        key = boxes.round().tobytes(), checksum
        is_repeat = key in self._seen
        self._seen.add(key)
        return is_repeat


class _Sheet:
    """A page's box and its text's, to measure other boxes against."""

    def __init__(self, box: Floats, text_boxes: Floats) -> None:
        self._box, self._text = box, text_boxes
        self._middles = (text_boxes[:, :2] + text_boxes[:, 2:]) / 2

    def areas(self, boxes: Floats) -> Any:
        low, high = self._box[:2], self._box[2:]
        sides = np.minimum(boxes[..., 2:], high) - np.maximum(boxes[..., :2], low)
        return (np.maximum(sides, 0) / np.maximum(high - low, 1)).prod(axis=-1)

    def is_logo(self, boxes: Floats) -> Any:
        """Whether each box is within a margin, or is small and heads the page."""
        size = np.maximum(self._box[2:] - self._box[:2], 1)
        left, bottom, right, top = ((boxes - np.tile(self._box[:2], 2)) / np.tile(size, 2)).T
        in_margin = (bottom > 1 - MARGIN) | (top < MARGIN) | (left > 1 - MARGIN) | (right < MARGIN)
        is_first = (boxes[:, TOP] > self._text[:, BOTTOM].max()) & (top > 1 - 2 * MARGIN)
        is_small = (right - left < MAX_LOGO_WIDTH) & (top - bottom < MAX_LOGO_HEIGHT)
        return in_margin | (is_first & is_small)

    def is_header_or_footer(self, boxes: Floats) -> Any:
        bottom, top = self._box[BOTTOM], self._box[TOP]
        height = HEADER_HEIGHT * (top - bottom)
        return (boxes[:, BOTTOM] > top - height) | (boxes[:, TOP] < bottom + height)

    def text_cover(self, box: Floats) -> float:
        """The fraction of the box that text covers, not counting text near its edges."""
        edge = (box[2:] - box[:2]) / 10
        inside = ((self._middles > box[:2] + edge) & (self._middles < box[2:] - edge)).all(axis=1)
        return float(self.areas(self._text[inside]).sum() / max(self.areas(box), 1e-9))

    def has_bars(self, boxes: Floats) -> bool:
        """Whether empty rectangles of one thickness stand on one line and differ in length."""
        for base, tip, side, other_side in (BOTTOM, TOP, LEFT, RIGHT), (LEFT, RIGHT, BOTTOM, TOP):
            groups: dict[tuple[int, int], dict[int, int]] = {}
            thicknesses = boxes[:, other_side] - boxes[:, side]
            keys = np.round([boxes[:, base], thicknesses, boxes[:, tip]]).T.tolist()
            for index, (start, thickness, end) in enumerate(keys):
                groups.setdefault((start, thickness), {})[end] = index
            for group in groups.values():
                if len(group) >= 3:
                    bars = boxes[list(group.values())]
                    is_empty = sum(not self._touches_text(bar) for bar in bars) >= 3
                    if is_empty and self.areas(union(bars)) > MIN_FIGURE_AREA:
                        return True
        return False

    def _touches_text(self, box: Floats) -> bool:
        y = self._middles[:, 1]
        across = (self._text[:, LEFT] < box[RIGHT]) & (self._text[:, RIGHT] > box[LEFT])
        return bool((across & (y > box[BOTTOM]) & (y < box[TOP])).any())


def _ticks(handles: list[Any], boxes: Floats) -> Floats:
    """The marks that lie in a small box or circle, as they do when a form is printed to PDF.

    A bullet or an empty box may be two paths too, a fill and an outline, but those are alike.
    """
    sizes = boxes[:, 2:] - boxes[:, :2]
    small = np.flatnonzero(sizes.max(axis=1) < MAX_ICON_POINTS + MAX_RULE_POINTS)
    if len(small) < 2:
        return boxes[:0]
    small = small[:MAX_INSPECTED_ICONS]
    handles, boxes, (widths, heights) = [handles[i] for i in small], boxes[small], sizes[small].T
    counts = np.array(results(raw.FPDFPath_CountSegments, handles))
    # Each of these matrices has a row for each mark and a column for each frame.
    across, up = (np.abs(x[:, None] - x) for x in (boxes[:, :2] + boxes[:, 2:]).T / 2)
    is_framed = (np.maximum(across, up) < MAX_RULE_POINTS) & (np.abs(widths - heights) < 1)
    is_dot = is_framed & (np.maximum(widths, heights)[:, None] < 0.75 * widths)
    is_box = [
        count in RECTANGLE_SEGMENTS and is_shared and not _is_slanted(handle, count)
        for handle, count, is_shared in zip(handles, counts, is_framed.sum(axis=0) > 1, strict=True)
    ]
    is_unlike = (2 * counts[:, None] < counts) | np.array(is_box)
    np.fill_diagonal(is_unlike, False)
    is_tick = is_dot.any(axis=1)
    for index in np.flatnonzero((is_framed & is_unlike).any(axis=1) & ~is_tick):
        is_tick[index] = _is_slanted(handles[index], counts[index])
    return boxes[np.flatnonzero(is_tick)]


def _checksum(image: Any) -> int:
    data = ctypes.create_string_buffer(raw.FPDFImageObj_GetImageDataRaw(image, None, 0))
    raw.FPDFImageObj_GetImageDataRaw(image, data, len(data))
    return zlib.crc32(data)


def _is_slanted(path: Any, count: int) -> bool:
    """Whether it is mostly curves or diagonals, and not a grid or a box with round corners."""
    count = min(int(count), MAX_INSPECTED_SEGMENTS)
    segments = results(raw.FPDFPath_GetPathSegment, [path] * count, range(count))
    points = outputs(raw.FPDFPathSegment_GetPoint, 2, segments)
    is_drawn = np.array(results(raw.FPDFPathSegment_GetType, segments)) != raw.FPDF_SEGMENT_MOVETO
    steps = np.abs(points[1:] - points[:-1])[is_drawn[1:]]
    return bool(steps.min(axis=1).sum() > 0.1 * steps.max(axis=1).sum())
