"""Interleaved runs, their medians, and the table that reports them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bench.servers import Server

DROP_OUT_RATIO = 2.5
"""A llama-server this many times slower than the fastest one skips the workload's later rounds."""


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    target: float
    measure: Callable[[Server, int], float]
    """Measures a server once. The round's number selects the prompts."""
    repeats: int = 1
    """Multiplies the rounds of a workload that is short and noisy."""
    over_defaults: float | None = None
    """A second target speedup, over `servers[1]` of a race: llama-server with default flags."""

    def speedup(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit == "tok/s" else theirs / ours

    def row(self, ours: float, *theirs: float) -> list[str]:
        ratios = [self.speedup(ours, figure) for figure in theirs]
        ratio, verdict = f"{min(ratios):.2f}×", _verdict(min(ratios), self.target)
        if self.over_defaults:
            ratio += f" ({ratios[0]:.2f}× its defaults)"
            verdict += f" ({_verdict(ratios[0], self.over_defaults)})"
        figures = [f"{figure:.3g}" for figure in (ours, *theirs)]
        return [f"{self.name} ({self.unit})", *figures, ratio, verdict]


def race(servers: Sequence[Server], workloads: Sequence[Workload], rounds: int) -> dict[str, float]:
    """Print a table, and return each workload's speedup of `servers[0]` over the fastest other."""
    rows, speedups = [], {}
    for workload in workloads:
        figures: dict[str, list[float]] = {server.name: [] for server in servers}
        racing = servers
        for number in range(rounds * workload.repeats):
            turn = number % len(racing)  # The servers take turns at going first.
            for server in [*racing[turn:], *racing[:turn]]:
                figures[server.name].append(workload.measure(server, number))
                server.settle()
            racing = [racing[0], *_contenders(racing[1:], workload, figures)]
        for name, values in figures.items():
            print(f"  {workload.name}, {name}: {' '.join(f'{v:.4g}' for v in values)}", flush=True)
        ours, *theirs = (median(values) for values in figures.values())
        rows.append(workload.row(ours, *theirs))
        speedups[workload.name] = min(workload.speedup(ours, figure) for figure in theirs)
    head = ["Workload", *(server.name for server in servers), "Ours to the best", "Target"]
    print("", *(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]), sep="\n")
    return speedups


def _verdict(ratio: float, target: float) -> str:
    return f"{target:g}×" + ("" if ratio >= target else ", missed")


def _contenders(
    peers: Sequence[Server], workload: Workload, figures: dict[str, list[float]]
) -> list[Server]:
    medians = {peer: median(figures[peer.name]) for peer in peers}
    return [
        peer
        for peer, own in medians.items()
        if all(workload.speedup(other, own) < DROP_OUT_RATIO for other in medians.values())
    ]
