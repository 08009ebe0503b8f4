"""Interleaved runs, their medians, and the table that reports them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from bench.servers import Server

HOPELESS = 2.5
"""A peer that is this many times slower than another in a row sits out its later rounds."""


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    target: float
    measure: Callable[[Server, int], float]
    """One figure, given the round's number. Each round has other prompts."""
    repeats: int = 1
    """More rounds, for one that is short and noisy."""
    over_defaults: float | None = None
    """A second target, over the first peer alone."""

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


def race(servers: Sequence[Server], workloads: Sequence[Workload], rounds: int) -> None:
    """Ours is the first server. Each row compares it with the best of the others in that row."""
    rows = []
    for workload in workloads:
        figures: dict[str, list[float]] = {server.name: [] for server in servers}
        racing = servers
        for number in range(rounds * workload.repeats):
            turn = number % len(racing)  # Each goes first as often as the others.
            for server in [*racing[turn:], *racing[:turn]]:
                figures[server.name].append(workload.measure(server, number))
                server.settle()
            racing = [racing[0], *_contenders(racing[1:], workload, figures)]
        for name, values in figures.items():
            print(f"  {workload.name}, {name}: {' '.join(f'{v:.4g}' for v in values)}", flush=True)
        rows.append(workload.row(*(median(values) for values in figures.values())))
    head = ["Workload", *(server.name for server in servers), "Ours to the best", "Target"]
    print("", *(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]), sep="\n")


def _verdict(ratio: float, target: float) -> str:
    return f"{target:g}×" + ("" if ratio >= target else ", missed")


def _contenders(
    peers: Sequence[Server], workload: Workload, figures: dict[str, list[float]]
) -> list[Server]:
    medians = {peer: median(figures[peer.name]) for peer in peers}
    return [
        peer
        for peer, own in medians.items()
        if all(workload.speedup(other, own) < HOPELESS for other in medians.values())
    ]
