"""Markdown rules that keep as written what CommonMark would swallow, but a reader needs.

A model seldom escapes anything. So its `2*3*4`, `> 50%`, `f[0](x)` and `\\d+\\.` are text, and a
list's `-` and `+` may be signs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from simonlm.api.page import maths

AMOUNT = r"[-+−]?\p{Sc}?\.?\d"
# Chinese, Japanese, Korean and Thai put no space before or after an emphasised word.
OPERAND = r"[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}ー]]"
NO_OPENER = regex.compile(
    rf"(?<={OPERAND}|[)\]}}%°])[*_~]|(?<=[\p{{Sc}}/.=+^<])[*_](?!\*)"  # It starts no word.
    r"|(?<=\d )\*\d|\*[./,)]|\*\*/\*|__",  # It is a product, a glob or a name like `__init__`.
    regex.V1,
)
NO_CLOSER = regex.compile(
    rf"(?<=\S)\*(?:{OPERAND}|\(|{AMOUNT})|\*\*[\d(]|(?<=/)\*(?!\*)",
    regex.V1,
)
ESCAPED = "$*_`|#~"
WINDOWS_PATH = re.compile(r"((?<=\b[A-Za-z]:)\\|(?<!\S)\\\\(?=\w))[^\s`*]*")
NO_QUOTE = regex.compile(rf">>>|>=|> ?(?!\d+[.)] ){AMOUNT}")
STARTS_WITH_AMOUNT = regex.compile(AMOUNT)
DOUBLE_RULE = re.compile(r"={3,}\s*")
ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
DESTINATION = re.compile(rf"\]\(<?(?:{ADDRESS.pattern})(?:[^\s()]|\([^\s()]*\))*\)", re.IGNORECASE)
BAR = re.compile(r"(?<!\\)\|")
CELL_PART = re.compile(r"`[^`]+`|\\\||.")


def literal_plugin(markdown: MarkdownIt) -> None:
    # These would hide `[1]: 42`, turn `&lt;` into `<`, and take a sum's line for a heading's.
    markdown.disable(["reference", "entity", "lheading"])
    interrupts = ["paragraph", "blockquote", "list"]
    markdown.block.ruler.at("blockquote", _blockquote, {"alt": interrupts})
    markdown.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    markdown.block.ruler.after("hr", "double_rule", _double_rule, {"alt": interrupts})
    markdown.inline.ruler.at("escape", _backslash)
    markdown.inline.ruler.at("emphasis", _around_words(rules_inline.emphasis.tokenize))
    markdown.inline.ruler.at("strikethrough", _around_words(rules_inline.strikethrough.tokenize))
    markdown.inline.ruler.at("link", _to_an_address(rules_inline.link))
    markdown.inline.ruler.at("image", _to_an_address(rules_inline.image))
    markdown.core.ruler.push("bullets", _bullets)
    markdown.add_render_rule("list_item_open", _item_with_marker)
    markdown.add_render_rule("list_item_close", lambda *_: "</div></li>\n")
    markdown.validateLink = lambda url: bool(ADDRESS.match(url))  # type: ignore[method-assign]
    markdown.normalizeLinkText = lambda link: link  # type: ignore[method-assign]


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _blockquote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """`> 50%` is a comparison, and `>>>` is Python's prompt."""
    if NO_QUOTE.match(_line(state, start)):
        return False
    return rules_block.blockquote(state, start, end, silent)


def _double_rule(state: StateBlock, start: int, _: int, silent: bool) -> bool:
    """A line of `=` is drawn as a line, as one of `-` is."""
    if not DOUBLE_RULE.fullmatch(_line(state, start)):
        return False
    if not silent:
        state.push("hr", "hr", 0)
        state.line = start + 1
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """GFM drops the cells that the header lacks. Here they stay, in the row's last cell."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for number, cells in rows.items():
        row = _line(state, number).strip().removeprefix("|")
        row = row if row.endswith(r"\|") else row.removesuffix("|")
        texts = BAR.split(row)
        if len(texts) > len(cells):
            texts = _split_between_spans(row, state)
        texts[len(cells) - 1 :] = ["|".join(texts[len(cells) - 1 :])]
        for index, cell in enumerate(cells):
            cell.content = _cell_content(texts[index].strip(), state) if index < len(texts) else ""
    return True


def _spans(text: str, state: StateBlock) -> Iterator[re.Match[str]]:
    """The formulas, code spans, escaped bars and other single characters of a table's text."""
    position = 0
    while position < len(text):
        state.env["check_limits"](state)
        formula = maths.formula_at(text, position, len(text)) if text[position] in "$\\" else None
        span = formula or CELL_PART.match(text, position)
        assert span
        yield span
        position = span.end()


