"""A page's characters and their boxes, with what PDFium gets wrong about them put right."""

import ctypes
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby, pairwise, repeat
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from pypdfium2 import raw

from simonlm.chat.media.documents import WINGDINGS
from simonlm.chat.media.pdf import batches, bidi
from simonlm.chat.media.pdf.batches import Floats
from simonlm.chat.media.pdf.geometry import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    Objects,
    PageObjects,
    turned,
    union,
)

Integers = NDArray[np.integer[Any]]
SPACE, NEWLINE, RETURN, HYPHEN, UNKNOWN = map(ord, " \n\r-\ufffd")
SPACE_EMS = 0.17
"""The narrowest gap that parts two words. An em is the font's size."""
MAX_PAGE_POINTS = 100_000
MIN_TEXT_POINTS = 0.01
"""PDFium leaves a narrower object out of a page's text."""
MIN_IDEOGRAPH_EMS = 0.9
MAP_SAMPLES = 200
"""A font without a map is found by asking about this many characters, and every odd one."""
SHAPED = regex.compile(r"[\u0590-\u109f\u1780-\u17ff\ufb1d-\ufdff\ufe70-\ufefc]")
"""The scripts from Hebrew to Myanmar, and Khmer, in which glyphs and characters differ in order."""
IS_ODD = np.zeros(0xE001, bool)
"""Which code points may not be what they seem. The last entry stands for all above it."""
IS_ODD[[*range(SPACE), *range(0x7F, 0xA1), 0xAD, -1]] = True
IS_ODD[[NEWLINE, RETURN]] = False
IS_SMALL = np.array([chr(code).islower() for code in range(0x590)] + [False])
IN_WORDS = np.array([chr(code).isalpha() for code in range(0x590)] + [False])
"""Which code points are letters of the Latin, Greek, Cyrillic or Armenian alphabets."""
HIGH_SURROGATE, LOW_SURROGATE = 0xD800 >> 10, 0xDC00 >> 10
PLAIN = {"\t": " ", "\xa0": " ", "\xad": "-", "\uf020": " ", "\uf0b7": "•", "\ufffe": "\ufffd"}


def _keep_missing_glyphs(texts: Objects) -> None:
    """Give a width to CJK text whose font is neither in the file nor on this machine.

    Such a character has no outline, and PDFium drops it if it is drawn alone, as in vertical text.
    """
    sizes = texts.boxes[:, 2:] - texts.boxes[:, :2]
    for index in np.flatnonzero(sizes.min(axis=1) < MIN_TEXT_POINTS).tolist():
        text, width = texts.handles[index], ctypes.c_float()
        font = raw.FPDFTextObj_GetFont(text)
        if raw.FPDFFont_GetIsEmbedded(font):
            continue
        raw.FPDFFont_GetGlyphWidth(font, ord("一"), 1, width)
        if width.value > MIN_IDEOGRAPH_EMS:  # In a font that isn't CJK, an empty box is a space.
            # PDFium recomputes the box on a transform, and widens it by the stroke of stroked text.
            mode = raw.FPDFTextObj_GetTextRenderMode(text)
            raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(text, 1)
            raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)
            raw.FPDFTextObj_SetTextRenderMode(text, mode)


