"""Ending a code completion at a line that is indented too little, or once it has taken too long."""

import time


class LineLimits:
    """These are llama-server's `n_indent` and `t_max_predict_ms`. Neither ends the first line."""

    def __init__(self, min_indent: int, max_seconds: float) -> None:
        self._min_indent, self._max_seconds = min_indent, max_seconds
        self._began: float | None = None
        self._indent: int | None = None
        """The length of the current line, while it is not the first and has only blanks."""

    def cut(self, text: bytes) -> int | None:
        """Take the next token's text. If the completion ends in it, return the bytes to keep."""
        self._began = self._began or time.monotonic()
        is_late = 0 < self._max_seconds < time.monotonic() - self._began
        for at, byte in enumerate(text):
            if byte == ord("\n"):
                if is_late:
                    return at + 1
                self._indent = 0
            elif self._indent is not None and byte in b" \t":
                self._indent += 1
            elif self._indent is not None and byte != ord("\r"):
                if self._indent < self._min_indent:
                    return at
                self._indent = None
        return None
