"""A request's images and files, in forms that an upstream can read."""

import base64
from dataclasses import replace

from simonlm.attachments import attach, content_of, needs_vision, replace_attachments
from simonlm.chat.media.documents import UNREAD_PAGE, quoted_pages, read_in, unread_pages_warning
from simonlm.errors import BadRequest
from simonlm.request import Attachment, ChatRequest, Part
from simonlm.service.file_reading import sandbox
from simonlm.service.upstream.request_body import SPECIAL_TOKEN_START
from simonlm.settings import LimitSettings


def in_common_format(attachment: Attachment, limits: LimitSettings) -> list[Attachment]:
    """Other servers refuse HEIC, and read at most a TIFF's first page, so they get JPEGs."""
    if not attachment.url.startswith(("data:image/hei", "data:image/tiff")):
        return [attachment]
    from simonlm.chat.media import pictures

    data, converted = content_of(attachment), []
    pages = read_in(sandbox, pictures.measure, data, limits.max_image_pixels, limits.max_images)
    for frame, size in pages:
        jpeg = read_in(sandbox, pictures.as_jpeg, data, frame, size)
        page = attach(base64.b64encode(jpeg).decode(), "image/jpeg")
        converted.append(replace(attachment, url=page.url))
    return converted


def with_less_media(request: ChatRequest, refusal: BadRequest, max_pages: int) -> ChatRequest:
    """For a second try: PDFs become text, and placeholders stand for what else can be spared."""
    from simonlm.chat.media import pdf

    warnings, keeps_images = [], needs_vision(request)

    def reduced(attachment: Attachment) -> list[Part]:
        if attachment.kind == "image" and keeps_images and not attachment.optional:
            return [attachment]
        if attachment.kind != "pdf" or not attachment.url.startswith("data:"):
            raise refusal
        pages = read_in(sandbox, pdf.read_pages, content_of(attachment), max_pages)
        if unread := [index for index, page in enumerate(pages) if page.size]:
            warnings.append(unread_pages_warning(attachment.label, unread, str(refusal)))
        escaped = [(SPECIAL_TOKEN_START.sub(" ", page.text), page.size) for page in pages]
        parts = quoted_pages(attachment.name, escaped)
        return [UNREAD_PAGE if isinstance(part, int) else part for part in parts]

    request = replace_attachments(request, reduced)
    return replace(request, warnings=(*request.warnings, *warnings))
