"""A PDF as a model is shown it: its pages' text in quoting tags, each with its number."""

import json
import re
from collections.abc import Iterator, Sequence

CLOSING_TAG = re.compile(r"<(?=/(page|document)>)", re.IGNORECASE)
UNREAD_PAGE = "(This page is a picture, which this model can't read.)"


def quoted_pages(name: str, pages: Sequence[tuple[str, object]]) -> Iterator[str | int]:
    """Each page is its text and whether it is a picture. A picture yields the page's index."""
    yield f"<document name={json.dumps(name, ensure_ascii=False)}>" if name else "<document>"
    for index, (text, is_picture) in enumerate(pages):
        yield f'<page number="{index + 1}">'
        # A space keeps a page's own text from closing the quotation.
        yield CLOSING_TAG.sub("< ", text)
        if is_picture:
            yield index
        yield "</page>"
    yield "</document>"


def unread_pages_warning(param: str, indices: Sequence[int], reason: str) -> str:
    numbers = ", ".join(str(index + 1) for index in indices[:10])
    more = f" and {len(indices) - 10:,} more" if len(indices) > 10 else ""
    return f"`{param}` has a picture for page {numbers}{more}, and {reason}"
