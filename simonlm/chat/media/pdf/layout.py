"""Puts a page's spans in reading order: columns of text in turn, and each from top to bottom.

Producers draw columns of text in the order they are read in. They draw a table's cells, a form's
values and a footer in any order, so within a column only a span's place counts.
"""

import math
import re
from bisect import bisect
from collections.abc import Iterator
from operator import attrgetter
from statistics import median

from simonlm.chat.media.pdf import bidi
from simonlm.chat.media.pdf.annotations import Annotations
from simonlm.chat.media.pdf.spans import SAME_LINE_EMS, Span, Text
from simonlm.chat.media.pdf.tables import MIN_PROSE_LINE, RecentTables, Row, lines_of

MIN_COLUMN_LINES = 3
TALL_COLUMN_LINES = 8
NEAR_EMS = 8
MAX_SEARCHES = 100
"""Each search looks at every line, and the labels of a map would start thousands."""
MAX_UPRIGHT_HEADINGS = 100
UNKNOWN_TEXT = re.compile(r"\ufffd[\ufffd ]*\ufffd")


def page_text(text: Text, annotations: Annotations, tables: RecentTables) -> str:
    """Text in other directions follows the main text, and comments come last."""
    for span in annotations.spans:
        # Spans are in the order on the page, and turning a line twice leaves it as it was.
        span.text = bidi.in_reading_order(span.text, False)
    added = annotations.spans + _take_upright_headings(text)
    lines: list[str] = []
    for angle in sorted({text.angle, *text.spans}, key=lambda angle: (angle != text.angle, angle)):
        columns = _columns(text.spans.get(angle, []))
        for span in added if angle == text.angle else ():
            _nearest(columns, span).append([span])
        for column in columns:
            rows = _rows([span for line in column for span in line])
            lines += lines_of(rows, tables)
    lines += (f"[Comment: {comment}]" for comment in annotations.comments)
    joined = "\n".join(lines)
    return UNKNOWN_TEXT.sub("\ufffd", joined) if "\ufffd" in joined else joined


def _take_upright_headings(text: Text) -> list[Span]:
    """Remove the text that stands on end above a table's columns, and give it as level spans."""
    main, headings = text.spans.get(text.angle, []), []
    for turn in (90, 270):
        spans = text.spans.get((text.angle + turn) % 360, [])
        if not 2 <= len(spans) <= MAX_UPRIGHT_HEADINGS:
            continue
        foot = min(span.left if turn == 90 else -span.right for span in spans)
        lefts = [-span.baseline - span.size if turn == 90 else span.baseline for span in spans]
        below = [span for span in main if 0 < foot - span.baseline < NEAR_EMS * span.size]
        cells = [span for span in below if len(span.text) < MIN_PROSE_LINE]
        heads_a_column = sum(
            any(cell.left - 2 * cell.size < left < cell.right + cell.size for cell in cells)
            for left in lefts
        )
        if len(cells) > 1 and heads_a_column > len(spans) / 2:
            for span, left in zip(spans, lefts, strict=True):
                headings.append(Span(span.text, left, left + 1.25 * span.size, foot, span.size, -1))
            spans.clear()
    return headings


def _columns(spans: list[Span]) -> list[list[Row]]:
    """Each column of text, as its lines in the order drawn."""
    columns: list[list[Row]] = [[]]
    column, searches, lowest = columns[0], 0, math.inf
    for block in _blocks(spans):
        first = block[0][0]
        may_be_column = len(block) > 1 or len(first.text) >= MIN_PROSE_LINE
        is_high = first.baseline - lowest > (MIN_COLUMN_LINES - 1) * first.size
        if is_high and (searches := searches + 1) <= MAX_SEARCHES:
            start = _start_beside(block, column) if may_be_column else None
            is_far = abs(first.baseline - column[-1][0].baseline) > NEAR_EMS * first.size
            if start is None and is_far and (nearest := _nearest(columns, first)) is not column:
                column = nearest
                start = _start_beside(block, column)
                lowest = min(line[0].baseline for line in column)
            if start is not None:
                column += block[:start]
                columns.append(column := [])
                block, lowest = block[start:], math.inf
        column += block
        lowest = min(lowest, block[-1][0].baseline)
    return columns


