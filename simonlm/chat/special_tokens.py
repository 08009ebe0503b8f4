"""Keeping a user's `<|im_end|>` as text, while the template's own becomes a control token.

Before rendering, a secret seam goes inside each such marker. The rendered prompt is cut at the
seams and tokenised piece by piece, so no piece holds the whole marker. A prompt with no marker
has no seam, and gets exactly the reference token ids.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from simonlm.engine.backend import Vocabulary

# Digits pass unchanged through every filter that a template may apply.
ESCAPE_MARK = str(10**24 + secrets.randbelow(10**24))
CHUNK_CHARACTERS = 2**16
"""A regular expression holds the GIL while it searches, so it is given this much at a time."""


class SpecialTokenEscaper:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tags = [text for text in vocabulary.user_defined_tokens if text.startswith(("<", "["))]
        # llama.cpp types Harmony's `<|start|>` and `<|end|>` as markers, though they frame turns.
        framing = [tag for tag in tags if tag.startswith("<|") and tag.endswith("|>")]
        controls = [text for text in (*vocabulary.control_tokens, *framing) if len(text) > 1]
        self._controls = _any_of(controls)
        self._all_markers = _any_of([*controls, *tags])
        self._longest = max(map(len, [*controls, *tags]), default=1)
        starts = sorted({re.escape(text[0]) for text in controls if not text[0].isalnum()})
        # One seam after a run of `<` serves for all of it.
        self._starts = re.compile("|".join(f"{s}(?!{s})" for s in starts) or "(?!)")

    def text(self, text: str) -> str:
        """For what a person or a model wrote."""
        return self._sew(self._controls, text)

    def foreign(self, text: str) -> str:
        """For what a tool returned, which may not even open a thought or a call."""
        return self._sew(self._all_markers, text)

    def everywhere(self, text: str) -> str:
        """With a seam wherever a control token could begin. That changes ordinary ids too."""
        return "".join(self._starts.sub(rf"\g<0>{ESCAPE_MARK}", chunk) for chunk in chunks(text))

    def count_controls(self, prompt: str) -> int:
        count = 0
        for start in range(0, len(prompt), CHUNK_CHARACTERS):
            end = start + CHUNK_CHARACTERS
            found = self._controls.finditer(prompt, start, end + self._longest)
            count += sum(match.start() < end for match in found)
        return count

    def data(self, value: Any) -> Any:
        """For a JSON value."""
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def encode(self, prompt: str) -> list[int]:
        first, *rest = prompt.split(ESCAPE_MARK)
        tokens = self._vocabulary.encode(first)
        for piece in rest:
            tokens += self._vocabulary.encode(piece, continuing=True)
        return tokens

    def _sew(self, markers: re.Pattern[str], text: str) -> str:
        done, tail = [], ""
        for chunk in chunks(text):
            # The tail is searched again, since a marker can lie across two chunks.
            sewn = tail + chunk
            for _ in range(4):  # One marker can overlap another.
                sewn, count = markers.subn(_with_seam, sewn)
                if not count:
                    break
            done.append(sewn[: -self._longest])
            tail = sewn[-self._longest :]
        return "".join([*done, tail])


def chunks(text: str) -> Iterable[str]:
    return (text[at : at + CHUNK_CHARACTERS] for at in range(0, len(text), CHUNK_CHARACTERS))


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest marker. As a trie, its cost doesn't grow with their number."""
    return re.compile(_trie(sorted({m for m in markers if len(m) > 1})) or "(?!)")


def _trie(words: list[str]) -> str:
    """A pattern for any of the sorted words."""
    if len(words) < 2:
        return "".join(map(re.escape, words))
    branches = [
        re.escape(first) + _trie([word[1:] for word in group])
        for first, group in groupby(words, key=lambda word: word[:1])
        if first
    ]
    return f"(?:{'|'.join(branches)})" + ("" if words[0] else "?")


def _with_seam(found: re.Match[str]) -> str:
    marker = found[0]
    # Tokenisers cut after a word anyway, so a seam there leaves the ids as they would be.
    word = re.search(r"[^\W\d_]+", marker)
    at = word.end() if word and word.end() < len(marker) else 1
    return marker[:at] + ESCAPE_MARK + marker[at:]
