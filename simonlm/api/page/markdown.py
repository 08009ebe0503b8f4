"""Render a model's Markdown as safe HTML: no script, no style, and nothing that loads a URL."""

import time
from collections.abc import Sequence
from html import escape
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token

from simonlm.api.page import mathml
from simonlm.api.page.highlighting import CLASSES, highlighted
from simonlm.api.page.literal import literal_plugin
from simonlm.api.page.maths import maths_plugin
from simonlm.errors import BadRequest

MAX_CPU_SECONDS = 2
MAX_TOKENS = 100_000
MAX_DEPTH = 90
"""The library leaves out, with no error, what is nested 100 levels deep."""
TOO_COMPLEX = "the Markdown is too complex to render; show it as plain text"

BLOCK_TAGS = {"p", "blockquote", "ul", "ol", "table", "h1", "h2", "h3", "h4", "h5", "h6"}
ALLOWED_TAGS = {
    *("br", "hr", "em", "strong", "s", "code", "pre", "a", "li", "div", "span"),
    *("thead", "tbody", "tr", "th", "td", *BLOCK_TAGS, *mathml.TAGS, *mathml.TEXT_TAGS),
}
ALIGNMENTS = {"left", "center", "right"}


def _link_open(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """A link with no text shows its address."""
    address = escape(str(tokens[index].attrs["href"]))
    text = address if tokens[index + 1].type == "link_close" else ""
    return f'<a href="{address}">{text}'


def _image_as_link(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    image = tokens[index]
    address = str(image.attrs["src"])
    return f'<a href="{escape(address)}">{escape(image.content or address)}</a>'


def _fence(_: Any, tokens: Sequence[Token], index: int, __: Any, environment: Any) -> str:
    fence = tokens[index]
    language = "".join(fence.info.split()[:1])[:30]
    code = highlighted(fence.content, language, environment["deadline"])
    return f'<pre data-label="{escape(fence.info.strip())}"><code>{code}</code></pre>\n'


def _check_limits(state: Any, *_: Any) -> bool:
    """A parser rule that never matches. It runs first at each step, so it can abort the parse."""
    is_late = time.thread_time() > state.env["deadline"]
    if is_late or len(state.tokens) > MAX_TOKENS or state.level > MAX_DEPTH:
        raise BadRequest(TOO_COMPLEX, "text")
    return False


_markdown = MarkdownIt("js-default", {"breaks": True, "linkify": True})  # It leaves HTML as text.
# The inline rule links what has a scheme. This one would also link `setup.py`, with no deadline.
_markdown.core.ruler.disable("linkify")
_markdown.add_render_rule("link_open", _link_open)
_markdown.add_render_rule("image", _image_as_link)
_markdown.add_render_rule("fence", _fence)
_markdown.use(maths_plugin).use(literal_plugin)
_markdown.block.ruler.before("maths", "limits", _check_limits)
_markdown.inline.ruler.before("text", "limits", _check_limits)
_cleaner = nh3.Cleaner(
    tags=ALLOWED_TAGS,
    attributes={
        **dict.fromkeys(mathml.TAGS, mathml.ATTRIBUTES),
        **{tag: {"dir"} for tag in BLOCK_TAGS},
        **{"a": {"href"}, "pre": {"data-label"}},
    },
    allowed_classes={"span": {"marker", *CLASSES}, "th": ALIGNMENTS, "td": ALIGNMENTS},
    url_schemes={"http", "https", "mailto"},
    set_tag_attribute_values={"a": {"target": "_blank"}, "code": {"dir": "ltr"}},
)


def to_html(text: str) -> str:
    environment = {"deadline": time.thread_time() + MAX_CPU_SECONDS, "check_limits": _check_limits}
    tokens = _markdown.parse(text, environment)
    for token in tokens:
        # A cell's alignment becomes a class, since the page's security policy allows no `style`.
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")
        # A browser passes over children with a `dir` when it seeks their parent's first letter.
        if token.level == 0 and token.nesting == 1:
            token.attrs["dir"] = "auto"
    return _cleaner.clean(_markdown.renderer.render(tokens, _markdown.options, environment))
