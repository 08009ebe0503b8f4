"""A second try at an upstream that has refused a request's images or files."""

from dataclasses import replace

from simonlm.attachments import content_of, needs_vision, replace_attachments
from simonlm.chat.media.documents import UNREAD_PAGE, quoted_pages, unread_pages_warning
from simonlm.chat.sandbox import Sandbox
from simonlm.errors import BadRequest
from simonlm.request import Attachment, ChatRequest
from simonlm.service.upstream.request_body import SPECIAL_TOKEN_START


def with_less_media(
    request: ChatRequest, refusal: BadRequest, sandbox: Sandbox, max_pages: int
) -> ChatRequest:
    """PDFs become their text, and placeholders stand for whatever else the request can spare."""
    from simonlm.chat.media import pdf

    warnings, keeps_images = [], needs_vision(request)

    def reduced(attachment: Attachment) -> list[str | Attachment]:
        if attachment.kind == "image" and keeps_images and not attachment.optional:
            return [attachment]
        if attachment.kind != "pdf" or not attachment.url.startswith("data:"):
            raise refusal
        pages = sandbox(pdf.read_pages, content_of(attachment), max_pages)
        if unread := [index for index, page in enumerate(pages) if page.size]:
            warnings.append(unread_pages_warning(attachment.param, unread, str(refusal)))
        escaped = [(SPECIAL_TOKEN_START.sub(" ", page.text), page.size) for page in pages]
        parts = quoted_pages(attachment.name, escaped)
        return [part if isinstance(part, str) else UNREAD_PAGE for part in parts]

    request = replace_attachments(request, reduced)
    return replace(request, warnings=(*request.warnings, *warnings))
