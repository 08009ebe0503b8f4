"""Noticing that a model goes round in circles."""

GRAM = 8
ROUNDS = 3
MIN_TOKENS = 64
"""A ruler of dashes or a row of zeros is shorter than this."""


class Repetition:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._last_seen: dict[tuple[int, ...], int] = {}
        self._period = self._repeated = 0

    @property
    def found(self) -> bool:
        """Whether the tokens end in the same passage, several times in a row."""
        return self._repeated >= max(MIN_TOKENS, (ROUNDS - 1) * self._period)

    def add(self, token: int) -> None:
        tokens = self._tokens
        tokens.append(token)
        gram = tuple(tokens[-GRAM:])
        if self._period and token == tokens[-1 - self._period]:
            self._repeated += 1
        else:
            self._period, self._repeated = len(tokens) - self._last_seen.get(gram, len(tokens)), 0
        self._last_seen[gram] = len(tokens)
