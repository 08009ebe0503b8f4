"""Writes rows of spans as lines. Where spans line up in columns, they become a table's cells.

Distances are in ems, that is, in multiples of the font's size.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter

from simonlm.chat.media.documents import marked
from simonlm.chat.media.pdf import bidi
from simonlm.chat.media.pdf.characters import SPACE_EMS
from simonlm.chat.media.pdf.spans import WIDE_GAP_EMS, Span, script_offset

Row = list[Span]
"""Spans on one baseline."""
Cells = dict[int, list[Span]]
"""A table's row: the spans in each column, by its number."""

CELL_GAP_EMS = 1.5
"""A narrower gap parts two cells only if nearby rows have it too."""
MAX_INDENT_EMS = 3
NEARBY_ROWS = 2
NEARBY_EMS = 8
MIN_PROSE_LINE = 20
"""A line of prose has this many characters on average, and a table's cell has fewer."""
LEFT_EDGE = attrgetter("left")
MAX_ROW_GAP_EMS = 6
MAX_WRAPPED_LINES = 12
MAX_LEADING_EMS = 2
MAX_COLUMNS = 100
KEPT_TABLES, KEPT_ROWS = 4, 20
LIST_MARKER = re.compile(r"[^\w\s$€£¥%#]|o|\[[x ]\]|\(?(\d{1,2}|[a-zA-Z]|[ivx]+)[.)]|\[\d+\]")
CURRENCY = frozenset("$€£¥")
NUMBER = re.compile(r"[-−+($€£¥ ]*\d[\d.,' ]*[-%)€ ]*")


class RecentTables:
    """For one document, since a table may go on after a note, a gap or the end of a page."""

    def __init__(self) -> None:
        self._tables: list[tuple[int, list[Row]]] = []
        """The number of columns and the first rows of each, from the latest back."""
        self._count_on_page = 0

    def end_page(self) -> None:
        """Forget the tables that had no rows on this page."""
        del self._tables[self._count_on_page :]
        self._count_on_page = 0

    def texts(self, rows: list[Row]) -> list[list[str]]:
        """The rows' cells, in the columns of a wider table above if they line up with it."""
        own = _table(rows) if len(rows) > 1 else [[span.text for span in rows[0]]]
        for index, (width, above) in enumerate(self._tables):
            if width > len(own[0]) and not _has_heading(own) and _lines_up(rows, above):
                table = _table(rows, above)
                if len(table[0]) == width and _columns(table) == _columns(own):
                    self._tables.insert(0, self._tables.pop(index))
                    self._count_on_page += index >= self._count_on_page
                    return table
        self._tables = [(len(own[0]), rows[:KEPT_ROWS]), *self._tables[: KEPT_TABLES - 1]]
        self._count_on_page += 1
        return own


def _lines_up(rows: list[Row], above: list[Row]) -> bool:
    """Whether most cells share an edge or their middle with a cell above.

    Numbers are left out where there are words, since their column may have only a heading above.
    """

    def places(span: Span) -> enumerate[int]:
        return enumerate(map(round, (span.left, (span.left + span.right) / 2, span.right)))

    known = {place for row in above for span in row for place in places(span)}
    near = {(side, x + step) for side, x in known for step in (-1, 0, 1)}
    spans = [span for row in rows[:KEPT_ROWS] for span in row]
    spans = [span for span in spans if not NUMBER.fullmatch(span.text)] or spans
    return sum(not near.isdisjoint(places(span)) for span in spans) > len(spans) / 2


def _has_heading(table: list[list[str]]) -> bool:
    """Whether a full row of words is followed by numbers."""
    is_worded = all(cell and not NUMBER.fullmatch(cell) for cell in table[0])
    return is_worded and any(NUMBER.fullmatch(cell) for cells in table[1:2] for cell in cells)


def _columns(table: list[list[str]]) -> list[tuple[str, ...]]:
    """Those that aren't empty."""
    return [column for column in zip(*table, strict=False) if any(column)]


