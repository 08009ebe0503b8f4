"""Sampling one token from a row of logits, on the host.

The order is that of transformers and vLLM, for which model authors tune their defaults:
bias and penalties, temperature, top-k, top-p, min-p.

A token is drawn with the Gumbel-max trick: the highest sum of log-probability and Gumbel noise
wins. The noise of later draws is known in advance, so a draft model can take it into account.
"""

import math
import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from hashlib import blake2b
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from simonlm.engine.backend import TOP_CANDIDATES, Logits, LogitsRow, Mask, TopCandidates
from simonlm.request import Sampling

Ids = NDArray[np.intp]
Candidate = TypeVar("Candidate", bound=int | None)
NEG_INF = np.float32(-np.inf)
CANDIDATES_FOR_BANS = 16
"""How many of backend sampling's top-k may be lost to bans. Only two or three usually are."""
MAX_RESAMPLE_CANDIDATES = 1024
"""A rejected token is resampled from this many top tokens, which bounds the cost of a step."""
MAX_SHORTLIST = 128
"""Up to this many scores, numpy's cost per call exceeds the arithmetic, so we make few calls."""
MIN_LIKELY_PROBABILITY = 0.005
"""Less likely tokens share one noise value, since a hash for each would take too long."""
_GRID_ROWS = 128


class LogitsProcessor:
    def apply(self, scores: Logits) -> None:
        """Change the scores in place."""

    def accept(self, token: int) -> None:
        """A token has joined the reply."""


class LogitBias(LogitsProcessor):
    def __init__(self, bias: Mapping[int, float]) -> None:
        self._ids, self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    def apply(self, scores: Logits) -> None:
        scores[self._ids] += self._bias


class RepetitionPenalty(LogitsProcessor):
    def __init__(self, penalty: float, prompt: list[int]) -> None:
        self._penalty = penalty
        self._seen = {token for token in prompt if token >= 0}

    def apply(self, scores: Logits) -> None:
        ids = np.fromiter(self._seen, np.intp)
        seen = scores[ids]
        scores[ids] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)

    def accept(self, token: int) -> None:
        self._seen.add(token)


class PresenceAndFrequencyPenalty(LogitsProcessor):
    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._counts: Counter[int] = Counter()

    def apply(self, scores: Logits) -> None:
        counts = np.fromiter(self._counts.values(), np.float32)
        scores[np.fromiter(self._counts, np.intp)] -= self._presence + self._frequency * counts

    def accept(self, token: int) -> None:
        self._counts[token] += 1


def processors_for(settings: Sampling, prompt: list[int]) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = []
    if settings.logit_bias:
        processors.append(LogitBias(settings.logit_bias))
    if settings.repetition_penalty and settings.repetition_penalty != 1:
        processors.append(RepetitionPenalty(settings.repetition_penalty, prompt))
    presence, frequency = settings.presence_penalty or 0.0, settings.frequency_penalty or 0.0
    if presence or frequency:
        processors.append(PresenceAndFrequencyPenalty(presence, frequency))
    return processors


