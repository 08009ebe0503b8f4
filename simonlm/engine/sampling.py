"""From a row of logits to one token.

The order is that of transformers and vLLM, which makers tune their defaults for:
bias and penalties, temperature, top-k, top-p, min-p.
"""

import random
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from simonlm.engine.backend import TOP_CANDIDATES, Logits, LogitsRow, Mask, TopCandidates
from simonlm.request import Sampling

Ids = NDArray[np.intp]
NEVER = np.float32(-np.inf)
ROOM_FOR_BANS = 16
"""Banned tokens are ends and other control tokens, of which a model favours two or three."""
REDRAW_CANDIDATES = 1024
"""A rejected token is replaced by one of this many best, which bounds the cost of a step."""
_ROWS = 128


class Sampler:
    def __init__(self, settings: Sampling, prompt: list[int], choice: int) -> None:
        self._settings = settings
        self._random = random.Random(None if settings.seed is None else f"{settings.seed}/{choice}")
        bias = settings.logit_bias or {}
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._repetition = settings.repetition_penalty or 1.0
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._written: Counter[int] = Counter()
        penalised = self._repetition != 1 or settings.presence_penalty or settings.frequency_penalty
        self._adjusts = bool(penalised or bias)
        self._greedy = settings.temperature is not None and settings.temperature < 1e-4

    def can_use_top_candidates(self) -> bool:
        needed = 1 if self._greedy else self._settings.top_k or 0
        return not self._adjusts and 0 < needed <= TOP_CANDIDATES - ROOM_FOR_BANS

    def pick(
        self, row: LogitsRow, banned: Collection[int] = (), allowed: Mask | None = None
    ) -> int:
        """`allowed` overrules `banned`, which might otherwise leave no token at all."""
        if isinstance(row, TopCandidates):
            ids, scores = row
            if banned:
                scores = np.where([token in banned for token in ids.tolist()], NEVER, scores)
            return int(ids[self._draw(scores)])
        return self._draw(self._scores(row, banned, allowed))

    def pick_unless(
        self,
        rejects: Callable[[int], bool],
        logits: Logits,
        banned: Collection[int],
        allowed: Mask | None,
    ) -> int:
        """Draw again while `rejects` is true of the token. If it always is, the first stands."""
        scores = self._scores(logits, banned, allowed)
        first = self._draw(scores)
        if not rejects(first):
            return first
        ids = top_tokens(scores, min(REDRAW_CANDIDATES, scores.size))
        ids = ids[(scores[ids] > NEVER) & (ids != first)]
        while ids.size:
            at = self._draw(scores[ids])
            if not rejects(token := int(ids[at])):
                return token
            ids = np.delete(ids, at)
        return first

    def accept(self, token: int, drawn: bool = True) -> None:
        if not drawn:  # A seed gives the same reply whether a token is forced or drawn.
            self._random.random()
        self._seen.add(token)
        self._written[token] += 1

    def _scores(self, logits: Logits, banned: Collection[int], allowed: Mask | None) -> Logits:
        if allowed is None:
            return self._adjusted(logits, banned)
        return np.where(allowed, self._adjusted(logits, ()), NEVER)

    def _draw(self, scores: Logits) -> int:
        if self._greedy:
            return int(scores.argmax())
        ids, weights = self._candidates(scores, self._settings.temperature or 1.0)
        cumulative = weights.cumsum(dtype=np.float64)
        at = cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")
        return int(at if ids is None else ids[at])

    def _adjusted(self, logits: Logits, banned: Collection[int]) -> Logits:
        presence = self._settings.presence_penalty or 0.0
        frequency = self._settings.frequency_penalty or 0.0
        if not (banned or self._adjusts):
            return logits
        scores = logits.copy()
        scores[self._biased] += self._bias
        if self._repetition != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen = scores[ids]
            scores[ids] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if presence or frequency:
            counts = np.fromiter(self._written.values(), np.float32)
            scores[np.fromiter(self._written, np.intp)] -= presence + frequency * counts
        scores[list(banned)] = NEVER
        return scores

    def _candidates(self, scores: Logits, temperature: float) -> tuple[Ids | None, Logits]:
        """The tokens that may be drawn (None for all of them) and their relative weights."""
        top_k, top_p, min_p = self._settings.top_k, self._settings.top_p, self._settings.min_p
        ids = None
        if top_k and 0 < top_k < scores.size:
            ids = top_tokens(scores, top_k)
            scores = scores[ids]
        weights = np.exp((scores - scores.max()) / np.float32(temperature))
        if top_p is not None and top_p < 1:
            total = float(weights.sum())
            if ids is None:
                # All tokens under this weight together stay within what top-p cuts off.
                ids = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / weights.size))
                ids = ids[np.argsort(-weights[ids])]
                weights = weights[ids]
            kept = weights.cumsum(dtype=np.float64).searchsorted(top_p * total) + 1
            ids, weights = ids[:kept], weights[:kept]
        if min_p:
            likely = np.flatnonzero(weights >= min_p)
            ids, weights = likely if ids is None else ids[likely], weights[likely]
        return ids, weights


def top_tokens(scores: Logits, k: int) -> Ids:
    """The `k` best tokens, best first, from one pass over the vocabulary."""
    width = scores.size // _ROWS
    if k * 2 < width:
        # Laid out as a grid, the k best lie in the k columns with the highest maxima.
        maxima = scores[: _ROWS * width].reshape(_ROWS, width).max(axis=0)
        columns = maxima.argpartition(-k)[-k:]
        grid = np.arange(0, _ROWS * width, width)[:, None] + columns
        ids = np.concatenate([grid.ravel(), np.arange(_ROWS * width, scores.size)])
        ids = ids[scores[ids] >= maxima[columns].min()]
    else:
        ids = scores.argpartition(-k)[-k:]
    return ids[np.argsort(-scores[ids], kind="stable")[:k]]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
