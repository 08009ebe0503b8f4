"""Keeping a user's `<|im_end|>` as text, while the template's own becomes a control token.

Before rendering, a secret seam goes inside each such marker. The rendered prompt is cut at the
seams and tokenised piece by piece, so no piece holds the whole marker. A prompt with no marker
has no seam, and gets exactly the reference token ids.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from simonlm.engine.backend import Vocabulary

# Digits pass unchanged through every filter that a template may apply.
SEAM = str(10**24 + secrets.randbelow(10**24))


class Quoter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tags = [text for text in vocabulary.markers if text.startswith(("<", "["))]
        self._controls = _any_of(vocabulary.controls)
        self._all_markers = _any_of([*vocabulary.controls, *tags])
        starts = {text[0] for text in vocabulary.controls if len(text) > 1}
        self._after_starts = {ord(start): start + SEAM for start in starts if not start.isalnum()}

    def text(self, text: str) -> str:
        """For what a person or a model wrote."""
        return _sew(self._controls, text)

    def foreign(self, text: str) -> str:
        """For what a tool returned, which may not even open a thought or a call."""
        return _sew(self._all_markers, text)

    def everywhere(self, text: str) -> str:
        """With a seam wherever a control token could begin. That changes ordinary ids too."""
        return text.translate(self._after_starts)

    def count_controls(self, prompt: str) -> int:
        return len(self._controls.findall(prompt))

    def data(self, value: Any) -> Any:
        """For a JSON value."""
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def encode(self, prompt: str) -> list[int]:
        first, *rest = prompt.split(SEAM)
        tokens = self._vocabulary.encode(first)
        for piece in rest:
            tokens += self._vocabulary.encode(piece, continuing=True)
        return tokens


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((m for m in markers if len(m) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _sew(markers: re.Pattern[str], text: str) -> str:
    # Again while any is found, since one marker can overlap another.
    for _ in range(4):
        text, count = markers.subn(_with_seam, text)
        if not count:
            break
    return text


def _with_seam(found: re.Match[str]) -> str:
    marker = found[0]
    # Tokenisers cut after a word anyway, so a seam there leaves the ids as they would be.
    word = re.search(r"[^\W\d_]+", marker)
    at = word.end() if word and word.end() < len(marker) else 1
    return marker[:at] + SEAM + marker[at:]
