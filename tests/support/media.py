"""Content parts with pictures and PDFs."""

import base64
import io

from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from scripts.pictures import data_url, drawn, saved

READ = "What word is written in this image?"
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAVdtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABewABAAAAAAAAAUMAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA12lwcnAAAAC4aXBjbwAAAHlodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEA"
    "GEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAsQgEBA3AAAAMAkAAAAwAAAwAeoBQgYfJlupJKa5uAhoMCAAADADIA"
    "AAMAAhBiAAEAB0QBwXKwYkAAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAoAAAAFoAAAAQcGl4aQAAAAAD"
    "CAgIAAAAF2lwbWEAAAAAAAAAAQABBIECAwQAAAFLbWRhdAAAAT8oAa81CNyAXTFEnJEpd9/G0vRCuhIIPFcsyvRKcg99"
    "CREoGwmK+V71N0hhhp8CEPovQSWFfRt9soRS+debMnGRmkQzo4/01SADxKszXPslqvI34Kk0SiPRW7RWvv1dw46lR28r"
    "ps29uMH9f1Avead4Oz1PkwAaFEY8Wm276Yr23xaom894QtCmE8HVJLTB7yrRwDrh0AkDzWwnbPYeN/Euy3pvI+DcrKWh"
    "8fHB+gCcCd8F4JTSCg5aZVUjIJMkTl2KPW3nPinUQO4eNxeCWyY7YwpzcRNuZmXM4cn4ir1mxUambIC3uuBWBmWv0lcV"
    "giYhBZZNW3HK/SMrAgPH+0xvU7zBbJNFOqsUaEicV4KpNBWFyPm7S/Af6LXre2SpDP2+wfLwRDpArfwtDcFU/XD01fwY"
    "KsnELTH2J/MCRuCA"
)
"""`drawn("UP", (160, 90), 60)` as HEIC. The library that we install has no encoder."""


def image_part(image, **more):
    """`image` is a word to draw, a file's bytes, or a URL."""
    if isinstance(image, str) and ":" not in image:
        image = saved(drawn(image))
    url = data_url(image) if isinstance(image, bytes) else image
    return {"type": "image_url", "image_url": {"url": url, **more}}


def text_part(text=READ):
    return {"type": "text", "text": text}


def pdf(*pages, password=None):
    """Each page is a line of text, a picture, or None for a blank one."""
    file = io.BytesIO()
    canvas = Canvas(file, pagesize=(240, 180), encrypt=password)
    for page in pages:
        if isinstance(page, str):
            canvas.setFontSize(6)
            canvas.drawString(10, 100, page)
        elif page:
            canvas.drawImage(ImageReader(page), 0, 0, 240, 180)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def file_part(data, name="a", media_type="application/octet-stream"):
    return {"type": "file", "file": {"filename": name, "file_data": data_url(data, media_type)}}


def pdf_part(data, name="gate.pdf"):
    return file_part(data, name, "application/pdf")