class Characters:
    """Each array has a row for each character.

    A code is a code point, and an index is PDFium's for that character.
    """

    def __init__(self, page: Any) -> None:
        self.objects = PageObjects(page)
        _keep_missing_glyphs(self.objects.of_kind(raw.FPDF_PAGEOBJ_TEXT))
        self._load(page)
        self.angle = self._main_angle()
        """The direction of most of the text, in degrees anticlockwise. Boxes are turned by it."""
        if self.angle != page.get_rotation():
            # PDFium sorts what it takes for one line by how the page is shown, so turn it upright.
            page.set_rotation(self.angle)
            self._load(page)
        self.codes = self._codes()
        self.indices: Integers = np.arange(self._count)
        self.has_unmapped = self._mend_codes()
        """Whether a font doesn't say which characters its glyphs are."""
        highest = self.codes.max(initial=0)
        is_shaped = highest >= ord("\u0590") and SHAPED.search(self.text())
        self.boxes = np.zeros((self._count, 4))
        self.is_measured = self.codes > SPACE
        """Which characters have a box."""
        if is_shaped:
            self._measure(self.indices)
        else:
            self._measure_words()
        has_false_breaks = self._has_false_breaks()
        if has_false_breaks and not is_shaped:
            self._measure(self.indices)
        self.objects.degrees = self.angle
        self.is_gap = self._gaps()
        """Which spaces PDFium made up for a gap, where the page draws none."""
        if is_shaped:
            self._widen_clusters()
        if is_shaped or has_false_breaks:
            self._arrange_lines(self._missing_breaks() if has_false_breaks else [])
        if highest >> 10 >= HIGH_SURROGATE:
            self._join_surrogates()

    def text(self) -> str:
        return self.codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")

    def possible_gaps(self) -> Integers:
        """The spaces that may part two cells. One between small letters is in a sentence."""
        is_small = IS_SMALL.take(self.codes, mode="clip")
        return np.flatnonzero((self.codes[1:-1] == SPACE) & ~(is_small[:-2] & is_small[2:])) + 1

    def results(self, function: Any, indices: Iterable[int]) -> list[Any]:
        return batches.results(function, repeat(self._handle), indices)

    def outputs(self, function: Any, width: int, indices: Sequence[int]) -> Floats:
        return batches.outputs(function, width, [self._handle] * len(indices), indices)

    def sizes_and_angles(self, indices: Sequence[int]) -> tuple[Floats, Floats]:
        a, b, c, d = self.outputs(raw.FPDFText_GetMatrix, 6, indices).T[:4]
        sizes = np.array(self.results(raw.FPDFText_GetFontSize, indices))
        angles = np.degrees(np.arctan2(b * sizes, a * sizes))  # A negative size turns the text.
        heights = np.abs(a * d - b * c) / np.maximum(np.hypot(a, b), 1e-9)
        return np.abs(sizes) * heights, angles

    def _load(self, page: Any) -> None:
        self._text_page = page.get_textpage()
        self._handle = ctypes.byref(self._text_page.raw.contents)
        self._count: int = self._text_page.count_chars()

    def _main_angle(self) -> int:
        sample = range(self._count // 30, self._count, self._count // 15 + 1)
        angles = self.results(raw.FPDFText_GetCharAngle, sample)  # These are clockwise.
        generated = self.results(raw.FPDFText_IsGenerated, sample)
        turns = [
            round(-angle / (math.pi / 2)) % 4
            for angle, is_generated in zip(angles, generated, strict=True)
            if not is_generated and math.isfinite(angle)
        ]
        return 90 * max(range(4), key=turns.count)

    def _codes(self) -> Integers:
        units = np.zeros(2 * self._count + 1, np.uint16)
        pointer = units.ctypes.data_as(ctypes.POINTER(ctypes.c_ushort))
        written = raw.FPDFText_GetText(self._text_page, 0, self._count, pointer) - 1
        codes = units[: self._count].astype(np.int64)
        # The text lacks some control characters, and has two units for some other characters.
        if written != self._count or (units >> 10 == HIGH_SURROGATE).any():
            codes = np.array(self.results(raw.FPDFText_GetUnicode, range(self._count)), np.int64)
            codes[codes > sys.maxunicode] = UNKNOWN
        return codes

    def _join_surrogates(self) -> None:
        halves = self.codes >> 10
        pairs = np.flatnonzero((halves[:-1] == HIGH_SURROGATE) & (halves[1:] == LOW_SURROGATE))
        high, low = self.codes[pairs] & 0x3FF, self.codes[pairs + 1] & 0x3FF
        self.codes[(halves == HIGH_SURROGATE) | (halves == LOW_SURROGATE)] = UNKNOWN
        self.codes[pairs] = 0x10000 + (high << 10) + low
        rows = np.delete(np.arange(len(self.codes)), pairs + 1)
        self.codes, self.boxes, self.indices = (
            self.codes[rows],
            self.boxes[rows],
            self.indices[rows],
        )
        self.is_gap, self.is_measured = self.is_gap[rows], self.is_measured[rows]

    def _plain(self, index: int) -> str:
        character = chr(self.codes[index])
        if unicodedata.category(character) == "Co":
            name = ctypes.create_string_buffer(128)
            raw.FPDFText_GetFontInfo(self._text_page, index, name, len(name), None)
            if b"Wingdings" in name.value and character in WINGDINGS:
                return WINGDINGS[character]
        elif unicodedata.category(character) != "Cc" and character not in PLAIN:
            return character
        return PLAIN.get(character, chr(UNKNOWN))

    def _mend_codes(self) -> bool:
        codes = self.codes
        odd = IS_ODD.take(codes, mode="clip").nonzero()[0].tolist()
        sample = [*odd, *range(0, self._count, self._count // MAP_SAMPLES + 1)]
        has_unmapped = any(self.results(raw.FPDFText_HasUnicodeMapError, sample))
        for index, is_hyphen in zip(odd, self.results(raw.FPDFText_IsHyphen, odd), strict=True):
            codes[index] = HYPHEN if is_hyphen else ord(self._plain(index))
        if has_unmapped:
            errors = self.results(raw.FPDFText_HasUnicodeMapError, range(self._count))
            is_unmapped = np.array(errors) == 1
            # PDFium gives the glyph's number. In many old fonts that is its ASCII code.
            given = codes[is_unmapped & (codes != SPACE)]
            if len(given) < 20 or np.mean((given >= ord("a")) & (given <= ord("z"))) < 0.6:
                codes[is_unmapped] = UNKNOWN
        return has_unmapped

    def _measure(self, indices: Integers) -> None:
        boxes = self.outputs(raw.FPDFText_GetLooseCharBox, 4, indices.tolist())
        boxes[:, 1::2] = boxes[:, :0:-2]  # PDFium has the top before the bottom.
        self.boxes[indices] = turned(boxes, self.angle)

    def _measure_words(self) -> None:
        """A box costs as much as PDFium's own work on a character, so skip the middle of words.

        The first letter's box then reaches to the last, unless the two aren't on one level.
        """
        is_letter = IN_WORDS.take(self.codes, mode="clip")
        is_middle = np.zeros(self._count, bool)
        is_middle[1:-1] = is_letter[:-2] & is_letter[1:-1] & is_letter[2:]
        self.is_measured &= ~is_middle
        self._measure(self.is_measured.nonzero()[0])
        edges = (is_middle[1:] != is_middle[:-1]).nonzero()[0]
        firsts, lasts = edges[::2], edges[1::2] + 1
        first, last = self.boxes.take(firsts, 0).T, self.boxes.take(lasts, 0).T
        heights, width = first[TOP] - first[BOTTOM], last[LEFT] - first[LEFT]
        is_level = (
            np.abs(first[BOTTOM] - last[BOTTOM]) + np.abs(first[TOP] - last[TOP]) < heights / 5
        )
        is_level &= (width > 0) & (width < heights * (lasts - firsts))
        self.boxes[firsts[is_level], RIGHT] = last[LEFT][is_level]
        if not is_level.all():
            uneven = np.concatenate(list(map(np.arange, firsts[~is_level] + 1, lasts[~is_level])))
            self.is_measured[uneven] = True
            self._measure(uneven)

    @cached_property
    def _text_objects(self) -> Objects:
        return self.objects.of_kind(raw.FPDF_PAGEOBJ_TEXT)

    @cached_property
    def _blanks(self) -> Floats:
        """The boxes of spaces that are text objects. PDFium drops these, and makes up others."""
        boxes = self._text_objects.boxes
        return np.compress(boxes[:, RIGHT] - boxes[:, LEFT] < MIN_TEXT_POINTS, boxes, axis=0)

    def _gaps(self) -> Any:
        is_gap = np.zeros(self._count, bool)
        spaces = self.possible_gaps()
        generated = self.results(raw.FPDFText_IsGenerated, spaces.tolist())
        if not any(generated):
            return is_gap
        gaps = spaces[np.array(generated) == 1]
        is_gap[gaps] = True
        blanks = self._blanks
        if len(blanks):
            self._measure(gaps)
            # Lines are laid end to end, so that one search finds both the line and the place.
            places = np.sort(blanks[:, BOTTOM].round() * MAX_PAGE_POINTS + blanks[:, LEFT])
            lines = self.boxes[gaps, BOTTOM].round() * MAX_PAGE_POINTS
            before, after = np.searchsorted(places, lines + self.boxes[[gaps - 1, gaps + 1], LEFT])
            is_gap[gaps] = before >= after
        return is_gap

    def _widen_clusters(self) -> None:
        """PDFium gives a cluster's ActualText the box of one of its glyphs, so add the others'."""
        owners = self.results(raw.FPDFText_GetTextObject, range(self._count))
        members: dict[bytes, list[int]] = {}
        for index, owner in enumerate(map(bytes, owners)):
            members.setdefault(owner, []).append(index)
        handles, boxes = self._text_objects
        inked = np.flatnonzero(boxes[:, RIGHT] > boxes[:, LEFT]).tolist()
        if all(bytes(handles[index]) in members for index in inked):
            return
        for cluster, group in groupby(inked, lambda index: _cluster_of(handles[index])):
            if cluster and len(glyphs := list(group)) > 1:
                own = [i for glyph in glyphs for i in members.get(bytes(handles[glyph]), ())]
                whole = union(boxes[glyphs])
                # A trace of the old boxes keeps the cluster's characters in their order.
                self.boxes[own] = whole + (self.boxes[own] - whole) / 1000

    def _has_false_breaks(self) -> bool:
        """Whether a line ends between glyphs that touch.

        PDFium does that all over a sparse page that is drawn glyph by glyph, as Chromium's are.
        """
        breaks = (self.codes[2:-1] == NEWLINE).nonzero()[0]  # Each is the glyph before "\r\n".
        before, after = self.boxes.take(breaks, 0).T, self.boxes.take(breaks + 3, 0).T
        distances = np.abs(after[LEFT] - before[RIGHT]) + np.abs(after[BOTTOM] - before[BOTTOM])
        return bool((distances < (before[TOP] - before[BOTTOM]) / 20).any())

    def _missing_breaks(self) -> list[int]:
        """The glyphs that start a line. A page with false breaks also lacks some true ones."""
        glyphs = self.is_measured.nonzero()[0]
        bottoms, tops = self.boxes[glyphs].T[[BOTTOM, TOP]]
        heights = np.maximum((tops - bottoms)[1:], (tops - bottoms)[:-1])
        starts: list[int] = glyphs[1:][np.abs(np.diff(bottoms)) > heights / 2].tolist()
        return [start for start in starts if self.codes[start - 1] != NEWLINE]

    def _line_starts(self, breaks: list[int]) -> list[int]:
        """PDFium also ends a line at a raised vowel mark, so keep only the ends that move on."""
        starts = sorted([0, *breaks, *(np.flatnonzero(self.codes[:-1] == NEWLINE) + 1).tolist()])
        bottoms, tops = self.boxes.T[[BOTTOM, TOP]]
        is_drawn = tops > bottoms
        lows = np.minimum.reduceat(np.where(is_drawn, bottoms, np.inf), starts)
        highs = np.maximum.reduceat(np.where(is_drawn, tops, -np.inf), starts)
        shared = np.minimum(highs[1:], highs[:-1]) - np.maximum(lows[1:], lows[:-1])
        is_level = shared > 0.7 * np.minimum((highs - lows)[1:], (highs - lows)[:-1])
        return [0, *np.array(starts[1:], int)[~is_level].tolist(), self._count]

    def _arrange_lines(self, breaks: list[int]) -> None:
        """Join broken lines, sort right-to-left ones by place, and put spaces only at gaps."""
        text, (lefts, rights) = self.text(), self.boxes.T[[LEFT, RIGHT]].tolist()
        space, gap, newline = range(self._count, self._count + 3)  # Rows that are added below.
        order: list[int] = []
        for start, end in pairwise(self._line_starts(breaks)):
            drawn = [i for i in range(start, end) if text[i] > " " or rights[i] > lefts[i]]
            [size], [angle] = self.sizes_and_angles(drawn[:1] or [start])
            is_upright = math.cos(math.radians(angle - self.angle)) > 0.9
            is_broken = "\n" in text[start : end - 1]
            if not (drawn and is_upright and (is_broken or SHAPED.search(text, start, end))):
                order += range(start, end)
                continue
            if bidi.RIGHT_TO_LEFT.search(text, start, end):
                drawn = bidi.sorted_by_place(drawn, text, lefts, rights)
            edge, middle = rights[drawn[0]], self.boxes[drawn[0], 1::2].mean()
            blanks = self._blanks[np.abs(self._blanks[:, BOTTOM] - middle) < size, LEFT].tolist()
            ems = self.sizes_and_angles(drawn)[0].tolist() if is_broken else [size] * len(drawn)
            for index, em in zip(drawn, ems, strict=True):
                if bidi.MARK.match(text, index) and index != drawn[0]:
                    self.boxes[index] = self.boxes[order[-1]]  # That keeps it with its letter.
                    self.boxes[index, RIGHT] = max(edge, rights[index])
                elif lefts[index] - edge > SPACE_EMS * em:
                    is_drawn = any(edge - em / 4 < x < lefts[index] for x in blanks)
                    order.append(space if is_drawn else gap)
                order.append(index)
                edge = max(edge, rights[index])
            order.append(newline)
        self.indices = np.array(order)
        self.codes = np.append(self.codes, [SPACE, SPACE, NEWLINE])[order]
        self.boxes = np.vstack([self.boxes, np.zeros((3, 4))])[order]
        self.is_gap = np.append(self.is_gap, [False, True, False])[order] & (self.codes == SPACE)
        self.is_measured = self.codes > SPACE


def _cluster_of(text_object: Any) -> bytes | None:
    """What identifies the ActualText that the object is a part of."""
    mark = raw.FPDFPageObj_GetMark(text_object, raw.FPDFPageObj_CountMarks(text_object) - 1)
    has_text = mark and raw.FPDFPageObjMark_GetParamValueType(mark, b"ActualText")
    return bytes(mark) if has_text else None