def _split_between_spans(row: str, state: StateBlock) -> list[str]:
    """Splits a row at its bars, except those within code or a formula, such as `$P(A|B)$`."""
    bars = [span.start() for span in _spans(row, state) if span[0] == "|"]
    return [row[start + 1 : end] for start, end in pairwise([-1, *bars, len(row)])]


def _cell_content(text: str, state: StateBlock) -> str:
    r"""In a formula, `\|` is either a double bar or an escaped one, so its source is shown."""
    if r"\|" not in text:
        return text
    parts = []
    for span in _spans(text, state):
        is_formula = span.re is not CELL_PART
        if is_formula and r"\|" in span[0]:
            parts.append(f"`{span[0]}`")
        else:
            parts.append(span[0].replace(r"\|", "|"))
    return "".join(parts)


def _backslash(state: StateInline, silent: bool) -> bool:
    r"""A backslash goes only where it keeps a character from being markup, as in `\$5`."""
    if state.src[state.pos] != "\\":
        return False
    written = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if path := WINDOWS_PATH.match(state.src, state.pos, state.posMax):
        shown = written = path[0]
    elif len(written) == 2 and written[1] in ESCAPED:
        shown = written[1]
    elif written[1:] in ("\\", "[", "]"):
        shown = written
    else:
        shown = written = "\\"
    if not silent:
        state.pending += shown
    state.pos += len(written)
    return True


InlineRule = Callable[[StateInline, bool], bool]


def _around_words(rule: InlineRule) -> InlineRule:
    """Lets a rule's `*`, `_` or `~~` mark up words, but not parts of a product, glob or name."""

    def narrowed(state: StateInline, silent: bool) -> bool:
        start, first = state.pos, len(state.delimiters)
        if not rule(state, silent):
            return False
        may_open = not NO_OPENER.match(state.src, start)
        may_close = not NO_CLOSER.match(state.src, start)
        for delimiter in state.delimiters[first:]:
            delimiter.open &= may_open
            delimiter.close &= may_close
        return True

    return narrowed


def _to_an_address(rule: InlineRule) -> InlineRule:
    """A link may hide only an address, so `f[0](x)` and a link with a title stay text."""

    def narrowed(state: StateInline, silent: bool) -> bool:
        bracket = state.pos + (state.src[state.pos] == "!")
        if not state.src.startswith("[", bracket):
            return False
        end = state.md.helpers.parseLinkLabel(state, bracket)
        return end >= 0 and bool(DESTINATION.match(state.src, end)) and rule(state, silent)

    return narrowed


def _bullets(state: StateCore) -> None:
    """A list's `*` becomes a bullet, unless it stands before a number and may be a times sign."""
    lists: list[list[int]] = []
    for index, token in enumerate(state.tokens):
        if token.type == "bullet_list_open":
            lists.append([])
        elif token.type == "list_item_open" and token.markup == "*":
            lists[-1].append(index)
        elif token.type == "bullet_list_close":
            items = lists.pop()
            # An item's first text is two tokens on, after the one that opens its paragraph.
            if not any(STARTS_WITH_AMOUNT.match(state.tokens[i + 2].content) for i in items):
                for item in items:
                    state.tokens[item].markup = "•"


def _item_with_marker(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """The marker is text, since a browser would draw one bullet for all, and count by itself."""
    item = tokens[index]
    return f'<li><span class="marker">{escape(item.info + item.markup)} </span><div>'
