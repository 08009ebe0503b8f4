"""Content parts with pictures and PDFs."""

import io

from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from scripts.pictures import data_url, drawn, saved

READ = "What word is written in this image?"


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


def pdf_part(data, name="gate.pdf"):
    file = {"filename": name, "file_data": data_url(data, "application/pdf")}
    return {"type": "file", "file": file}
