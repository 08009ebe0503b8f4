"""A model's Markdown as HTML that is safe to show: no script, no style, nothing that loads."""

from collections.abc import Sequence
from html import escape
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token

TAGS = {
    *("p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "a", "ul", "ol", "li"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
}


def _image_as_link(_: Any, tokens: Sequence[Token], at: int, *__: Any) -> str:
    image = tokens[at]
    return f'<a href="{escape(str(image.attrs["src"]))}">{escape(image.content or "image")}</a>'


_markdown = MarkdownIt("js-default", {"breaks": True})  # This preset leaves HTML as text.
_markdown.add_render_rule("image", _image_as_link)
_cleaner = nh3.Cleaner(
    tags=TAGS,
    attributes={"a": {"href"}, "ol": {"start"}},
    url_schemes={"http", "https", "mailto"},
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def to_html(text: str) -> str:
    return _cleaner.clean(_markdown.render(text))
