"""The streaming tool parser: turns one call's text into a name and JSON arguments as it arrives.

Each format's parser is a generator, written as if the whole text were already there. When the text
runs out, the `CallParser` method in progress yields, and it resumes once more text has been added.
"""

import codecs
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
"""A parsing step, which yields whenever it needs more text and finally returns a `T`."""

_ESCAPE_QUOTE_OR_BRACE = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallParser:
    def __init__(self, parse: Callable[["CallParser"], Steps[None]]) -> None:
        self.name = self.buffer = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._arguments: list[str] = []
        self._steps = parse(self)

    def feed(self, data: bytes) -> str:
        """Parse more of the call, and return the JSON that this adds to its arguments."""
        self.buffer += self._decoder.decode(data)
        next(self._steps, None)
        text, self._arguments = "".join(self._arguments), []
        return text

    def emit(self, json_text: str) -> None:
        self._arguments.append(json_text)

    def skip(self, text: str) -> Steps[bool]:
        """Consume `text` if it comes next, and return whether it did."""
        while len(self.buffer) < len(text) and text.startswith(self.buffer):
            yield
        found = self.buffer.startswith(text)
        self.buffer = self.buffer.removeprefix(text)
        return found

    def take_until(self, *markers: str) -> Steps[str]:
        """Consume and return the text before the first marker, leaving the marker unconsumed."""
        while not any(marker in self.buffer for marker in markers):
            yield
        end = min(self.buffer.index(marker) for marker in markers if marker in self.buffer)
        text, self.buffer = self.buffer[:end], self.buffer[end:]
        return text

    def take_through(self, marker: str) -> Steps[str]:
        """Return the text before the marker, and consume both."""
        text = yield from self.take_until(marker)
        self.buffer = self.buffer[len(marker) :]
        return text

    def emit_string(self, end: str) -> Steps[None]:
        """Stream the unescaped text before `end` as a JSON string."""
        self.emit('"')
        while True:
            text, found, rest = self.buffer.partition(end)
            if not found:  # Hold back a suffix that may be the start of `end`.
                held = next(n for n in reversed(range(len(end))) if text.endswith(end[:n]))
                text, rest = text[: len(text) - held], end[:held]
            self.emit(json.dumps(text, ensure_ascii=False)[1:-1])
            self.buffer = rest
            if found:
                return self.emit('"')
            yield

    def emit_object(self) -> Steps[None]:
        """Stream the JSON object that comes next, unchanged."""
        depth, in_string = 0, False
        while True:
            end = len(self.buffer)
            for match in _ESCAPE_QUOTE_OR_BRACE.finditer(self.buffer):
                if match[0] == "\\":  # The escaped character has not arrived yet.
                    end = match.start()
                elif match[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if match[0] == "{" else -1
                    if depth == 0:
                        return self.emit(self.buffer[: match.end()])
            self.emit(self.buffer[:end])
            self.buffer = self.buffer[end:]
            yield
