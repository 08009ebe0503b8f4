"""A PDF as a model is shown it: its pages' text in quoting tags, each with its number."""

import json
import re
from collections.abc import Iterator, Sequence

CLOSING_TAG = re.compile(r"<(?=/(page|document)>)", re.IGNORECASE)
NO_TEXT = "(This page has no text.)"


def quoted_pages(name: str, texts: Sequence[str | None]) -> Iterator[str | int]:
    """Yield the document's text. A page that is None yields its index, for the caller to fill."""
    yield f"<document name={json.dumps(name, ensure_ascii=False)}>" if name else "<document>"
    for index, text in enumerate(texts):
        yield f'<page number="{index + 1}">'
        # A space keeps a page's own text from closing the quotation.
        yield index if text is None else CLOSING_TAG.sub("< ", text)
        yield "</page>"
    yield "</document>"


def unread_pages_warning(param: str, indices: Sequence[int], reason: str) -> str:
    numbers = ", ".join(str(index + 1) for index in indices[:10])
    more = f" and {len(indices) - 10:,} more" if len(indices) > 10 else ""
    return f"`{param}` has no text on page {numbers}{more}, and {reason}"
