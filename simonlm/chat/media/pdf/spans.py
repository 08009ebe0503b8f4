"""Joins a page's characters into spans: stretches of one line that have no wide gap.

numpy looks at every character, and Python only at each run of characters whose boxes line up.
Distances are in ems, that is, in multiples of the font's size.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pypdfium2 import raw

from simonlm.chat.media.documents import marked
from simonlm.chat.media.pdf.batches import Floats
from simonlm.chat.media.pdf.characters import (
    SPACE,
    SPACE_EMS,
    UNKNOWN,
    Characters,
    Integers,
)
from simonlm.chat.media.pdf.geometry import BOTTOM, NO_BOXES, PageObjects, turned

WIDE_GAP_EMS = 0.7
SAME_LINE_EMS = 0.45
MAX_SCRIPT_SHIFT_EMS = 0.75
MAX_SKEW_DEGREES = 5
NEARBY_WORDS = 15
MAX_SCRIPT_SCALE = 0.9
"""A superscript or a subscript is smaller than this, relative to its line."""
STRAY_VOWEL_SIGN = re.compile(r" [\u093f\u09bf\u09c7\u0a3f\u0abf\u0b47\u0bc6-\u0bc8\u0d46-\u0d48]")
"""These Indic vowels are drawn before their consonant, and never come first in true text."""
FIRST_IDEOGRAPHIC = 0x2E80


@dataclass(slots=True)
class Span:
    """Its place is measured with the page turned so that the span is upright, and y points up."""

    text: str
    """In the order on the page, from left to right, even in Arabic or Hebrew."""
    left: float
    right: float
    baseline: float
    size: float
    order: int
    """The page draws its spans in this order."""


@dataclass
class Text:
    angle: int
    """The direction of most of the text, in degrees anticlockwise."""
    objects: PageObjects
    spans: dict[int, list[Span]] = field(default_factory=dict)
    """By direction."""
    boxes: Floats = field(default_factory=NO_BOXES.copy)
    """The box of each run of characters, with the page turned by `angle`."""
    is_garbled: bool = False
    """Whether some of what is written can't be told from the characters."""


def read_text(page: Any) -> Text:
    characters = Characters(page)
    visible = characters.is_measured.nonzero()[0]
    if not len(visible):
        return Text(characters.angle, characters.objects)
    sides = characters.boxes.take(visible, 0).T.copy()
    is_tight_gap = _tight_gaps(characters, visible)
    may_start = characters.is_measured | (characters.codes <= SPACE)  # Not in mid-word.
    is_start = _run_starts(characters.codes[visible], sides) & may_start[visible - 1]
    is_start[0] = True
    firsts = (is_start | is_tight_gap).nonzero()[0]
    starts, ends = visible[firsts], visible[np.concatenate([firsts[1:], [0]]) - 1] + 1
    low, high = np.minimum.reduceat(sides[:2], firsts, 1), np.maximum.reduceat(sides[2:], firsts, 1)
    text = Text(characters.angle, characters.objects, boxes=np.concatenate([low, high]).T)

    indices = characters.indices[starts].tolist()
    sizes, angles = characters.sizes_and_angles(indices)
    # A Type 3 font can have any scale, and then the box is the better guide.
    thickness = np.minimum(*(high - low))
    sizes = np.maximum(np.where(sizes < thickness / 4, thickness, sizes), 0.01)
    origins = characters.outputs(raw.FPDFText_GetCharOrigin, 2, indices)[:, [0, 1, 0, 1]]
    directions = _directions(angles, characters.codes[starts], ends - starts, origins, sizes)
    string = characters.text()
    for angle in set(directions.tolist()):
        runs = (directions == angle).nonzero()[0]
        lefts, rights = turned(text.boxes[runs], angle - text.angle).T[::2]
        baselines = turned(origins[runs], angle)[:, BOTTOM]
        columns = lefts, rights, baselines, sizes[runs], starts[runs], ends[runs]
        text.spans[angle] = _joined(string, *columns, is_tight_gap[firsts[runs]])
    text.is_garbled = _is_garbled(characters, string)
    return text


def _is_garbled(characters: Characters, string: str) -> bool:
    """An unknown glyph that starts a line and stands alone is a bullet."""
    if not string.isascii() and STRAY_VOWEL_SIGN.search(string):
        return True
    unknown = string.count(chr(UNKNOWN))
    if not unknown:
        return characters.has_unmapped
    return unknown > len(re.findall(f"^{chr(UNKNOWN)} ", string, re.MULTILINE))


def _run_starts(codes: Integers, sides: Floats) -> Any:
    left, bottom, right, top = sides
    gaps, heights = left[1:] - right[:-1], (top - bottom)[1:]
    is_blank = codes == ord("_")  # A value may be typed over a blank, so that is a span of its own.
    starts = (np.maximum(gaps, left[:-1] - left[1:]) > heights / 2) | (
        is_blank[1:] != is_blank[:-1]
    )
    starts |= np.abs(top[1:] - top[:-1]) + np.abs(bottom[1:] - bottom[:-1]) > heights / 5
    return np.concatenate([[True], starts])