def _blocks(spans: list[Span]) -> Iterator[list[Row]]:
    """Cut the spans into lines, and the lines into blocks wherever the next is higher up."""
    block: list[Row] = []
    for span in spans:
        rise = (span.baseline - block[-1][0].baseline) / span.size if block else -1
        if rise > SAME_LINE_EMS:
            yield block
            block = [[span]]
        elif rise < -SAME_LINE_EMS:
            block.append([span])
        else:
            block[-1].append(span)
    if block:
        yield block


def _start_beside(block: list[Row], column: list[Row]) -> int | None:
    """Where the block starts a new column of text. None if it is more cells for the same rows."""
    size = block[0][0].size
    below = [line for line in column if line[0].baseline < block[0][0].baseline + size]
    old, new = _level_with(block, below, size), _level_with(below, block, size)
    is_tall = len(below) >= TALL_COLUMN_LINES
    if not (old and new and len(below) >= MIN_COLUMN_LINES and (len(new) > 1 or is_tall)):
        return None
    (old_left, old_right), (new_left, new_right) = _extent(old), _extent(new)
    if min(old_right, new_right) > max(old_left, new_left):
        return None
    fewer = min(len(old), len(new))
    # A sidebar has short lines too, but unlike a table's they don't share their baselines.
    is_offset = len(_level_with(old, new, size / 5)) < 0.7 * fewer
    is_sidebar = fewer >= TALL_COLUMN_LINES and not (_is_figures(old) or _is_figures(new))
    is_inset = fewer >= MIN_COLUMN_LINES and (_runs_on(old) or _runs_on(new))
    if not ((_is_prose(old) and _is_prose(new)) or (is_offset and (is_sidebar or is_inset))):
        return None
    # The block may begin with the end of something wider, above the columns.
    start = next(index for index, line in enumerate(block) if line is new[0])
    while start and abs(block[start - 1][0].left - new_left) < NEAR_EMS * size:
        start -= 1
    return start


def _level_with(others: list[Row], lines: list[Row], reach: float) -> list[Row]:
    """Those of the lines whose baseline is this near to one of the others'."""
    levels = sorted(line[0].baseline for line in others)
    return [
        line
        for line in lines
        if bisect(levels, line[0].baseline - reach) < bisect(levels, line[0].baseline + reach)
    ]


def _runs_on(lines: list[Row]) -> bool:
    """Whether the lines are a paragraph, most of whose lines begin in the middle of a sentence."""
    in_sentence = sum(line[0].text[0].islower() for line in lines)
    return len(lines) >= TALL_COLUMN_LINES and in_sentence > len(lines) / 2 and _is_prose(lines)


def _is_figures(lines: list[Row]) -> bool:
    text = "".join(span.text for line in lines for span in line)
    return sum(map(str.isdigit, text)) > len(text) / 2


def _extent(lines: list[Row]) -> tuple[float, float]:
    return median(line[0].left for line in lines), median(line[-1].right for line in lines)


def _is_prose(lines: list[Row]) -> bool:
    lengths = [sum(len(span.text) for span in line) for line in lines]
    return median(lengths) >= MIN_PROSE_LINE


def _nearest(columns: list[list[Row]], span: Span) -> list[Row]:
    """The column that a span belongs to. A heading above them all belongs to the first."""
    if len(columns) == 1 or all(
        span.baseline > line[0].baseline + span.size for column in columns for line in column
    ):
        return columns[0]

    def distance(line: Row) -> float:
        across = max(line[0].left - span.left, span.left - line[-1].right, 0)
        return across + abs(line[0].baseline - span.baseline)

    return min(columns, key=lambda column: min(map(distance, column)))


def _rows(spans: list[Span]) -> list[Row]:
    """From top to bottom, each from left to right."""
    rows: list[Row] = []
    for span in sorted(spans, key=attrgetter("baseline"), reverse=True):
        first = rows[-1][0] if rows else None
        if first and first.baseline - span.baseline < SAME_LINE_EMS * min(span.size, first.size):
            rows[-1].append(span)
        else:
            rows.append([span])
    for row in rows:
        if len(row) > 1:
            row.sort(key=attrgetter("left"))
    return rows
