"""The cost model: how long a step takes on this machine, learnt from the steps taken so far."""

from collections import defaultdict, deque
from statistics import median, median_low

FIRST_CHUNK_TOKENS = 64
"""The prefill chunk size before any is timed, and the minimum when nothing waits for it."""
MIN_CHUNK_TOKENS = 16
"""A smaller step mostly waits for the weights, so it prefills slowly and says little of speed."""
MIN_STREAM_CHUNK_TOKENS = 4
MAX_CHUNK_SECONDS = 0.45
"""While a reply streams, prefill chunks go below MIN_CHUNK_TOKENS only to stay within this."""
MAX_CPU_SAMPLES, MAX_GPU_SAMPLES = 3, 6
"""A GPU keeps more timings of each size, so that one of them is likely to have no graph rebuild."""
MAX_RESIZE_SAMPLES = 12
MIN_TRUSTED_SAMPLES = 2
"""One slow step must not rule out a batch size."""
STALE_AFTER_STEPS = 1000
"""Timings expire, so that a batch size that once looked slow gets another try."""
RETRY_AFTER_STEPS, RETRY_AFTER_SECONDS = 48, 1.0
"""A size next to one in use is tried again once it has been unused for so many steps and seconds.

It may have been timed while the machine was busy.
"""
COST_EXPONENT = 0.6
"""An unmeasured batch's cost is taken to grow with at most this power of its size."""


class StepCosts:
    def __init__(self, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self.prefill_token_seconds: float | None = None
        self._stream_chunk = MIN_CHUNK_TOKENS
        """The smallest prefill chunk while a reply streams. It shrinks when prefill is slow."""
        kept = MAX_GPU_SAMPLES if on_gpu else MAX_CPU_SAMPLES
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=kept))
        """Each size's latest timings, divided by the slowdown at the time."""
        self._slowdowns = deque([1.0], maxlen=MIN_TRUSTED_SAMPLES)
        """The latest ratios of a step's time to its size's sample. The lowest scales all sizes."""
        self._after_prefill = False
        self._seen_at: dict[int, tuple[int, float]] = {}
        """For each size, `_steps` and `_decode_seconds` as they were after its last step."""
        self._resized, self._steady = (deque([0.0], maxlen=MAX_RESIZE_SAMPLES) for _ in range(2))
        self._steady_sizes: set[int] = set()
        self._last_sizes = 0, 0
        self._steps, self._decode_seconds = 0, 0.0

    def record(self, tokens: int, seconds: float, prefill: bool) -> None:
        self._steps += 1
        if prefill and tokens >= self._stream_chunk:
            in_time = int(tokens * MAX_CHUNK_SECONDS / max(seconds, 1e-9))
            self._stream_chunk = max(MIN_STREAM_CHUNK_TOKENS, min(in_time, MIN_CHUNK_TOKENS))
        if prefill and tokens >= MIN_CHUNK_TOKENS:
            rate = seconds / tokens
            self.prefill_token_seconds = (rate + (self.prefill_token_seconds or rate)) / 2
        elif not prefill:
            self._measure_slowdown(tokens, seconds)
            self._samples[tokens].append(seconds / min(self._slowdowns))
            self._decode_seconds += seconds
            self._seen_at[tokens] = self._steps, self._decode_seconds
            # A GPU rebuilds its graph over the two steps after a change of batch size.
            overhead = seconds - min(self._samples[tokens])
            if self._last_sizes == (tokens, tokens):
                self._steady_sizes.add(tokens)
                self._steady.append(overhead)
            elif tokens in self._steady_sizes:  # Other sizes have no timing without the rebuild.
                self._resized.append(overhead)
        self._last_sizes, self._after_prefill = (self._last_sizes[1], tokens), prefill

    def _measure_slowdown(self, tokens: int, seconds: float) -> None:
        """A longer context or a busier machine slows all sizes, and not just the one in use.

        That is measured on the first steps after a prefill, and whenever a size repeats. A GPU is
        left out, since a graph rebuild would look like a slowdown.
        """
        samples = self._samples[tokens]
        if self._on_gpu or len(samples) < MIN_TRUSTED_SAMPLES:
            return
        if self._after_prefill:
            self._slowdowns.clear()
        if len(self._slowdowns) < MIN_TRUSTED_SAMPLES or tokens == self._last_sizes[1]:
            self._slowdowns.append(seconds / min(samples))

    def decode_seconds(self, smallest: int, count: int) -> list[float]:
        """Estimate the next step's time with `smallest` tokens, with one more, and so on."""
        known, in_use, slowdown = {}, set(), min(self._slowdowns)
        for size, (step, seconds) in self._seen_at.items():
            age = self._steps - step
            if age < STALE_AFTER_STEPS:
                known[size] = slowdown * min(self._samples[size])  # Noise only ever adds time.
            if age < RETRY_AFTER_STEPS or self._decode_seconds - seconds < RETRY_AFTER_SECONDS:
                in_use.add(size)
        if not any(size <= smallest for size in known):
            return []
        # A change of batch size is paid for twice, since the size will have to change back.
        # On the CPU a change costs so little that its estimate would be mostly noise.
        resize_cost = 0.0
        if self._on_gpu:
            resize_cost = 2 * max(0, median_low(self._resized) - median(self._steady))
        trusted = {n: known[n] for n in known if len(self._samples[n]) >= MIN_TRUSTED_SAMPLES}
        in_use &= trusted.keys()
        costs = [known.get(smallest) or self._estimate(smallest, known)]
        for size in range(smallest + 1, smallest + count):
            if size in trusted:
                cost = trusted[size]
                neighbours = {n: trusted[n] for n in (size - 1, size + 1) if n in in_use}
                if neighbours and size not in in_use:
                    cost = min(cost, self._estimate(size, neighbours))
            else:
                estimate = max(self._estimate(size, trusted), costs[0])
                cost = min(estimate, known.get(size, estimate))
            costs.append(cost + (0 if size == self._last_sizes[1] else resize_cost))
        return costs

    def _estimate(self, size: int, known: dict[int, float]) -> float:
        """An optimistic estimate, so that an unmeasured size gets tried.

        The lower bounds are the next smaller size's time, the next larger size's time per token,
        and the prefill rate. The first two are capped, since a neighbour may have been timed slow.
        """
        estimate = 0.0
        if larger := [n for n in known if n > size]:
            estimate = known[min(larger)] * size / min(larger)
        if smaller := [n for n in known if n < size]:
            cap = min(known[n] * (size / n) ** COST_EXPONENT for n in smaller)
            estimate = min(max(estimate, known[max(smaller)]), cap)
        return max(estimate, size * (self.prefill_token_seconds or 0))

    def tokens_in(self, seconds: float) -> int:
        """The size of a prefill step that takes about this long."""
        if not self.prefill_token_seconds:
            return FIRST_CHUNK_TOKENS
        return max(MIN_CHUNK_TOKENS, int(seconds / self.prefill_token_seconds))

    def tokens_beside_stream(self, seconds: float) -> int:
        """Like `tokens_in`, but a stream waits for the step, so it may be inefficiently small."""
        if self._stream_chunk < MIN_CHUNK_TOKENS:
            return self._stream_chunk
        return self.tokens_in(seconds)
