"""Bytes to text, for one stretch of a reply."""

import codecs


class Passage:
    """A character is given out whole or, if the reply ends inside it, not at all."""

    def __init__(self, trimmed: bool) -> None:
        self._trimmed = trimmed
        self._begun = False
        # A thought can be closed in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore" if trimmed else "replace")
        self._space = ""

    def add(self, data: bytes) -> str:
        text = self._space + self._decoder.decode(data)
        if not self._trimmed:
            return text
        text = text if self._begun else text.lstrip()
        kept = text.rstrip()
        self._space = text[len(kept) :]
        self._begun |= bool(kept)
        return kept
