"""The counts that show whether the host holds a GPU back. They become metrics."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class StepCounts:
    steps: int = 0
    graph_builds: int = 0
    """The steps for which llama.cpp couldn't reuse its compute graph, since the shape changed."""
    host_seconds: float = 0.0
    """The time from one step's logits to the next `llama_decode`, while there was work to do."""


class StepCounter:
    def __init__(self) -> None:
        self._steps = self._graph_builds = 0
        self._host_seconds = 0.0
        self._ended_at: float | None = None

    @property
    def counts(self) -> StepCounts:
        return StepCounts(self._steps, self._graph_builds, self._host_seconds)

    def begin_decode(self) -> None:
        if self._ended_at is not None:
            self._host_seconds += time.perf_counter() - self._ended_at
        self._ended_at = None

    def end_decode(self, built_graph: bool) -> None:
        self._ended_at = time.perf_counter()
        self._steps += 1
        if built_graph:
            self._graph_builds += 1

    def pause(self) -> None:
        """The engine has no work, so the wait until its next step is not the host's time."""
        self._ended_at = None
