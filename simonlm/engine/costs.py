"""How long a step takes on this machine, learnt from the steps taken so far."""

FIRST_CHUNK = 64
MIN_CHUNK = 16
CHUNK_UNIT = 8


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
            return FIRST_CHUNK
        # The CPU kernels work on several rows at once, and are slower on a ragged rest.
        return max(MIN_CHUNK, int(seconds / self._per_prompt_token) // CHUNK_UNIT * CHUNK_UNIT)