def lines_of(rows: list[Row], tables: RecentTables) -> list[str]:
    margins = {
        round(row[0].right) for row in rows if len(row) == 1 and len(row[0].text) >= MIN_PROSE_LINE
    }
    split = [row for row in rows if len(row) > 1]
    joined = (_cells(split, index, margins) for index in range(len(split)))
    rows = [next(joined) if len(row) > 1 else row for row in rows]
    whole = "".join([span.text for row in rows for span in row])
    has_right_to_left = bidi.has_right_to_left(whole)
    is_right_to_left = has_right_to_left and bidi.is_right_to_left(whole)
    if has_right_to_left:
        for row in rows:
            for span in row:
                span.text = bidi.in_reading_order(span.text, is_right_to_left)
    lines = []
    for group in _groups(rows):
        if len(group) == 1 and len(group[0]) == 1:
            lines.append(group[0][0].text)
            continue
        table = tables.texts(group)
        # A row of figures alone, such as years, follows the text around it.
        if has_right_to_left and bidi.is_right_to_left(
            "".join(map("".join, table)), is_right_to_left
        ):
            table = [cells[::-1] for cells in table]
        for cells in table:
            line = " | ".join([cell.replace("|", r"\|") for cell in cells])
            lines.append(f"| {line} |" if len(group) > 1 or "" in cells else line)
    return lines


def _is_justified(row: Row, margins: set[int]) -> bool:
    """Whether the spans are words that were spread evenly to reach the right margin."""
    if margins.isdisjoint(range(round(row[-1].right) - 1, round(row[-1].right) + 2)):
        return False
    gaps = [after.left - before.right for before, after in pairwise(row)]
    return max(gaps) - min(gaps) < row[0].size / 4 and max(gaps) < len(row) * row[-1].size


def _cells(rows: list[Row], index: int, margins: set[int]) -> Row:
    """Join those of a row's spans that are words of one cell."""
    row = rows[index]
    cells, is_justified = [row[0]], _is_justified(row, margins)
    for span in row[1:]:
        last = cells[-1]
        if abs(span.right - last.right) < span.size / 10 and last.text.endswith(span.text):
            continue  # Drawing a text twice makes it bold.
        gap = (span.left - last.right) / (span.size if span.size > last.size else last.size)
        if gap > MAX_INDENT_EMS and last.text not in CURRENCY:
            is_cell = not is_justified
        elif is_justified or gap < SPACE_EMS or _is_prefix(cells, span):
            is_cell = False
        else:
            is_cell = gap > CELL_GAP_EMS or _is_gutter(rows, index, last.right, span.left)
        if is_cell:
            cells.append(span)
        else:
            space = "" if -0.5 < gap < SPACE_EMS and min(span.order, last.order) >= 0 else " "
            offset = script_offset(span, last) if gap < SPACE_EMS else 0
            added = marked(span.text, offset) if offset else span.text
            text, right = last.text + space + added, max(last.right, span.right)
            cells[-1] = Span(
                text, last.left, right, last.baseline, max(last.size, span.size), last.order
            )
    return cells


def _is_prefix(cells: Row, span: Span) -> bool:
    """Whether the last cell is only the span's currency sign, or its bullet or number in a list."""
    if cells[-1].text in CURRENCY:
        return bool(NUMBER.fullmatch(span.text))
    return len(cells) == 1 and bool(LIST_MARKER.fullmatch(cells[0].text))


def _is_gutter(rows: list[Row], index: int, left: float, right: float) -> bool:
    """Whether a gap in this row goes on through the rows near it."""
    row, votes = rows[index], 0
    is_wide = right - left > WIDE_GAP_EMS * row[0].size
    for other in rows[max(0, index - NEARBY_ROWS) : index + 1 + NEARBY_ROWS]:
        if other is not row and abs(other[0].baseline - row[0].baseline) < NEARBY_EMS * row[0].size:
            after = bisect_right(other, left, key=LEFT_EDGE)
            if after and other[after - 1].right > right:
                votes -= 1 if is_wide else 2
            elif 0 < after < len(other):
                votes += 2 if is_wide or len(other) == len(row) > 2 else 1
    return votes >= 2


