"""Banned words, matched on a reply's text so that no other tokenisation can spell one."""

import re
from collections.abc import Iterable

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_INSIDE_WORD = re.compile(f"[^\\W_{_UNSPACED}]{{2}}")
_JSON_SPACES = ("\\n", "\\r", "\\t")


class BannedWords:
    """Matching is case-sensitive and by whole words: "cat" is not in "category" or "concat"."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = {word.lstrip() or word for word in words if word}
        self._lengths: dict[str, set[int]] = {}
        for word in self.words:
            self._lengths.setdefault(word[-1], set()).add(len(word))
        longest = max((len(word.encode()) for word in self.words), default=0)
        self._lookbehind = longest + 8

    def completed_by(self, written: bytes | bytearray, more: bytes) -> bool:
        """Whether a banned word ends in `more`. Its end counts as a word boundary."""
        before = written[-self._lookbehind :]
        text = (before + more).decode(errors="replace")
        # The last character of `before` may be an incomplete one that `more` completes.
        unchanged = len(before.decode(errors="replace").removesuffix("\ufffd"))
        for end in range(unchanged + 1, len(text) + 1):
            lengths = self._lengths.get(text[end - 1])
            if lengths and _is_boundary(text, end):
                for length in lengths:
                    start = end - length
                    if start >= 0 and text[start:end] in self.words and _is_boundary(text, start):
                        return True
        return False


def _is_boundary(text: str, at: int) -> bool:
    return at == 0 or not _INSIDE_WORD.match(text, at - 1) or text.endswith(_JSON_SPACES, 0, at)
