"""How long a step takes on this machine, learnt from the steps taken so far."""

from collections import defaultdict, deque
from statistics import median

FULL_CHUNK = 64
"""The CPU's attention kernel works in tiles of this many tokens; fewer are a third slower."""
MIN_CHUNK = 16
SAMPLES = 6
STALE_AFTER = 1000
"""Steps. A size that once looked dear gets another try."""
GROWTH = 0.6
"""A size not yet tried is taken to cost this power of a smaller one: less than most really do."""


class Costs:
    def __init__(self) -> None:
        self.per_prompt_token: float | None = None
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))
        self._best: dict[int, tuple[float, int]] = {}
        self._changes: deque[float] = deque([0.0], maxlen=2 * SAMPLES)
        self._sizes = 0, 0
        self._steps = 0

    def record(self, tokens: int, seconds: float, reading: bool) -> None:
        self._steps += 1
        if reading and tokens >= MIN_CHUNK:
            rate = seconds / tokens
            self.per_prompt_token = (rate + (self.per_prompt_token or rate)) / 2
        elif not reading:
            self._samples[tokens].append(seconds)
            best = min(self._samples[tokens])  # Noise only ever adds.
            self._best[tokens] = best, self._steps
            # A GPU builds its graph again over the two steps after a change of size.
            if self._sizes != (tokens, tokens):
                self._changes.append(2 * (seconds - best))
        self._sizes = self._sizes[1], tokens

    def curve(self, smallest: int, count: int) -> list[float]:
        """What the next step would cost with `smallest` tokens, with one more, and so on."""
        fresh = self._steps - STALE_AFTER
        known = {size: cost for size, (cost, step) in self._best.items() if step > fresh}
        if not (below := [size for size in known if size <= smallest]):
            return []
        change, anchor, costs = median(self._changes), max(below), []
        for size in range(smallest, smallest + count):
            anchor = size if size in known else anchor
            cost = known[anchor] * (size / anchor) ** GROWTH
            # Going back to the plain size is part of the price of leaving it.
            costs.append(cost + (0 if size in (smallest, self._sizes[1]) else change))
        return costs

    def tokens_in(self, seconds: float) -> int:
        """The size of a step that reads a prompt for about this long."""
        if not self.per_prompt_token:
            return FULL_CHUNK
        tokens = int(seconds / self.per_prompt_token)
        unit = FULL_CHUNK if tokens >= FULL_CHUNK else MIN_CHUNK
        return max(MIN_CHUNK, tokens // unit * unit)
