"""Pictures as people save them reach the model as a viewer shows them."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from scripts.pictures import drawn, saved
from simonlm.attachments import attach, content_of
from simonlm.chat.media import pictures
from simonlm.errors import BadRequest
from tests.support.media import HEIC

WORD = drawn("UP", (160, 90), 60)
GREY = WORD.convert("L").point(lambda value: 40 + value // 2)
LIMIT = 10**6


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(WORD.rotate(90, expand=True), "JPEG", exif=exif)


def on_nothing(colour):
    image = Image.new("RGBA", WORD.size, colour)
    image.putalpha(ImageOps.invert(WORD.convert("L")))
    return image


FILES = {
    "JPEG turned by EXIF": (turned(), WORD),
    "PNG with a cut EXIF": (saved(WORD, exif=b"Exif\0\0II*\0\x08"), WORD),
    "WebP with junk for EXIF": (saved(WORD, "WEBP", exif=b"junk junk junk"), WORD),
    "floats": (saved(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "progressive JPEG": (saved(WORD, "JPEG", progressive=True), WORD),
    "CMYK": (saved(WORD.convert("CMYK"), "JPEG"), WORD),
    "black on transparent": (saved(on_nothing("black")), WORD),
    "white on transparent": (saved(on_nothing("white")), ImageOps.invert(WORD)),
    "grey with alpha": (saved(on_nothing("black").convert("LA")), WORD),
    "a palette with transparency": (saved(on_nothing("black").quantize()), WORD),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "1 bit": (saved(WORD.convert("1", dither=Image.Dither.NONE)), WORD),
    "WebP": (saved(WORD, "WEBP"), WORD),
    "animated GIF": (saved(WORD, "GIF", save_all=True, append_images=[WORD.rotate(180)]), WORD),
    "BMP": (saved(WORD, "BMP"), WORD),
    "TIFF": (saved(WORD, "TIFF"), WORD),
    "HEIC": (HEIC, WORD),
}


@pytest.mark.parametrize("name", FILES)
def test_a_picture_is_decoded_as_it_looks(name):
    data, expected = FILES[name]
    assert pictures.measure(data, LIMIT, 1) == [(0, WORD.size)]
    decoded = np.frombuffer(pictures.pixels(data, 0, (0, 1), WORD.size), np.uint8)
    assert np.abs(decoded - np.asarray(expected.convert("RGB"), int).ravel()).mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_each_orientation_is_undone_as_pillow_undoes_it(orientation, form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(WORD, form, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert pictures.pixels(data, 0, (0, 1), expected.size) == expected.tobytes()


def test_too_many_pixels_are_refused_from_the_header_alone():
    header = saved(Image.new("1", (9000, 9000)))[:100]
    with pytest.raises(BadRequest, match=r"9,000 by 9,000 pixels.*max_image_pixels"):
        pictures.measure(header, LIMIT, 1)


def test_a_format_that_pillow_would_pass_to_another_program_is_refused():
    with pytest.raises(BadRequest, match="not a picture"):
        pictures.measure(saved(WORD, "EPS"), LIMIT, 1)


@pytest.mark.parametrize(
    "written",
    [
        "data:image/png;base64,/9j/4P8+",
        "data:application/octet-stream;charset=utf-8;BASE64,/9j/4P8+",
        " /9j/4P\r\n8+\n",
        "data:image/jpeg;base64,_9j_4P8-",
        "data:image/jpeg;base64,%2F9j%2F4P8%2B",
        "data:image/jpeg,%FF%D8%FF%E0%FF%3E",
    ],
)
def test_base64_is_read_however_it_is_written_and_whatever_its_type(written):
    assert content_of(attach(written)) == b"\xff\xd8\xff\xe0\xff>"


def test_every_page_of_a_tiff_is_read_but_no_thumbnail():
    thumbnail, second = WORD.resize((16, 9)), drawn("DOWN", (200, 100), 40)
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    data = saved(WORD, "TIFF", save_all=True, append_images=[thumbnail, second])
    assert pictures.measure(data, LIMIT, 2) == [(0, WORD.size), (2, second.size)]
    assert pictures.pixels(data, 2, (0, 1), second.size) == second.tobytes()
    with pytest.raises(BadRequest, match=r"over 1 pages.*max_images"):
        pictures.measure(data, LIMIT, 1)
    with pytest.raises(BadRequest, match="200 by 100 pixels"):
        pictures.measure(data, 15_000, 2)
