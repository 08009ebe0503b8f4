"""The image, audio and file blocks of every dialect and SDK, as `Attachment`s."""

from simonlm.attachments import attach
from simonlm.request import Attachment, Json

ATTACHMENT_KINDS = {
    **dict.fromkeys(["image", "image_url", "input_image", "image-data"], "image"),
    "computer_screenshot": "image",
    **dict.fromkeys(["audio", "input_audio", "audio_url"], "audio"),
    **dict.fromkeys(["video", "video_url"], "video"),
    **dict.fromkeys(["document", "file", "input_file", "file-data", "media", "resource"], "file"),
}
"""Each block's `type`, with the kind that it holds unless its content shows another."""
CONTENT_KEYS = ("file_data", "data", "base64", "blob", "url", "image_url", "file_url", "image")
MEDIA_TYPE_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")
MAX_NAME_CHARACTERS = 200


def to_attachment(block: Json) -> Attachment | None:
    """None if the block is of another type, or names no content."""
    if not (isinstance(block_type := block.get("type"), str) and block_type in ATTACHMENT_KINDS):
        return None
    fields = dict(block)
    for key in (block_type, "source", "file", "image_url"):
        if isinstance(inner := block.get(key), dict):
            fields |= inner

    def text(*keys: str) -> str:
        values = (fields.get(key) for key in keys)
        return next((value for value in values if value and isinstance(value, str)), "")

    content, file_id = text(*CONTENT_KEYS), text("file_id")
    if not (content or file_id):
        return None
    name, media_type = (
        text("filename", "title", "uri")[:MAX_NAME_CHARACTERS],
        text(*MEDIA_TYPE_KEYS),
    )
    if block_type == "input_audio":
        media_type = f"audio/{text('format') or 'wav'}"
    kind = ATTACHMENT_KINDS[block_type]
    return attach(content, media_type, kind, name=name, detail=text("detail"), file_id=file_id)
