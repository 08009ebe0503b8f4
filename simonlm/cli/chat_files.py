"""The files of `simonlm chat --image` and `--file`, as the start of a user's message."""

import base64
from pathlib import Path

from simonlm.attachments import attach
from simonlm.errors import BadRequest
from simonlm.request import Content
from simonlm.userfiles import expand_home


def attached_files(paths: list[Path], max_bytes: int) -> Content:
    return tuple(
        attach(base64.b64encode(_read(path, max_bytes)).decode(), name=path.name) for path in paths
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
