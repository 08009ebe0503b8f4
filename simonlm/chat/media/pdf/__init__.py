"""Reading a PDF's text and drawing its pages, with PDFium. This runs in the sandbox.

PDFium gives characters and their boxes. `spans` joins them, `annotations` adds what was filled in,
`layout` puts both in reading order, and `figures` says whether the text can stand for the page.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pypdfium2

from simonlm.chat.media.pdf.annotations import read_annotations
from simonlm.chat.media.pdf.figures import FigureFinder
from simonlm.chat.media.pdf.layout import page_text
from simonlm.chat.media.pdf.spans import read_text
from simonlm.chat.media.pdf.tables import RecentTables
from simonlm.chat.media.pictures import Band, Size, scaled
from simonlm.chat.sandbox import restart_time_limit
from simonlm.errors import BadRequest

PIXELS_PER_POINT = 150 / 72
MAX_PAGE_EDGE_PIXELS = 4096
MAX_CHARACTERS = 2**24


class Page(NamedTuple):
    text: str
    size: Size | None
    """The size to draw it at, if its text can't stand for it."""


def read_pages(data: bytes, max_pages: int) -> list[Page]:
    with _opened(data) as document:
        if len(document) > max_pages:
            raise BadRequest(
                f"it has {len(document):,} pages and the limit is {max_pages:,}; "
                "send a part of it or raise max_pdf_pages"
            )
        pages, characters, figures, tables = [], 0, FigureFinder(), RecentTables()
        for index in range(len(document)):
            restart_time_limit()  # The sandbox's parent still limits the whole call.
            page = document[index]
            pages.append(_read_page(page, figures, tables))
            page.close()
            tables.end_page()
            if (characters := characters + len(pages[-1].text)) > MAX_CHARACTERS:
                raise BadRequest(f"it has over {MAX_CHARACTERS:,} characters; send a part of it")
        return pages


def page_pixels(data: bytes, index: int, band: Band, size: Size) -> bytes:
    with _opened(data) as document:
        page = document[index]
        image = page.render(scale=_scale(page)).to_pil().convert("RGB")
        return scaled(image, band, size).tobytes()


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    try:
        with pypdfium2.PdfDocument(data) as document:
            if document.get_formtype():
                # `init_forms` would log advice for every XFA form, which it reads as an AcroForm.
                document.get_formtype = lambda: pypdfium2.raw.FORMTYPE_ACRO_FORM
                document.init_forms()
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise BadRequest("the PDF is encrypted; save a copy without a password") from None
        raise BadRequest("it is damaged or not a PDF; save it again") from None


def _read_page(page: Any, figures: FigureFinder, tables: RecentTables) -> Page:
    # `read_text` may turn the page.
    width, height = (max(1, round(side * _scale(page))) for side in page.get_size())
    text = read_text(page)
    annotations = read_annotations(page, text)
    needs_picture = text.is_garbled or annotations.has_drawing or figures.has_figure(page, text)
    return Page(page_text(text, annotations, tables), (width, height) if needs_picture else None)


def _scale(page: Any) -> float:
    return min(PIXELS_PER_POINT, MAX_PAGE_EDGE_PIXELS / float(max(page.get_size())))
