"""One reply's progress through a grammar, which overrules the model only where it must.

The model's own token stands whenever the grammar allows it, in any tokenisation and, for JSON, in
any spelling. So a reply that would have been valid with no grammar has the same tokens under one.
The text that a grammar forces is a draft, which is verified like any other.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from simonlm.engine.backend import Logits, Mask, Vocabulary
from simonlm.engine.grammar import Grammar
from simonlm.engine.json_spelling import (
    LexerState,
    Respelt,
    in_models_layout,
    respell,
    state_after,
)
from simonlm.engine.sampling import top_tokens

MAX_UNCOMMITTED_TOKENS = 32
"""A number with more tokens is committed as it stands, so that it can't hold up the stream."""
RESPELT_CANDIDATES = 48
"""If the model is overruled, this many of its best tokens may be in a spelling other than ours."""


class ConstrainedDecoder:
    """Follows the grammar over the tokens that are given to `advance`."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self._grammar = grammar.copy()
        self._vocabulary = vocabulary

    @property
    def complete(self) -> bool:
        return self._grammar.complete

    def allows(self, token: int) -> bool:
        return self._grammar.count_allowed([token]) == 1

    def count_allowed(self, tokens: list[int]) -> int:
        return self._grammar.count_allowed(tokens)

    def overrule(self, logits: Logits) -> Mask | None:
        """Return the mask to sample under, since the model's own token isn't allowed.

        None means that the uncommitted tokens lead to nothing valid, and must be rolled back.
        """
        return self._grammar.allowed()

    def advance(self, token: int) -> list[bytes]:
        """Return each uncommitted token's output and this one's, or [] if it joins them."""
        self._grammar.accept(token)
        return [self._vocabulary.piece(token)]

    def advance_text(self, text: bytes) -> bytes | None:
        """Follow the end of a token that began in another phase. None if it isn't allowed."""
        if not self._grammar.allows_text(text):
            return None
        self._grammar.accept_text(text)
        return text

    def flush(self) -> list[bytes]:
        """Return the output text of each uncommitted token, since the reply ends here."""
        return []

    def forced_draft(self) -> list[int]:
        """The tokens in which the model is likely to write the text that the grammar forces."""
        tokens = []
        for part in self._grammar.forced_text():
            tokens += [part] if isinstance(part, int) else self._encode(part)
        return tokens

    def text_implied_by(self, token: int) -> bytes:
        """The text that the reply is bound to go on with if this token is next."""
        if not self.allows(token):
            return b""
        trial = self._grammar.copy()
        trial.accept(token)
        return self._vocabulary.piece(token) + _first_forced_text(trial)

    def _encode(self, text: bytes) -> list[int]:
        # Forced text may begin or end inside a character. A draft leaves such a part out.
        try:
            whole = text.decode()
        except UnicodeDecodeError as error:
            whole = text[: error.start].decode()
        return self._vocabulary.encode(whole, continuing=True, parse_special=False)


class _Reading(NamedTuple):
    """The uncommitted tokens and one more: their text, and the tokens that the matcher gets."""

    respelt: Respelt
    tokens: list[int]


