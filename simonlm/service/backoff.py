"""Leaving alone what keeps failing, for longer each time."""

import time

FIRST_SECONDS = 2.0
LONGEST_SECONDS = 60.0


class Backoff:
    def __init__(self, forgiven: int = 0) -> None:
        """The first `forgiven` failures in a row cost no pause."""
        self.reason = ""
        self._forgiven = forgiven
        self._failures = 0
        self._until = self._counted_until = 0.0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._until - time.monotonic())

    def failed(self, reason: str) -> None:
        self.reason = reason
        # One outage fails every request in flight, and counts once.
        self._failures += time.monotonic() >= self._counted_until
        self.trying()
        self._counted_until = self._until

    def trying(self) -> None:
        """One request finds out whether it is back, while the others still stay away."""
        if (count := self._failures - self._forgiven) > 0:
            pause = min(LONGEST_SECONDS, FIRST_SECONDS * 2 ** min(count - 1, 10))
            self._until = time.monotonic() + pause

    def succeeded(self) -> None:
        self.reason, self._failures = "", 0
        self._until = self._counted_until = 0.0
