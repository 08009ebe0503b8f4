"""Guessing how a reply goes on, from where its last tokens have stood before.

A guess is checked by sampling as usual and comparing, so it never changes what is written.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import product

LONGEST_SEARCH = 8
NEARBY = 32
LONG_COPY = 12
RESUMED = 2
"""A match just beyond where a long copy broke off counts as this many tokens longer."""
AROUND_EDIT = 4
LONGEST_EDIT = 4
"""A few tokens put in place of a few others, between two copies, are likely to be a new name."""
# The odds that a match goes on for one more token, by its length, until this reply shows better.
LENGTHS = (1, 2, 3, 5, 11, 23)
PRIORS = (0.2, 0.35, 0.5, 0.65, 0.85, 0.95, 0.98)
PRIOR_WEIGHT = 12
"""In tries. With fewer, a short run of luck leads to a long guess that fails."""
MEMORY = 0.98
BORDER = chr(0x10FFFF)


class NgramDrafter:
    """Tokens are held as the characters of a string, which Python searches at C's speed."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._text = "".join(map(chr, prediction)) + BORDER + "".join(map(chr, prompt))
        self._next = 0
        """Where the token that is expected next stands."""
        self._matched = LENGTHS[-1] if prediction else 0
        self._broke_off: int | None = None
        self._written = 0
        self._hits = [0.0] * len(PRIORS)
        self._tries = [0.0] * len(PRIORS)

    def add(self, token: int, chosen: bool) -> None:
        """Each token that the model has chosen tests the odds, whether it was guessed or not."""
        hit = self._matched > 0 and self._text[self._next] == chr(token)
        if self._matched and chosen:
            kind = bisect_left(LENGTHS, self._matched)
            self._hits[kind] = self._hits[kind] * MEMORY + hit
            self._tries[kind] = self._tries[kind] * MEMORY + 1
        self._text += chr(token)
        self._written += 1
        if hit:
            self._next += 1
            self._matched += 1
            self._repeat_edit()
        else:
            if self._matched >= LONG_COPY:
                self._broke_off = self._next
            self._search(min(self._matched + 1, LONGEST_SEARCH))

    def guess(self, most: int, least_odds: float) -> tuple[list[int], list[float]]:
        """The next tokens, and for each the odds that it and all before it are right."""
        ahead = self._text[self._next : self._next + most] if self._matched else ""
        tokens, odds, so_far = [], [], 1.0
        for matched, character in enumerate(ahead.partition(BORDER)[0], self._matched):
            kind = bisect_left(LENGTHS, matched)
            hits = self._hits[kind] + PRIOR_WEIGHT * PRIORS[kind]
            so_far *= hits / (self._tries[kind] + PRIOR_WEIGHT)
            if so_far < least_odds:
                break
            tokens.append(ord(character))
            odds.append(so_far)
        return tokens, odds

    def _repeat_edit(self) -> None:
        """If the reply has just replaced a few tokens, expect it to replace them further on too."""
        text, at, end = self._text, self._next, len(self._text) - self._written
        reach = 2 * AROUND_EDIT + LONGEST_EDIT
        if at < end and (edit := _edit(text[max(0, at - reach) : at], text[-reach:])):
            self._text = text[:at] + text[at:end].replace(*edit) + text[end:]

    def _search(self, longest: int) -> None:
        text, edit = self._text, self._broke_off
        end = len(text) - 1
        for length in range(longest, 0, -1):
            gram = text[-length:]
            # After an edit, a copy most often goes on just beyond where it left off.
            near = (0, 0) if edit is None else (max(0, edit - length + 1), min(end, edit + NEARBY))
            if (at := text.find(gram, *near)) >= 0:
                self._next, self._matched = at + length, length + RESUMED
                return
            if (at := text.rfind(gram, 0, end)) >= 0:
                self._next, self._matched = at + length, length
                return
        self._matched = 0


def _edit(source: str, reply: str) -> tuple[str, str] | None:
    """What was replaced, and by what, if the two agree for just `AROUND_EDIT` tokens since."""
    if source[-AROUND_EDIT:] != reply[-AROUND_EDIT:]:
        return None
    source, reply = source[:-AROUND_EDIT], reply[:-AROUND_EDIT]
    if source[-1:] != reply[-1:]:
        for old, new in product(range(1, LONGEST_EDIT + 1), repeat=2):
            if source[:-old][-AROUND_EDIT:] == reply[:-new][-AROUND_EDIT:]:
                only_added_or_cut = source[-old] == reply[-new]
                return None if only_added_or_cut else (source[-old:], reply[-new:])
    return None
