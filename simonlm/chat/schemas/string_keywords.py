"""JSON Schema's `pattern` and `format` keywords, for both the grammar and validation."""

import functools
import ipaddress
import re
from collections.abc import Callable

import idna
import regex
from llguidance import regex_to_lark

PATTERN_TIMEOUT_SECONDS = 1.0
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# JSON Schema uses ECMAScript's regular expressions, in which these classes match only ASCII.
_ASCII_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR_MINUTE})"
_HEX = "[0-9a-f]"
FORMAT_PATTERNS = {
    # llguidance's built-in formats allow 29 February in any year and a leap second in any minute.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    # Pydantic names the version in a UUID's format, as in `uuid4`.
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(10)
    },
}
"""The patterns that a grammar uses in place of formats."""
WITHOUT_LOOKAHEAD = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^-?[0-9]+(\.[0-9]+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$"
    ),
}
"""Narrower patterns for Pydantic's Decimal and Zod's email, since llguidance has no lookahead."""

_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]++"
_EMAIL = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*+")@(?P<domain>.*)'
_URI_CHARACTER = r"[\w.~!$&'()*+,;=-]|%[0-9a-f]{2}"
_URI = (
    r"[a-z][a-z0-9+.-]*:"
    rf"(//(({_URI_CHARACTER}|:)*+@)?(\[(?P<address>[^\]]*)\]|({_URI_CHARACTER})*+)(:\d*)?(?=[/?#]|\Z)"
    rf"|(?!//))({_URI_CHARACTER}|[:@/?])*+(#({_URI_CHARACTER}|[:@/?])*+)?"
)


def matches(pattern: str, text: str) -> bool:
    """Search with `regex`, since `re` has no timeout and holds the GIL while it backtracks."""
    return bool(_compiled(pattern).search(text, timeout=PATTERN_TIMEOUT_SECONDS, concurrent=True))


@functools.lru_cache(256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    parts = []
    for token in _PATTERN_TOKEN.findall(pattern):
        if token == "$":  # Python's `$` also matches before a final newline.
            token = r"\Z"
        elif token in _ASCII_CLASSES:
            token = f"[{_ASCII_CLASSES[token]}]"
        elif token.lower() in _ASCII_CLASSES:
            token = f"[^{_ASCII_CLASSES[token.lower()]}]"
        elif token.startswith("["):
            token = re.sub(r"(\\.)(-?)", _class_member, token)
        parts.append(token)
    return regex.compile("".join(parts))


def _class_member(escape: re.Match[str]) -> str:
    r"""Expand `\d` or `\w` inside brackets. A hyphen after one, as in `[\w-.]`, is literal."""
    if escape[1] not in _ASCII_CLASSES:
        return escape[0]
    return _ASCII_CLASSES[escape[1]] + re.escape(escape[2])


def search_regex(pattern: str) -> str:
    """Return a Lark regular expression for the whole of any text that contains the pattern.

    The result doesn't compile if the pattern has an anchor inside a group.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for branch in branches:
        if branch[:1] != ["^"]:
            branch.insert(0, "(?s:.*)")
        if branch[-1] != "$":
            branch.append("(?s:.*)")
    return f"/{regex_to_lark('|'.join(map(''.join, branches)), 'dw')}/"


def _fullmatch(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE)


def _is_time(text: str) -> bool:
    if text[5:8] != ":60":
        return bool(_fullmatch(_TIME, text))
    if not _fullmatch(_TIME, f"{text[:6]}59{text[8:]}"):
        return False
    # A leap second can only end the last minute of a day in UTC.
    minutes = int(text[:2]) * 60 + int(text[3:5])
    if text[-1] not in "zZ":
        minutes -= int(text[-6:-3]) * 60 + int(text[-6] + text[-2:])
    return minutes % (24 * 60) == 24 * 60 - 1


def _is_ip_address(text: str, version: int) -> bool:
    try:
        return "%" not in text and ipaddress.ip_address(text).version == version
    except ValueError:
        return False


def _is_hostname(text: str) -> bool:
    labels = text.split(".")
    if len(text) > 253 or not all(_fullmatch(_LABEL, label) for label in labels):
        return False
    try:
        return all(idna.decode(label) for label in labels if label.lower().startswith("xn--"))
    except UnicodeError:
        return False


def _is_email(text: str) -> bool:
    if not (match := _fullmatch(_EMAIL, text)):
        return False
    if address := _fullmatch(r"\[(IPv6:)?(.*)\]", match["domain"]):
        return _is_ip_address(address[2], 6 if address[1] else 4)
    return _is_hostname(match["domain"])


def _is_uri(text: str) -> bool:
    if not (match := _fullmatch(_URI, text)):
        return False
    address = match["address"]
    future = r"v[0-9a-f]+\.[\w.~!$&'()*+,;=:-]+"
    return address is None or _is_ip_address(address, 6) or bool(_fullmatch(future, address))


FORMAT_CHECKS: dict[str, Callable[[str], object]] = {
    **{name: functools.partial(_fullmatch, pattern) for name, pattern in FORMAT_PATTERNS.items()},
    "time": _is_time,
    "date-time": lambda text: _fullmatch(_DATE + "T", text[:11]) and _is_time(text[11:]),
    "duration": functools.partial(_fullmatch, _DURATION),
    "email": _is_email,
    "hostname": _is_hostname,
    "ipv4": lambda text: _is_ip_address(text, 4),
    "ipv6": lambda text: _is_ip_address(text, 6),
    "uri": _is_uri,
    "uuid": functools.partial(_fullmatch, _UUID),
}
"""The check for each enforced format. Any other format is only an annotation."""
