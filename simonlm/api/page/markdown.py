"""A model's Markdown as HTML that is safe to show: no script, no style, nothing that loads."""

import time
from collections.abc import Sequence
from html import escape
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token

from simonlm.errors import BadRequest

CPU_SECONDS = 2
MOST_TOKENS = 100_000
MOST_LINK_CHARACTERS = 2**20
TOO_COMPLEX = "the Markdown is too complex to render; show it as plain text"

TAGS = {
    *("p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "a", "ul", "ol", "li"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
}


def _image_as_link(_: Any, tokens: Sequence[Token], at: int, *__: Any) -> str:
    image = tokens[at]
    return f'<a href="{escape(str(image.attrs["src"]))}">{escape(image.content or "image")}</a>'


def _check_limits(state: Any, *_: Any) -> bool:
    """A rule that matches nothing. The parser tries it first at each step, so it can stop it."""
    if time.thread_time() > state.env["deadline"] or len(state.tokens) > MOST_TOKENS:
        raise BadRequest(TOO_COMPLEX, "text")
    return False


_markdown = MarkdownIt("js-default", {"breaks": True})  # This preset leaves HTML as text.
_markdown.add_render_rule("image", _image_as_link)
_markdown.block.ruler.before("table", "limits", _check_limits)
_markdown.inline.ruler.before("text", "limits", _check_limits)
_cleaner = nh3.Cleaner(
    tags=TAGS,
    attributes={"a": {"href"}, "ol": {"start"}},
    url_schemes={"http", "https", "mailto"},
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def to_html(text: str) -> str:
    environment = {"deadline": time.thread_time() + CPU_SECONDS}
    tokens = _markdown.parse(text, environment)
    # A link's definition is written out again at each use of it.
    inline = (child for token in tokens for child in token.children or ())
    if sum(len(str(v)) for child in inline for v in child.attrs.values()) > MOST_LINK_CHARACTERS:
        raise BadRequest(TOO_COMPLEX, "text")
    return _cleaner.clean(_markdown.renderer.render(tokens, _markdown.options, environment))
