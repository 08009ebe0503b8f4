"""Finds tool calls that a model writes as plain JSON, without its format's tags.

Qwen2.5-Coder has Qwen2.5's template, which asks for `<tool_call>`, but was not trained on that
tag. It writes the same JSON bare, in a code fence or in `<tools>`. Only the finished JSON shows
whether it is a call, so no grammar applies, and text that may be a call is held back until then.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from simonlm.chat.tools.format import dumps

FENCE = "```"
WRAPPERS = {
    "```json": FENCE,
    "```xml": FENCE,
    FENCE: FENCE,
    "<tools>": "</tools>",
    "<function_call>": "</function_call>",
}
"""Each text that may come before a call, with the text that closes it. Wrappers may be nested."""
UNMATCHED_CLOSER = "</tool_call>"
MAX_WRAPPER_DEPTH = 2
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")


class UntaggedCall(NamedTuple):
    name: str
    arguments: str


class _NeedsMore(Exception):
    """The text so far is the start of a call."""


class _NotACall(Exception):
    """The text is not a call, whatever follows it."""


class UntaggedCalls:
    """Splits an answer into text and calls. A call begins a line, outside any other code block."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._line_start = ""
        """The start of the current line, if that line is known to be text."""
        self._in_code_block = False
        self._in_json = False
        """Whether this paragraph has JSON that is not a call, which the next line may continue."""
        self._after_call = False

    def add(self, text: str, final: bool = False) -> list[str | UntaggedCall]:
        """With `final`, no more text follows, so nothing is held back."""
        self._held += text
        found: list[str | UntaggedCall] = []
        while self._held:
            if not self._line_start and not self._in_code_block:
                parser = _Parser(self._held, self._names, final)
                try:
                    found += parser.calls(may_be_bare=not self._is_nested())
                except _NeedsMore:
                    break
                except _NotACall:
                    pass
                else:
                    self._held, self._after_call = self._held[parser.position :], True
                    continue
            if self._after_call:
                self._held, self._after_call = self._held.lstrip(), False
            if text := self._take_line():
                found.append(text)
        return found

    def _is_nested(self) -> bool:
        """Whether the held line is indented, or continues JSON that is not a call."""
        space = self._held[: _end_of(_SPACE, self._held, 0)]
        if space.count("\n") > 1:
            self._in_json = False
        return self._in_json or ("\n" in space and not space.endswith("\n"))

    def _take_line(self) -> str:
        """Release the held text up to the next newline, which is held in case a call follows it."""
        start = 0 if self._line_start else _end_of(_SPACE, self._held, 0)
        end = self._held.find("\n", start)
        if end < 0:
            end = len(self._held)
        text, self._held = self._held[:end], self._held[end:]
        self._line_start = (self._line_start + text[start:])[: len(FENCE)]
        if self._held:
            if self._line_start == FENCE:
                self._in_code_block = not self._in_code_block
            elif self._line_start.startswith(("{", "[")) and not self._in_code_block:
                self._in_json = True
            self._line_start = ""
        return text


class _Parser:
    """Parses the calls at the start of a text. Whitespace is allowed between any two parts."""

    def __init__(self, text: str, names: Collection[str], final: bool) -> None:
        self.position = 0
        self._text, self._names, self._final = text, names, final

    def calls(self, may_be_bare: bool) -> list[UntaggedCall]:
        closers: list[str] = []
        while len(closers) < MAX_WRAPPER_DEPTH and (opener := self._skip(*WRAPPERS)):
            closers.append(WRAPPERS[opener])
        if not closers and not may_be_bare:
            raise _NotACall
        calls = self._json()
        if not closers:
            self._skip(UNMATCHED_CLOSER)
        for closer in reversed(closers):
            while not self._skip(closer) and self._text[self.position :].strip():
                self.position = _end_of(_SEPARATOR, self._text, self.position)
                calls += self._json()
        return calls

    def _json(self) -> list[UntaggedCall]:
        """Parse a call or a list of calls. Checking the first keys early holds less text back."""
        start = _end_of(_SPACE, self._text, self.position)
        self._skip("[")
        self._expect("{")
        if self._expect('"name"', '"arguments"') == '"name"':
            self._expect(":")
            self._expect(*map(dumps, self._names))
            self._expect(",")
            self._expect('"arguments"')
        try:
            value, self.position = json.JSONDecoder(strict=False).raw_decode(self._text, start)
        except (ValueError, RecursionError):
            raise _NotACall if self._final else _NeedsMore from None
        return [self._call(item) for item in (value if isinstance(value, list) else [value])]

    def _call(self, value: Any) -> UntaggedCall:
        match value:
            case {"name": str(name), "arguments": dict(arguments)} if len(value) == 2:
                if name in self._names:
                    try:  # Reject NaN and lone surrogates, which only Python's parser accepts.
                        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                        return UntaggedCall(name, text.encode().decode())
                    except (ValueError, RecursionError):
                        pass
        raise _NotACall

    def _expect(self, *options: str) -> str:
        if found := self._skip(*options):
            return found
        raise _NotACall

    def _skip(self, *options: str) -> str:
        """Move past the first of the options that comes next, and return it."""
        start = _end_of(_SPACE, self._text, self.position)
        for option in options:
            upcoming = self._text[start : start + len(option)]
            if upcoming == option:
                self.position = start + len(option)
                return option
            if option.startswith(upcoming) and not self._final:
                raise _NeedsMore
        return ""


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
