"""A message's images and files: their content, and putting something else in their place."""

import base64
import binascii
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote_to_bytes

from simonlm.errors import BadRequest
from simonlm.request import Attachment, AttachmentKind, ChatRequest, Message

PLACEHOLDER = "(an image or a file, which this model can't read)"
MARKER = re.compile("(\ufffc[0-9a-f]{16}\ufffc)")
MARKER_CHARACTERS = 18
MAX_WARNINGS = 4
SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}:")
CHARSET = re.compile(r""";\s*charset="?([\w.:-]{1,40})""", re.IGNORECASE)
NOT_BASE64 = re.compile(rb"[^\w+/=\s-]")
MAX_MEDIA_TYPE_CHARACTERS = 200


def attach(content: str, media_type: str = "", kind: Any = "file", **fields: Any) -> Attachment:
    """`content` is a URL or base64. `kind` counts only if the media type shows none."""
    content = content.strip()
    if not content or (SCHEME.match(content) and content[:5].lower() != "data:"):
        return Attachment(kind_of(media_type) or kind, content, **fields)
    is_base64 = True
    if content[:5].lower() == "data:":
        media_type, _, content = content[5:].partition(",")
        is_base64 = media_type.lower().endswith(";base64")
    media_type = media_type[:MAX_MEDIA_TYPE_CHARACTERS].lower()
    charset = found[1] if (found := CHARSET.search(media_type)) else ""
    media_type = re.split("[;,]", media_type)[0] or "application/octet-stream"
    url = f"data:{media_type}{';base64' if is_base64 else ''},{content}"
    return Attachment(kind_of(media_type) or kind, url, charset=charset, **fields)


def kind_of(media_type: str) -> AttachmentKind | None:
    kinds: dict[str, AttachmentKind] = {"image": "image", "audio": "audio", "video": "video"}
    return "pdf" if media_type == "application/pdf" else kinds.get(media_type.partition("/")[0])


def with_media_type(attachment: Attachment, media_type: str) -> Attachment:
    url = re.sub("^data:[^;,]*", f"data:{media_type}", attachment.url, count=1)
    return replace(attachment, kind=kind_of(media_type) or "file", url=url)


def content_of(attachment: Attachment) -> bytes:
    header, _, text = attachment.url.partition(",")
    data = unquote_to_bytes(text)
    if not header.endswith(";base64"):
        return data
    if NOT_BASE64.search(data):
        raise BadRequest("it isn't base64; send the file's content, and not its path")
    try:
        # Line breaks, missing padding and the URL-safe alphabet all occur in practice.
        return base64.urlsafe_b64decode(data + b"==")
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
                    raise type(error)(f"{part.label}: {error}", part.param) from None
                parts.append(PLACEHOLDER)
                problems.append(f"{part.label} was left out: {error}")
        messages.append(_with_parts(message, parts) if message.attachments else message)
    warnings = (*request.warnings, *newest_warnings(problems, "were left out"))
    return replace(request, messages=tuple(messages), warnings=warnings)


def newest_warnings(warnings: list[str], summary: str) -> list[str]:
    """Many warnings about files become a count and the last one."""
    if len(warnings) <= MAX_WARNINGS:
        return warnings
    return [f"{len(warnings) - 1} earlier images or files {summary}", warnings[-1]]


def _with_parts(message: Message, parts: list[str | Attachment]) -> Message:
    text = join_text(part if isinstance(part, str) else part.marker for part in parts)
    attachments = tuple(part for part in parts if not isinstance(part, str))
    return replace(message, content=text, attachments=attachments)


def _last_user_message(request: ChatRequest) -> int | None:
    return max((i for i, m in enumerate(request.messages) if m.role == "user"), default=None)
