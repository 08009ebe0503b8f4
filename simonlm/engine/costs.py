"""How long a step takes on this machine, learnt from the steps taken so far."""

FULL_CHUNK = 64
"""The CPU's attention kernel works in tiles of this many tokens; fewer are a third slower."""
MIN_CHUNK = 16


class Costs:
    def __init__(self) -> None:
        self._per_prompt_token: float | None = None

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_CHUNK:
            rate = seconds / tokens
            self._per_prompt_token = (rate + (self._per_prompt_token or rate)) / 2

    def tokens_in(self, seconds: float) -> int:
        """The size of a step that takes about this long."""
        if not self._per_prompt_token:
            return FULL_CHUNK
        tokens = int(seconds / self._per_prompt_token)
        unit = FULL_CHUNK if tokens >= FULL_CHUNK else MIN_CHUNK
        return max(MIN_CHUNK, tokens // unit * unit)
