"""Reading hand-written configuration: text encodings, paths, URLs and "did you mean" hints."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from simonlm.decoding import decode, detect
from simonlm.errors import ConfigError

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
"""What editors save configuration in. It has too few letters to tell one code page from another."""
MAX_RPC_SERVERS = 15
"""ggml schedules a graph over 16 backends at most, and the CPU is one."""


def read_text(path: Path) -> str:
    """The file's text, however an editor saved it: any byte order mark, any line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}; check the path") from None
    # DOS's end-of-file mark would make a short file look binary.
    encoding = detect(data.removesuffix(b"\x1a"), ENCODINGS).encoding
    if "\0" in (text := decode(data, encoding)):
        raise ConfigError(f"{path} is not text in an encoding we know; save it as UTF-8")
    return text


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


def check_rpc_servers(addresses: tuple[str, ...]) -> tuple[str, ...]:
    """Validate a list of HOST:PORT. ggml's RPC backend has no IPv6."""
    for address in addresses:
        parts = re.fullmatch(r"[\w.-]{1,253}:([1-9]\d{0,4})", address, re.ASCII)
        if not parts or int(parts[1]) > 65535:
            raise ValueError("write each as a name or IPv4 address and a port, like 10.0.0.2:50052")
    if len(set(addresses)) < len(addresses):
        raise ValueError("list each server once")
    if len(addresses) > MAX_RPC_SERVERS:
        raise ValueError(f"list at most {MAX_RPC_SERVERS} servers")
    return addresses
