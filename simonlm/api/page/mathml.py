"""Typesetting one LaTeX formula as MathML with math-core, rightly or not at all.

The library refuses what it doesn't know. But like TeX it drops a `\\\\` outside a table and what
follows a `%`, and reads `2^10` as `2^{1}0`. A model means something else by these.
"""

import re
import unicodedata
from collections import Counter
from html import unescape

from math_core import LatexError, LatexToMathML

TAGS = {
    *("math", "mi", "mn", "mo", "mtext", "mspace", "mrow", "mfrac", "msqrt", "mroot", "msub"),
    *("msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"),
    *("mtable", "mtr", "mtd", "mstyle", "mpadded", "mphantom"),
}
TEXT_TAGS = {"b", "i"}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "stretchy", "symmetric", "form"),
    *("accent", "accentunder", "linethickness", "movablelimits", "largeop", "minsize", "maxsize"),
    *("lspace", "rspace", "width", "height", "depth", "voffset", "data-style", "data-notation"),
}
MAX_DEPTH = 50
"""The library recurses at each group, and a stack overflow in it would end the server."""

MACRO = re.compile(r"\\([egx]?def|let|(re)?newcommand|providecommand|DeclareMathOperator)\b")
TEXT = re.compile(r"\\(?:text[a-z]*|mbox|fbox|tag\*?)\s*\{(?:\\.|[^\\{}])*\}")
MISREAD = re.compile(
    r"(?<!\\)[\^_](?:\d\.?\d|[-(]\w)"  # Only one character of `2^10` or `e^-x` would be raised.
    r"|(?<![\^_])\d +\d"  # `1 1/2` would become 11/2.
    r"|(?:^|[=(])\s*~\s*\d"  # `~5` would become 5.
    r"|(?:\d|(?<![\\A-Za-z])[A-Za-z]{3,}) +[A-Za-z]{3}"  # A word would join what is before it.
)
STRUCTURE = re.compile(r"\\[A-Za-z]+|\\.|[{}&]", re.DOTALL)
ROW_BREAK = re.compile(r"\\\\(?:\[[\d.]+(?:pt|e[mx]|[cm]m)\])?|\\(?:newline|cr)\b")
ENVIRONMENT = re.compile(r"(\\(?:begin|end))\{([^{}]*)\}")
ENVIRONMENT_ALIASES = {
    # The library would number these, each formula from (1), though the reply has no such number.
    "align": "align*",
    "gather": "gather*",
    "multline": "multline*",
    "equation": "gather*",
    # This one would drop a row break.
    "equation*": "gather*",
    "split": "aligned",
}
SPACE = re.compile(r"\\hspace\*?\{[^{}]*\}")
TAG = re.compile(r"<[^>]*>")
COLOUR = re.compile(r'(?<=[";])color:\s*([^;"]+)')

_converter = LatexToMathML(fancy_error=False)


class CannotTypeset(Exception):
    """The formula has to be shown as its source."""


def to_mathml(latex: str, display: bool) -> str:
    if MACRO.search(latex) or MISREAD.search(TEXT.sub(r"\\text{}", latex)):
        raise CannotTypeset
    latex = _with_rows(_as_meant(latex))
    try:
        mathml = _converter.convert_with_local_state(latex, displaystyle=display)
    except LatexError as error:
        raise CannotTypeset from error
    if _digits(SPACE.sub("", latex)) - _digits(unescape(TAG.sub("", mathml))):
        raise CannotTypeset
    return TAG.sub(_for_the_page, mathml)


def _as_meant(latex: str) -> str:
    latex = ROW_BREAK.sub(r"\\\\", latex)
    latex = ENVIRONMENT.sub(lambda m: f"{m[1]}{{{ENVIRONMENT_ALIASES.get(m[2], m[2])}}}", latex)
    # `20%` is a percentage, never the start of a comment, and `$5` is an amount.
    latex = re.sub(r"\\.|(%|\$(?=\d))", lambda m: f"\\{m[1]}" if m[1] else m[0], latex)
    latex = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "{,}", latex)  # TeX would set `1,000` as `1, 000`.
    # The library would swallow the space in `\text{20\% off}`.
    return TEXT.sub(lambda text: re.sub(r"(\\[%$&#_{}]) ", r"\1\\ ", text[0]), latex)


def _with_rows(latex: str) -> str:
    r"""Puts a formula in a table if it has a `\\`, `&` or `\tag` outside of any."""
    opened: list[str] = []
    outermost = set()
    for part in STRUCTURE.findall(latex):
        if part in ("{", r"\left", r"\begin"):
            opened.append(part)
        elif part in ("}", r"\right", r"\end") and opened:
            opened.pop()
        elif not opened:
            outermost.add(part)
        elif part == r"\\" and opened[-1] != r"\begin":
            raise CannotTypeset
        if len(opened) > MAX_DEPTH:
            raise CannotTypeset
    if r"\\" in outermost and "&" in outermost:
        return rf"\begin{{align*}}{latex}\end{{align*}}"
    if r"\\" in outermost or r"\tag" in outermost:
        return rf"\begin{{gather*}}{latex}\end{{gather*}}"
    return latex


def _digits(text: str) -> Counter[str]:
    """A bold digit is a character of its own, which normalising turns back."""
    return Counter(re.findall("[0-9]", unicodedata.normalize("NFKC", text)))


def _for_the_page(tag: re.Match[str]) -> str:
    """Renames two attributes, for `markdown.js` and `messages.css` to act on.

    The page's security policy allows no `style`. Only Firefox draws a `notation`, so the style
    sheet draws it in every browser.
    """
    # Mixed with the text's own colour, any colour can be read on the light and the dark theme.
    text = COLOUR.sub(r"color:color-mix(in srgb, \1 55%, currentcolor)", tag[0])
    text = text.replace("<menclose", "<mrow").replace("</menclose", "</mrow")
    return re.sub(r" (style|notation)=", r" data-\1=", text)
