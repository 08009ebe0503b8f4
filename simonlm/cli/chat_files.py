"""The files of `simonlm chat --image` and `--file`, as the start of a user's message."""

import base64
from pathlib import Path

from simonlm.attachments import attach, join_text
from simonlm.errors import BadRequest
from simonlm.request import Message
from simonlm.userfiles import decode, expand_home


def attached_files(images: list[Path], files: list[Path], max_bytes: int) -> Message:
    texts, attachments = [], []
    for path in (*images, *files):
        data, is_image = _read(path, max_bytes), path in images
        attachment = attach(
            base64.b64encode(data).decode(),
            kind="image" if is_image else "file",
            name=path.name,
            param=str(path),
        )
        if is_image or attachment.kind in ("image", "pdf") or "\0" in (text := decode(data)):
            texts.append(attachment.marker)
            attachments.append(attachment)
        else:
            texts += [path.name, text]
    return Message(
        "user", join_text(texts), attachments=tuple(attachments), has_documents=bool(files)
    )


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadRequest(f"can't read {path}: {error.strerror}; check the path") from None
    if not data:
        raise BadRequest(f"{path} is empty; name another file")
    if len(data) > max_bytes:
        raise BadRequest(f"{path} is over {max_bytes:,} bytes; send less or raise max_body_bytes")
    return data
