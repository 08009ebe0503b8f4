"""Reading a call while it is written.

A format's reader is a generator that reads on as if the text were all there. Where it isn't yet,
the method that it called yields, and goes on when more has come.
"""

import json
import re
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]

_TOKENS = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallParser:
    def __init__(self) -> None:
        self.name: str | None = None
        self.unread = ""
        self._arguments: list[str] = []

    def emit(self, json_text: str) -> None:
        self._arguments.append(json_text)

    def emit_value(self, value: Any) -> None:
        self.emit(json.dumps(value, ensure_ascii=False))

    def take_arguments(self) -> str:
        text, self._arguments = "".join(self._arguments), []
        return text

    def sees(self, text: str) -> Steps[bool]:
        """Whether `text` comes next."""
        while len(self.unread) < len(text) and text.startswith(self.unread):
            yield
        return self.unread.startswith(text)

    def skips(self, text: str) -> Steps[bool]:
        """The same, and go past it if so."""
        if seen := (yield from self.sees(text)):
            self.unread = self.unread[len(text) :]
        return seen

    def before(self, *markers: str) -> Steps[str]:
        """The text up to the first of the markers, which stays unread."""
        while not (found := [at for m in markers if (at := self.unread.find(m)) >= 0]):
            yield
        text, self.unread = self.unread[: min(found)], self.unread[min(found) :]
        return text

    def through(self, marker: str) -> Steps[str]:
        """The text up to the marker, which is read too."""
        text = yield from self.before(marker)
        self.unread = self.unread[len(marker) :]
        return text

    def emit_string(self, end: str) -> Steps[None]:
        """The raw text up to `end`, as a JSON string."""
        self.emit('"')
        while True:
            text, found, rest = self.unread.partition(end)
            if not found:
                held = next(n for n in reversed(range(len(end))) if text.endswith(end[:n]))
                text, rest = text[: len(text) - held], end[:held]
            self.emit(json.dumps(text, ensure_ascii=False)[1:-1])
            self.unread = rest
            if found:
                return self.emit('"')
            yield

    def emit_object(self) -> Steps[None]:
        """The JSON object that comes next, as it is."""
        depth, quoted = 0, False
        while True:
            end = len(self.unread)
            for token in _TOKENS.finditer(self.unread):
                if token[0] == "\\":  # What it escapes is yet to come.
                    end = token.start()
                elif token[0] == '"':
                    quoted = not quoted
                elif not quoted and not (depth := depth + (1 if token[0] == "{" else -1)):
                    return self.emit(self.unread[: token.end()])
            self.emit(self.unread[:end])
            self.unread = self.unread[end:]
            yield
