"""How long a step takes on this machine, learnt from the steps taken so far."""

import math
from collections import defaultdict, deque
from statistics import median, median_low

FULL_CHUNK = 64
"""The CPU's kernels work in tiles of up to this many tokens, and fewer are read more slowly."""
MIN_CHUNK = 16
TILE = 4
"""The CPU multiplies this many tokens at once, so sizes between its multiples are dear."""
WIDE_TILE = 16
"""And x86 this many, so that 24 tokens can cost more than 32."""
SMALL_CHUNK_SECONDS = 0.45
"""Beside a stream, a chunk goes below MIN_CHUNK only if it would take longer than this."""
SAMPLES = 6
TRUSTED = 2
"""Samples. One slow step must not rule a size out."""
STALE_AFTER = 1000
"""Steps. A size that once looked dear gets another try."""
GROWTH = 0.6
"""A size not yet tried is taken to cost this power of a smaller one: less than most really do."""


class StepCosts:
    def __init__(self) -> None:
        self.per_prompt_token: float | None = None
        self.min_shared_chunk = MIN_CHUNK
        """It is smaller on a slow machine, or deep in a long prompt."""
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._seen_at: dict[int, int] = {}
        self._changed, self._steady = (deque([0.0], maxlen=2 * SAMPLES) for _ in range(2))
        self._sizes = 0, 0
        self._steps = 0

    def record(self, tokens: int, seconds: float, reading: bool) -> None:
        self._steps += 1
        if reading and tokens >= self.min_shared_chunk:
            in_time = tokens * SMALL_CHUNK_SECONDS / max(seconds, 1e-9)
            chunks = (size for size in (MIN_CHUNK, 2 * TILE) if size <= in_time)
            self.min_shared_chunk = next(chunks, TILE)
        if reading and tokens >= MIN_CHUNK:
            rate = seconds / tokens
            self.per_prompt_token = (rate + (self.per_prompt_token or rate)) / 2
        elif not reading:
            self._samples[tokens].append(seconds)
            self._seen_at[tokens] = self._steps
            # A GPU builds its graph again over the two steps after a change of size.
            excess = self._steady if self._sizes == (tokens, tokens) else self._changed
            excess.append(seconds - min(self._samples[tokens]))
        self._sizes = self._sizes[1], tokens

    def curve(self, smallest: int, count: int) -> list[float]:
        """What the next step would cost with `smallest` tokens, with one more, and so on."""
        fresh = (size for size, step in self._seen_at.items() if step > self._steps - STALE_AFTER)
        known = {size: min(self._samples[size]) for size in fresh}  # Noise only ever adds.
        if not any(size <= smallest for size in known):
            return []
        # Going back to the plain size is part of the price of leaving it.
        change = 2 * max(0, median_low(self._changed) - median(self._steady))
        costs = [known.get(smallest) or self._hope(smallest, known)]
        for size in range(smallest + 1, smallest + count):
            if size > TILE and size % (TILE if size <= 2 * TILE else WIDE_TILE):
                costs.append(math.inf)
                continue
            cost = known.get(size, math.inf)
            if size not in known or len(self._samples[size]) < TRUSTED:
                cost = min(cost, max(self._hope(size, known), costs[0]))
            costs.append(cost + (0 if size == self._sizes[1] else change))
        return costs

    def _hope(self, size: int, known: dict[int, float]) -> float:
        """Less than it is likely to cost, so that it gets tried. Never under a prompt's rate."""
        grown = min(cost * (size / less) ** GROWTH for less, cost in known.items() if less <= size)
        return max(grown, size * (self.per_prompt_token or 0))

    def tokens_in(self, seconds: float) -> int:
        """The size of a step that reads a prompt for about this long."""
        if not self.per_prompt_token:
            return FULL_CHUNK
        tokens = int(seconds / self.per_prompt_token)
        unit = FULL_CHUNK if tokens >= FULL_CHUNK else MIN_CHUNK
        return max(MIN_CHUNK, tokens // unit * unit)

    def tokens_beside_stream(self, seconds: float) -> int:
        """The same for a step that a stream waits for, which may be smaller than is efficient."""
        if self.min_shared_chunk < MIN_CHUNK:
            return self.min_shared_chunk
        return self.tokens_in(seconds)