def _groups(rows: list[Row]) -> Iterator[list[Row]]:
    """Each table's rows together, and every other row alone."""
    start = 0
    while start < len(rows):
        last = start  # The last row that has several cells.
        if len(rows[start]) > 1 or _wraps_into_next(rows, start):
            for index in range(start + 1, len(rows)):
                span, above = rows[index][0], rows[index - 1][0]
                if above.baseline - span.baseline > MAX_ROW_GAP_EMS * span.size:
                    break
                if len(rows[index]) > 1:
                    last = index
                elif index - last > MAX_WRAPPED_LINES or _crosses(span, rows[last]):
                    break
        # A cell of the last row may wrap.
        while start < last < len(rows) - 1 and _is_wrapped(rows[last], rows[last + 1]):
            last += 1
        yield rows[start : last + 1]
        start = last + 1


def _crosses(span: Span, row: Row) -> bool:
    return sum(span.left < cell.right and cell.left < span.right for cell in row) > 1


def _wraps_into_next(rows: list[Row], index: int) -> bool:
    below = rows[index + 1] if index + 1 < len(rows) else []
    return len(below) > 1 and _overlap(rows[index][0], below[0])


def _is_wrapped(row: Row, below: Row) -> bool:
    is_drawn_within = row[0].order < below[0].order < row[-1].order
    return len(below) == 1 and (is_drawn_within or _overlap(row[0], below[0]))


def _overlap(above: Span, below: Span) -> bool:
    """Lines overlap where a cell of one line is centred beside a cell of two."""
    return above.baseline - below.baseline < 0.8 * below.size


def _table(rows: list[Row], above: Sequence[Row] = ()) -> list[list[str]]:
    """The rows above help to set the columns, and are left out of the result."""
    lefts, rights = _column_edges([*above, *rows])
    if len(lefts) > MAX_COLUMNS:
        return [[span.text for span in row] for row in rows]
    placed: list[Cells] = []
    bridged = set()  # The columns that share a cell with the next one, and with no other.
    for row in (*above, *rows):
        cells: Cells = {}
        placed.append(cells)
        for span in row:
            column = bisect_right(rights, span.left, hi=len(rights) - 1)
            if span.right > rights[column] and bisect_left(lefts, span.right) == column + 2:
                bridged.add(column)
                if NUMBER.fullmatch(span.text):  # An amount is set to the right.
                    column += 1
            cells.setdefault(column, []).append(span)
    placed[len(above) :] = _unwrapped(placed[len(above) :])
    numbers = _column_numbers(placed, lefts, rights, bridged)
    table = []
    for cells in placed[len(above) :]:
        texts = [""] * (numbers[-1] + 1)
        for column, spans in cells.items():
            number = numbers[column]
            for span in spans:
                texts[number] = f"{texts[number]} {span.text}" if texts[number] else span.text
        table.append(texts)
    return table


def _column_edges(rows: list[Row]) -> tuple[list[float], list[float]]:
    """The fullest rows set the columns, so that a heading across two doesn't join them."""
    lefts: list[float] = []
    rights: list[float] = []
    for row in sorted(rows, key=len, reverse=True):
        last, last_right = -1, 0.0
        for span in row:
            first, end = bisect_right(rights, span.left), bisect_left(lefts, span.right)
            if first >= end:
                lefts.insert(first, span.left)
                rights.insert(first, span.right)
            elif end - first == 1:
                if first == last:  # Two cells share a column that a wider cell set: split it.
                    lefts.insert(first + 1, span.left)
                    rights.insert(first, last_right)
                    first += 1
                if span.left < lefts[first]:
                    lefts[first] = span.left
                if span.right > rights[first]:
                    rights[first] = span.right
            last, last_right = first, span.right
    return lefts, rights


