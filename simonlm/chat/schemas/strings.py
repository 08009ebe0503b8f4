"""What `pattern` and `format` mean, to the grammar and to the check afterwards."""

import functools
import ipaddress
import re
from collections.abc import Callable

import idna
import regex
from llguidance import regex_to_lark

PATTERN_SECONDS = 1.0
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# A pattern is ECMAScript's, where these are ASCII.
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR_MINUTE})"
_HEX = "[0-9a-f]"
EXACT_PATTERNS = {
    # llguidance's own allow 29 February in any year, and a leap second in any minute.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    # These are Pydantic's.
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(10)
    },
}
"""The patterns that a grammar uses in place of formats."""

_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LABEL = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]++"
_MAILBOX = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*+")@(?P<domain>.*)'
_URI_CHARACTER = r"[\w.~!$&'()*+,;=-]|%[0-9a-f]{2}"
_URI = (
    r"[a-z][a-z0-9+.-]*:"
    rf"(//(({_URI_CHARACTER}|:)*+@)?(\[(?P<address>[^\]]*)\]|({_URI_CHARACTER})*+)(:\d*)?(?=[/?#]|\Z)"
    rf"|(?!//))({_URI_CHARACTER}|[:@/?])*+(#({_URI_CHARACTER}|[:@/?])*+)?"
)


def matches(pattern: str, text: str) -> bool:
    """`re` can take years over a pattern, and holds the GIL meanwhile, so `regex` runs it."""
    return bool(_compiled(pattern).search(text, timeout=PATTERN_SECONDS, concurrent=True))


@functools.lru_cache(256)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    parts = []
    for token in _PATTERN_TOKEN.findall(pattern):
        if token == "$":  # Python's also matches before a last newline.
            token = r"\Z"
        elif token in _CLASSES:
            token = f"[{_CLASSES[token]}]"
        elif token.lower() in _CLASSES:
            token = f"[^{_CLASSES[token.lower()]}]"
        elif token.startswith("["):
            token = re.sub(r"(\\.)(-?)", _class_member, token)
        parts.append(token)
    return regex.compile("".join(parts))


def _class_member(escape: re.Match[str]) -> str:
    r"""The hyphen in `[\w-.]` is a character and begins no range."""
    if escape[1] not in _CLASSES:
        return escape[0]
    return _CLASSES[escape[1]] + re.escape(escape[2])


def search_regex(pattern: str) -> str:
    """A Lark regular expression for the whole of any text in which the pattern is found.

    It doesn't compile if the pattern has an anchor inside a group.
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


def _whole(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE)


def _is_time(text: str) -> bool:
    if text[5:8] != ":60":
        return bool(_whole(_TIME, text))
    if not _whole(_TIME, f"{text[:6]}59{text[8:]}"):
        return False
    # A leap second can only end the last minute of a day in UTC.
    minutes = int(text[:2]) * 60 + int(text[3:5])
    if text[-1] not in "zZ":
        minutes -= int(text[-6:-3]) * 60 + int(text[-6] + text[-2:])
    return minutes % (24 * 60) == 24 * 60 - 1


def _is_address(text: str, version: int) -> bool:
    try:
        return "%" not in text and ipaddress.ip_address(text).version == version
    except ValueError:
        return False


def _is_hostname(text: str) -> bool:
    labels = text.split(".")
    if len(text) > 253 or not all(_whole(_LABEL, label) for label in labels):
        return False
    try:
        return all(idna.decode(label) for label in labels if label.lower().startswith("xn--"))
    except UnicodeError:
        return False


def _is_email(text: str) -> bool:
    if not (match := _whole(_MAILBOX, text)):
        return False
    if address := _whole(r"\[(IPv6:)?(.*)\]", match["domain"]):
        return _is_address(address[2], 6 if address[1] else 4)
    return _is_hostname(match["domain"])


def _is_uri(text: str) -> bool:
    if not (match := _whole(_URI, text)):
        return False
    address = match["address"]
    future = r"v[0-9a-f]+\.[\w.~!$&'()*+,;=:-]+"
    return address is None or _is_address(address, 6) or bool(_whole(future, address))


FORMATS: dict[str, Callable[[str], object]] = {
    **{name: functools.partial(_whole, pattern) for name, pattern in EXACT_PATTERNS.items()},
    "time": _is_time,
    "date-time": lambda text: _whole(_DATE + "T", text[:11]) and _is_time(text[11:]),
    "duration": functools.partial(_whole, _DURATION),
    "email": _is_email,
    "hostname": _is_hostname,
    "ipv4": lambda text: _is_address(text, 4),
    "ipv6": lambda text: _is_address(text, 6),
    "uri": _is_uri,
    "uuid": functools.partial(_whole, _UUID),
}
"""A test for each format that is enforced. Any other is only an annotation."""