def _tight_gaps(characters: Characters, visible: Integers) -> Any:
    """Which characters follow a gap in which no space was drawn, as a table's cells do.

    That says little amid text that draws no spaces at all, as TeX's doesn't, except between digits.
    """
    follows_gap = np.zeros(len(characters.codes), bool)
    if characters.is_gap.any():
        spaces = characters.possible_gaps()
        is_gap, window = characters.is_gap[spaces], np.ones(2 * NEARBY_WORDS + 1)
        drawn_nearby = np.convolve(np.append(~is_gap, 0), window)[NEARBY_WORDS : -NEARBY_WORDS - 1]
        sides = characters.codes[[spaces - 1, spaces + 1]]
        amid_digits = ((sides >= ord("0")) & (sides <= ord("9"))).all(axis=0)
        is_short = len(spaces) < len(window)
        follows_gap[spaces + 1] = is_gap & ((drawn_nearby > 0) | amid_digits | is_short)
    return follows_gap[visible]


def _directions(
    angles: Floats, codes: Integers, lengths: Integers, origins: Floats, sizes: Floats
) -> Integers:
    if not angles.any() and codes.max() < FIRST_IDEOGRAPHIC:
        return angles.astype(int)
    quarters = np.round(angles / 90) * 90
    angles = np.where(np.abs(angles - quarters) < MAX_SKEW_DEGREES, quarters, np.round(angles))
    is_single = (codes >= FIRST_IDEOGRAPHIC) & (lengths == 1) & (angles == 0)
    if is_single.any():
        # Upright Chinese or Japanese that runs down the page reads like text turned clockwise.
        across, up = (origins[1:, :2] - origins[:-1, :2]).T / sizes[1:]
        is_stacked = (
            is_single[1:] & is_single[:-1] & (np.abs(across) < 0.7) & (np.abs(up + 1) < 0.3)
        )
        angles[np.append(is_stacked, False) | np.append(False, is_stacked)] = 270
    return (angles % 360).astype(int)


def _joined(string: str, *columns: Any) -> list[Span]:
    """Each column holds one property of every run."""
    spans: list[Span] = []
    script, rise = "", 0.0  # A superscript or a subscript that has yet to be added to its span.
    last_end = 0
    runs = zip(*(column.tolist() for column in columns), strict=True)
    for left, right, baseline, size, start, end, is_tight_gap in runs:
        text, between, last_end = string[start:end], string[last_end:start], end
        if "\n" in text:  # PDFium sees a new line where there is none.
            text = " ".join(text.split())
        run = Span(text, left, right, baseline, size, start)
        if not spans or (not script and left - spans[-1].right > size + spans[-1].size):
            spans.append(run)
            continue
        span = spans[-1]
        is_next = _continues(span, run)
        offset = script_offset(run, span) if is_next else 0
        if script and offset * rise <= 0:
            span.text, script = span.text + marked(script, rise), ""
        if not is_next or (is_tight_gap and not (offset or script_offset(span, run))):
            spans.append(run)
            continue
        if " " in between or (between and left - span.right > SPACE_EMS * max(size, span.size)):
            text = " " + text
        if offset:
            script, rise = script + text, offset
        else:
            if leading_offset := script_offset(span, run):
                span.text = marked(span.text, leading_offset)
            if span.size < MAX_SCRIPT_SCALE * size or _is_drop_cap(span, run):
                span.baseline, span.size = baseline, size
            span.text += text
        span.right = max(span.right, right)
    if script:
        spans[-1].text += marked(script, rise)
    return spans


def _continues(span: Span, run: Span) -> bool:
    em = span.size if span.size > run.size else run.size
    gap = (run.left - span.right) / em
    if gap > WIDE_GAP_EMS or run.right <= span.left:
        return False
    if (run.text[0] == "_") != (span.text[-1] == "_") or gap < -1.5:
        return False
    shift = abs(run.baseline - span.baseline) / em
    is_smaller = min(span.size, run.size) < MAX_SCRIPT_SCALE * em
    return shift < (MAX_SCRIPT_SHIFT_EMS if is_smaller else SAME_LINE_EMS)


def script_offset(part: Span, line: Span) -> float:
    """How far a superscript is above its line, or a subscript below. Zero for other text."""
    if not 0.4 * line.size < part.size < MAX_SCRIPT_SCALE * line.size or _is_drop_cap(line, part):
        return 0
    offset = (part.baseline - line.baseline) / line.size
    return 0 if -0.08 < offset < 0.15 else offset


def _is_drop_cap(span: Span, run: Span) -> bool:
    return len(span.text) == 1 and run.size < span.size / 2
