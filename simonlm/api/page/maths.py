"""Markdown rules that find a reply's formulas, and leave whatever might be a price alone."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from simonlm.api.page.mathml import TEXT, CannotTypeset, to_mathml

MAX_CHARACTERS = 4000
MAX_LINES = 100
BODY = rf"(?:\\.|[^\\`]){{1,{MAX_CHARACTERS}}}?"
DOLLARS_BODY = rf"(?:\\.|[^\\$`]){{1,{MAX_CHARACTERS}}}?"
# In each pattern, the last group to close holds the LaTeX.
DISPLAY = re.compile(
    rf"(?<!\$)\$\$(?P<dollars>{DOLLARS_BODY})\$\$(?![$0-9])"
    rf"|\\\[(?P<brackets>{BODY})\\\]"
    rf"|(?P<environment>\\begin\{{(?P<name>\w+\*?)\}}{BODY}\\end\{{(?P=name)\}})",
    re.DOTALL,
)
# As in Pandoc, `$` opens before a non-space and closes after one, so "$5 and $10" is no formula.
# Models also write `$ x = 1 $`, which counts unless an amount stands beside one of the signs.
INLINE = re.compile(
    rf"\\\((?P<parentheses>{BODY})\\\)"
    rf"|(?<![A-Za-z0-9$])\$(?P<tight>(?!\s){DOLLARS_BODY}(?<!\s))\$(?![A-Za-z0-9$({{])"
    r"|(?<![A-Za-z0-9$])(?<!\d\s)(?<!\d[kKM]\s)"
    rf"\$(?P<spaced> {DOLLARS_BODY} )\$(?![A-Za-z0-9$]|\s\d)",
    re.DOTALL,
)
MATHS_SIGN = re.compile(r"[\\^_=+<>]")
COMMAND = re.compile(r"\\[A-Za-z]+")
INCOMPLETE = re.compile(r"^\s*[/,;:=]|^ [-+<>*×] |(?<![\^_\\])[-–—+=/,;:*×~<>&]\s*$|(?<!\\)\"")
"""What lies between the dollar signs of `$5+$ 3` or `"$HOME"/$` starts or ends like this."""
PRICE_RANGE = re.compile(r"[\d.,]+[kKM]?[-–—~][\d.,]+[kKM]?")
PROSE = re.compile(
    r"(?<![\^_])\d\s+\w|[^\W\d_]{2}[,.;:!?]?\s+\w|\w[,.;:!?%]?\s+[^\W\d_]{2}|[^\W\x00-\u03ff]{2}"
)
"""Words beside other words or numbers, which a formula would run together."""


def maths_plugin(markdown: MarkdownIt) -> None:
    interrupts = ["paragraph", "blockquote", "list"]
    markdown.block.ruler.before("table", "maths", _block, {"alt": interrupts})
    markdown.inline.ruler.before("escape", "maths", _inline)
    markdown.add_render_rule("maths", _render)


def formula_at(text: str, start: int, end: int) -> re.Match[str] | None:
    """The formula that starts there, within a line of text."""
    match = DISPLAY.match(text, start, end) or INLINE.match(text, start, end)
    if not match:
        return None
    latex = match[str(match.lastgroup)]
    match match.lastgroup:
        case "brackets":  # `\[1\]` may be an escaped citation.
            is_formula = latex[0].isspace() or bool(MATHS_SIGN.search(latex))
        case "spaced":  # `$ 5 - 6 $` may be an amount.
            is_formula = bool(MATHS_SIGN.search(latex)) and not _might_be_prices(latex)
        case "dollars" | "tight":
            is_formula = not _might_be_prices(latex)
        case _:
            is_formula = True
    return match if is_formula else None


def _might_be_prices(between: str) -> bool:
    """Whether two dollar signs with this between them could be currency marks."""
    between = TEXT.sub(r"\\text", between)
    depth = 0
    for character in between:  # The two kinds count as one, since `[0, 1)` is an interval.
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            return True
    if depth or INCOMPLETE.search(between) or PRICE_RANGE.fullmatch(between):
        return True
    return not COMMAND.search(between) and bool(PROSE.search(between))


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, which may begin with `-` or `=` without being Markdown."""
    openers = ("$$", r"\[", r"\begin{")
    if not state.src.startswith(openers, state.bMarks[start] + state.tShift[start]):
        return False
    text = state.getLines(start, min(end, start + MAX_LINES), state.blkIndent, False).lstrip()
    match = DISPLAY.match(text)
    if not match or text[match.end() :].partition("\n")[0].strip():
        return False
    # Delimiters with a line to themselves are no prices, whatever lies between them.
    if not match[0][2:].lstrip(" ").startswith("\n") and not formula_at(text, 0, len(text)):
        return False
    if not silent:
        _fill(state.push("maths", "math", 0), match)
        state.line = start + match[0].count("\n") + 1
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    if not (match := formula_at(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        _fill(state.push("maths", "math", 0), match)
    state.pos = match.end()
    return True


def _fill(token: Token, match: re.Match[str]) -> None:
    token.markup, token.content = match[0], match[str(match.lastgroup)]
    token.meta["display"] = match.re is DISPLAY


def _render(_: Any, tokens: Sequence[Token], index: int, __: Any, environment: Any) -> str:
    """What can't be typeset is shown as it was written."""
    token = tokens[index]
    if time.thread_time() < environment["deadline"]:
        with suppress(CannotTypeset):
            return to_mathml(token.content, token.meta["display"])
    source = f"<code>{escape(token.markup)}</code>"
    return f"<p>{source}</p>\n" if token.block else source