class Sampler:
    def __init__(self, settings: Sampling, prompt: list[int], choice: int) -> None:
        self._settings = settings
        seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self._seed, self._draws = f"{seed}/{choice}", 0
        self._processors = processors_for(settings, prompt)
        self._greedy = settings.temperature is not None and settings.temperature < 1e-4

    def can_use_top_candidates(self) -> bool:
        needed = 1 if self._greedy else self._settings.top_k or 0
        return not self._processors and 0 < needed <= TOP_CANDIDATES - CANDIDATES_FOR_BANS

    def sample(
        self,
        row: LogitsRow,
        banned: frozenset[int] = frozenset(),
        allowed: Mask | None = None,
        rejects: Callable[[int], bool] | None = None,
    ) -> int:
        """`allowed` is a grammar's mask. It overrules bans that would leave no token."""
        if isinstance(row, TopCandidates):
            ids, scores = row
            if banned and not banned.isdisjoint(ids.tolist()):
                scores = np.where([token in banned for token in ids.tolist()], NEG_INF, scores)
            return self._draw(scores, ids)
        scores = row.copy() if self._processors or banned else row
        for processor in self._processors:
            processor.apply(scores)
        if banned and (allowed is None or np.count_nonzero(allowed) > allowed[list(banned)].sum()):
            scores[list(banned)] = NEG_INF
        if allowed is not None:
            scores = np.where(allowed, scores, NEG_INF)
        token = self._draw(scores)
        return self._resample(scores, token, rejects) if rejects and rejects(token) else token

    def accept(self, token: int) -> None:
        for processor in self._processors:
            processor.accept(token)

    def logit_noise(self, depth: int, token: int) -> float:
        """What will in effect be added to the token's logit, after `depth` other draws.

        That may not hold for a token below `MIN_LIKELY_PROBABILITY`.
        """
        if self._greedy:
            return 0.0
        return (self._settings.temperature or 1.0) * self._gumbel(self._draws + 1 + depth, token)

    def _resample(self, scores: Logits, first: int, rejects: Callable[[int], bool]) -> int:
        """Sample until a token isn't rejected. If all are, return the `first` that was."""
        ids = top_tokens(scores, min(MAX_RESAMPLE_CANDIDATES, scores.size))
        ids = ids[(scores[ids] > NEG_INF) & (ids != first)]
        while ids.size:
            if not rejects(token := self._draw(scores[ids], ids)):
                return token
            ids = ids[ids != token]
        return first

    def _draw(self, scores: Logits, ids: NDArray[np.integer] | None = None) -> int:
        """`ids` are the tokens that the scores belong to, unless that is the whole vocabulary."""
        if self._greedy:
            return int(scores.argmax() if ids is None else ids[scores.argmax()])
        self._draws += 1
        top_k, temperature = self._settings.top_k or 0, self._settings.temperature or 1.0
        if 0 < top_k < scores.size and top_k <= MAX_SHORTLIST:
            best = top_tokens(scores, top_k)
            tokens = best if ids is None else ids[best]
            shortlist = self._truncate_shortlist(scores[best].tolist(), temperature)
            return int(self._gumbel_max(dict(zip(tokens.tolist(), shortlist, strict=False))))
        kept, weights = self._truncate(scores, temperature)
        if kept is not None:
            ids = kept if ids is None else ids[kept]
        return self._draw_from_many(weights, ids)

    def _draw_from_many(self, weights: Logits, ids: NDArray[np.integer] | None) -> int:
        """Tokens below `MIN_LIKELY_PROBABILITY` form one candidate, `None`, of their total weight.

        If that candidate wins, one of its tokens is drawn by inverse transform sampling.
        """
        likely = np.flatnonzero(weights >= MIN_LIKELY_PROBABILITY * weights.sum())
        tokens = likely if ids is None else ids[likely]
        candidates: dict[int | None, float] = dict(
            zip(tokens.tolist(), weights[likely].tolist(), strict=True)
        )
        weights[likely] = 0
        candidates[None] = float(weights.sum())
        if (token := self._gumbel_max(candidates)) is not None:
            return int(token)
        cumulative = weights.cumsum(dtype=np.float64)
        at = cumulative.searchsorted(self._uniform(f"{self._draws}") * cumulative[-1], side="right")
        return int(at if ids is None else ids[at])

    def _gumbel_max(self, weights: Mapping[Candidate, float]) -> Candidate:
        return max(weights, key=lambda c: weights[c] * math.exp(self._gumbel(self._draws, c)))

    def _gumbel(self, draw: int, candidate: int | None) -> float:
        return -math.log(-math.log(self._uniform(f"{draw}/{candidate}")))

    def _uniform(self, name: str) -> float:
        """A random number strictly between 0 and 1, which depends only on the seed and its name."""
        digest = blake2b(f"{self._seed}/{name}".encode(), digest_size=6).digest()
        return (int.from_bytes(digest) + 0.5) / 2**48

    def _truncate_shortlist(self, scores: list[float], temperature: float) -> list[float]:
        """Return the weights that top-p and min-p keep. `scores` come best first."""
        top_p, min_p = self._settings.top_p, self._settings.min_p
        best = scores[0]
        weights = [math.exp((score - best) / temperature) for score in scores]
        last = len(scores) - 1
        if top_p is not None and top_p < 1:
            cumulative = list(accumulate(weights))
            last = bisect_left(cumulative, top_p * cumulative[-1])
        while min_p and last and weights[last] < min_p:
            last -= 1
        return weights[: last + 1]

    def _truncate(self, scores: Logits, temperature: float) -> tuple[Ids | None, Logits]:
        """Apply top-k, top-p and min-p. Return the ids kept (None for all) and their weights."""
        top_k, top_p, min_p = self._settings.top_k, self._settings.top_p, self._settings.min_p
        ids = None
        if top_k and 0 < top_k < scores.size:
            ids = top_tokens(scores, top_k)
            scores = scores[ids]
        weights = np.exp((scores - scores.max()) / np.float32(temperature))
        if top_p is not None and top_p < 1:
            total = float(weights.sum())
            if ids is None:
                # Skip sorting the tokens below this weight: together they fit in top-p's tail.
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
    if scores.size <= MAX_SHORTLIST:
        return (-scores).argsort(kind="stable")[:k]
    width = scores.size // _GRID_ROWS
    if k * 2 < width:
        # With the scores laid out as a grid, the top k lie in the k columns of highest maximum.
        maxima = scores[: _GRID_ROWS * width].reshape(_GRID_ROWS, width).max(axis=0)
        columns = maxima.argpartition(-k)[-k:]
        grid = np.arange(0, _GRID_ROWS * width, width)[:, None] + columns
        ids = np.concatenate([grid.ravel(), np.arange(_GRID_ROWS * width, scores.size)])
        ids = ids[scores[ids] >= maxima[columns].min()]
    else:
        ids = scores.argpartition(-k)[-k:]
    return ids[(-scores[ids]).argsort(kind="stable")[:k]]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
