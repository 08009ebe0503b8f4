"""Pictures of words, which tests and benchmarks draw for a vision model to read."""

import base64
import io

from PIL import Image, ImageDraw, ImageFont


def drawn(text: str, size: tuple[int, int] = (480, 360), font_size: int = 80) -> Image.Image:
    image = Image.new("RGB", size, "white")
    font, middle = ImageFont.load_default(font_size), (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(image).text(middle, text, "black", font, anchor="mm")
    return image


def saved(image: Image.Image, form: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(data: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
