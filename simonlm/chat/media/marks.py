"""Images in a prompt's text. A secret mark stands for each, until the prompt is tokenised."""

import re
import secrets
from collections.abc import Sequence

from simonlm.engine.images import TokenisedImage

# Digits pass unchanged through every filter that a template may apply.
_SECRET = str(10**18 + secrets.randbelow(10**18))
IMAGE_MARK = re.compile(rf"{_SECRET}([0-9]{{6}})")

Images = Sequence[TokenisedImage]
"""A request's images. A mark holds an index into them."""


def image_mark(index: int) -> str:
    return f"{_SECRET}{index:06}"


def marked_images(text: str, images: Images) -> list[TokenisedImage]:
    return [images[int(index)] for index in IMAGE_MARK.findall(text)] if images else []
