"""Markdown rules that typeset LaTeX as MathML, and leave prices, products and paths alone."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import Any
from xml.etree.ElementTree import tostring

from latex2mathml.commands import MATRICES
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_CHARACTERS = 4000
MAX_LINES = 100
BODY = rf"(?:\\.|[^\\$`]){{1,{MAX_CHARACTERS}}}?"
DISPLAY = re.compile(rf"\$\$(?P<dollars>{BODY})\$\$|\\\[(?P<brackets>{BODY})\\\]", re.DOTALL)
# As in Pandoc, `$` opens before a non-space and closes after one. So "$5 and $10" is no formula.
INLINE = re.compile(
    rf"\\\((?P<brackets>{BODY})\\\)"
    rf"|(?<![A-Za-z0-9$])\$(?:(?P<tight>(?!\s){BODY}(?<!\s))|(?P<spaced> {BODY} ))\$"
    r"(?![A-Za-z0-9$])",
    re.DOTALL,
)
LOOKS_LIKE_MATHS = re.compile(r"[\\^_=+]")
MACRO = re.compile(r"\\(def|let|(re)?newcommand|newenvironment|DeclareMathOperator)")
"""A few nested macros can expand to gigabytes."""
UNFINISHED = re.compile(r"(?<![\^_\\])[-+=/,:]\s*$")
"""What lies between the dollar signs of `$ 5 + $ 3` or `${HOME}/${USER}` ends like this."""
ENVIRONMENT = re.compile(r"(\\(?:begin|end))\{([^{}]*)\}")
ENVIRONMENT_ALIASES = {"aligned": "align*", "gathered": "matrix", "equation": "matrix"}
OPERAND = "A-Za-z0-9À-ÖØ-öø-ɏΑ-ω²³"
PRODUCT = re.compile(rf"(?<=[{OPERAND})\]])\*(?=[{OPERAND}(])|(?<=[{OPERAND})])\*\*(?=[0-9(])")
POWER = re.compile(rf"(?<=[{OPERAND})])\*\*(?=[{OPERAND}])")
WINDOWS_PATH = re.compile(r"((?<=\b[A-Za-z]:)\\|(?<!\S)\\\\(?=\w))[^\s`*]*")

TAGS = {
    *("math", "mi", "mn", "mo", "ms", "mtext", "mspace", "mrow", "mfrac", "msqrt", "mroot"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd"),
    *("mstyle", "mpadded", "mphantom", "menclose"),
}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "stretchy", "fence", "form"),
    *("accent", "linethickness", "movablelimits", "columnalign", "minsize", "maxsize"),
}


def maths_plugin(markdown: MarkdownIt) -> None:
    interrupts = ["paragraph", "reference", "blockquote", "list"]
    markdown.block.ruler.before("fence", "maths", _block, {"alt": interrupts})
    markdown.inline.ruler.before("escape", "maths", _inline)
    markdown.inline.ruler.before("escape", "verbatim", _verbatim)
    markdown.add_render_rule("maths", _render)


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, which may begin with `-` or `=` without being Markdown."""
    if not state.src.startswith(("$$", r"\["), state.bMarks[start] + state.tShift[start]):
        return False
    text = state.getLines(start, min(end, start + MAX_LINES), state.blkIndent, False).lstrip()
    match = DISPLAY.match(text)
    if not match or text[match.end() :].partition("\n")[0].strip():
        return False
    if not silent:
        _fill(state.push("maths", "math", 0), match, "block")
        state.line = start + match[0].count("\n") + 1
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    display = DISPLAY.match(state.src, state.pos, state.posMax)
    if not (match := display or INLINE.match(state.src, state.pos, state.posMax)):
        return False
    body = match[str(match.lastgroup)]
    # `\[1\]` may be an escaped citation, `$ 5 or 6 $` two amounts and `($$) or ($$$)` two ratings.
    is_one_symbol = match.lastgroup == "dollars" and body.strip().isalnum()
    is_ambiguous = match.lastgroup == "spaced" or (display and not is_one_symbol)
    if is_ambiguous and not LOOKS_LIKE_MATHS.search(body):
        return False
    if match.lastgroup in ("tight", "spaced") and UNFINISHED.search(body):
        return False
    if not silent:
        _fill(state.push("maths", "math", 0), match, "block" if display else "inline")
    state.pos = match.end()
    return True


def _verbatim(state: StateInline, silent: bool) -> bool:
    r"""The asterisks of `2*3*4` are no emphasis, and the backslashes of `C:\.ssh` no escapes."""
    match = PRODUCT.match(state.src, state.pos) or WINDOWS_PATH.match(state.src, state.pos)
    may_close_emphasis = state.delimiters and state.delimiters[-1].open
    if not match and not may_close_emphasis:
        match = POWER.match(state.src, state.pos)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _fill(token: Token, match: re.Match[str], display: str) -> None:
    token.markup, token.content, token.info = match[0], match[str(match.lastgroup)], display


def _render(_: Any, tokens: Sequence[Token], index: int, __: Any, environment: Any) -> str:
    """What can't be typeset is shown as it was written."""
    token = tokens[index]
    if not MACRO.search(token.content) and time.thread_time() < environment["deadline"]:
        with suppress(Exception):  # The library's errors have no common base class.
            return _mathml(token.content, token.info)
    return f"<code>{escape(token.markup)}</code>"


def _mathml(latex: str, display: str) -> str:
    braces = re.findall(r"\\.|[{}]", latex)
    if braces.count("{") != braces.count("}"):
        raise ValueError("a brace is unmatched, which the library would pass over")
    # A model's `20%` is a percentage, never the start of a comment.
    latex = re.sub(r"(?<!\\)%", r"\\%", ENVIRONMENT.sub(_known_environment, latex))
    # The library's own serialiser would turn `\text{<b>}` into a tag. Its tree holds symbols as
    # character references, so only those are restored.
    xml = tostring(convert_to_element(latex, display=display), encoding="unicode")
    return xml.replace("&amp;#x", "&#x")


def _known_environment(match: re.Match[str]) -> str:
    """The library runs an unknown environment's rows together, with no error."""
    name = ENVIRONMENT_ALIASES.get(match[2], match[2])
    if f"\\{name}" not in MATRICES:
        raise ValueError(f"unknown environment {name}")
    return f"{match[1]}{{{name}}}"
