"""Arabic and Hebrew: from the order on the page, left to right, to the order they are read in."""

import unicodedata
from itertools import groupby

import regex

LETTERS = r"\p{Bidi_Class=R}\p{Bidi_Class=AL}"
OTHER_LETTERS = r"\p{Bidi_Class=L}"
RIGHT_TO_LEFT = regex.compile(f"[{LETTERS}]")
LEFT_TO_RIGHT = regex.compile(OTHER_LETTERS)
ANY_LETTER = regex.compile(f"[{LETTERS}{OTHER_LETTERS}]")
UNTURNED = regex.compile(
    rf"""{OTHER_LETTERS} (?: [^{LETTERS}]* [{OTHER_LETTERS}\d] )? \p{{M}}*
    | \d+ (?: [.,:/٫٬] \d+ )* (?= [^{LETTERS}{OTHER_LETTERS}]{{0,40}} \p{{Bidi_Class=AL}} )
    | \p{{Bidi_Class=ET}}? \d+ (?: [-+.,:/٫٬] \d+ )* \p{{Bidi_Class=ET}}?
    | \X""",
    regex.VERBOSE,
)
"""What keeps its order in a right-to-left line, by Unicode's bidirectional algorithm: a phrase in
another script, a number after Arabic, any other number with its units, and a letter's marks."""
PHRASE = regex.compile(rf"[{LETTERS}](?:[^{OTHER_LETTERS}]*[{LETTERS}])?\p{{M}}*")
PRESENTATION_FORM = regex.compile(r"[\ufb1d-\ufdff\ufe70-\ufefc]+")
SPLIT_LIGATURE = regex.compile("ل[اأإآ]|الله")
MARK = regex.compile(r"\p{M}")
BRACKET = regex.compile(r"[()\[\]]")
MIRRORED = str.maketrans("()[]", ")(][")


def sorted_by_place(
    indices: list[int], text: str, lefts: list[float], rights: list[float]
) -> list[int]:
    """The characters at these indices from left to right, each letter followed by its marks."""
    middles = {index: (lefts[index] + rights[index]) / 2 for index in indices}
    marks = {index for index in indices if MARK.match(text, index)}
    letters = [index for index in indices if index not in marks] or indices
    for mark in marks:
        middle = middles[mark]
        nearest = min(letters, key=lambda i: max(lefts[i] - middle, middle - rights[i]))
        middles[mark] = middles[nearest]

    order: list[int] = []
    for _, group in groupby(sorted(indices, key=middles.__getitem__), middles.__getitem__):
        together = list(group)
        glyph = [index for index in together if index not in marks]
        # PDFium turns a ligature's letters round, unless it has itself split a presentation form.
        if len(glyph) > 1 and SPLIT_LIGATURE.fullmatch("".join(text[index] for index in glyph)):
            glyph.reverse()
        order += glyph + [index for index in together if index in marks]
    return order


def has_right_to_left(text: str) -> bool:
    return not text.isascii() and bool(RIGHT_TO_LEFT.search(text))


def is_right_to_left(text: str, default: bool = False) -> bool:
    turned, others = len(RIGHT_TO_LEFT.findall(text)), len(LEFT_TO_RIGHT.findall(text))
    return default if turned == others else turned > others


def in_reading_order(line: str, is_page_right_to_left: bool) -> str:
    if not has_right_to_left(line):
        return line
    letters = ANY_LETTER.findall(line)
    at_an_end = has_right_to_left(letters[0] + letters[-1])
    if (is_page_right_to_left and at_an_end) or is_right_to_left(line):
        line = _turned(line)
    else:
        line = PHRASE.sub(lambda match: _turned(match[0]), line)
    return PRESENTATION_FORM.sub(lambda match: unicodedata.normalize("NFKC", match[0]), line)


def _turned(text: str) -> str:
    pieces = UNTURNED.findall(text)[::-1]
    # Some producers name a bracket by its shape and some by its meaning, so see which fits.
    brackets = [index for index, each in enumerate(pieces) if BRACKET.fullmatch(each)]
    if brackets:
        first = brackets[0]
        should_open = len(brackets) % 2 == 0 or first == 0 or pieces[first - 1].isspace()
        if should_open != (pieces[first] in "(["):
            pieces = [each.translate(MIRRORED) if len(each) == 1 else each for each in pieces]
    return "".join(pieces)
