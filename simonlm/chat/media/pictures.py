"""Decoding a picture with Pillow, as it looks in a viewer. This runs in the sandbox."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import pi_heif
from PIL import ExifTags, Image, ImageOps, ImageSequence, ImageStat, UnidentifiedImageError

from simonlm.chat.media.sizing import within
from simonlm.errors import BadRequest

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
"""Some of Pillow's other formats start a program, as EPS does Ghostscript."""
DECODER_ERRORS = OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error
LIGHT_LUMINANCE = 200
MAX_JPEG_EDGE = 2048
THUMBNAIL_OR_MASK = 0b101
"""The bits of a TIFF frame's `NewSubfileType` that say that it is not a page."""

Size = tuple[int, int]
Band = tuple[float, float]
"""The top and the bottom of a part of a picture, as fractions of its height."""

Image.MAX_IMAGE_PIXELS = None  # `measure` applies the operator's limit.
pi_heif.register_heif_opener()


def measure(data: bytes, max_pixels: int, max_pages: int) -> list[tuple[int, Size]]:
    """Each page's frame and upright size. Decoding it refuses a broken one at once."""
    pages: list[tuple[int, Size]] = []
    with _opened(data) as image:
        for frame in _page_frames(image):
            if len(pages) == max_pages:
                raise BadRequest(f"it has over {max_pages:,} pages; send fewer or raise max_images")
            if image.width * image.height > max_pixels:
                raise BadRequest(
                    f"it has {image.width:,} by {image.height:,} pixels and the limit is "
                    f"{max_pixels:,} in all; scale it down or raise max_image_pixels"
                )
            pages.append((frame, _upright(image).size))
    return pages


def pixels(data: bytes, frame: int, band: Band, size: Size) -> bytes:
    """A band of a frame that `measure` has passed, scaled to `size`, as RGB."""
    with _opened(data) as stored:
        stored.seek(frame)
        image = _upright(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to 255.
            image = image.convert("I").point(lambda value: value / 257)
        elif image.mode == "F" and ImageStat.Stat(image.convert("L")).extrema[0][1] <= 1:
            image = image.point(lambda value: value * 255)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        image = scaled(image, band, size)
        return (_on_background(image) if mode == "RGBA" else image).tobytes()


def as_jpeg(data: bytes, frame: int, size: Size) -> bytes:
    size = within(size, MAX_JPEG_EDGE)
    output = io.BytesIO()
    Image.frombytes("RGB", size, pixels(data, frame, (0, 1), size)).save(output, "JPEG", quality=90)
    return output.getvalue()


def scaled(image: Image.Image, band: Band, size: Size) -> Image.Image:
    top, bottom = (round(fraction * image.height) for fraction in band)
    box = 0, top, image.width, bottom
    return image.resize(size, Image.Resampling.LANCZOS, box, reducing_gap=3)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise BadRequest(f"it is not a picture that we read; send one of {formats}") from None
    except DECODER_ERRORS as error:
        raise BadRequest(f"the picture is damaged ({error!s:.100}); save it again") from None


def _page_frames(image: Image.Image) -> Iterator[int]:
    """Seek to each page of a TIFF. Other formats' further frames are animation, or depth maps."""
    yield image.tell()
    if image.format == "TIFF":
        for page in islice(ImageSequence.Iterator(image), 1, None):
            if not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
                yield page.tell()


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow turns the picture before it rewrites the EXIF, which fails on many that viewers accept.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _on_background(image: Image.Image) -> Image.Image:
    """Use white, unless what is drawn is so light that white would hide it."""
    alpha = image.getchannel("A")
    drawn = ImageStat.Stat(image.convert("L"), alpha)
    is_light = drawn.count[0] and drawn.extrema[0][0] > LIGHT_LUMINANCE
    background = Image.new("RGB", image.size, "black" if is_light else "white")
    background.paste(image, mask=alpha)
    return background
