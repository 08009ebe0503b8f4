"""Reading hand-written configuration: text encodings, paths, URLs and "did you mean" hints."""

import codecs
import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from simonlm.errors import ConfigError


def read_text(path: Path) -> str:
    """The file's text, however an editor saved it: any byte order mark, any line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}; check the path") from None
    if "\0" in (text := decode(data)):
        raise ConfigError(f"{path} is not text in an encoding we know; save it as UTF-8")
    return text


def decode(data: bytes) -> str:
    """Decode by the byte order mark, or else as UTF-8, or else as Notepad's "ANSI"."""
    from bs4.dammit import UnicodeDammit

    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""  # The library warns of an empty file, or decodes its byte order mark as text.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def expand_home(path: str | Path) -> Path:
    """As a shell does, this leaves an unknown `~name` alone, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: Path) -> bool:
    """Like `Path.exists`, but False instead of raising for a forbidden folder or overlong name."""
    return os.path.exists(path)  # noqa: PTH110


def is_same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:
        return False


def nearest(word: str, valid: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in valid}
    return by_lower[difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0)[0]]


def check_url(url: str) -> str:
    """Validate a server's base URL, and return it without a trailing slash."""
    parts = urlsplit(url := url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a whole address, such as http://127.0.0.1:8080")
    if parts.query or parts.fragment or not url.isprintable():
        raise ValueError("leave out all that follows the path")
    return url.rstrip("/")