def _column_numbers(
    rows: list[Cells], lefts: list[float], rights: list[float], bridged: set[int]
) -> list[int]:
    """Gives one number to neighbours that are one column, whose cells don't all overlap.

    That is so when a heading is set to the left and its amounts to the right.
    """
    if any(len(cells) == len(lefts) for cells in rows):
        return list(range(len(lefts)))
    worded = (index for index, cells in enumerate(rows) if not any(map(_is_number, cells.values())))
    heading = max(worded, key=lambda index: len(rows[index]), default=None)
    headed = set() if heading is None else set(rows[heading])
    filled: list[set[int]] = [set() for _ in lefts]
    for index, cells in enumerate(rows):
        if len(headed) < len(lefts) / 2 or index >= (heading or 0):
            for column in cells:
                filled[column].add(index)

    joins_next = set(bridged)
    for column in sorted(set(range(len(lefts))) - headed):
        free = [
            n for n in (column - 1, column + 1) if n in headed and not filled[n] & filled[column]
        ]
        if len(free) == 2:
            spans = [rows[index][column] for index in filled[column]]
            is_flush_right = len({round(each[0].right) for each in spans}) == 1
            # Amounts that are set to the right follow their heading. The rest go to the nearer.
            if column - 2 in joins_next:
                free.reverse()
            elif not (is_flush_right and all(map(_is_number, spans))):
                free.sort(key=lambda n: max(lefts[n] - rights[column], lefts[column] - rights[n]))
        if free:
            joins_next.add(min(column, free[0]))

    numbers, taken = [0], filled[0]
    for column in range(1, len(lefts)):
        joins = column - 1 in joins_next and not taken & filled[column]
        numbers.append(numbers[-1] if joins else numbers[-1] + 1)
        taken = taken | filled[column] if joins else filled[column]
    return numbers


def _is_number(spans: list[Span]) -> bool:
    return bool(NUMBER.fullmatch(spans[0].text))


def _unwrapped(rows: list[Cells]) -> Iterator[Cells]:
    """Join the lines of a row whose cells wrap. They are drawn among each other, or overlap."""
    orders = [[span.order for spans in cells.values() for span in spans] for cells in rows]
    latest = list(accumulate(map(max, orders), max))
    earliest = list(accumulate(map(min, reversed(orders)), min))[::-1]
    firsts = [next(iter(cells.values()))[0] for cells in rows]
    apart = [end for end in range(1, len(rows)) if not _overlap(firsts[end - 1], firsts[end])]
    drawn_apart = [end for end in apart if latest[end - 1] < earliest[end]]
    if len(drawn_apart) == len(rows) - 1:
        yield from rows
        return
    for start, end in pairwise([0, *drawn_apart, len(rows)]):
        if joined := _one_row(rows[start:end]):
            yield joined
            continue
        inner = apart[bisect_right(apart, start) : bisect_left(apart, end)]
        for first, last in pairwise([start, *inner, end]):
            joined = _one_row(rows[first:last])
            yield from [joined] if joined else rows[first:last]


def _one_row(lines: list[Cells]) -> Cells | None:
    """None if the lines are rows in their own right, in a table that is drawn column by column."""
    if len(lines) == 1:
        return lines[0]
    if len(lines) > MAX_WRAPPED_LINES:
        return None
    cells: Cells = {}
    for line in lines:
        for column, spans in line.items():
            cells.setdefault(column, []).extend(spans)
    single = [spans[0] for spans in cells.values() if len(spans) == 1]
    if not single or any(abs(a.baseline - b.baseline) > a.size / 2 for a, b in pairwise(single)):
        return None
    if any(sum(bool(NUMBER.fullmatch(s.text)) for s in spans) > 1 for spans in cells.values()):
        return None
    pairs = (pair for spans in cells.values() for pair in pairwise(spans))
    if any(
        above.baseline - below.baseline > MAX_LEADING_EMS * below.size for above, below in pairs
    ):
        return None
    return cells
