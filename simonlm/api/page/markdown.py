"""Render a model's Markdown as safe HTML: no script, no style, and nothing that loads a URL."""

import re
import time
from collections.abc import Sequence
from html import escape
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token

from simonlm.api.page import maths
from simonlm.api.page.highlighting import CLASSES, highlighted
from simonlm.errors import BadRequest

MAX_CPU_SECONDS = 2
MAX_TOKENS = 100_000
MAX_LINK_CHARACTERS = 2**20
TOO_COMPLEX = "the Markdown is too complex to render; show it as plain text"

ALLOWED_TAGS = {
    *("p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "a", "ul", "ol", "li"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
    *("span", *maths.TAGS),
}
CODE_OR_MATHS = re.compile(rf"`[^`]+`|{maths.INLINE.pattern}")
UNESCAPED_BAR = re.compile(r"(?<!\\)\|")
MAX_REPAIRED_ROW_CHARACTERS = 500
"""Finding a row's formulas takes time quadratic in its length."""
ALIGNMENTS = {"left", "center", "right"}


def _image_as_link(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    image = tokens[index]
    return f'<a href="{escape(str(image.attrs["src"]))}">{escape(image.content or "image")}</a>'


def _fence(_: Any, tokens: Sequence[Token], index: int, __: Any, environment: Any) -> str:
    fence = tokens[index]
    language = "".join(fence.info.split()[:1])[:30]
    code = highlighted(fence.content, language, environment["deadline"])
    return f'<pre data-language="{escape(language)}"><code>{code}</code></pre>\n'


def _aligned_cell(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """The page's security policy allows no `style` attribute."""
    cell = tokens[index]
    alignment = str(cell.attrs.get("style", "")).removeprefix("text-align:")
    return f'<{cell.tag} class="{alignment}">' if alignment else f"<{cell.tag}>"


def _check_limits(state: Any, *_: Any) -> bool:
    """A parser rule that never matches. It runs first at each step, so it can abort the parse."""
    if time.thread_time() > state.env["deadline"] or len(state.tokens) > MAX_TOKENS:
        raise BadRequest(TOO_COMPLEX, "text")
    return False


_markdown = MarkdownIt("js-default", {"breaks": True, "linkify": True})  # It leaves HTML as text.
# The inline rule links what has a scheme. This one would also link `setup.py`, with no deadline.
_markdown.core.ruler.disable("linkify")
_markdown.add_render_rule("image", _image_as_link)
_markdown.add_render_rule("fence", _fence)
_markdown.add_render_rule("th_open", _aligned_cell)
_markdown.add_render_rule("td_open", _aligned_cell)
_markdown.use(maths.maths_plugin)
_markdown.block.ruler.before("table", "limits", _check_limits)
_markdown.inline.ruler.before("text", "limits", _check_limits)
_cleaner = nh3.Cleaner(
    tags=ALLOWED_TAGS,
    attributes={
        **dict.fromkeys(maths.TAGS, maths.ATTRIBUTES),
        **{"a": {"href"}, "ol": {"start"}, "pre": {"data-language"}, "mspace": {"width"}},
    },
    allowed_classes={"span": set(CLASSES), "th": ALIGNMENTS, "td": ALIGNMENTS},
    url_schemes={"http", "https", "mailto"},
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def to_html(text: str) -> str:
    environment = {"deadline": time.thread_time() + MAX_CPU_SECONDS}
    tokens = _markdown.parse(text, environment)
    if repaired := _with_cells_kept(text, tokens):
        tokens = _markdown.parse(repaired, environment)
    # Each use of a reference link, `[x]`, repeats its URL, so a short text can become huge HTML.
    inline = (child for token in tokens for child in token.children or ())
    if sum(len(str(v)) for child in inline for v in child.attrs.values()) > MAX_LINK_CHARACTERS:
        raise BadRequest(TOO_COMPLEX, "text")
    return _cleaner.clean(_markdown.renderer.render(tokens, _markdown.options, environment))


def _with_cells_kept(text: str, tokens: Sequence[Token]) -> str | None:
    """The text with the bars escaped that would make a table drop a row's last cells, if any do.

    A bar in `a|b` or `$P(A|B)$` ends the cell, and GFM drops the cells that the header lacks.
    """
    lines = re.split(r"\r\n?|\n", text)
    columns, changed = 0, False
    for token in tokens:
        if not (token.map and token.type in ("thead_open", "tr_open")):
            continue
        line = lines[token.map[0]]
        cells = len(UNESCAPED_BAR.split(line.strip().strip("|")))
        if token.type == "thead_open":
            columns = cells
        elif cells > columns and len(line) <= MAX_REPAIRED_ROW_CHARACTERS:
            escaped = CODE_OR_MATHS.sub(lambda span: UNESCAPED_BAR.sub(r"\\|", span[0]), line)
            lines[token.map[0]], changed = escaped, True
    return "\n".join(lines) if changed else None
