"""Highlighting a code block with Pygments, as spans of a few classes that the page colours."""

import time
from html import escape

from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

MAX_CHARACTERS = 20_000
MAX_LINE_CHARACTERS = 1000
"""Some lexers take time quadratic in a line's length, and can't be interrupted within one."""
CLASSES = {
    "comment": (kinds.Comment,),
    "keyword": (kinds.Keyword, kinds.Operator.Word, kinds.Name.Tag, kinds.Generic.Deleted),
    "string": (kinds.String, kinds.Generic.Inserted),
    "number": (kinds.Number, kinds.Name.Constant),
    "name": (kinds.Name.Function, kinds.Name.Class, kinds.Name.Builtin, kinds.Name.Decorator),
}


def highlighted(code: str, language: str, deadline: float) -> str:
    """The code as HTML. It is left plain if its language is unknown, or after `deadline`."""
    if len(code) > MAX_CHARACTERS or max(map(len, code.split("\n"))) > MAX_LINE_CHARACTERS:
        return escape(code)
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return escape(code)
    pieces, texts = [], []
    for kind, text in lexer.get_tokens(code):
        if time.thread_time() > deadline:
            return escape(code)
        name = _class_of(kind)
        pieces.append(f'<span class="{name}">{escape(text)}</span>' if name else escape(text))
        texts.append(text)
    # A few lexers drop or add text, and the page copies what it shows.
    return "".join(pieces) if "".join(texts) == code else escape(code)


def _class_of(kind: "kinds._TokenType") -> str | None:
    for name, group in CLASSES.items():
        if any(kinds.is_token_subtype(kind, parent) for parent in group):
            return name
    return None
