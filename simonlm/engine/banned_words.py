"""Banned words, matched on a reply's text so that no other tokenisation can spell one."""

import re
from collections.abc import Container, Iterable

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_INSIDE_WORD = re.compile(f"[^\\W_{_UNSPACED_SCRIPTS}]{{2}}")
_ESCAPED_BYTES = bytes(range(0x80, 0x100)).decode("ascii", errors="surrogateescape")
_JSON_WHITESPACE = ("\\n", "\\r", "\\t")


class BannedWords:
    """Matching is case-sensitive and by whole words: "cat" is not in the token " category".

    A token's edge counts as a word boundary. The next token isn't known yet, and a model that is
    denied " Paris" would otherwise write "Paris" with no space before it.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self.words = {word.lstrip() or word for word in words if word}
        self._lengths_by_last_char: dict[str, set[int]] = {}
        for word in self.words:
            self._lengths_by_last_char.setdefault(word[-1], set()).add(len(word))
        longest = max((len(word.encode()) for word in self.words), default=0)
        self._lookbehind_bytes = longest + 8

    def completed_by(
        self, generated: bytes | bytearray, new: bytes, token_starts: Container[int] = ()
    ) -> bool:
        """Whether a banned word ends within `new`. `token_starts` are offsets in `generated`."""
        before = generated[-self._lookbehind_bytes :]
        text = (before + new).decode(errors="surrogateescape")
        # The last bytes of `before` may be part of a character that `new` completes.
        unchanged = len(before.decode(errors="surrogateescape").rstrip(_ESCAPED_BYTES))
        for end in range(unchanged + 1, len(text) + 1):
            lengths = self._lengths_by_last_char.get(text[end - 1])
            if not lengths or not _is_boundary(text, end):
                continue
            for start in (end - length for length in lengths if length <= end):
                if text[start:end] in self.words:
                    rest = text[start:].encode(errors="surrogateescape")
                    offset = len(generated) + len(new) - len(rest)
                    if offset == len(generated) or offset in token_starts:
                        return True
                    if _is_boundary(text, start):
                        return True
        return False


def _is_boundary(text: str, at: int) -> bool:
    return at == 0 or not _INSIDE_WORD.match(text, at - 1) or text.endswith(_JSON_WHITESPACE, 0, at)
