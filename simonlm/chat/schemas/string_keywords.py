"""JSON Schema's `pattern` and `format` keywords, for both the grammar and validation."""

import functools
import re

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
ENFORCED_FORMATS = {
    *FORMAT_PATTERNS,
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
}
"""Any other format is only an annotation."""
WITHOUT_LOOKAHEAD = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^-?[0-9]+(\.[0-9]+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$"
    ),
}
"""Narrower patterns for Pydantic's Decimal and Zod's email, since llguidance has no lookahead."""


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


def has_format(name: str, text: str) -> bool:
    """Whether `text` has one of the `ENFORCED_FORMATS`, all of which are written in ASCII."""
    if not text.isascii():
        return False
    # `jsonschema_rs` lets punctuation pass for a date's digits, and doesn't know `uuid4`.
    without_leap_second = text.lower().replace(":60", ":59")
    if name in FORMAT_PATTERNS and not matches(FORMAT_PATTERNS[name], without_leap_second):
        return False
    # Python's `jsonschema` takes any text with an @ for an email, and refuses a leap second.
    import jsonschema_rs  # It takes 8 MB, in a process that may never check a format.

    return jsonschema_rs.is_valid({"format": name}, text, validate_formats=True)
