"""Reading a PDF's text and drawing its pages, with PDFium. This runs in the sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pypdfium2

from simonlm.chat.media.pictures import Band, Size, scaled
from simonlm.errors import BadRequest

PIXELS_PER_POINT = 150 / 72
MAX_PAGE_EDGE_PIXELS = 4096
MAX_CHARACTERS = 2**24
MAX_STAMP_CHARACTERS = 100
"""A scan often has this much text: a page number, or the scanner's name."""
HYPHEN_MARK = "\ufffe"
"""PDFium puts this where it has joined a word that was hyphenated at the end of a line."""


class Page(NamedTuple):
    text: str
    size: Size | None
    """The size to draw it at, if what is on it is not its text."""


def read_pages(data: bytes, max_pages: int) -> list[Page]:
    with _opened(data) as document:
        if len(document) > max_pages:
            raise BadRequest(
                f"it has {len(document):,} pages and the limit is {max_pages:,}; "
                "send a part of it or raise max_pdf_pages"
            )
        pages, characters = [], 0
        for index in range(len(document)):
            page = _page(document, index)
            text = page.get_textpage().get_text_range().replace(HYPHEN_MARK, "")
            text = text.replace("\r\n", "\n").strip()
            if (characters := characters + len(text)) > MAX_CHARACTERS:
                raise BadRequest(f"it has over {MAX_CHARACTERS:,} characters; send a part of it")
            pages.append(Page(text, _size(page) if _is_picture(page, text) else None))
            page.close()
        return pages


def page_pixels(data: bytes, index: int, band: Band, size: Size) -> bytes:
    with _opened(data) as document:
        page = _page(document, index)
        image = page.render(scale=_scale(page)).to_pil().convert("RGB")
        return scaled(image, band, size).tobytes()


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    try:
        with pypdfium2.PdfDocument(data) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise BadRequest("the PDF is encrypted; save a copy without a password") from None
        raise BadRequest("it is damaged or not a PDF; save it again") from None


def _page(document: Any, index: int) -> Any:
    """Flattening makes what is typed into a form part of the page, once that is loaded again."""
    if document.get_formtype():
        pypdfium2.raw.FPDFPage_Flatten(document[index], pypdfium2.raw.FLAT_NORMALDISPLAY)
    return document[index]


def _is_picture(page: Any, text: str) -> bool:
    if not text:
        return next(page.get_objects(), None) is not None
    if len(text) > MAX_STAMP_CHARACTERS:
        return False
    width, height = page.get_size()
    bounds = (each.get_bounds() for each in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(area > width * height / 2)


def _scale(page: Any) -> float:
    return float(min(PIXELS_PER_POINT, MAX_PAGE_EDGE_PIXELS / max(page.get_size())))


def _size(page: Any) -> Size:
    width, height = (max(1, round(points * _scale(page))) for points in page.get_size())
    return width, height
