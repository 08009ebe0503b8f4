"""Turning a file's bytes into text, with chardet."""

import io
from typing import NamedTuple

RARE_ENCODINGS = (
    *("cp1140", "cp500", "cp1026", "cp875", "cp424", "cp273"),
    *("cp737", "cp862", "cp864", "cp856", "cp1006", "hz", "utf-7"),
)
"""EBCDIC, some DOS code pages and two 7-bit schemes, for which short Western texts are mistaken."""
SUPERSETS = {"shift_jis_2004": "cp932", "euc_kr": "cp949", "iso8859-1": "cp1252"}
"""What a browser decodes with when it is given one of these labels."""


class Detected(NamedTuple):
    encoding: str | None
    """None if the bytes are binary, or hold as many control characters as a coloured log does."""
    media_type: str

    @property
    def is_guess(self) -> bool:
        """ASCII and Unicode can be recognised. Any other encoding is only the likeliest one."""
        return not (self.encoding or "utf").lower().startswith(("ascii", "utf"))


def detect(data: bytes, candidates: tuple[str, ...] | None = None) -> Detected:
    import chardet

    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=candidates,
        exclude_encodings=RARE_ENCODINGS,
    )
    return Detected(found["encoding"], found["mime_type"] or "")


def encoding_named(charset: str) -> str | None:
    """The codec for a media type's `charset`, or None if it names none."""
    from chardet.registry import lookup_encoding

    encoding = lookup_encoding(charset)
    return SUPERSETS.get(encoding, encoding) if encoding else None


def decode(data: bytes, encoding: str | None) -> str:
    """Any line ending becomes a newline. A byte order mark and DOS's end-of-file mark are cut."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8", errors="replace").read()
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def guess_warning(label: str, detected: Detected) -> str:
    return (
        f"{label} isn't Unicode, and was read as {detected.encoding}; "
        "if its letters came out wrong, save it as UTF-8"
    )