class JsonDecoder(ConstrainedDecoder):
    """Lets the model spell JSON in its own way, as json_spelling.py describes.

    The tokens of a number or an escape stay uncommitted until it ends, because its value depends
    on all of them: under a maximum of 1, `5e-3` is valid and `5` is not. If it is then invalid,
    they are rolled back, and it is written again under the grammar's mask.
    """

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, opener: bytes) -> None:
        """`opener` is the marker before the grammar's text, which may be the start of the JSON."""
        super().__init__(grammar, vocabulary)
        self._state: LexerState = state_after(opener)
        self._uncommitted: list[bytes] = []
        self._overruled = False
        """Whether the next token comes from `overrule`. Such a token is committed at once."""

    def allows(self, token: int) -> bool:
        return not self._overruled and self._read(token, may_defer=True) is not None

    def count_allowed(self, tokens: list[int]) -> int:
        def is_refused(count: int) -> bool:
            text = b"".join(map(self._vocabulary.piece, tokens[:count]))
            return self._respell(text, may_defer=True) is None

        as_written = 0 if self._uncommitted else super().count_allowed(tokens)
        return bisect_left(range(1, len(tokens) + 1), True, as_written, key=is_refused)

    def overrule(self, logits: Logits) -> Mask | None:
        self._overruled = True
        allowed = np.zeros(len(logits), np.bool_)
        best = top_tokens(logits, RESPELT_CANDIDATES).tolist()
        if self._uncommitted:
            for token in best:
                allowed[token] = self._makes_progress(token)
            if allowed.any():
                return allowed
            self._uncommitted = []
            return None
        if self._grammar.forced():
            # The model has no token of its own for this text, so it gets the usual tokenisation.
            for token in self.forced_draft()[:1]:
                allowed[token] = self._read(token, may_defer=False) is not None
            return allowed if allowed.any() else self._grammar.allowed()
        strict = self._grammar.allowed()
        allowed |= strict
        for token in best:
            allowed[token] = self._makes_progress(token)
        return allowed if allowed.any() else strict

    def advance(self, token: int) -> list[bytes]:
        reading = self._read(token, may_defer=not self._overruled)
        self._overruled = False
        if reading is None:  # The grammar's mask has left only tokens that we would have refused.
            return super().advance(token)
        piece = self._vocabulary.piece(token)
        if reading.respelt.undecided:
            self._uncommitted.append(piece)
            return []
        for each in reading.tokens:
            self._grammar.accept(each)
        uncommitted, self._uncommitted, self._state = self._uncommitted, [], reading.respelt.state
        if self._grammar.is_special(token):
            return [*_text_per_token(reading.respelt.text, uncommitted), piece]
        return _text_per_token(reading.respelt.text, [*uncommitted, piece])

    def advance_text(self, text: bytes) -> bytes | None:
        if respelt := self._respell(text, may_defer=False):
            self._state = respelt.state
            return super().advance_text(respelt.text)
        return None

    def flush(self) -> list[bytes]:
        respelt = self._respell(b"", may_defer=False, final=True)
        return _text_per_token(respelt.text, self._uncommitted) if respelt else self._uncommitted

    def forced_draft(self) -> list[int]:
        return [] if self._uncommitted or self._state.unfinished else super().forced_draft()

    def text_implied_by(self, token: int) -> bytes:
        reading = self._read(token, may_defer=not self._overruled)
        if not reading:
            return b""
        if reading.respelt.undecided:
            return b"".join([*self._uncommitted, self._vocabulary.piece(token)])
        trial = self._grammar.copy()
        for each in reading.tokens:
            trial.accept(each)
        return reading.respelt.text + _first_forced_text(trial)

    def _encode(self, text: bytes) -> list[int]:
        return super()._encode(in_models_layout(text, self._state))

    def _makes_progress(self, token: int) -> bool:
        """Whether the token adds to the value, with no need to roll it back later."""
        if not (reading := self._read(token, may_defer=False)):
            return False
        unfinished = reading.respelt.state.unfinished
        # Half of an escape would leave the mask only the control characters, `\u0000` to `\u001f`.
        is_stuck = unfinished and (self._uncommitted or reading.respelt.state.in_string)
        return bool(reading.tokens) and not is_stuck

    def _read(self, token: int, may_defer: bool) -> _Reading | None:
        if self._grammar.is_special(token):
            return self._read_special(token)
        piece = self._vocabulary.piece(token)
        if not piece:
            return None
        respelt = self._respell(
            piece, may_defer and len(self._uncommitted) < MAX_UNCOMMITTED_TOKENS
        )
        return _Reading(respelt, self._grammar.byte_tokens(respelt.text)) if respelt else None

    def _read_special(self, token: int) -> _Reading | None:
        if respelt := self._respell(b"", may_defer=False, final=True):
            for gap in (b"", b"\n"):
                tokens = [*self._grammar.byte_tokens(respelt.text + gap), token]
                if self._grammar.count_allowed(tokens) == len(tokens):
                    return _Reading(respelt, tokens)
        return None

    def _respell(self, text: bytes, may_defer: bool, final: bool = False) -> Respelt | None:
        text = b"".join(self._uncommitted) + text
        return respell(text, self._state, self._grammar, may_defer=may_defer, final=final)


def decoder_for(grammar: Grammar, vocabulary: Vocabulary, opener: bytes) -> ConstrainedDecoder:
    if grammar.is_json:
        return JsonDecoder(grammar, vocabulary, opener)
    return ConstrainedDecoder(grammar, vocabulary)


def _first_forced_text(grammar: Grammar) -> bytes:
    """The forced text up to the end of the current string, such as the rest of an enum's value."""
    parts = grammar.forced_text()
    return parts[0].partition(b'"')[0] if parts and isinstance(parts[0], bytes) else b""


def _text_per_token(text: bytes, pieces: list[bytes]) -> list[bytes]:
    """Divide respelt text among its tokens. The first that was changed gets all that remains."""
    parts = []
    for index, piece in enumerate(pieces, 1):
        part = piece if index < len(pieces) and text.startswith(piece) else text
        parts.append(part)
        text = text[len(part) :]
    return parts
