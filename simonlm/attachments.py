"""A message's images and files: telling their kind, and putting something else in their place."""

import base64
import binascii
import mimetypes
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote_to_bytes

from simonlm.errors import BadRequest
from simonlm.request import Attachment, ChatRequest, Message

PLACEHOLDER = "(an image or a file, which this model can't read)"
MARKER = re.compile("(\ufffc[0-9a-f]{16}\ufffc)")
MARKER_CHARACTERS = 18
MAX_WARNINGS = 4
SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}:")
BASE64_SIGNATURES = {
    "iVBORw0K": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi": "application/pdf",
}
"""How each format begins in base64. Ollama's API gives no media type, and clients get it wrong."""
WEBP_SIGNATURE = re.compile("UklGR.{6}XRUJQ")
UNKNOWN_TYPE = "application/octet-stream"


def attach(content: str, media_type: str = "", kind: Any = "file", **fields: Any) -> Attachment:
    """`content` is a URL or base64. `kind` counts only if neither it nor `media_type` shows one."""
    content = content.strip()
    if not content or (SCHEME.match(content) and content[:5].lower() != "data:"):
        return Attachment(_kind_of(media_type) or kind, content, **fields)
    is_base64 = True
    if content[:5].lower() == "data:":
        header, _, content = content[5:].partition(",")
        media_type, is_base64 = header.partition(";")[0], header.lower().endswith(";base64")
    declared = "" if media_type.lower() == UNKNOWN_TYPE else media_type.lower()[:100]
    by_name = mimetypes.guess_type(fields.get("name", ""))[0]
    media_type = _sniffed_type(content) or declared or by_name or UNKNOWN_TYPE
    url = f"data:{media_type}{';base64' if is_base64 else ''},{content}"
    return Attachment(_kind_of(media_type) or kind, url, **fields)


def content_of(attachment: Attachment) -> bytes:
    header, _, text = attachment.url.partition(",")
    if not header.endswith(";base64"):
        return unquote_to_bytes(text)
    try:
        # Line breaks, missing padding and the URL-safe alphabet all occur in practice.
        return base64.urlsafe_b64decode(unquote_to_bytes(text) + b"==")
    except binascii.Error:
        raise BadRequest("its base64 is cut short or damaged; encode the file again") from None


def attachments_in(request: ChatRequest) -> list[Attachment]:
    return [attachment for message in request.messages for attachment in message.attachments]


def needs_vision(request: ChatRequest) -> bool:
    """Whether a model that can't see must refuse the request."""
    newest = _last_user_message(request)
    attachments = request.messages[newest].attachments if newest is not None else ()
    return any(each.kind == "image" and not each.optional for each in attachments)


def join_text(texts: Iterable[str]) -> str:
    """Put a newline between texts. As in llama-server, none goes beside an attachment."""
    pieces: list[str] = []
    for text in filter(None, texts):
        follows_text = pieces and not MARKER.match(pieces[-1][-MARKER_CHARACTERS:])
        pieces += ["\n", text] if follows_text and not MARKER.match(text) else [text]
    return "".join(pieces)


def segments(message: Message) -> Iterator[str | Attachment]:
    """The message's texts and attachments, in order. One that has no marker comes first."""
    by_marker = {attachment.marker: attachment for attachment in message.attachments}
    pieces = MARKER.split(message.content) if by_marker else [message.content]
    placed = set(pieces)
    yield from (attachment for marker, attachment in by_marker.items() if marker not in placed)
    yield from (by_marker.get(piece, piece) for piece in pieces if piece)


Replacement = Iterable[str | Attachment]


def replace_attachments(
    request: ChatRequest, replacement: Callable[[Attachment], Replacement]
) -> ChatRequest:
    """Put texts or other attachments in place of each one. `replacement` may raise `BadRequest`.

    That refuses the request only if the attachment is in the last user message. Any other becomes
    a placeholder and a warning, since a user can seldom remove it from a conversation.
    """
    if not attachments_in(request):
        return request
    newest, messages, problems = _last_user_message(request), [], []
    for index, message in enumerate(request.messages):
        parts: list[str | Attachment] = []
        for part in segments(message):
            if isinstance(part, str):
                parts.append(part)
                continue
            try:
                parts += list(replacement(part))
            except BadRequest as error:
                if index == newest and not part.optional:
                    raise type(error)(f"`{part.param}`: {error}", part.param) from None
                parts.append(PLACEHOLDER)
                problems.append(f"`{part.param}` was left out: {error}")
        messages.append(_with_parts(message, parts) if message.attachments else message)
    if len(problems) > MAX_WARNINGS:
        problems[:-1] = [f"{len(problems) - 1} earlier images or files were left out"]
    return replace(request, messages=tuple(messages), warnings=(*request.warnings, *problems))


def _with_parts(message: Message, parts: list[str | Attachment]) -> Message:
    text = join_text(part if isinstance(part, str) else part.marker for part in parts)
    attachments = tuple(part for part in parts if not isinstance(part, str))
    return replace(message, content=text, attachments=attachments)


def _last_user_message(request: ChatRequest) -> int | None:
    return max((i for i, m in enumerate(request.messages) if m.role == "user"), default=None)


def _sniffed_type(encoded: str) -> str:
    if WEBP_SIGNATURE.match(encoded):
        return "image/webp"
    return next(
        (kind for start, kind in BASE64_SIGNATURES.items() if encoded.startswith(start)), ""
    )


def _kind_of(media_type: str) -> Any:
    if media_type == "application/pdf":
        return "pdf"
    family = media_type.partition("/")[0]
    return family if family in ("image", "audio", "video") else None
